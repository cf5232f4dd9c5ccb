/*
 * add.c
 *		Adding units to the purse, and spreading the purse over rows at commit.
 *
 * Locking rules: an add holds no row before its commit, which never waits.
 * So adds cannot see each other, yet together they must not overflow a total.
 * Each holds the table's headroom lock until its transaction ends.  An
 * ordinary add shares it: the total is in the lower half of the range, and all
 * such adds that can be in progress fit in the upper half.  Any other holds it
 * alone, and so checks a total that nobody else can raise.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "stock/stock.h"
#include "table/merge.h"

/* There are fewer than 2^19 backends and prepared transactions. */
#define ORDINARY_TOTAL (INT64CONST(1) << 62)
#define ORDINARY_PURSE (INT64CONST(1) << 43)

/* What the item would hold after the add, or an error */
static int64
total_after(const StockItem *item, int64 purse, int64 amount)
{
	Survey survey;
	int64 total;

	survey_item(item, NULL, &survey);
	total = add_units(add_units(survey.units, survey.elsewhere), purse);
	if (total > PG_INT64_MAX - amount)
		ereport(
			ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("stock would be out of range for type bigint"),
			errdetail("The amount is more than counter \"%s\" has room for where %s.",
					  get_rel_name(item->table->view),
					  key_as_condition(item->table, &item->key)));
	return total + amount;
}

static void
check_headroom(const StockItem *item, int64 amount)
{
	int64 purse = purse_units(item);
	LOCKTAG lock;

	SET_LOCKTAG_ADVISORY(lock, MyDatabaseId, item->table->relid, 0, KIND_LOCK_CLASS);
	if (add_units(purse, amount) <= ORDINARY_PURSE)
	{
		(void) lock_until_end(&lock, ShareLock, true);
		if (total_after(item, purse, amount) <= ORDINARY_TOTAL)
			return;
		/* Two of us upgrading would deadlock. */
		unlock_before_end(&lock, ShareLock);
	}
	(void) lock_until_end(&lock, ExclusiveLock, true);
	(void) total_after(item, purse, amount);
}

/* The caller has checked privileges and the row, and the amount is positive. */
void
stock_add(const StockItem *item, int64 amount)
{
	CommandCounterIncrement();
	check_headroom(item, amount);
	purse_add(item, amount);
}

/* The search for rows to put equal parts of a purse in */
typedef struct Deposit
{
	const StockItem *item;
	Probe probe;
	int parts;
	BucketWrite *writes;
	int nwrites;
} Deposit;

/* Our own rows, which nobody else can use anyway; then the poorest. */
static int
compare_shares(const void *left, const void *right)
{
	const Share *a = left;
	const Share *b = right;

	if (a->ours != b->ours)
		return a->ours ? -1 : 1;
	if (a->units != b->units)
		return a->units < b->units ? -1 : 1;
	return (a->bucket > b->bucket) - (a->bucket < b->bucket);
}

/* A lock that we already hold would be granted again. */
static bool
is_claimed(const Deposit *deposit, int32 bucket)
{
	for (int i = 0; i < deposit->nwrites; i++)
		if (deposit->writes[i].claim.bucket == bucket)
			return true;
	return false;
}

/* A row may have gone since the survey, and its bucket been claimed as vacant. */
static void
claim_shares(Deposit *deposit, const Share *shares, int count)
{
	for (int i = 0; i < count && deposit->nwrites < deposit->parts; i++)
		if (!is_claimed(deposit, shares[i].bucket) &&
			claim_share(deposit->item, &deposit->probe, &shares[i],
						&deposit->writes[deposit->nwrites]))
			deposit->nwrites++;
}

/* Claims up to so many of the lowest buckets that have no row. */
static void
claim_vacant_buckets(Deposit *deposit, int count)
{
	const StockItem *item = deposit->item;
	int goal = Min(deposit->nwrites + count, deposit->parts);
	Spread spread;

	for (int32 bucket =
			 spread_first(&spread, item->table->relid, item->hash, SPREAD_NEVER);
		 deposit->nwrites < goal; bucket = spread_next(&spread))
	{
		BucketWrite *write = &deposit->writes[deposit->nwrites];

		if (is_claimed(deposit, bucket) ||
			!claim_bucket(item, &deposit->probe, bucket, write))
			continue;
		if (write->claim.has_row)
			claim_release(&write->claim);
		else
			deposit->nwrites++;
	}
}

/*
 * Rows that no take could use come first, then new ones up to the width.  Of
 * the rest we leave the richer half to takes, since a prepared transaction may
 * hold ours for long.  So an item can reach twice its width.
 */
static void
claim_rows(Deposit *deposit, Survey *survey, int width)
{
	int unused = 0;

	qsort(survey->shares, survey->count, sizeof(Share), compare_shares);
	while (unused < survey->count &&
		   (survey->shares[unused].ours || survey->shares[unused].units == 0))
		unused++;
	claim_shares(deposit, survey->shares, unused);
	claim_vacant_buckets(deposit, width - survey->count);
	claim_shares(deposit, survey->shares + unused, (survey->count - unused) / 2);
	claim_vacant_buckets(deposit, deposit->parts);
}

/* Returns the units that have to be tried again. */
static int64
try_deposit(const StockItem *item, int64 units, Snapshot reader, Survey *survey)
{
	int64 total = add_units(survey->units, units);
	int width = (int) Max(Min(total / UNITS_PER_ROW, clock_buckets), 1);
	Deposit deposit = {.item = item};
	int64 missed = 0;

	deposit.parts = (int) Max(Min(units / Max(total / width, 1), width), 1);
	deposit.writes = palloc(deposit.parts * sizeof(BucketWrite));
	probe_begin(&deposit.probe, item->table, reader);
	claim_rows(&deposit, survey, width);
	probe_end(&deposit.probe);

	for (int i = 0; i < deposit.parts; i++)
	{
		NullableDatum part[STOCK_COLUMNS] = {item->key};

		set_units(part, even_part(units, deposit.parts, i));
		row_merge(item->table, deposit.writes[i].row, part);
	}
	upsert_buckets(item->table, deposit.writes, deposit.parts);
	for (int i = 0; i < deposit.parts; i++)
		if (deposit.writes[i].missed)
			missed += even_part(units, deposit.parts, i);
	return missed;
}

/* Writes one key's purse, without waiting. */
void
stock_deposit(CounterTable *table, const NullableDatum *purse, bool at_commit)
{
	StockItem item = item_of(table, purse[STOCK_KEY]);
	int64 units = units_of(purse);

	Assert(units >= 0);
	do
	{
		Survey survey;

		CommandCounterIncrement();
		survey_item(&item, NULL, &survey);
		/* A new key that sold out at once still gets its row. */
		if (units == 0 && survey.count > 0)
			return;
		units = try_deposit(&item, units, at_commit ? NULL : stock_reader(), &survey);
	} while (units > 0);
}
