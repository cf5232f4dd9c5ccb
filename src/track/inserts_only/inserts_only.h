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

/* backfill.c */
extern int64 fill_once(Tracker *tracker, const History *history);

/* history.c */
extern const History *plan_history(Oid view, const char *query, NewCount *count);
extern void copy_history(const History *history, Tracker *tracker);

/* in_transit.c */
extern void note_row_in_transit(const Tracker *tracker, Relation rel,
								TupleTableSlot *row);
extern bool has_rows_in_transit(void);
extern bool take_row_in_transit(const Tracker *tracker, Oid relid, ItemPointer tid);

/* kind.c */
extern const TrackedKind inserts_only_kind;

/* moves.c */
extern RowScreen *screen_moves(Oid view, Tracker *tracker, FunctionCallInfo fcinfo,
							   bool deleting);
extern void count_attached_rows(Oid view, Tracker *tracker, Oid top);

/* reattach.c */
extern void refuse_counted_partition(Oid view, Oid top);
extern bool has_uncounted_rows(Oid view, Oid top);
extern List *tables_counted_by(Oid view);
extern void mark_as_counted(Oid view, Oid leaf);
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
extern void check_adopted_names(Oid view);

#endif /* SC_INSERTS_ONLY_H */
