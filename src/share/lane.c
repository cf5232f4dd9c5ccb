/*
 * lane.c
 *		Forming groups of committing transactions, in shared memory.
 *
 * Those that commit to one leaf table, as one node, meet in its lane; SERIALIZABLE
 * ones have a lane of their own.  While few commit at once, each writes alone, since
 * a group would gain less than its waiting costs.  A crowded lane has one commit in
 * flight.  The next to come opens a group and leads it, and later ones join that as
 * members.  When the commit in flight ends, the leader closes its group and takes
 * that place.  (A second in flight would only queue behind the first one's flush.)
 *
 * The invariant: a member sleeps until its leader gives it an outcome, and a
 * leader gives every member exactly one before its own transaction is over.
 * "Committed" is given only after the leader's commit is flushed and visible.  A
 * leader that dies aborts first, or else takes the server down with it.
 *
 * No stuck process may hold up another group, and each session's patience is its
 * own.  So a commit in flight loses its place once anybody in the open group has run
 * out of patience, and a leader that is as late in taking it gets no more members.
 *
 * A member sleeps on its semaphore, as in ProcArrayGroupClearXid, which is much
 * cheaper to wake than a latch.  That wait has no time limit, ignores cancels and
 * is hidden from the deadlock detector; group.c sees to it that it is short.
 *
 * Locking rules: a lane's spinlock covers the lane, and the member list of its
 * open group.  A closed group's list is its leader's alone.  A parcel belongs to
 * its backend, but from joining until its outcome only the leader reads it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "storage/spin.h"

#include "share/share.h"
#include "support/clock.h"
#include "support/shared_memory.h"
#include "table/table.h"

#define NUM_LANES 1024

/* A lane is crowded when more than this many are committing, and for a while after. */
#define CROWD 8
#define PATIENCES_OF_CROWDING 10

#define NOBODY (-1)

typedef enum Outcome
{
	AWAITED,
	COMMITTED,
	DISMISSED
} Outcome;

/* One for each backend, numbered as the PGPROCs are.  Times are in microseconds. */
typedef struct Seat
{
	int first_member; /* of the group that it leads */
	int next_member;  /* of the group that it is in */
	int deadlock_timeout;
	volatile Outcome outcome;
	Parcel parcel;
} Seat;

typedef struct Lane
{
	slock_t mutex;
	int committing; /* while there are any, the lane keeps its table */
	Oid database;
	Oid relid;
	int32 first_bucket;
	bool serializable;
	int leader; /* of the open group */
	int64 last_crowded;
	int in_flight;
	int64 flight_began;
	int64 leader_due; /* when the open group's leader is to take that place */
} Lane;

typedef struct Lanes
{
	union
	{
		Lane lane;
		char padding[PG_CACHE_LINE_SIZE];
	} lanes[NUM_LANES];
	Seat seats[FLEXIBLE_ARRAY_MEMBER];
} Lanes;

static Lanes *shared;
static Lane *my_lane; /* NULL unless this transaction is counted in one */
static volatile sig_atomic_t has_group;

static inline int
my_seat(void)
{
	return (int) (MyProc - ProcGlobal->allProcs);
}

/* A hundredth of deadlock_timeout, which is the server's idea of a long wait */
static inline int64
patience(void)
{
	return (int64) DeadlockTimeout * 10;
}

static void
set_up_lanes(void *memory)
{
	for (int i = 0; i < NUM_LANES; i++)
	{
		Lane *lane = &((Lanes *) memory)->lanes[i].lane;

		*lane = (Lane){.leader = NOBODY, .in_flight = NOBODY};
		SpinLockInit(&lane->mutex);
	}
}

/* To be filled before lane_enter.  NULL if the shared memory cannot be had. */
Parcel *
my_parcel(void)
{
	static SharedMemory memory = {"sharded_counter lanes", set_up_lanes};

	if (unlikely(shared == NULL))
		shared =
			attach_shared_memory(&memory, sizeof(Lanes) + MaxBackends * sizeof(Seat));
	Assert(my_seat() < MaxBackends);
	return shared != NULL ? &shared->seats[my_seat()].parcel : NULL;
}

static void
take_flight(Lane *lane, int64 now)
{
	lane->leader = NOBODY;
	lane->in_flight = my_seat();
	lane->flight_began = now;
}

/* Sets *hurried to a leader that has to be woken, because it is now due sooner. */
static GroupRole
choose_role(Lane *lane, int64 now, int *hurried)
{
	Seat *seat = &shared->seats[my_seat()];

	if (lane->committing > CROWD)
		lane->last_crowded = now;
	if (lane->last_crowded == 0 ||
		now > lane->last_crowded + PATIENCES_OF_CROWDING * patience())
		return WRITES_ALONE;

	if (lane->leader != NOBODY && now < lane->leader_due + patience())
	{
		seat->outcome = AWAITED;
		seat->deadlock_timeout = DeadlockTimeout;
		seat->next_member = shared->seats[lane->leader].first_member;
		shared->seats[lane->leader].first_member = my_seat();
		if (lane->leader_due > now + patience())
		{
			lane->leader_due = now + patience();
			*hurried = lane->leader;
		}
		return IS_MEMBER;
	}

	/* Any leader has missed its turn, so its group takes nobody else. */
	if (lane->in_flight == NOBODY || now >= lane->flight_began + patience())
	{
		take_flight(lane, now);
		return WRITES_ALONE;
	}

	seat->first_member = NOBODY;
	lane->leader = my_seat();
	lane->leader_due = Min(lane->flight_began, now) + patience();
	has_group = true;
	return LEADS;
}

