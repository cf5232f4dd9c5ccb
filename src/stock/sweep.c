/*
 * sweep.c
 *		Compacting stock: sweeping up the rows that are empty, or nearly.
 *
 * Well-stocked rows are what lets takes run side by side, so they are neither
 * changed nor locked.  A sold-out key keeps one row, and so stays in the view.
 * Like a writer we use only rows that we can claim, and never wait.
 */
#include "postgres.h"

#include "remove/remove.h"
#include "stock/stock.h"

/* Well below a full row, so that a few sales do not bring a rewrite. */
#define SMALL_ROW_UNITS (UNITS_PER_ROW / 2)

static int
claim_small_rows(const StockItem *item, const Survey *survey, BucketWrite *small_rows)
{
	int count = 0;
	Probe probe;

	probe_begin(&probe, item->table, stock_reader());
	for (int i = 0; i < survey->count; i++)
	{
		BucketWrite *write = &small_rows[count];

		if (survey->shares[i].units >= SMALL_ROW_UNITS ||
			!claim_share(item, &probe, &survey->shares[i], write))
			continue;
		if (write->claim.has_row && units_of(write->row) < SMALL_ROW_UNITS)
			count++;
		else
			claim_release(&write->claim);
	}
	probe_end(&probe);
	return count;
}

/* Leaves the units of the small rows in the first so many of them, and deletes the rest. */
static void
merge_small_rows(const StockItem *item, BucketWrite *small_rows, int count, int64 units,
				 int keep)
{
	List *tids = NIL;

	for (int i = keep; i < count; i++)
		tids = lappend(tids, &small_rows[i].claim.tid);
	delete_locked_rows(item->table, tids);
	release_claims(small_rows + keep, count - keep);

	for (int i = 0; i < keep; i++)
		set_units(small_rows[i].row, even_part(units, keep, i));
	upsert_buckets(item->table, small_rows, keep);
	for (int i = 0; i < keep; i++)
		if (small_rows[i].missed)
			report_concurrent_change(item->table, &item->key);
}

/* Compacts one key, and returns the number of rows it had. */
int
stock_sweep(CounterTable *table, const NullableDatum *key)
{
	StockItem item = item_of(table, key[STOCK_KEY]);
	BucketWrite *small_rows;
	Survey survey;
	int64 units = 0;
	int count;
	int keep;

	survey_item(&item, NULL, &survey);
	small_rows = palloc(survey.count * sizeof(BucketWrite));
	count = claim_small_rows(&item, &survey, small_rows);
	for (int i = 0; i < count; i++)
		units += units_of(small_rows[i].row);

	if (units == 0 && survey.units > 0 && count < survey.count)
		keep = 0;
	else
		keep = (int) Max(units / UNITS_PER_ROW, 1);
	if (keep < count)
		merge_small_rows(&item, small_rows, count, units, keep);
	else
		release_claims(small_rows, count);
	return survey.count;
}
