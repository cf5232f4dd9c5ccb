/*
 * track.h
 *		Tracked counts: a GROUP BY over one table, kept by the write path.
 *
 * A tracked count is made of these, all found from its view:
 *
 *	name			the view, which calls _sc_track_ready with the names below
 *	name_buckets	key, bucket, then one merged column for each Measure
 *	name_query		the user's query, as a view that PostgreSQL keeps up to date
 *	name_state		a row for each reason why the counts cannot be trusted
 *	triggers		on the source table and its partitions
 */
#ifndef SC_TRACK_H
#define SC_TRACK_H

#include "commands/trigger.h"
#include "nodes/parsenodes.h"
#include "utils/reltrigger.h"

#include "table/kind.h"
#include "table/policy.h"

/* Arguments of _sc_link, besides the kinds of counter */
#define LINK_STATE "state"
#define LINK_SOURCE "source"

#define STATE_BACKFILLING "backfilling"
#define STATE_STALE "stale"
#define STATE_RETRACKED "retracked" /* stale, and only ever seen by a subscriber */
#define STATE_UNVERIFIED "unverified"

typedef enum MeasureKind
{
	MEASURE_COUNT, /* of the rows whose argument, if any, is not null */
	MEASURE_SUM,
	MEASURE_MERGE /* min, max or sc_merge */
} MeasureKind;

/* What one merged column accumulates.  The first counts the group's rows. */
typedef struct Measure
{
	MeasureKind kind;
	Expr *argument;
	Expr *filter;
	Oid type;	   /* stored, without any domain of ours */
	Oid aggregate; /* for MEASURE_MERGE */
	char *name;	   /* to suggest for its column */
} Measure;

typedef enum ValueKind
{
	VALUE_COUNT,
	VALUE_SUM,
	VALUE_AVG,
	VALUE_MERGE,
	VALUE_EXTREME /* a min or max that is not stored, but looked up in the source */
} ValueKind;

/* How one of the query's aggregates is read */
typedef struct AggregateValue
{
	Aggref *call;
	ValueKind kind;
	int measure;
	int count; /* for a sum or an average, the measure that counts its values */
} AggregateValue;

typedef struct TrackedQuery
{
	Oid source;
	Expr *where;
	List *keys; /* expressions; if none, the table's key is a constant */
	List *measures;
	List *values;  /* an AggregateValue for each different aggregate */
	List *targets; /* the select list, and then as junk the keys that it leaves out */
	Expr *having;
	List *columns; /* the source's that are counted by, ascending; 0 is the whole row */
} TrackedQuery;

/* What a tracked count's view names */
typedef struct TrackedParts
{
	Oid state;
	Oid query;
	Oid source;
	bool inserts_only;
} TrackedParts;

typedef enum TriggerJob
{
	COUNTS_ROWS,
	WATCHES_TRUNCATION,
	LINKS_QUERY /* it marks the query view, and its arguments record settings */
} TriggerJob;

/* A trigger that names a count in its WHEN */
typedef struct CountTrigger
{
	Oid oid;
	Oid relid;
	Oid view;
	TriggerJob job;
	bool is_clone;		  /* of its partitioned table's */
	bool has_column_list; /* UPDATE OF */
	char *name;
	char firing;  /* tgenabled */
	int16 events; /* tgtype */
	Node *condition;
	List *arguments;
} CountTrigger;

/* To evaluate an expression; each includes those before it. */
typedef enum Needs
{
	NEEDS_NOTHING,
	NEEDS_TIME_ZONE,
	NEEDS_SETTINGS,
	NEEDS_OWNER
} Needs;

typedef struct CountSettings CountSettings;
typedef struct VirtualArguments VirtualArguments;

/* A tracked count, ready to count rows.  It lasts as long as its table's description. */
typedef struct Tracker
{
	CounterTable *table;
	TrackedParts parts;
	TrackedQuery query;
	CountSettings *settings; /* NULL if the query reads none */
	struct RowProgram *program;
} Tracker;

/* What is kept with the description of a count's bucket table */
typedef struct TrackedCache
{
	Tracker *tracker;	 /* NULL until it is first used */
	Oid matched_source;	 /* which the count's triggers were found to cover */
	List *former_tables; /* see reattach.c; they may have been dropped since */
	bool knows_former_tables;
} TrackedCache;

