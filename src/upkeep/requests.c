/*
 * requests.c
 *		Asking for the upkeep worker, and starting it.
 *
 * A request is only a time.  The worker settles keys every second until the last
 * request is WORKER_IDLE_MS old, so a backend need not repeat one for each commit,
 * and may make it just before its commit.  If one long round takes up that time,
 * another follows.  A request that is lost, to a restart or for want of a worker,
 * is made again by the next query that meets unsettled keys.
 *
 * Rows that lapse are swept at the earliest time that anybody has reported, a sweep
 * included.  If that is far off the worker leaves, and a later report starts it again.
 *
 * Locking rules: one spinlock covers all the posts.  A worker decides to leave and
 * gives up its post in one step, so a request either finds it or starts another.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/spin.h"
#include "utils/timestamp.h"

#include "admin/admin.h"
#include "admin/background.h"
#include "clock.h"
#include "upkeep/upkeep.h"
#include "write/changes.h"

#define IDLE_USECS (WORKER_IDLE_MS * INT64CONST(1000))
#define REQUEST_USECS 200000 /* between one backend's requests */
#define LAUNCH_USECS \
	2000000 /* before a worker that has not arrived is asked for again */

#define STAY_FOR_LAPSE_USECS (3 * IDLE_USECS)

/* A sweep reads whole tables, so it is followed by a pause this many times as long. */
#define SWEEP_PAUSE_FACTOR 10

/* Beyond one for each possible worker; they remember when idle databases were compacted. */
#define SPARE_POSTS 256

/* One database's requests.  Times are monotonic_time's, and 0 for never. */
typedef struct Post
{
	Oid database;
	bool has_worker;
	int64 launched_at;
	int64 unsettled_at;
	int64 settled_at;		/* when the last complete round began */
	int64 written_at;		/* with compact_interval set */
	int64 compact_interval; /* that writer's */
	int64 compacted_at;
	TimestampTz lapse; /* by the wall clock */
	int64 lapse_reported_at;
	int64 next_sweep_at;
} Post;

typedef struct Posts
{
	slock_t mutex;
	Post posts[FLEXIBLE_ARRAY_MEMBER];
} Posts;

static int compact_interval;
static Posts *shared;
static Post *my_post; /* in the worker */
static bool is_sweeping;

void
upkeep_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.compact_interval",
		"Sets the time between compactions of a database's counters.",
		"Zero leaves compaction to sc_compact().", &compact_interval, 0, 0,
		PG_INT32_MAX, PGC_SUSET, GUC_UNIT_S | SETTING_FLAGS, NULL, NULL, NULL);
}

static int
count_posts(void)
{
	return max_worker_processes + SPARE_POSTS;
}

static void
set_up_posts(void *memory)
{
	memset(((Posts *) memory)->posts, 0, count_posts() * sizeof(Post));
	SpinLockInit(&((Posts *) memory)->mutex);
}

static bool
attach_posts(void)
{
	static SharedMemory memory = {"sharded_counter upkeep 2", set_up_posts};

	shared =
		attach_shared_memory(&memory, sizeof(Posts) + count_posts() * sizeof(Post));
	return shared != NULL;
}

static inline int64
last_request(const Post *post)
{
	return Max(post->lapse_reported_at, Max(post->unsettled_at, post->written_at));
}

/* Takes over the longest idle post if need be.  The caller holds the lock. */
static Post *
post_of(Oid database)
{
	Post *idlest = NULL;

	for (Post *post = shared->posts; post < shared->posts + count_posts(); post++)
		if (post->database == database)
			return post;
		else if (!post->has_worker &&
				 (idlest == NULL || last_request(post) < last_request(idlest)))
			idlest = post;

	Assert(idlest != NULL); /* there are more posts than workers */
	*idlest = (Post){.database = database};
	return idlest;
}

static Chore
chore_at(const Post *post, int64 now, TimestampTz wall_time)
{
	TimestampTz lapses_at = post->lapse_reported_at != 0 ? post->lapse : DT_NOEND;

	/* A write may have gone unreported for this long. */
	bool was_written =
		post->written_at != 0 && post->written_at + REQUEST_USECS >= post->compacted_at;
	int64 due =
		post->compacted_at != 0 ? post->compacted_at + post->compact_interval : 0;

	if (was_written && now >= due)
		return CHORE_COMPACT;
	if (lapses_at <= wall_time && now >= post->next_sweep_at)
		return CHORE_SWEEP;
	if (post->unsettled_at != 0 &&
		(now < post->unsettled_at + IDLE_USECS ||
		 post->settled_at < post->unsettled_at + IDLE_USECS / 2))
		return CHORE_SETTLE;
	if ((was_written && now + IDLE_USECS >= due) ||
		lapses_at <= wall_time + STAY_FOR_LAPSE_USECS)
		return CHORE_WAIT;
	return CHORE_LEAVE;
}

