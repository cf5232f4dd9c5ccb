/*
 * share.h
 *		Shared commits: transactions that only add use one row write and one commit.
 *
 * eligible.c decides whether a transaction may take part.  At its commit, lane.c
 * makes it a group's leader or one of its members, or leaves it alone.  group.c
 * has the leader give everybody's deltas to the write path.
 */
#ifndef SC_SHARE_H
#define SC_SHARE_H

#include "table/table.h"

/* What one transaction may bring to a group */
#define MAX_SHARED_DELTAS 16
#define MAX_SHARED_BYTES 992

/* A transaction's deltas, as datumSerialize writes their columns */
typedef struct Parcel
{
	int count;
	char bytes[MAX_SHARED_BYTES];
} Parcel;

typedef enum GroupRole
{
	WRITES_ALONE,
	LEADS,
	IS_MEMBER
} GroupRole;

/* group.c */
extern bool share_before_commit(bool preparing, bool *ran_user_code);
extern void share_at_xact_end(bool committed);

/* eligible.c */
extern void share_init(void);
extern bool transaction_may_share(void);
extern void eligible_at_xact_end(void);

/* client.c */
extern void never_wait_for_client(void);
extern void withhold_notices(bool withhold);
extern void release_client(void);

/* lane.c */
extern Parcel *my_parcel(void);
extern GroupRole lane_enter(Oid relid, int32 first_bucket);
extern List *lane_close_group(int *deadlock_timeout);
extern bool lane_has_members(void);
extern bool lane_await_leader(void);
extern void lane_dismiss_members(void);
extern void lane_leave(bool committed);

#endif /* SC_SHARE_H */