/* What a new inserts_only count takes over from the one that it replaces */
typedef struct History
{
	Oid view; /* the old one */
	int *
		columns; /* for each column of the new bucket table the old one's position, or -1 */
	bool is_whole; /* there is no -1 */
} History;

/* A relation that is about to be created */
typedef struct NewRelation
{
	Oid schema;
	char *name;
	char *qualified;
} NewRelation;

/* All that it takes to create a count */
typedef struct NewCount
{
	NewRelation view;
	NewRelation definition;
	NewRelation buckets;
	NewRelation state;
	Query *parsed;
	TrackedQuery query;
	bool inserts_only;
	bool is_unlogged; /* see replication.c */
	List *settings;	  /* to record */
} NewCount;

/* kind.c */
extern const CounterKind tracked_kind;
extern TrackedCache *tracked_cache(CounterTable *table);

/* events.c */
extern Oid count_claimed_by(Oid relid);
extern bool is_linked_up(Oid view, TrackedParts *parts);
extern void track_before_ddl(Node *statement);
extern void track_before_table_drop(Oid relid);
extern void track_after_ddl(const struct DdlCommand *command);

/* query.c */
extern Query *parse_query(char *text);
extern Query *parse_adjusted_query(char *text, void (*adjust)(SelectStmt *select));
extern TrackedQuery analyze_query(Query *query, bool inserts_only);
extern bool is_same_query(Query *one, Query *other);
extern Node *query_clauses(const TrackedQuery *query);
extern List *query_expressions(const TrackedQuery *query);
extern bool is_standard_aggregate(const Aggref *call, const char *name);
extern int position_in(List *expressions, const void *expression);
extern void refuse_query(const char *what, const char *remedy);

/* immutable.c */
extern void refuse_changed_operators(const TrackedQuery *asked,
									 const TrackedQuery *stored);
extern void refuse_mutable(const TrackedQuery *query);

/* layout.c */
extern char *type_sql(Oid type, int32 typmod, Oid collation);
extern Oid merge_aggregate_of(const Measure *measure);
extern List *choose_column_names(const TrackedQuery *query);
extern List *stored_column_names(const CounterTable *table);
extern void create_bucket_table(const char *name, const char *persistence,
								const TrackedQuery *query, List *names);

/* view.c */
extern char *counts_sql(const TrackedQuery *query, Oid table, List *names,
						const char *condition);

/* extremes.c */
extern bool looks_up_extremes(const TrackedQuery *query);
extern char *extreme_sql(const TrackedQuery *query, const Aggref *call, List *keys);
extern void require_indexes_for_extremes(const TrackedQuery *query);
extern void check_reader_of_extremes(Oid view, Oid source);

/* casts.c */
extern List *lossy_casts(const TrackedQuery *query);
extern void untype_literals(SelectStmt *select);
extern Query *reread_query(Oid view, const TrackedParts *parts);

/* parts.c */
extern NewRelation new_relation(Oid schema, char *name);
extern NewRelation named_after(const NewRelation *view, Oid schema, const char *suffix);
extern char *view_sql(const TrackedQuery *query, const TrackedParts *parts, Oid buckets,
					  List *names);
extern char *options_sql(Oid relid, const char *keyword);
extern void replace_view(Oid view, const char *select);
extern void create_view_triggers(Oid view);
extern void link_query(Oid view, Oid query, List *record);
extern void link_parts(Oid view, const TrackedParts *parts, Oid buckets, List *record);
extern Oid create_count(const NewCount *count);
extern bool may_read_source(const TrackedQuery *query, Oid role);
extern void check_source_privileges(const TrackedQuery *query, Oid owner);
extern void start_counting(Oid view);
extern void drop_triggers_of(Oid view);
extern void drop_count(Oid view);
extern void refuse_dependents_of_count(Oid view);
extern void require_read_committed(const char *procedure);

/* record.c */
extern const char *recorded_value(List *record, const char *name);
extern bool record_has_name(List *record, const char *name);
extern bool is_suspended(List *record);
extern List *record_of(Oid view, Oid query);
extern List *recorded_settings(List *record);
extern List *named_columns(const TrackedQuery *query);
extern List *with_names(List *settings, const TrackedQuery *query);
extern Query *query_by_recorded_names(Oid view, const TrackedParts *parts);
extern List *casts_of_count(Oid view, const TrackedParts *parts);
extern List *suspended_record(Oid view, const TrackedParts *parts);
extern void complete_record(Oid view);
extern void record_names_of_new_query(Oid view);
extern const char *name_with_new_meaning(const Tracker *tracker);

