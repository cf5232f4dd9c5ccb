/*
 * take.c
 *		Taking units: from the purse, from one free row, or by gathering.
 *
 * Locking rules:
 *
 * A take claims rows without waiting (see claim.c), and writes only once it
 * has claimed enough.  It never locks a row otherwise, so a take that fails
 * leaves nothing locked and needs no transaction ID.
 *
 * If the committed rows hold enough but the free ones do not, it queues on
 * the key's lock.  Only the head of that queue waits for a row, or keeps
 * claims while it waits.  The row's holder has finished its own take, so
 * transactions that take once cannot deadlock.
 *
 * Snapshot rules: at READ COMMITTED the latest committed rows decide.  At the
 * higher levels we change only rows that the transaction's snapshot sees, and
 * answer false only if that snapshot and the latest agree.
 *
 * Updating one row again and again in a transaction would take quadratic time,
 * since none of its versions can be pruned.  So the second take from a row
 * empties it into the purse.  Others still see the units in the row, and wait
 * for them there.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "read/read.h"
#include "remove/remove.h"
#include "stock/stock.h"

/* How many buckets an item had at this backend's last survey.  Only a guess. */
typedef struct Width
{
	uint32 hash;
	int buckets;
} Width;

static Width widths[256];

typedef struct Take
{
	const StockItem *item;
	int64 amount;
	int64 lacking; /* the amount less the purse */
	Snapshot reader;

	/* The present attempt */
	Survey survey;
	BucketWrite *claimed;
	int nclaimed;
	int64 units_claimed;
	bool blocked; /* if so, by this holder of this bucket */
	int32 busy_bucket;
	TransactionId holder;

	/* Set from the first attempt that fails */
	bool queued;
	Claim key_lock;
	List *reserved; /* Claims, kept from one attempt to the next */
} Take;

/* The same all through a transaction, so that it comes back to the row it holds. */
static int
clock_slot(int width)
{
	return (int) ((uint64) GetCurrentTransactionStartTimestamp() % width);
}

static int32
likely_bucket(const StockItem *item)
{
	const Width *width = &widths[item->hash % lengthof(widths)];

	return first_own_bucket() +
		   clock_slot(width->hash == item->hash ? Max(width->buckets, 1) : 1);
}

static void
remember_width(const StockItem *item, const Survey *survey)
{
	int buckets = 1;

	for (int i = 0; i < survey->count; i++)
		if (survey->shares[i].units > 0)
			buckets = survey->shares[i].bucket % BUCKETS_PER_NODE + 1;
	widths[item->hash % lengthof(widths)] = (Width){item->hash, buckets};
}

static bool
reduce_row(const StockItem *item, BucketWrite *write, int64 amount)
{
	Assert(units_of(write->row) >= amount);
	set_units(write->row, units_of(write->row) - amount);
	upsert_buckets(item->table, write, 1);
	CommandCounterIncrement();
	return !write->missed;
}

/* The common case: one probe and one UPDATE. */
static bool
take_from_likely_row(const Take *take)
{
	BucketWrite write;
	Probe probe;
	bool claimed;

	probe_begin(&probe, take->item->table, take->reader);
	claimed = claim_bucket(take->item, &probe, likely_bucket(take->item), &write);
	probe_end(&probe);
	if (!claimed)
		return false;
	if (units_of(write.row) >= take->amount &&
		!TransactionIdIsCurrentTransactionId(write.claim.xmin))
		return reduce_row(take->item, &write, take->amount);
	claim_release(&write.claim);
	return false;
}

/* False would be untrue, since the units exist. */
static void
refuse_units_of_other_nodes(const StockItem *item)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cannot take stock that other nodes hold"),
		errdetail("This node holds too few of the units in counter \"%s\" where %s.",
				  get_rel_name(item->table->view),
				  key_as_condition(item->table, &item->key)),
		errhint(
			"Take them on the node that added them, and add them here if need be."));
}

/* Do the rows that we may change hold enough?  If not, the answer is false or an error. */
static bool
survey_finds_enough(Take *take)
{
	const StockItem *item = take->item;
	int64 usable = 0;

	survey_item(item, take->reader, &take->survey);
	remember_width(item, &take->survey);
	for (int i = 0; i < take->survey.count; i++)
		if (!take->survey.shares[i].stale)
			usable = add_units(usable, take->survey.shares[i].units);
	if (usable >= take->lacking)
		return true;
	if (take->survey.units < take->lacking &&
		add_units(take->survey.units, take->survey.elsewhere) >= take->lacking)
		refuse_units_of_other_nodes(item);

	/* At SERIALIZABLE this read is also what makes a later add conflict with us. */
	if (take->reader != NULL &&
		(take->survey.units >= take->lacking ||
		 units_of(read_key_now(item->table, &item->key)) >= take->amount))
		report_concurrent_change(item->table, &item->key);
	return false;
}

/* Our own rows; then those that would do alone, from the clock's on; then the richest. */
static int
compare_candidates(const void *left, const void *right, void *arg)
{
	const Take *take = arg;
	const Share *a = *(const Share *const *) left;
	const Share *b = *(const Share *const *) right;
	const Share *first = &take->survey.shares[clock_slot(take->survey.count)];

	if (a->ours != b->ours)
		return a->ours ? -1 : 1;
	if (Min(a->units, take->lacking) != Min(b->units, take->lacking))
		return a->units > b->units ? -1 : 1;
	if ((a >= first) != (b >= first))
		return a >= first ? -1 : 1;
	return (a > b) - (a < b);
}

