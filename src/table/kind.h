/*
 * kind.h
 *		What a kind of counter gives the core.
 *
 * The core knows no kind by name.  To add one, give it a folder, fill in a
 * CounterKind there, and register it in _PG_init.  A function that is left NULL
 * gets the behaviour of a plain counter.
 */
#ifndef SC_KIND_H
#define SC_KIND_H

#include "nodes/nodes.h"
#include "utils/snapshot.h"

#include "table/table.h"

/* Part of a write_hint */
#define INSERT_THE_DIFFERENCE \
	"INSERT the difference, or give the key a value with sc_set()."

struct Compaction;
struct DdlCommand;
struct Diagnosis;
struct PendingSnapshot;

/* A query wants only the keys whose first column equals this. */
typedef struct WantedKey
{
	Datum value;
	Oid type; /* within that column's operator family; invalid if the query may want any key */
} WantedKey;

typedef struct CounterKind
{
	const char *name; /* the link trigger's argument, as sc_status shows it */

	/* If set, it has only these counters, and leaves the others to a later kind of its name. */
	bool (*claims)(Oid view);

	/* May its rows be in any Storage?  If not, only in the local one. */
	bool runs_on_any_storage;

	/* May its bucket table have policies?  A dump leaves out those on the extension's own. */
	bool takes_policies;

	/* Are any pairs of mins or maxes at the end of its rows bounds?  See bounds.h. */
	bool has_bounds;

	/* Was it a user's table, which sc_unshard and sc_add_column take? */
	bool is_sharded_table;

	/*
	 * An owner can link any table as any kind, and rows are raw datums.  So this
	 * must test whatever the kind's code takes for granted about the columns.
	 */
	bool (*has_form)(const CounterTable *table);

	/* Writes one key's pending delta without waiting, in place of the clock's choice. */
	void (*write_delta)(CounterTable *table, const NullableDatum *delta,
						bool at_commit);

	/* Merges two rows whose columns depend on each other, in place of each column's rule. */
	void (*merge_rows)(const CounterTable *table, NullableDatum *merged,
					   const NullableDatum *row);

	/* Completes a row that the view has merged under this snapshot.  Compaction passes NULL. */
	void (*finish_row)(CounterTable *table, NullableDatum *row, Snapshot snapshot);

	/* May this transaction store what finish_row gives, from its next snapshot on? */
	bool (*may_renew_bounds)(CounterTable *table);

	/* For sc_create_index: stores as bounds what the view looks up.  Returns the view. */
	Oid (*store_bounds)(Oid view, bool can_commit);

	/*
	 * For a counter that is computed from parts: the deltas that their changes have yet
	 * to make, in place of its own pending ones.  NULL if there are none.  They last as
	 * long as the current memory context.  The parts are read under the two snapshots.
	 */
	const struct PendingSnapshot *(*unfiled_deltas)(
		CounterTable *table, Snapshot rows, const struct PendingSnapshot *deltas,
		WantedKey wanted);

	/* Stores those deltas, unless that would have to wait for another session. */
	void (*file)(Oid view);

	/* Is this merged row one that readers must take for absent? */
	bool (*hides_row)(const CounterTable *table, const NullableDatum *row);

	/* Warns of a row that a query is about to return, if it is wrong, and says if it did. */
	bool (*warn_of_row)(const CounterTable *table, const NullableDatum *row);

	/* Raises an error unless DELETE may put back what arrived in a key after its scan. */
	void (*check_remainder)(const CounterTable *table, const NullableDatum *remainder);

	/* Does a stored row of this node make its key worth compacting? */
	bool (*needs_compacting)(const CounterTable *table, const NullableDatum *row,
							 int32 bucket);

	/* Lists the keys that are worth compacting for some other reason. */
	void (*list_more_keys)(struct Compaction *compaction, CounterTable *table);

	/* Compacts one key without waiting, and returns the number of rows that it had. */
	int (*compact_key)(CounterTable *table, const NullableDatum *key);

	/* INSERT on the view, which must show every column.  If NULL, it is refused. */
	void (*insert)(CounterTable *root, const NullableDatum *row);

	/* DELETE of a row of the view, in which columns that it does not show are null */
	bool (*delete_row)(CounterTable *root, const NullableDatum *scanned);

	/* What to do instead of a write that is refused.  If NULL, the view takes none. */
	const char *write_hint;

	/* Adds what only the kind can tell of a counter's health. */
	void (*diagnose)(const CounterTable *root, struct Diagnosis *diagnosis);

	/* For the upkeep worker: is the counter in a state that mend would cure? */
	bool (*needs_mending)(Oid view);
	void (*mend)(Oid view);

	/* Could the counts be had again after a drop?  The view may be half dropped already. */
	bool (*can_recompute)(Oid view);

	/* sc_create_index has given the counter an index. */
	void (*after_new_index)(const CounterTable *root);

	/* From the event triggers, for all DDL in the database; see ddl/events.c */
	void (*before_ddl)(Node *statement);
	void (*after_ddl)(const struct DdlCommand *command);
	void (*after_drop)(void);

	/* From the object access hook, where no statement can run; see ddl/hooks.c */
	void (*before_table_drop)(Oid relid);
	void (*on_attribute_change)(Oid row_type, bool dropping);
} CounterKind;

extern List *counter_kinds; /* in the order of registration */

extern void register_kind(const CounterKind *kind);
extern const CounterKind *find_kind(const char *name);
extern const CounterKind *kind_of_counter(Oid view, const char *name);

/* Does sc_create_index take it? */
static inline bool
kind_can_be_indexed(const CounterKind *kind)
{
	return kind->compact_key == NULL;
}

static inline bool
row_is_hidden(const CounterTable *table, const NullableDatum *row)
{
	return table->kind->hides_row != NULL && table->kind->hides_row(table, row);
}

#endif /* SC_KIND_H */
