/*
 * listing.c
 *		Compaction's first pass: which keys of a leaf table are worth compacting.
 *
 * A key with several rows has one past our first bucket, so each row is judged alone.
 * The table is read in the order of its pages, and only the keys found are sorted.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/tableam.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/tuplesort.h"

#include "remove/remove.h"
#include "table/buckets.h"
#include "table/keys.h"
#include "table/kind.h"
#include "table/node.h"
#include "table/policy.h"
#include "write/changes.h"

#define ROWS_BETWEEN_CLOCK_READS 4096

/* The keys of the rows found, some of them several times */
typedef struct FoundKeys
{
	const CounterTable *table;
	TupleTableSlot *slot;
	Tuplesortstate *sort; /* NULL while there are none */
} FoundKeys;

static bool
needs_compacting(const Compaction *compaction, const CounterTable *table,
				 const NullableDatum *row, int32 bucket, int32 first_bucket)
{
	if (bucket != first_bucket && !is_own_bucket(bucket) &&
		compaction->mode != COMPACT_COMPLETELY)
		return false;
	if (table->kind->needs_compacting != NULL)
		return table->kind->needs_compacting(table, row, bucket);
	return bucket != first_bucket ||
		   (row_is_hidden(table, row) && row_is_zero(table, row));
}

/* A row that is still being written is of use, so tidying leaves it for another time. */
static bool
is_due(const Compaction *compaction, TupleTableSlot *stored)
{
	if (compaction->mode != TIDY_IN_BACKGROUND ||
		TransactionIdPrecedes(
			HeapTupleHeaderGetXmin(ExecFetchSlotHeapTuple(stored, false, NULL)->t_data),
			compaction->tidying->idle_before))
		return true;
	note_spare_rows(compaction->leaf);
	return false;
}

/* Each key may be listed only once. */
void
list_key(Compaction *compaction, const CounterTable *table, const NullableDatum *key)
{
	key_list_add(compaction->keys, table, key);
	compaction->keys_listed++;
}

static void
begin_sort(FoundKeys *found)
{
	const CounterTable *table = found->table;
	AttrNumber columns[INDEX_MAX_KEYS];
	Oid operators[INDEX_MAX_KEYS];
	Oid collations[INDEX_MAX_KEYS];
	bool nulls_first[INDEX_MAX_KEYS] = {0};

	for (int i = 0; i < table->nkeys; i++)
	{
		columns[i] = (AttrNumber) (i + 1);
		operators[i] = table->keys[i].less;
		collations[i] = table->keys[i].collation;
	}
	found->slot = MakeSingleTupleTableSlot(key_descriptor(table), &TTSOpsMinimalTuple);
	found->sort = tuplesort_begin_heap(found->slot->tts_tupleDescriptor, table->nkeys,
									   columns, operators, collations, nulls_first,
									   work_mem, NULL, TUPLESORT_NONE);
}

static void
add_found_key(FoundKeys *found, const NullableDatum *key)
{
	KeyGuard guard = guard_keys(found->table);

	if (found->sort == NULL)
		begin_sort(found);
	ExecClearTuple(found->slot);
	for (int i = 0; i < found->table->nkeys; i++)
	{
		found->slot->tts_values[i] = key[i].value;
		found->slot->tts_isnull[i] = key[i].isnull;
	}
	tuplesort_puttupleslot(found->sort, ExecStoreVirtualTuple(found->slot));
	unguard_keys(guard);
}

/* The key is valid until the next call. */
static bool
next_found_key(FoundKeys *found, bool is_first, NullableDatum *key)
{
	KeyGuard guard = guard_keys(found->table);
	bool has_key;

	if (is_first)
		tuplesort_performsort(found->sort);
	has_key = tuplesort_gettupleslot(found->sort, true, false, found->slot, NULL);
	unguard_keys(guard);
	if (has_key)
		row_from_slot(found->slot, key, found->table->nkeys);
	return has_key;
}

static void
list_found_keys(Compaction *compaction, FoundKeys *found)
{
	const CounterTable *table = found->table;
	NullableDatum key[INDEX_MAX_KEYS];
	NullableDatum last_listed[INDEX_MAX_KEYS] = {0};

	for (int64 keys_read = 0; next_found_key(found, keys_read == 0, key); keys_read++)
	{
		MemoryContext caller = MemoryContextSwitchTo(compaction->scratch);

		CHECK_FOR_INTERRUPTS();
		if (keys_read == 0 || key_compare(table, key, last_listed) != 0)
		{
			MemoryContextReset(compaction->scratch);
			row_copy(table, last_listed, key, table->nkeys);
			list_key(compaction, table, last_listed);
		}
		MemoryContextSwitchTo(caller);
		if (keys_read % ROWS_BETWEEN_CLOCK_READS == 0 &&
			progress_must_stop(compaction->progress))
			break;
	}
}

/* False if it had to stop.  To settle keys, it reads only their index. */
static bool
find_keys(Compaction *compaction, CounterTable *table, FoundKeys *found)
{
	int32 first_bucket = first_own_bucket();
	NullableDatum *row = row_alloc(table);
	TableScanDesc pages = NULL;
	bool must_stop = false;
	int64 rows_read = 0;
	BucketScan scan;

	bucket_scan_begin(&scan, table, GetActiveSnapshot(), SCAN_TABLE);
	if (compaction->mode == SETTLE_IN_BACKGROUND)
	{
		scan.index_oid = table->unsettled_index;
		bucket_scan_seek(&scan, NULL, 0);
	}
	else
		pages = table_beginscan(scan.heap, GetActiveSnapshot(), 0, NULL);

	while (!must_stop && (pages != NULL ? table_scan_getnextslot(
											  pages, ForwardScanDirection, scan.slot)
										: bucket_scan_next(&scan)))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);
		MemoryContext caller = MemoryContextSwitchTo(compaction->scratch);
		bool is_wanted =
			needs_compacting(compaction, table, row, bucket, first_bucket) &&
			is_due(compaction, scan.slot);

		MemoryContextSwitchTo(caller);
		if (is_wanted)
			add_found_key(found, row);
		if (++rows_read % ROWS_BETWEEN_CLOCK_READS != 0)
			continue;
		MemoryContextReset(compaction->scratch);
		must_stop = progress_must_stop(compaction->progress);
		if (progress_is_due(compaction->progress) && !policies_bind_caller(table))
			ereport(NOTICE, errmsg("compacting %s: %lld rows read", table->name,
								   (long long) rows_read));
	}
	if (pages != NULL)
		table_endscan(pages);
	bucket_scan_end(&scan);
	return !must_stop;
}

/* The local storage's first pass */
void
list_local_keys(Compaction *compaction, CounterTable *table)
{
	FoundKeys found = {table};

	PushActiveSnapshot(GetTransactionSnapshot());
	if (find_keys(compaction, table, &found) && found.sort != NULL)
		list_found_keys(compaction, &found);
	if (found.sort != NULL)
	{
		ExecDropSingleTupleTableSlot(found.slot);
		tuplesort_end(found.sort);
	}
	if (table->kind->list_more_keys != NULL)
		table->kind->list_more_keys(compaction, table);
	PopActiveSnapshot();
}
