/*
 * stock.h
 *		Stock: a counter that never goes below zero.
 *
 * No row of stock is ever negative, so no sum of them is.  A take reduces rows
 * that it has claimed, at once.  Units that a transaction has added, or has
 * lifted out of its rows, are its "purse": an ordinary pending delta, never
 * negative either, which reads include and the commit deposits.
 */
#ifndef SC_STOCK_H
#define SC_STOCK_H

#include "table/kind.h"
#include "write/upsert.h"
#include "write/write.h"

/* The positions in a row of sc_stock */
enum
{
	STOCK_KEY,
	STOCK_AVAILABLE,
	STOCK_COLUMNS
};

/* Stock is spread no thinner than this many units a row. */
#define UNITS_PER_ROW 16

/* One key of the stock table */
typedef struct StockItem
{
	CounterTable *table;
	NullableDatum key;
	uint32 hash;
} StockItem;

/* One stored row, as last committed or as this transaction left it */
typedef struct Share
{
	int32 bucket;
	int64 units;
	bool ours;	/* this transaction wrote it */
	bool stale; /* too new for the reader to see */
	ItemPointerData tid;
	TransactionId xmin;
} Share;

/* All of an item's rows on this node, at one moment */
typedef struct Survey
{
	Share *shares; /* in bucket order */
	int count;
	int64 units;
	int64 elsewhere; /* the units in other nodes' rows */
} Survey;

/* shares.c */
extern StockItem item_of(CounterTable *table, NullableDatum key);
extern Snapshot stock_reader(void);
extern void survey_item(const StockItem *item, Snapshot reader, Survey *survey);
extern bool claim_bucket(const StockItem *item, Probe *probe, int32 bucket,
						 BucketWrite *write);
extern bool claim_share(const StockItem *item, Probe *probe, const Share *share,
						BucketWrite *write);
extern int64 purse_units(const StockItem *item);
extern void purse_add(const StockItem *item, int64 units);
extern int64 add_units(int64 a, int64 b);

/* take.c */
extern bool stock_take(const StockItem *item, int64 amount);

/* add.c */
extern void stock_add(const StockItem *item, int64 amount);
extern void stock_deposit(CounterTable *table, const NullableDatum *purse,
						  bool at_commit);

/* sweep.c */
extern int stock_sweep(CounterTable *table, const NullableDatum *key);

/* stock.c */
extern const CounterKind stock_kind;

static inline int64
units_of(const NullableDatum *row)
{
	return row == NULL || row[STOCK_AVAILABLE].isnull
			   ? 0
			   : DatumGetInt64(row[STOCK_AVAILABLE].value);
}

static inline void
set_units(NullableDatum *row, int64 units)
{
	row[STOCK_AVAILABLE] = (NullableDatum){Int64GetDatum(units)};
}

/* One of so many parts that differ by at most a unit */
static inline int64
even_part(int64 units, int parts, int which)
{
	return units / parts + (which < units % parts ? 1 : 0);
}

#endif /* SC_STOCK_H */