/* history.c */
extern History *plan_history(Oid view, const TrackedQuery *old, NewCount *count);
extern void carry_history(const History *history, Tracker *tracker);

/* switch.c */
extern Oid replacement_of(Oid view);
extern char *replacement_name(Oid view);
extern Oid view_replaced_by(Oid view);
extern void check_links(Oid view);
extern void check_switchable(Oid view, Oid replacement);
extern void lock_for_switch(Oid view, bool patient);
extern void switch_to_replacement(Oid view);

/* expire.c */
extern bool expire_group(Oid view, TupleTableSlot *row, KeyFilter *filter);

/* tenants.c */
extern void warn_of_row_security(Oid view);

/* suspend.c */
extern void refuse_type_change(Node *statement);
extern void refuse_if_suspended(Oid view, List *record);
extern void diagnose_suspension(Oid view, struct Diagnosis *diagnosis);

/* tracker.c */
extern bool read_parts(Oid view, TrackedParts *parts);
extern TrackedParts lock_source_first(Oid view, LOCKMODE lockmode);
extern TrackedParts lock_for_refill(Oid view);
extern Tracker *tracker_open(Oid view, LOCKMODE lockmode);
extern Tracker *tracker_try_open(Oid view, LOCKMODE lockmode);
extern Tracker *tracker_open_for_table(Oid view, Oid relid);
extern bool is_out_of_joint(Oid view);
extern void report_altered_parts(Oid view);
extern void require_stale(Oid view);
extern bool is_state_of(Oid view, Oid relid);
extern bool is_within_source(Oid relid, Oid source);

/* trigger_catalog.c */
extern Oid view_named_by(const char *stored_condition);
extern List *query_links(void);
extern List *count_triggers_on(Oid relid);
extern List *triggers_of_count(Oid view, Snapshot snapshot);
extern const CountTrigger *find_count_trigger(Oid view, Oid relid, TriggerJob job);

/* needs.c */
extern Needs needs_of(Node *expression);

/* settings.c */
extern List *settings_to_record(void);
extern List *default_settings_to_record(void);
extern CountSettings *resolve_settings(List *recorded);
extern bool session_has_settings(const CountSettings *settings);
extern void pin_count_settings(const CountSettings *settings);
extern int pin_count_time_zone(const CountSettings *settings);

/* count.c */
extern struct RowProgram *build_row_program(const Tracker *tracker);
extern Oid source_column_type(const Tracker *tracker, int position);
extern NullableDatum *delta_of_row(Tracker *tracker, const NullableDatum *columns);
extern bool count_row(Tracker *tracker, const NullableDatum *columns, bool removed);
extern void negate_row(const Tracker *tracker, NullableDatum *row);

/* triggers.c */
extern void refuse_trigger_call(const char *function);

/* virtual.c */
extern bool reads_virtual_column(Oid source, List *columns);
extern VirtualArguments *prepare_virtual_arguments(List *arguments, bool has_old,
												   bool has_new, MemoryContext context);
extern const NullableDatum *arguments_for_count(VirtualArguments *prepared,
												const Tracker *tracker,
												FunctionCallInfo fcinfo,
												ItemPointer old, ItemPointer new);
extern void check_virtual_columns(const Tracker *tracker, Oid top);

/* source.c */
extern void check_source(Oid source, Oid owner);
extern void check_source_table(Oid relid);
extern void check_row_security(Oid source, Oid owner);
extern List *counters_tracking(Oid relid);
extern void refuse_running_write(Oid source);
extern bool holds_no_rows(Oid relid);
extern TupleTableSlot *fetch_row_version(Relation rel, ItemPointer tid);

/* source_triggers.c */
extern const char *source_column_sql(Oid source, int attnum);
extern List *source_triggers_of(Oid view, Oid source);
extern int missing_events(const Tracker *tracker);
extern bool lacks_a_trigger(const TrackedParts *parts, List *triggers);
extern const CountTrigger *stray_trigger(const Tracker *tracker);
extern void create_source_triggers(const Tracker *tracker);
extern void watch_truncation(Oid view, Oid top);
extern void unwatch_truncation(Oid view, Oid leaf);
extern void watch_deletes(Oid view, Oid relid);
extern void watch_inserts(Oid view, const TrackedParts *parts);
extern bool is_renewing_triggers(void);
extern void renew_triggers(Oid view, const TrackedParts *parts);

