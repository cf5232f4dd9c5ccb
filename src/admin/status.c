/*
 * status.c
 *		What the view sc_status cannot find in the catalogs.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "admin/admin.h"
#include "citus/citus.h"
#include "table/owner.h"

PG_FUNCTION_INFO_V1(sc_bucket_rows);

static int64
count_rows(Oid relid)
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

/* Comes before any lock.  False if the counter has just been dropped. */
bool
check_may_read_status(Oid view)
{
	bool dropped = false;

	if (pg_class_aclcheck_ext(view, GetUserId(), ACL_SELECT, &dropped) != ACLCHECK_OK &&
		!dropped)
		counter_check_privilege(view, ACL_SELECT);
	return !dropped;
}

/* NULL if the counter is broken or has just been dropped, or its rows cannot be read from here */
Datum
sc_bucket_rows(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	CounterTable *root;
	int64 rows = 0;
	ListCell *cell;

	if (!check_may_read_status(view) || counter_fault(view) != NULL ||
		(root = counter_try_open(view, AccessShareLock)) == NULL)
		PG_RETURN_NULL();
	if (root->distributed)
	{
		if (pg_class_aclcheck(root->relid, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
			PG_RETURN_NULL();
		PG_RETURN_INT64(remote_count(root));
	}
	foreach(cell, leaf_tables(root->relid, AccessShareLock))
	{
		if (RecoveryInProgress() &&
			get_rel_persistence(lfirst_oid(cell)) != RELPERSISTENCE_PERMANENT)
			PG_RETURN_NULL();
		rows += count_rows(lfirst_oid(cell));
	}
	PG_RETURN_INT64(rows);
}
