/*
 * direct.c
 *		Updating a claimed row without a statement.
 *
 * An update that leaves its page adds an index entry.  The executor would test that for
 * uniqueness, by reading every version of the row that cannot be pruned, which is
 * quadratic in all.  But the key of a live row is unique already, as a HOT update takes
 * for granted.  So where an UPDATE would do no more, we call the access methods ourselves.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "utils/snapmgr.h"

#include "write/direct.h"

/* Has the table no trigger, constraint or second index for the executor to see to? */
bool
can_update_directly(CounterTable *table, const BucketWrite *write)
{
	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (write->row[i].isnull && table->columns[i].notnull)
			return false;
	return write->claim.has_row && table->has_plain_writes &&
		   !table->has_write_triggers && list_length(table->indexes) == 1 &&
		   table_is_current(table);
}

/* The key keeps its stored form, or the update could not be HOT. */
static TupleTableSlot *
next_version(const CounterTable *table, TupleTableSlot *stored,
			 const NullableDatum *row)
{
	TupleDesc tupdesc = stored->tts_tupleDescriptor;
	TupleTableSlot *next = MakeSingleTupleTableSlot(tupdesc, &TTSOpsVirtual);

	slot_getallattrs(stored);
	for (int i = 0; i < tupdesc->natts; i++)
	{
		next->tts_values[i] = stored->tts_values[i];
		next->tts_isnull[i] =
			stored->tts_isnull[i] || TupleDescAttr(tupdesc, i)->attisdropped;
	}
	for (int i = table->nkeys; i < table->ncolumns; i++)
	{
		next->tts_values[table->columns[i].attnum - 1] = row[i].value;
		next->tts_isnull[table->columns[i].attnum - 1] = row[i].isnull;
	}
	return ExecStoreVirtualTuple(next);
}

static void
add_index_entry(const CounterTable *table, Relation heap, TupleTableSlot *version)
{
	Relation index = index_open(table->index, RowExclusiveLock);
	IndexInfo *info = BuildIndexInfo(index);
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];

	Assert(info->ii_Expressions == NIL && info->ii_Predicate == NIL);
	FormIndexDatum(info, version, NULL, values, isnull);
	(void) index_insert(index, values, isnull, &version->tts_tid, heap, UNIQUE_CHECK_NO,
						true, info);
	index_close(index, RowExclusiveLock);
}

/* False if a statement that takes no claims got to the row first */
bool
update_directly(CounterTable *table, BucketWrite *write)
{
	Relation heap = table_open(table->relid, NoLock);
	TupleTableSlot *stored = table_slot_create(heap, NULL);
	bool updated = false;

	CheckCmdReplicaIdentity(heap, CMD_UPDATE);
	CommandCounterIncrement();
	if (table_tuple_fetch_row_version(heap, &write->claim.tid, SnapshotSelf, stored) &&
		HeapTupleHeaderGetRawXmin(
			ExecFetchSlotHeapTuple(stored, false, NULL)->t_data) == write->claim.xmin)
	{
		TupleTableSlot *next = next_version(table, stored, write->row);
		TU_UpdateIndexes indexes;
		TM_FailureData failure;
		LockTupleMode lockmode;

		updated =
			table_tuple_update(heap, &write->claim.tid, next, GetCurrentCommandId(true),
							   SnapshotSelf, InvalidSnapshot, true, &failure, &lockmode,
							   &indexes) == TM_Ok;
		if (updated && indexes == TU_All)
			add_index_entry(table, heap, next);
		ExecDropSingleTupleTableSlot(next);
	}
	ExecDropSingleTupleTableSlot(stored);
	table_close(heap, NoLock);
	return updated;
}
