/*
 * inserts_only.h
 *		Counting each arrival once.
 *
 * An inserts_only count cannot be recounted.  So a step that would make it miss rows, or
 * count them again, is either recognised or refused.
 */
#ifndef SC_INSERTS_ONLY_H
#define SC_INSERTS_ONLY_H

#include "track/life/life.h"

/* history.c */
extern History *plan_history(Oid view, const TrackedQuery *old, NewCount *count);
extern void carry_history(const History *history, Tracker *tracker);

/* in_transit.c */
extern void note_row_in_transit(const Tracker *tracker, Relation rel,
								TupleTableSlot *row);
extern bool has_rows_in_transit(void);
extern bool take_row_in_transit(const Tracker *tracker, Oid relid, ItemPointer tid);

/* moves.c */
extern bool is_under_default_partition(Oid relid, Oid source);
extern const void *writer_of_rows(const Tracker *tracker, FunctionCallInfo fcinfo);
extern void note_departure(const Tracker *tracker, const void *writer, Oid relid,
						   ItemPointer tid, bool may_return);
extern bool arrival_is_move(const Tracker *tracker, const void *writer, Oid relid,
							ItemPointer tid);

/* reattach.c */
extern void refuse_counted_partition(Oid view, Oid top);
extern bool has_uncounted_rows(Oid view, Oid top);
extern List *tables_counted_by(Oid view);
extern void mark_as_counted(Oid view, Oid source, List *tables);
extern void unwatch_deletes(Oid view, Oid top);
extern Tracker *tracker_of_former_table(Oid view, Oid relid);
extern Oid former_table_being_read(const Tracker *tracker);
extern void refuse_copied_row(const Tracker *tracker, Oid former);

/* unbroken.c */
extern void refuse_losing_trigger(const CountTrigger *trigger, const char *verb);
extern void note_interruption(Oid view);
extern void refuse_rows_if_interrupted(Oid view);
extern void note_changed_names(Node *statement);
extern void unbroken_before_commit(void);
extern void unbroken_at_xact_end(void);

#endif /* SC_INSERTS_ONLY_H */