/* Has this backend been quiet for long enough?  If so it now asks. */
static bool
may_ask(int64 *asked_at, int64 now)
{
	if (*asked_at != 0 && now < *asked_at + REQUEST_USECS)
		return false;
	*asked_at = now;
	return true;
}

/* A lapse that is sooner than the last one reported cannot wait. */
static bool
may_report(TimestampTz lapse, int64 now)
{
	static int64 asked_at;
	static TimestampTz reported;

	if (lapse < reported || my_post != NULL)
		asked_at = 0;
	if (lapse == DT_NOEND || !may_ask(&asked_at, now))
		return false;
	reported = lapse;
	return true;
}

/* Nothing is known of a database's older rows until it has been swept. */
static void
post_lapse(Post *post, TimestampTz lapse, int64 now)
{
	post->lapse = post->lapse_reported_at != 0 ? Min(post->lapse, lapse) : DT_NOBEGIN;
	post->lapse_reported_at = now;
}

void
upkeep_before_commit(void)
{
	static int64 asked_to_settle;
	static int64 asked_to_compact;
	bool settle = any_key_unsettled() && my_post == NULL;
	bool compact = compact_interval > 0 && any_counter_changed() && my_post == NULL;
	TimestampTz lapse = earliest_lapse();
	bool sweep;
	bool launch;
	Post *post;
	TimestampTz wall_time;
	int64 now;

	if (likely(!settle && !compact && lapse == DT_NOEND))
		return;
	now = monotonic_time();
	settle = settle && may_ask(&asked_to_settle, now);
	compact = compact && may_ask(&asked_to_compact, now);
	sweep = may_report(lapse, now);
	if ((!settle && !compact && !sweep) || !IsUnderPostmaster || RecoveryInProgress() ||
		!attach_posts())
		return;

	wall_time = GetCurrentTimestamp();
	SpinLockAcquire(&shared->mutex);
	post = post_of(MyDatabaseId);
	if (settle)
		post->unsettled_at = now;
	if (compact)
	{
		post->written_at = now;
		post->compact_interval = compact_interval * INT64CONST(1000000);
	}
	if (sweep)
		post_lapse(post, lapse, now);
	launch = !post->has_worker && chore_at(post, now, wall_time) != CHORE_LEAVE &&
			 (post->launched_at == 0 || now >= post->launched_at + LAUNCH_USECS);
	if (launch)
		post->launched_at = now;
	SpinLockRelease(&shared->mutex);

	if (launch)
	{
		BackgroundWorker worker =
			describe_worker("sharded_counter upkeep", "sc_upkeep_worker",
							ObjectIdGetDatum(MyDatabaseId));

		(void) RegisterDynamicBackgroundWorker(&worker, NULL);
	}
}

/* The caller holds the lock. */
static void
vacate_post(void)
{
	if (is_sweeping)
		my_post->lapse = DT_NOBEGIN;
	my_post->has_worker = false;
	my_post->launched_at = 0;
	my_post = NULL;
}

static void
at_worker_exit(int code, Datum argument)
{
	SpinLockAcquire(&shared->mutex);
	if (my_post != NULL)
		vacate_post();
	SpinLockRelease(&shared->mutex);
}

/* False if the database has a worker already */
bool
upkeep_take_post(Oid database)
{
	Post *post;

	if (!attach_posts())
		return false;
	before_shmem_exit(at_worker_exit, 0);

	SpinLockAcquire(&shared->mutex);
	post = post_of(database);
	if (!post->has_worker)
		my_post = post;
	post->has_worker = true;
	SpinLockRelease(&shared->mutex);
	return my_post != NULL;
}

/* After CHORE_LEAVE the post is no longer this worker's. */
Chore
upkeep_next_chore(void)
{
	int64 now = monotonic_time();
	TimestampTz wall_time = GetCurrentTimestamp();
	Chore chore;

	SpinLockAcquire(&shared->mutex);
	if ((chore = chore_at(my_post, now, wall_time)) == CHORE_LEAVE)
		vacate_post();
	else if (chore == CHORE_SWEEP)
	{
		my_post->lapse = DT_NOEND;
		is_sweeping = true;
	}
	SpinLockRelease(&shared->mutex);
	return chore;
}

/* Compacting settles keys too. */
void
upkeep_note_done(Chore chore, int64 began)
{
	SpinLockAcquire(&shared->mutex);
	my_post->settled_at = began;
	if (chore == CHORE_COMPACT)
		my_post->compacted_at = began;
	SpinLockRelease(&shared->mutex);
}

void
upkeep_note_sweep(int64 began, bool finished)
{
	int64 now = monotonic_time();

	SpinLockAcquire(&shared->mutex);
	my_post->next_sweep_at = now + SWEEP_PAUSE_FACTOR * (now - began);
	if (!finished)
		my_post->lapse = DT_NOBEGIN;
	is_sweeping = false;
	SpinLockRelease(&shared->mutex);
}
