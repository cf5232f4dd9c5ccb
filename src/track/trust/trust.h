/*
 * trust.h
 *		Whether a tracked count equals its query, and the recount that makes it so.
 */
#ifndef SC_TRACK_TRUST_H
#define SC_TRACK_TRUST_H

#include "track/capture/capture.h"
#include "worker/upkeep.h"

/*
 * A count that is built over hidden tracked counts, its bases; see join/.  The calls that
 * users make on any tracked count pass such a one on to these.
 */
typedef struct CompoundCounts
{
	bool (*is_needed_for)(Query *query);
	bool (*is_one)(Oid view);
	Oid (*create)(const struct NewCount *count);
	List *(*bases)(Oid view);
	void (*fill)(Oid view);
	int64 (*repair)(Oid view);
	void (*verify)(Oid view, ReturnSetInfo *result);
	void (*untrack)(Oid view);

	/* For sc_retrack.  The relations are its view, its table, its query, then hidden ones. */
	List *(*relations)(Oid view);
	List *(*sources)(Oid view);
	List *(*record)(Oid view);
	Query *(*reread)(Oid view);
	List *(*unlink)(Oid view);
	void (*relink)(Oid view, List *unlinked, List *record, const char *replacement);
	void (*drop_hidden)(List *relids);
	void (*suspend)(Oid view);

	/* A statement that is not ours is about to write the table of one of its stages. */
	void (*follow_outside_write)(Oid stage, Oid table, bool inserting);

	/* Call when a base that was stale has been recounted by itself. */
	void (*refile)(Oid view);

	/* For a count of any sort that is about to get another query */
	void (*refuse_if_built_on)(Oid view, const char *verb);
} CompoundCounts;

/* coverage.c */
extern bool triggers_cover_source(Oid view, const TrackedParts *parts);
extern void follow_unseen_partitions(const Tracker *tracker);

/* firing.c */
extern void restore_triggers(const Tracker *tracker);
extern void before_trigger_ddl(Node *statement);
extern void after_trigger_ddl(const struct DdlCommand *command);

/* guard.c */
extern void arm_guard(Oid relid);
extern void guard_part(Oid relid);
extern void before_guard_created(CreateTrigStmt *statement);
extern void before_guard_dropped(const RangeVar *table, const char *trigger);
extern void refuse_unlogged_part(Oid relid);

/* health.c */
extern bool may_be_filling(Oid view);
extern void diagnose_count(const CounterTable *table, struct Diagnosis *diagnosis);

/* leaves.c */
extern void lock_partitioning(Oid view, LOCKMODE lockmode);
extern void take_leaf_out(Oid view, Oid leaf, MemoryContext statement);
extern void before_partition_ddl(Node *statement);
extern void follow_attach(Oid view, Tracker *tracker, Oid top);
extern void follow_detach(Oid view, Oid leaf);
extern void note_dropped_partition(Oid relid);

/* lookup.c */
extern void resolve_bounds(CounterTable *table, NullableDatum *row, Snapshot snapshot);
extern bool may_renew_bounds(CounterTable *table);

/* names.c */
extern Query *query_by_recorded_names(Oid view, const TrackedParts *parts);
extern List *suspended_record(Oid view, const TrackedParts *parts);
extern const char *name_with_new_meaning(const Tracker *tracker);
extern void complete_record(Oid view);
extern void record_names_of_new_query(Oid view);
extern Query *reread_query(Oid view, const TrackedParts *parts);

/* ready.c */
extern void require_ready(const TrackedParts *parts);
extern const char *current_state(const TrackedParts *parts);
extern void refuse_old_snapshot(Oid view);
extern char *recount_sql(Oid view, const TrackedParts *parts);

/* repair.c */
extern const CompoundCounts *compound_counts;
extern int64 write_differences(Tracker *tracker,
							   bool (*is_needless)(const CounterTable *,
												   const NullableDatum *));
extern void refuse_for_history(Oid view, const char *verb);
extern int64 recount(Tracker *tracker, bool *had_state);
extern int64 restore_and_recount(Tracker *tracker, const History *history);
extern int64 repair(Oid view, const History *history);

/* row_types.c */
extern void note_attribute_change(Oid row_type, bool dropping);

/* truncate.c */
extern void follow_truncate(Tracker *tracker, Oid relid);

/* upkeep.c */
extern bool needs_recount(Oid view);
extern void recount_as_owner(Oid view);
extern const char *cause_of(Oid view, const MendFailure *failure);
extern const char *with_recount_failure(Oid view, const char *problem);

/* verify.c */
extern void raise_discreetly(MemoryContext context);

#endif /* SC_TRACK_TRUST_H */