static void
wake(int seat)
{
	if (seat != NOBODY)
		SetLatch(&ProcGlobal->allProcs[seat].procLatch);
}

/* A member must go straight on to lane_await_leader, with interrupts held. */
GroupRole
lane_enter(Oid relid, int32 first_bucket)
{
	bool serializable = IsolationIsSerializable();
	/* Tables that were made at about the same time never meet in one lane. */
	uint32 offset =
		murmurhash32(MyDatabaseId + first_bucket) + serializable * NUM_LANES / 2;
	Lane *lane = &shared->lanes[(relid + offset) % NUM_LANES].lane;
	int64 now = monotonic_time();
	GroupRole role = WRITES_ALONE;
	int hurried = NOBODY;
	bool is_ours;

	Assert(my_lane == NULL && !has_group);
	SpinLockAcquire(&lane->mutex);
	is_ours = lane->database == MyDatabaseId && lane->relid == relid &&
			  lane->first_bucket == first_bucket && lane->serializable == serializable;
	if (!is_ours && lane->committing == 0)
	{
		lane->database = MyDatabaseId;
		lane->relid = relid;
		lane->first_bucket = first_bucket;
		lane->serializable = serializable;
		lane->last_crowded = 0;
		is_ours = true;
	}
	if (is_ours)
	{
		my_lane = lane;
		lane->committing++;
		role = choose_role(lane, now, &hurried);
	}
	SpinLockRelease(&lane->mutex);
	wake(hurried);
	return role;
}

/*
 * Waits for the place in flight, closes the group, and returns the members' Parcels.
 * Also gives the shortest deadlock_timeout in the group.
 */
List *
lane_close_group(int *deadlock_timeout)
{
	List *parcels = NIL;

	for (;;)
	{
		int64 now = monotonic_time();
		int64 wait_until = 0;

		/* A leader that was given up on has nobody to wake it, and goes at once. */
		SpinLockAcquire(&my_lane->mutex);
		if (my_lane->leader == my_seat())
		{
			if (my_lane->in_flight == NOBODY || now >= my_lane->leader_due)
				take_flight(my_lane, now);
			else
				wait_until = my_lane->leader_due;
		}
		SpinLockRelease(&my_lane->mutex);
		if (wait_until == 0)
			break;

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 (long) ((wait_until - now) / 1000 + 1), PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}

	*deadlock_timeout = DeadlockTimeout;
	for (int member = shared->seats[my_seat()].first_member; member != NOBODY;
		 member = shared->seats[member].next_member)
	{
		parcels = lappend(parcels, &shared->seats[member].parcel);
		*deadlock_timeout =
			Min(*deadlock_timeout, shared->seats[member].deadlock_timeout);
	}
	return parcels;
}

/* True if the leader has committed our parcel; false if nobody has, or will. */
bool
lane_await_leader(void)
{
	const Seat *seat = &shared->seats[my_seat()];
	int other_wakeups = -1;

	/* The leader posts exactly once, so take at least one, and give the others back. */
	pgstat_report_wait_start(PG_WAIT_EXTENSION);
	do
	{
		PGSemaphoreLock(MyProc->sem);
		other_wakeups++;
	} while (seat->outcome == AWAITED);
	pgstat_report_wait_end();
	while (other_wakeups-- > 0)
		PGSemaphoreUnlock(MyProc->sem);

	pg_read_barrier();
	return seat->outcome == COMMITTED;
}

/* The group is closed. */
static void
release_members(Outcome outcome)
{
	int member = shared->seats[my_seat()].first_member;

	has_group = false;
	while (member != NOBODY)
	{
		Seat *seat = &shared->seats[member];
		PGPROC *proc = &ProcGlobal->allProcs[member];

		/* Once it has its outcome, the member may join another group. */
		member = seat->next_member;
		pg_memory_barrier();
		seat->outcome = outcome;
		PGSemaphoreUnlock(proc->sem);
	}
}

/*
 * For a leader that has closed its group, and will commit nothing for it.  A signal
 * handler may call this, so long as it interrupts no other function of this file.
 */
void
lane_dismiss_members(void)
{
	if (has_group)
		release_members(DISMISSED);
}

bool
lane_has_members(void)
{
	return has_group;
}

/* When the transaction has ended.  Cannot fail. */
void
lane_leave(bool committed)
{
	int next_leader = NOBODY;
	int64 now;

	if (my_lane == NULL)
		return;
	now = monotonic_time();

	SpinLockAcquire(&my_lane->mutex);
	my_lane->committing--;
	if (my_lane->leader == my_seat())
	{
		Assert(!committed);
		my_lane->leader = NOBODY;
	}
	if (my_lane->in_flight == my_seat())
	{
		my_lane->in_flight = NOBODY;
		my_lane->leader_due = Min(my_lane->leader_due, now);
		next_leader = my_lane->leader;
	}
	SpinLockRelease(&my_lane->mutex);
	my_lane = NULL;

	wake(next_leader);
	if (has_group)
		release_members(committed ? COMMITTED : DISMISSED);
}