/* firing.c */
extern const char *trigger_fault(const Tracker *tracker);
extern void fire_trigger_always(Oid relid, const char *name);
extern void arm_triggers(Oid view, Oid top, bool also_idle);
extern void restore_triggers(const Tracker *tracker);
extern void before_trigger_ddl(Node *statement);
extern void after_trigger_ddl(const struct DdlCommand *command);

/* guard.c */
extern Oid count_stored_in(Oid relid, TrackedParts *parts);
extern void guard_part(Oid relid);
extern void arm_guard(Oid relid);
extern void before_guard_created(CreateTrigStmt *statement);
extern void before_guard_dropped(const RangeVar *table, const char *trigger);
extern void refuse_unlogged_part(Oid relid);

/* restore.c */
extern bool session_is_restoring(void);
extern bool counts_are_being_loaded(Oid view);
extern bool restored_rows_are_counted(const Tracker *tracker, uint32 **tally);
extern void refuse_unfinished_restore(Oid view);
extern void begin_loading_counts(Oid view);
extern void restore_before_commit(void);
extern void restore_at_xact_end(void);
extern void restore_at_subxact_end(bool committed, SubTransactionId subxact,
								   SubTransactionId parent);

/* adopt.c */
extern void adopt_new_triggers(const struct DdlCommand *command);

/* replication.c */
extern bool publisher_sends_counts(const Tracker *tracker);
extern bool is_being_copied(Oid relid);
extern void make_way_for_copy(Oid relid);
extern void restart_subscriptions_to(Oid relid);
extern bool publishes_new_tables(Oid neighbour);
extern void retire_published_state(Oid state, bool query_changes);
extern void publish_part(Oid relid, bool truncate_copies);

/* health.c */
extern char *recount_sql(Oid view, const TrackedParts *parts);
extern void diagnose_count(const CounterTable *table, struct Diagnosis *diagnosis);

/* partitions.c */
extern bool triggers_cover_source(Oid view, const TrackedParts *parts);
extern void follow_unseen_partitions(const Tracker *tracker);

/* state.c */
extern void push_fresh_snapshot(void);
extern void run_as_owner(const Tracker *tracker, const char *sql);
extern bool part_is_empty(Oid relid);
extern void empty_part(Oid relid);
extern void insert_state(Oid owner, Oid table, const char *state);
extern void add_state(const Tracker *tracker, const char *state);
extern void ensure_state(Oid view, const TrackedParts *parts, const char *name);
extern bool ensure_stale(Oid view, const TrackedParts *parts);
extern void ask_for_verification(Oid view, const TrackedParts *parts);
extern bool is_unverified(const TrackedParts *parts);
extern bool is_retracked_by_publisher(const TrackedParts *parts);
extern bool state_lasts(const TrackedParts *parts);
extern const char *current_state(const TrackedParts *parts);

/* repair.c */
extern int64 repair(Oid view, const History *history);
extern int64 recount(Tracker *tracker, const History *history);
extern void count_latest_rows(Tracker *tracker, Oid relid, Oid role);
extern void refuse_for_inserts_only(Oid view, const char *verb);

/* staleness.c */
extern List *tracked_views(void);
extern void note_dropped_partition(Oid relid);
extern void note_attribute_change(Oid row_type, bool dropping);
extern bool staleness_before_commit(void);
extern void staleness_at_xact_end(void);
extern void staleness_at_subxact_end(bool committed, SubTransactionId subxact,
									 SubTransactionId parent);
extern void mark_stale(Oid view);
extern void list_as_stale(Oid view);
extern void unlist_as_stale(Oid view);
extern bool is_about_to_be_stale(Oid view);
extern void write_stale_states(void);

/* Without GROUP BY the table's key is one constant. */
static inline int
count_key_columns(const TrackedQuery *query)
{
	return Max(list_length(query->keys), 1);
}

/* Would it miss an ordinary write? */
static inline bool
is_idle(const CountTrigger *trigger)
{
	return trigger->firing == TRIGGER_DISABLED ||
		   trigger->firing == TRIGGER_FIRES_ON_REPLICA;
}

#endif /* SC_TRACK_H */
