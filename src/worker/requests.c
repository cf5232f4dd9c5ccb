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
 * Writers also report the tables in which they leave spare rows.  An interval later the
 * worker tidies those: it compacts the keys with a spare row that nobody has written
 * since the report.  If it passes over others, it reports their table again.
 * Reports do not outlast the server, so a database's first tidying covers every table,
 * and each session that uses a counter sees to it that there has been one.
 *
 * The worker waits for a tidying, or to try mending again, only while few workers are
 * running.  Otherwise it leaves, and the next request after that time starts it.
 *
 * Locking rules: one spinlock covers all the posts.  A worker decides to leave and
 * gives up its post in one step, so a request either finds it or starts another.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/spin.h"
#include "utils/timestamp.h"

#include "support/clock.h"
#include "support/shared_memory.h"
#include "table/table.h"
#include "worker/background.h"
#include "worker/chores.h"
#include "worker/upkeep.h"

#define IDLE_USECS (WORKER_IDLE_MS * INT64CONST(1000))
#define REQUEST_USECS 200000 /* between one backend's requests */
#define LAUNCH_USECS \
	2000000 /* before a worker that has not arrived is asked for again */

#define STAY_FOR_LAPSE_USECS (3 * IDLE_USECS)

/* A sweep reads whole tables, so it is followed by a pause this many times as long. */
#define SWEEP_PAUSE_FACTOR 10

/* So is a tidying, for the time by which its looking exceeded its compacting. */
#define TIDY_PAUSE_FACTOR 50

/* A request's transaction is taken to have committed after this long. */
#define COMMIT_USECS 1000000

/* Beyond one for each possible worker; they remember what idle databases have left to do. */
#define SPARE_POSTS 256

/* One database's requests.  Times are monotonic_time's, and 0 for never. */
typedef struct Post
{
	Oid database;
	bool has_worker;
	int64 launched_at;
	int64 requested_at;

	int64 unsettled_at;
	int64 settled_at; /* when the last complete round began */

	bool has_lapse;
	TimestampTz lapse; /* by the wall clock */
	int64 next_sweep_at;

	bool was_surveyed; /* or will be, by a tidying of all tables */
	int64 untidy_at;   /* the last report; 0 while no table is untidy */
	LeafSet untidy;
	LeafSet tidied_early; /* reported just before the last tidying, so due once more */
	TransactionId idle_before;
	int64 tidy_interval; /* the last writer's */
	int64 next_tidy_at;

	int64 unsound_at;
	int64 mended_at;
	int64 mend_again_at;
} Post;

typedef struct Posts
{
	slock_t mutex;
	int workers;
	Post posts[FLEXIBLE_ARRAY_MEMBER];
} Posts;

/* What a transaction has to ask for */
typedef struct Request
{
	bool settle;
	bool sweep;
	bool mend;
	bool survey;
	const LeafSet *untidy; /* NULL if no table is */
} Request;

static int compact_interval;
static bool auto_repair;
static bool mend_after_commit;
static Posts *shared;

/* In the worker: its post, and the chores that go back there unless it finishes them */
static Post *my_post;
static Chores in_hand;

void
upkeep_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.compact_interval",
		"Sets how long a key's spare rows are idle before they are compacted.",
		"Zero leaves compaction to sc_compact().", &compact_interval, 5, 0,
		PG_INT32_MAX, PGC_SUSET, GUC_UNIT_S | SETTING_FLAGS, NULL, NULL, NULL);
	DefineCustomBoolVariable("sharded_counter.auto_repair",
							 "Has stale tracked counts recounted in the background.",
							 NULL, &auto_repair, true, PGC_SUSET, SETTING_FLAGS, NULL,
							 NULL, NULL);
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
	((Posts *) memory)->workers = 0;
	SpinLockInit(&((Posts *) memory)->mutex);
}

static bool
attach_posts(void)
{
	static SharedMemory memory = {"sharded_counter upkeep posts", set_up_posts};

	shared =
		attach_shared_memory(&memory, sizeof(Posts) + count_posts() * sizeof(Post));
	return shared != NULL;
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
				 (idlest == NULL || post->requested_at < idlest->requested_at))
			idlest = post;

	Assert(idlest != NULL); /* there are more posts than workers */
	*idlest = (Post){.database = database};
	return idlest;
}

static inline TimestampTz
lapse_time(const Post *post)
{
	return post->has_lapse ? post->lapse : DT_NOEND;
}

