/*
 * local_storage.c
 *		The storage of a bucket table whose rows are on this server.
 *
 * Most of its functions stand beside the code that calls them through the table.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "dml/dml.h"
#include "read/read.h"
#include "remove/remove.h"
#include "table/buckets.h"
#include "table/storage.h"
#include "write/write.h"

static bool
holds_any_table(Oid relid)
{
	return true;
}

/* -1 on a standby, if any leaf is unlogged */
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
		rows += count_rows_up_to(lfirst_oid(cell), GetActiveSnapshot(), PG_INT64_MAX);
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
