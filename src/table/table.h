/*
 * table.h
 *		What the rest of the extension knows about a counter's bucket table.
 *
 * A "row" is an array of NullableDatum: the key columns in index order, then
 * the merged columns.  Its layout is the same for every partition, and leaves
 * the bucket number out.  A "key" is a row of which only the key is read.
 */
#ifndef SC_TABLE_H
#define SC_TABLE_H

#include "executor/spi.h"
#include "fmgr.h"
#include "storage/lock.h"
#include "utils/acl.h"
#include "utils/relcache.h"
#include "utils/sortsupport.h"

#include "compat.h"
#include "support/catalog.h"
#include "support/lock.h"

/* The constraint trigger that ties a bucket table to its view */
#define LINK_TRIGGER "sc_counter"

/* The one that makes a counter a hidden part of another */
#define PART_TRIGGER "sc_part"

typedef struct Column
{
	char *name;
	AttrNumber attnum;
	AttrNumber view_attnum; /* 0 unless the view shows it as it is */
	Oid type;
	int32 typmod;
	Oid collation;
	int16 len;
	bool byval;
	bool notnull;
} Column;

/* How one key column compares, from its index's operator class */
typedef struct KeyOps
{
	Oid opfamily;
	Oid opcintype;
	Oid collation;
	Oid less;
	FmgrInfo equal;
	FmgrInfo hash;		 /* fn_oid is invalid if the type has none */
	bool equal_is_image; /* equal values are the same bytes */
	bool runs_user_code;
	bool
		are_running; /* of the first column: any column's functions have yet to return */
	SortSupportData sort;
} KeyOps;

typedef enum TableStatement
{
	INSERT_ONE,
	INSERT_MANY,
	TRY_INSERT_ONE, /* these two pass over a bucket that has a row after all */
	TRY_INSERT_MANY,
	UPDATE_ONE,
	UPDATE_MANY,
	DELETE_MANY,
	LOOK_UP_BOUNDS, /* the kind's own */
	NUM_TABLE_STATEMENTS
} TableStatement;

/* A bucket table, or one of its partitions.  Valid until the transaction ends. */
typedef struct CounterTable
{
	Oid relid;
	Oid view;
	Oid index; /* unique on (key columns, bucket) */
	Oid owner;
	char *name; /* for messages; a statement needs qualified_name() */
	const struct CounterKind *kind;
	const struct Storage *storage;
	struct CounterTable *root; /* itself, unless this is a partition */
	Oid whole; /* the view of the counter that this is a part of, if any */
	bool partitioned;
	bool is_shard;
	bool has_row_security;
	bool keys_run_user_code; /* see keys.c */

	int nkeys;
	int nvalues;
	int ncolumns; /* nkeys + nvalues */
	int nbounds;  /* see bounds.h */
	Column *columns;
	Column bucket;
	KeyOps *keys;			  /* nkeys, shared with the root */
	struct MergeRule *merges; /* nvalues, shared with the root */

	/* See totals_index.h.  The index is invalid if the table has no indexes on totals. */
	Oid unsettled_index;
	int32 settled_bucket;

	/* Filled in by table_prepare_for_writes */
	bool writable;
	bool pin_settings;		 /* do writes need a fixed search_path? */
	bool has_plain_writes;	 /* do they run no user's code, and fail only by a merge? */
	bool indexes_values;	 /* has it an index on totals? */
	bool has_row_triggers;	 /* through which a tracked count may follow its rows */
	bool has_write_triggers; /* for INSERT or UPDATE */
	List *indexes;
	List *index_entries; /* see settling.c */
	struct KeyChecks *checks;

	void *kind_cache; /* whatever the kind keeps with this description; NULL at first */
	SPIPlanPtr plans[NUM_TABLE_STATEMENTS];
	List *watched; /* other relations whose changes make this description stale */
	MemoryContext context;
	bool stale;
} CounterTable;

/* advice.c */
extern const char *advice_on_addition(Oid relid);
extern const char *advice_on_index(Oid relid);
extern int errhint_add_column(Oid relid);

/* cache.c */
extern void table_cache_init(void);
extern bool any_table_described(void);
extern void free_stale_tables(void);
extern void table_watch(CounterTable *table, Oid relid);
extern void table_watch_row_types(CounterTable *table, Node *expression);
extern CounterTable *table_if_cached(Oid relid);
extern CounterTable *table_lookup(Oid relid);
extern CounterTable *table_get(Oid relid);
extern CounterTable *counter_try_open(Oid view, LOCKMODE lockmode);
extern CounterTable *counter_open(Oid view, LOCKMODE lockmode);

static inline bool
table_is_current(const CounterTable *table)
{
	return !table->stale && !table->root->stale;
}

/* describe.c */
extern Oid linked_view(Oid relid, char **kind);
extern Oid whole_of(Oid relid);
extern Oid count_shown_for(Oid view);
extern void refuse_hidden_part(Oid view);
extern Oid bucket_table_of(Oid view);
extern bool describe_table(CounterTable *table, bool missing_index_ok);

/* keys.c */
extern uint32 key_hash(const CounterTable *table, const NullableDatum *key);
extern int guarded_key_compare(const CounterTable *table, const NullableDatum *a,
							   const NullableDatum *b);

/* redefined.c */
extern void report_redefined(const CounterTable *table);
extern void check_same_layout(const CounterTable *older, const CounterTable *newer);
extern Relation open_bucket_table(const CounterTable *table);

/* rules.c */
extern void refuse_unsupported(Relation rel, Oid key_index, bool defining);
extern void refuse_addition(Relation rel, Oid key_index);

/* writable.c */
extern void table_prepare_for_writes(CounterTable *table);
extern void check_owner_can_write(const CounterTable *table);
extern const char *counter_fault(Oid view);
extern const char *violated_check(CounterTable *table, const NullableDatum *row);

/* route.c */
extern CounterTable *table_for_key(CounterTable *root, const NullableDatum *key,
								   LOCKMODE lockmode);

/* row.c */
extern char *key_as_condition(const CounterTable *table, const NullableDatum *key);
extern char *key_for_reader(const CounterTable *table, const NullableDatum *key);
extern const char *name_in_view(const CounterTable *table, const Column *column);
extern NullableDatum value_copy(const Column *column, NullableDatum value);
extern TupleDesc key_descriptor(const CounterTable *table);
extern NullableDatum *row_alloc(const CounterTable *table);
extern void row_copy(const CounterTable *table, NullableDatum *to,
					 const NullableDatum *from, int ncolumns);
extern void row_from_slot(TupleTableSlot *slot, NullableDatum *row, int ncolumns);

static inline int
unguarded_key_compare(const CounterTable *table, const NullableDatum *a,
					  const NullableDatum *b)
{
	for (int i = 0; i < table->nkeys; i++)
	{
		int order = ApplySortComparator(a[i].value, a[i].isnull, b[i].value,
										b[i].isnull, &table->keys[i].sort);

		if (order != 0)
			return order;
	}
	return 0;
}

static inline int
key_compare(const CounterTable *table, const NullableDatum *a, const NullableDatum *b)
{
	return unlikely(table->keys_run_user_code) ? guarded_key_compare(table, a, b)
											   : unguarded_key_compare(table, a, b);
}

#endif /* SC_TABLE_H */
