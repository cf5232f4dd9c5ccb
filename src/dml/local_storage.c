/*
 * local_storage.c
 *		The storage of a bucket table whose rows are on this server.
 *
 * Most of its functions stand beside the code that calls them through the table.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "dml/dml.h"
#include "read/read.h"
#include "remove/remove.h"
#include "table/storage.h"
#include "write/write.h"

static bool
holds_any_table(Oid relid)
{
	return true;
}

static int64
count_rows_of_leaf(Oid relid)
{
	Relation heap = table_open(relid, NoLock);
	TupleTableSlot *slot = table_slot_create(heap, NULL);
	TableScanDesc scan = table_beginscan(heap, GetActiveSnapshot(), 0, NULL);
	int64 rows = 0;

	for (; table_scan_getnextslot(scan, ForwardScanDirection, slot); rows++)
		CHECK_FOR_INTERRUPTS();
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	table_close(heap, NoLock);
	return rows;
}

static int64
count_local_rows(const CounterTable *root)
{
	int64 rows = 0;
	ListCell *cell;

	foreach(cell, leaf_tables(root->relid, AccessShareLock))
	{
		if (RecoveryInProgress() &&
			get_rel_persistence(lfirst_oid(cell)) != RELPERSISTENCE_PERMANENT)
			return -1;
		rows += count_rows_of_leaf(lfirst_oid(cell));
	}
	return rows;
}

const Storage local_storage = {
	.holds = holds_any_table,
	.check_writable = check_owner_can_write,
	.write = write_local_batch,
	.read_key = read_local_key,
	.reset_key = reset_local_key,
	.list_keys_to_compact = list_local_keys,
	.compact_batch = compact_local_batch,
	.count_rows = count_local_rows,
};