/* Prefers to wait for the youngest holder, since an old one may be idle or prepared. */
static void
note_busy_row(Take *take, int32 bucket, TransactionId holder)
{
	if (take->blocked &&
		(!TransactionIdIsValid(take->holder) ||
		 (TransactionIdIsValid(holder) && TransactionIdPrecedes(holder, take->holder))))
		return;
	take->blocked = true;
	take->busy_bucket = bucket;
	take->holder = holder;
}

/* Claims free rows until they hold enough.  False if they never do. */
static bool
claim_enough(Take *take)
{
	const Share **candidates = palloc(take->survey.count * sizeof(Share *));
	int count = 0;
	Probe probe;

	for (int i = 0; i < take->survey.count; i++)
		if (take->survey.shares[i].units > 0 && !take->survey.shares[i].stale)
			candidates[count++] = &take->survey.shares[i];
	qsort_arg(candidates, count, sizeof(Share *), compare_candidates, take);

	take->claimed = palloc(count * sizeof(BucketWrite));
	take->nclaimed = 0;
	take->units_claimed = 0;
	take->blocked = false;
	probe_begin(&probe, take->item->table, take->reader);
	for (int i = 0; i < count && take->units_claimed < take->lacking; i++)
	{
		BucketWrite *write = &take->claimed[take->nclaimed];

		if (!claim_share(take->item, &probe, candidates[i], write))
			note_busy_row(take, candidates[i]->bucket, write->claim.holder);
		else if (units_of(write->row) <= 0)
			claim_release(&write->claim);
		else
		{
			take->units_claimed = add_units(take->units_claimed, units_of(write->row));
			take->nclaimed++;
		}
	}
	probe_end(&probe);
	return take->units_claimed >= take->lacking;
}

/* Moves all that the claimed rows hold into the purse, and pays from there if it can. */
static bool
gather_into_purse(Take *take)
{
	int64 *units = palloc(take->nclaimed * sizeof(int64));

	for (int i = 0; i < take->nclaimed; i++)
	{
		units[i] = units_of(take->claimed[i].row);
		set_units(take->claimed[i].row, 0);
	}
	upsert_buckets(take->item->table, take->claimed, take->nclaimed);
	CommandCounterIncrement();

	for (int i = 0; i < take->nclaimed; i++)
		if (!take->claimed[i].missed)
		{
			purse_add(take->item, units[i]);
			take->lacking -= Min(units[i], take->lacking);
		}
	if (take->lacking > 0)
		return false;
	purse_add(take->item, -take->amount);
	return true;
}

/*
 * False only if a statement run by hand got to a row first.  A take that had
 * to queue goes through the purse, so that its commit spreads the rest wider.
 */
static bool
take_from_claimed_rows(Take *take)
{
	if (take->nclaimed == 1 && take->lacking == take->amount && !take->queued &&
		!TransactionIdIsCurrentTransactionId(take->claimed[0].claim.xmin))
		return reduce_row(take->item, &take->claimed[0], take->amount);
	return gather_into_purse(take);
}

static void
reserve(Take *take, const Claim *claim)
{
	take->reserved =
		lappend(take->reserved, memcpy(palloc(sizeof(Claim)), claim, sizeof(Claim)));
}

/*
 * Waits until another attempt is worth making.  Other takes may use the free
 * rows during our first wait.  After that we keep them, or a large take could
 * wait for ever among small ones.
 */
static void
wait_for_turn(Take *take)
{
	const StockItem *item = take->item;
	Claim claim;

	if (take->reserved == NIL)
		release_claims(take->claimed, take->nclaimed);
	else
		for (int i = 0; i < take->nclaimed; i++)
			reserve(take, &take->claimed[i].claim);

	if (!take->queued)
	{
		lock_whole_key(item->table, item->hash, &take->key_lock);
		take->queued = true;
	}
	else if (take->blocked)
	{
		claim_and_wait(item->table, &item->key, item->hash, take->busy_bucket, &claim);
		reserve(take, &claim);
	}
}

static bool
take_from_any_rows(Take *take)
{
	while (survey_finds_enough(take))
	{
		if (!claim_enough(take))
			wait_for_turn(take);
		else if (take_from_claimed_rows(take))
			return true;
		CHECK_FOR_INTERRUPTS();
	}
	return false;
}

/* The caller has checked privileges and the key, and the amount is positive. */
bool
stock_take(const StockItem *item, int64 amount)
{
	Take take = {.item = item, .amount = amount, .lacking = amount - purse_units(item)};
	ListCell *cell;
	bool taken;

	if (take.lacking <= 0)
	{
		purse_add(item, -amount);
		return true;
	}

	/* Our own earlier writes must count as done. */
	CommandCounterIncrement();
	take.reader = stock_reader();
	if (take.lacking == amount && take_from_likely_row(&take))
		return true;

	taken = take_from_any_rows(&take);
	foreach(cell, take.reserved)
		claim_release(lfirst(cell));
	if (take.queued)
		claim_release(&take.key_lock);
	return taken;
}