/* Fills in which chores are due, and returns whether any is. */
static bool
find_chores(const Post *post, int64 now, TimestampTz wall_time, Chores *chores)
{
	chores->settle = post->unsettled_at != 0 &&
					 (now < post->unsettled_at + IDLE_USECS ||
					  post->settled_at < post->unsettled_at + IDLE_USECS / 2);
	chores->sweep = lapse_time(post) <= wall_time && now >= post->next_sweep_at;
	chores->tidy = post->untidy_at != 0 && now >= post->next_tidy_at;
	chores->mend = (post->unsound_at != 0 &&
					post->mended_at < post->unsound_at + 2 * COMMIT_USECS) ||
				   (post->mend_again_at != 0 && now >= post->mend_again_at);
	return chores->settle || chores->sweep || chores->tidy || chores->mend;
}

/* Should a worker be there for a chore that is not due yet? */
static bool
is_worth_waiting(const Post *post, int64 now, TimestampTz wall_time)
{
	int other_workers = shared->workers - (post->has_worker ? 1 : 0);

	if (lapse_time(post) <= wall_time + STAY_FOR_LAPSE_USECS)
		return true;
	return other_workers < Max(max_worker_processes / 4, 1) &&
		   ((post->untidy_at != 0 && post->next_tidy_at <= now + MAX_WAIT_USECS) ||
			(post->mend_again_at != 0 && post->mend_again_at <= now + MAX_WAIT_USECS));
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

/* Nor can a table that the last report did not have. */
static bool
may_report_untidy(const LeafSet *leaves, int64 now)
{
	static int64 asked_at;
	static LeafSet reported;

	if (my_post != NULL || may_ask(&asked_at, now))
	{
		reported = *leaves;
		return true;
	}
	return leaf_set_add_all(&reported, leaves);
}

/* Nothing is known of a database's older rows until it has been swept. */
static void
post_lapse(Post *post, TimestampTz lapse)
{
	post->lapse = post->has_lapse ? Min(post->lapse, lapse) : DT_NOBEGIN;
	post->has_lapse = true;
}

/* Leaves that have spare rows.  The caller holds the lock. */
static void
post_untidy(Post *post, const LeafSet *leaves, TransactionId next_xid, int64 now)
{
	if (!in_hand.tidy)
		post->tidy_interval = compact_interval * INT64CONST(1000000);
	if (post->untidy_at == 0)
	{
		post->idle_before = next_xid;
		post->next_tidy_at = Max(post->next_tidy_at, now + post->tidy_interval);
	}
	post->untidy_at = now;
	(void) leaf_set_add_all(&post->untidy, leaves);
}

static void
post_survey(Post *post, TransactionId next_xid, int64 now)
{
	LeafSet all;

	memset(&all, 0xFF, sizeof(all));
	post_untidy(post, &all, next_xid, now);
	post->was_surveyed = true;
}

/* Enters a request at this database's post, and starts a worker if one is wanted. */
static void
make_request(const Request *request, int64 now)
{
	TransactionId next_xid;
	TimestampTz wall_time;
	Chores chores;
	bool launch;
	Post *post;

	if (!IsUnderPostmaster || RecoveryInProgress() || !attach_posts())
		return;
	next_xid = request->untidy != NULL || request->survey ? ReadNextTransactionId()
														  : InvalidTransactionId;
	wall_time = GetCurrentTimestamp();

	SpinLockAcquire(&shared->mutex);
	post = post_of(MyDatabaseId);
	post->requested_at = now;
	if (request->settle)
		post->unsettled_at = now;
	if (request->sweep)
		post_lapse(post, earliest_lapse());
	if (request->survey && !post->was_surveyed)
		post_survey(post, next_xid, now);
	if (request->untidy != NULL)
		post_untidy(post, request->untidy, next_xid, now);
	if (request->mend)
		post->unsound_at = now;
	launch = !post->has_worker &&
			 (post->launched_at == 0 || now >= post->launched_at + LAUNCH_USECS) &&
			 (find_chores(post, now, wall_time, &chores) ||
			  is_worth_waiting(post, now, wall_time));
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

/* Asks for whatever upkeep the transaction has found or left to do. */
void
upkeep_before_commit(void)
{
	static int64 asked_to_settle;
	static bool asked_for_survey;
	TimestampTz lapse = earliest_lapse();
	Request request = {.settle = any_key_unsettled() && my_post == NULL,
					   .mend = mend_after_commit,
					   .survey = !asked_for_survey && compact_interval > 0 &&
								 my_post == NULL && any_table_described(),
					   .untidy = compact_interval > 0 || in_hand.tidy
									 ? leaves_with_spare_rows()
									 : NULL};
	int64 now;

	if (likely(!request.settle && !request.mend && !request.survey &&
			   request.untidy == NULL && lapse == DT_NOEND))
		return;
	now = monotonic_time();
	mend_after_commit = false;
	asked_for_survey |= request.survey;
	request.settle = request.settle && may_ask(&asked_to_settle, now);
	request.sweep = may_report(lapse, now);
	if (request.untidy != NULL && !may_report_untidy(request.untidy, now))
		request.untidy = NULL;
	if (request.settle || request.sweep || request.mend || request.survey ||
		request.untidy != NULL)
		make_request(&request, now);
}

/*
 * Some counter may need mending.  We ask at once, since the caller may be about to raise
 * an error, and again at commit, since the worker may not see the need until then.
 */
void
request_mending(void)
{
	static int64 asked_at;
	int64 now = monotonic_time();

	if (!auto_repair || my_post != NULL)
		return;
	mend_after_commit = true;
	if (may_ask(&asked_at, now))
		make_request(&(Request){.mend = true}, now);
}

/* The caller holds the lock. */
static void
put_tidying_back(const LeafSet *leaves)
{
	(void) leaf_set_add_all(&my_post->untidy, leaves);
	my_post->untidy_at = Max(my_post->untidy_at, 1);
}

/* The caller holds the lock. */
static void
vacate_post(void)
{
	Assert(my_post->has_worker && shared->workers > 0);
	if (in_hand.sweep)
		my_post->lapse = DT_NOBEGIN;
	if (in_hand.tidy)
		put_tidying_back(&in_hand.leaves);
	my_post->has_worker = false;
	my_post->launched_at = 0;
	my_post = NULL;
	shared->workers--;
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
	{
		my_post = post;
		shared->workers++;
	}
	post->has_worker = true;
	SpinLockRelease(&shared->mutex);
	return my_post != NULL;
}

/* The caller holds the lock. */
static void
take_tidying(TransactionId next_xid, int64 now)
{
	in_hand.leaves = my_post->untidy;
	(void) leaf_set_add_all(&in_hand.leaves, &my_post->tidied_early);
	in_hand.idle_before = my_post->idle_before;
	my_post->idle_before = next_xid;
	my_post->next_tidy_at = now + my_post->tidy_interval;

	/* The rows of a recent report may not be there to see yet. */
	if (now >= my_post->untidy_at + COMMIT_USECS)
		my_post->untidy_at = 0;
	my_post->tidied_early = my_post->untidy_at != 0 ? my_post->untidy : (LeafSet){0};
	my_post->untidy = (LeafSet){0};
}

/* There may be none yet.  If this is false, the post is no longer this worker's. */
bool
upkeep_take_chores(Chores *chores)
{
	TransactionId next_xid = ReadNextTransactionId();
	int64 now = monotonic_time();
	TimestampTz wall_time = GetCurrentTimestamp();
	bool is_needed;

	SpinLockAcquire(&shared->mutex);
	is_needed = find_chores(my_post, now, wall_time, &in_hand) ||
				is_worth_waiting(my_post, now, wall_time);
	if (in_hand.sweep)
		my_post->lapse = DT_NOEND;
	if (in_hand.tidy)
		take_tidying(next_xid, now);
	if (!is_needed)
		vacate_post();
	SpinLockRelease(&shared->mutex);
	*chores = in_hand;
	return is_needed;
}

void
upkeep_note_settled(int64 began)
{
	SpinLockAcquire(&shared->mutex);
	my_post->settled_at = began;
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
	in_hand.sweep = false;
	SpinLockRelease(&shared->mutex);
}

/* The set is NULL if every table was finished. */
void
upkeep_note_tidied(int64 usecs_wasted, const LeafSet *unfinished)
{
	int64 rested_at = monotonic_time() + TIDY_PAUSE_FACTOR * usecs_wasted;

	SpinLockAcquire(&shared->mutex);
	my_post->next_tidy_at = Max(my_post->next_tidy_at, rested_at);
	if (unfinished != NULL)
		put_tidying_back(unfinished);
	in_hand.tidy = false;
	SpinLockRelease(&shared->mutex);
}

/* The second time is 0 if nothing is left to mend. */
void
upkeep_note_mended(int64 began, int64 retry_at)
{
	SpinLockAcquire(&shared->mutex);
	my_post->mended_at = began;
	my_post->mend_again_at = retry_at;
	SpinLockRelease(&shared->mutex);
}
