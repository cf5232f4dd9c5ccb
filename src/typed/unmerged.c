/*
 * unmerged.c
 *		Keeping older snapshots from the buckets of a table that has been unsharded.
 *
 * A snapshot from before sc_unshard committed would see the buckets as they were, and
 * nothing merges them any more.  So a REPEATABLE READ or SERIALIZABLE statement with such a
 * snapshot gets a serialization failure.
 *
 * That takes a session which has loaded the library.  For the others, sc_unshard rewrites
 * the table with frozen rows.  They see each key once, with its value at the unsharding,
 * as they would after REFRESH MATERIALIZED VIEW.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/multixact.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "commands/cluster.h"
#include "commands/tablecmds.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/predicate.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "typed/typed.h"

static ExecutorStart_hook_type next_executor_start_hook;

static void
copy_frozen(Relation from, Relation to)
{
	const int options = TABLE_INSERT_SKIP_FSM | TABLE_INSERT_FROZEN;
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(from, snapshot, 0, NULL);
	TupleTableSlot *stored = table_slot_create(from, NULL);
	TupleTableSlot *copy =
		MakeSingleTupleTableSlot(RelationGetDescr(to), &TTSOpsVirtual);
	BulkInsertState bulk = GetBulkInsertState();
	MemoryContext row_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter rewrite", ALLOCSET_DEFAULT_SIZES);

	while (table_scan_getnextslot(scan, ForwardScanDirection, stored))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		CHECK_FOR_INTERRUPTS();
		/* Column by column, which fills in those that were added with a default. */
		slot_getallattrs(stored);
		ExecClearTuple(copy);
		for (int i = 0; i < stored->tts_nvalid; i++)
		{
			copy->tts_values[i] = stored->tts_values[i];
			copy->tts_isnull[i] =
				stored->tts_isnull[i] ||
				TupleDescAttr(RelationGetDescr(from), i)->attisdropped;
		}
		table_tuple_insert(to, ExecStoreVirtualTuple(copy), GetCurrentCommandId(true),
						   options, bulk);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	MemoryContextDelete(row_context);
	FreeBulkInsertState(bulk);
	table_finish_bulk_insert(to, options);
	ExecDropSingleTupleTableSlot(copy);
	ExecDropSingleTupleTableSlot(stored);
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
}

/* The caller has locked the table exclusively. */
void
rewrite_frozen(Oid leaf)
{
	Relation from = table_open(leaf, NoLock);
	char persistence = from->rd_rel->relpersistence;
	Relation to;
	Oid copy;

	CheckTableNotInUse(from, "sc_unshard()");
	TransferPredicateLocksToHeapRelation(from);
	copy = make_new_heap(leaf, from->rd_rel->reltablespace, from->rd_rel->relam,
						 persistence, AccessExclusiveLock);
	to = table_open(copy, AccessExclusiveLock);
	copy_frozen(from, to);
	table_close(to, NoLock);
	table_close(from, NoLock);
	finish_heap_swap(leaf, copy, false, false, false, true, RecentXmin,
					 ReadNextMultiXactId(), persistence);
	CommandCounterIncrement();
}

/* A cheap test, which spares most tables the next */
static bool
was_altered_since(Oid relid, Snapshot snapshot)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	TransactionId xmin;

	if (!HeapTupleIsValid(tuple))
		return false;
	xmin = HeapTupleHeaderGetXmin(tuple->t_data);
	ReleaseSysCache(tuple);
	return TransactionIdIsNormal(xmin) && XidInMVCCSnapshot(xmin, snapshot);
}

/* InvalidOid if the table had none in that snapshot */
static Oid
link_of(Oid relid, Snapshot snapshot)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	Oid link;

	ScanKeyInit(&keys[0], Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	ScanKeyInit(&keys[1], Anum_pg_trigger_tgname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum(LINK_TRIGGER));
	scan =
		systable_beginscan(catalog, TriggerRelidNameIndexId, true, snapshot, 2, keys);
	tuple = systable_getnext(scan);
	link = HeapTupleIsValid(tuple) ? ((Form_pg_trigger) GETSTRUCT(tuple))->oid
								   : InvalidOid;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return link;
}

static List *
file_number(Oid relid, Snapshot snapshot)
{
	return catalog_oids(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, relid,
						Anum_pg_class_relfilenode, snapshot);
}

/* Has it both lost its link and been rewritten?  It may have been sharded again. */
static bool
was_unsharded_since(Oid relid, Snapshot snapshot)
{
	Oid link;

	return was_altered_since(relid, snapshot) &&
		   OidIsValid(link = link_of(relid, snapshot)) &&
		   link != link_of(relid, NULL) &&
		   !equal(file_number(relid, snapshot), file_number(relid, NULL));
}

static void
refuse_older_snapshot(const PlannedStmt *plan, Snapshot snapshot)
{
	ListCell *cell;

	foreach(cell, plan->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && entry->relkind == RELKIND_RELATION &&
			was_unsharded_since(entry->relid, snapshot))
			ereport(
				ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("could not serialize access due to concurrent update"),
				errdetail("Table \"%s\" was unsharded after the snapshot was taken.",
						  get_rel_name(entry->relid)),
				errhint("The transaction might succeed if retried."));
	}
}

static void
before_execution(QueryDesc *query, int flags)
{
	if (IsolationUsesXactSnapshot() && query->snapshot != InvalidSnapshot &&
		IsMVCCSnapshot(query->snapshot))
		refuse_older_snapshot(query->plannedstmt, query->snapshot);
	next_executor_start_hook(query, flags);
}

void
unmerged_init(void)
{
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = before_execution;
}
