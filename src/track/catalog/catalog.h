/*
 * catalog.h
 *		How a tracked count is stored.
 *
 * A tracked count is made of these, all found from its view:
 *
 *	name			the view, which calls _sc_track_ready with the names below
 *	name_buckets	key, bucket, then one merged column for each Measure
 *	name_query		the user's query, as a view that PostgreSQL keeps up to date
 *	name_state		a row for each reason why the counts cannot be trusted
 *	triggers		on the source table and its partitions
 */
#ifndef SC_TRACK_CATALOG_H
#define SC_TRACK_CATALOG_H

#include "commands/trigger.h"

#include "table/kind.h"
#include "track/query/query.h"

/* Arguments of _sc_link */
#define LINK_BUCKETS "tracked"
#define LINK_STATE "state"
#define LINK_SOURCE "source"

#define STATE_BACKFILLING "backfilling"
#define STATE_STALE "stale"
#define STATE_RETRACKED "retracked" /* stale, and only ever seen by a subscriber */
#define STATE_UNVERIFIED "unverified"
#define STATE_REPARTITIONED "repartitioned" /* deleted as soon as it is inserted */

/* The names of a record's entries, besides the settings */
#define RECORDED_SCHEMA "schema"
#define RECORDED_TABLE "table"
#define RECORDED_COLUMN "column" /* one for each, in the table's order */
#define RECORDED_QUERY "query"	 /* while suspended, its text */
#define RECORDED_CAST "cast"	 /* while suspended, each of lossy_casts */

/* What a tracked count's view names */
typedef struct TrackedParts
{
	Oid state;
	Oid query;
	Oid source;
	bool inserts_only;
} TrackedParts;

/* Is the count meant to equal its query?  If not it is a history, which nothing can check. */
static inline bool
can_recount(const TrackedParts *parts)
{
	return !parts->inserts_only;
}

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

/* A state table, as one snapshot has to take it */
typedef struct State
{
	Oid view;
	Oid owner;
	const char *name;	   /* NULL if ready */
	bool is_newer;		   /* than the snapshot, which itself sees no reason */
	bool lasts;			   /* a new snapshot would find a reason too */
	bool is_unverified;	   /* in the present, whatever the snapshot */
	bool is_retracked;	   /* likewise */
	bool is_repartitioned; /* since the snapshot, and the counts have followed */
	bool we_repartitioned; /* this transaction has left the row that says so */
} State;

typedef struct CountSettings CountSettings;

/* trigger_catalog.c */
extern Oid view_named_by(const char *stored_condition);
extern List *query_links(void);
extern List *count_triggers_on(Oid relid);
extern List *triggers_under(Oid view, Oid top);
extern List *triggers_of_count(Oid view, Snapshot snapshot);
extern const CountTrigger *find_count_trigger(Oid view, Oid relid, TriggerJob job);
extern List *source_triggers_of(Oid view, Oid source);
extern void refuse_trigger_call(const char *function);
extern bool is_idle(const CountTrigger *trigger);

/* links.c */
extern bool read_parts(Oid view, TrackedParts *parts);
extern TrackedParts required_parts(Oid view);
extern TrackedParts lock_source_first(Oid view, LOCKMODE lockmode);
extern TrackedParts lock_for_refill(Oid view);
extern bool view_reads_source(Oid view);
extern bool is_state_of(Oid view, Oid relid);
extern bool is_linked_up(Oid view, TrackedParts *parts);
extern Oid count_claimed_by(Oid relid);
extern Oid count_stored_in(Oid relid, TrackedParts *parts);
extern List *counters_tracking(Oid relid);
extern List *recountable_counts_of(Oid relid);
extern List *tracked_views(void);
extern char *replacement_name(Oid view);
extern Oid view_replaced_by(Oid view);
extern Oid replacement_of(Oid view);

/* record.c */
extern List *recorded_values(List *record, const char *name);
extern const char *recorded_value(List *record, const char *name);
extern bool record_has_name(List *record, const char *name);
extern bool is_suspended(List *record);
extern List *record_of(Oid view, Oid query);
extern List *recorded_settings(List *record);
extern List *named_columns(const TrackedQuery *query);
extern List *with_names(List *settings, const TrackedQuery *query);
extern void link_view(Oid query, const char *trigger, Oid view, List *record);
extern void link_query(Oid view, Oid query, List *record);
extern void refuse_if_suspended(Oid view, List *record);

/* settings.c */
extern List *settings_to_record(void);
extern CountSettings *resolve_settings(List *recorded);
extern List *default_settings_to_record(void);
extern bool session_has_settings(const CountSettings *settings);
extern void pin_count_settings(const CountSettings *settings);
extern int pin_count_time_zone(const CountSettings *settings);

/* state.c */
extern void delete_visible_rows(Oid relid);
extern void push_fresh_snapshot(void);
extern bool part_is_empty(Oid relid);
extern void empty_part(Oid relid);
extern void insert_state(Oid table, const char *state);
extern State read_state(Oid state_table);
extern void note_repartitioning(const TrackedParts *parts);
extern void ensure_state(Oid view, const TrackedParts *parts, const char *name);
extern void ask_for_verification(Oid view, const TrackedParts *parts);
extern bool is_unverified(const TrackedParts *parts);

/* staleness.c */
extern bool is_about_to_be_stale(Oid view);
extern bool state_lasts(const TrackedParts *parts);
extern void write_stale_states(void);
extern void mark_stale(Oid view);
extern void unmark_stale(Oid view);
extern bool staleness_before_commit(void);
extern void staleness_at_xact_end(void);
extern void staleness_at_subxact_abort(SubTransactionId subxact);

#endif /* SC_TRACK_CATALOG_H */
