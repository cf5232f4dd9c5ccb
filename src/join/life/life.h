/*
 * life.h
 *		Creating, repairing, changing and removing a count through joins.
 */
#ifndef SC_JOIN_LIFE_H
#define SC_JOIN_LIFE_H

#include "join/build/build.h"
#include "join/keep/keep.h"

/* parts.c */
extern bool is_joined_count(Oid view);
extern List *relations_of_part(const ChainPart *part, Oid whole);
extern List *relations_of(Oid view);
extern List *sources_of(Oid view);
extern Oid create_joined_count(const NewCount *count);
extern void drop_hidden_parts(List *relids);
extern void untrack_joined_count(Oid view);

/* repair.c */
extern void fill_joined_count(Oid view);
extern int64 repair_joined_count(Oid view);
extern bool has_base_to_recount(Oid view);
extern void recount_bases(Oid view);
extern void diagnose_joined_count(const CounterTable *count,
								  struct Diagnosis *diagnosis);

/* verify.c */
extern void verify_joined_count(Oid view, ReturnSetInfo *result);
extern int64 count_differences(Oid view);

/* events.c */
extern void refuse_if_built_on(Oid view, const char *verb);
extern void join_before_ddl(Node *statement);
extern void join_after_ddl(const struct DdlCommand *command);
extern void join_after_drop(void);
extern void follow_write_to_stage(Oid stage, Oid table, bool inserting);

/* retrack.c */
extern List *record_of_joined_count(Oid view);
extern Query *reread_joined_query(Oid view);
extern List *unlink_joined_count(Oid view);
extern void relink_joined_count(Oid view, List *marked, List *record,
								const char *replacement);
extern void suspend_joined_count(Oid view);

#endif /* SC_JOIN_LIFE_H */
