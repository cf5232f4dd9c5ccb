/*
 * capture.h
 *		Counting the rows that are written to a source.
 */
#ifndef SC_TRACK_CAPTURE_H
#define SC_TRACK_CAPTURE_H

#include "support/progress.h"
#include "track/catalog/catalog.h"

typedef struct RowProgram RowProgram;
typedef struct VirtualArguments VirtualArguments;

/* A tracked count, ready to count rows.  It lasts as long as its table's description. */
typedef struct Tracker
{
	CounterTable *table;
	TrackedParts parts;
	TrackedQuery query;
	CountSettings *settings; /* NULL if the query reads none */
	RowProgram *program;
} Tracker;

typedef void (*DeltaConsumer)(Tracker *tracker, NullableDatum *delta, const void *arg);

/* What is kept with the description of a count's bucket table */
typedef struct TrackedCache
{
	Tracker *tracker;	 /* NULL until it is first used */
	Oid matched_source;	 /* which the count's triggers were found to cover */
	List *former_tables; /* see reattach.c; they may have been dropped since */
	bool knows_former_tables;
} TrackedCache;

/* Sees each row of one statement on one table before it is counted */
typedef struct RowScreen
{
	/* Is the row to be counted?  The TID is NULL if the trigger passes none. */
	bool (*admits)(struct RowScreen *screen, Oid relid, ItemPointer tid);
} RowScreen;

/* It is called in a memory context of its own for each row. */
typedef void (*RowVisitor)(NullableDatum *row, void *arg);

/* The totals that a count takes over from the one that it replaces */
typedef struct History History;

struct NewCount;

/*
 * The kinds of tracked count share their parts, and the capturing of rows.  This is how they
 * differ.  Those functions that the ordinary kind leaves NULL are optional.
 */
typedef struct TrackedKind
{
	CounterKind counter;

	/* The tracker is NULL if the table's rows are not being counted.  It may return NULL. */
	RowScreen *(*screen_rows)(Oid view, Tracker *tracker, FunctionCallInfo fcinfo,
							  bool deleting);

	/* Makes the count readable, and returns the number of groups written; see repair(). */
	int64 (*fill)(Tracker *tracker, const History *history);

	/* A table and those under it have been attached.  The tracker may be NULL. */
	void (*after_attach)(Oid view, Tracker *tracker, Oid top);

	/* A table that holds rows, or could, is no longer within the source. */
	void (*after_detach)(Oid view, Oid leaf);

	/* Before TRUNCATE of a leaf partition, and after that of the source */
	void (*on_truncate)(Tracker *tracker, Oid relid);

	/* A command would have a trigger miss rows, or count them again. */
	void (*refuse_losing_trigger)(const CountTrigger *trigger, const char *verb);

	/* The count has stopped counting, and no row may arrive until sc_retrack. */
	void (*note_interruption)(Oid view);

	/* The count was made elsewhere, and now has all its parts. */
	void (*adopt)(Oid view);

	/* For sc_retrack, whose query may be NULL.  It may adjust the replacement. */
	const History *(*plan_history)(Oid view, const char *query, struct NewCount *count);

	/* The tables whose rows stay counted when the count moves to another source */
	List *(*counted_tables)(Oid view);
} TrackedKind;

/* count.c */
extern RowProgram *build_row_program(const Tracker *tracker);
extern Oid source_column_type(const Tracker *tracker, int position);
extern void refuse_infinite_summand(Oid view);
extern NullableDatum negated_total(Oid type, NullableDatum total);
extern void negate_row(const Tracker *tracker, NullableDatum *row);
extern void for_each_delta(Tracker *tracker, const NullableDatum *columns,
						   DeltaConsumer consume, const void *arg);
extern void add_delta(Tracker *tracker, NullableDatum *delta, const void *arg);
extern void subtract_delta(Tracker *tracker, NullableDatum *delta, const void *arg);
extern uint64 count_row(Tracker *tracker, const NullableDatum *columns, bool removed);

/* conditions.c */
extern void conditions_init(void);

/* virtual.c */
extern bool reads_virtual_column(Oid source, List *columns);
extern VirtualArguments *prepare_virtual_arguments(List *arguments, bool has_old,
												   bool has_new, MemoryContext context);
extern const NullableDatum *arguments_for_count(VirtualArguments *prepared,
												const Tracker *tracker,
												FunctionCallInfo fcinfo,
												ItemPointer old, ItemPointer new);
extern void check_virtual_columns(const Tracker *tracker, Oid top);

/* source_triggers.c */
extern void watch_truncation(Oid view, Oid top);
extern void watch_deletes(Oid view, Oid relid);
extern void unwatch_truncation(Oid view, Oid leaf);
extern const CountTrigger *stray_trigger(const Tracker *tracker);
extern bool lacks_a_trigger(const TrackedParts *parts, List *triggers);
extern void create_source_triggers(const Tracker *tracker);
extern void watch_inserts(Oid view, const TrackedParts *parts);
extern bool is_renewing_triggers(void);
extern void renew_triggers(Oid view, const TrackedParts *parts);
extern bool has_idle_trigger(Oid view, Oid source);
extern const char *trigger_fault(const Tracker *tracker);
extern void fire_trigger_always(Oid relid, const char *name);
extern void arm_triggers(Oid view, Oid top, bool also_idle);

/* tracker.c */
extern void register_tracked_kind(const TrackedKind *kind, bool inserts_only);
extern const TrackedKind *kind_of_count(const TrackedParts *parts);
extern TrackedCache *tracked_cache(CounterTable *table);
extern Tracker *tracker_try_open(Oid view, LOCKMODE lockmode);
extern void report_altered_parts(Oid view);
extern Tracker *tracker_open(Oid view, LOCKMODE lockmode);
extern bool needs_retracking(Oid view);
extern Tracker *tracker_open_for_table(Oid view, Oid relid);

/* quiet.c */
extern void begin_quiet(Oid view, Oid relid, MemoryContext lifetime);
extern bool end_quiet(Oid view, Oid relid);
extern void break_quiet(Oid view, Oid leaf);
extern void abandon_quiet_tables(void);

/* replication.c */
extern bool publisher_sends_counts(const Tracker *tracker);
extern bool is_being_copied(Oid relid);
extern void make_way_for_copy(Oid relid);
extern void restart_subscriptions_to(Oid relid);
extern bool publishes_new_tables(Oid neighbour);
extern void retire_published_state(Oid state, bool query_changes);
extern void publish_part(Oid relid, bool truncate_copies);

/* restore.c */
extern bool session_is_restoring(void);
extern bool counts_are_being_loaded(Oid view);
extern void refuse_unfinished_restore(Oid view);
extern bool restored_rows_are_counted(const Tracker *tracker, uint32 **tally);
extern void begin_loading_counts(Oid view);
extern void restore_before_commit(void);
extern void restore_at_xact_end(void);
extern void restore_at_subxact_end(bool committed, SubTransactionId subxact,
								   SubTransactionId parent);

/* scan.c */
extern void report_progress(const Tracker *tracker, Progress *progress, int64 done,
							const char *what);
extern void for_each_row(const CounterTable *table, const char *sql, List *types,
						 RowVisitor visit, void *arg);
extern void scan_source(Tracker *tracker, Oid relid, Oid role, RowScreen *screen,
						DeltaConsumer consume, const void *arg);
extern bool scan_leaf(Tracker *tracker, Oid leaf, DeltaConsumer consume);
extern void count_latest_rows(Tracker *tracker, Oid relid, Oid role);

#endif /* SC_TRACK_CAPTURE_H */
