/*
 * replication.c
 *		A tracked count on a logical publisher or subscriber.
 *
 * A subscriber that receives the bucket table has a copy of the publisher's count, and
 * must not count the rows as well.  One that receives only the source keeps its own.
 *
 * A publication of all tables, or of a schema, would take in the tables that sc_retrack
 * fills, under names that no subscriber has.  So there they are unlogged until they have
 * the count's own names, and their rows are then written again, for subscribers to see.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "catalog/pg_publication.h"
#include "catalog/pg_subscription_rel.h"
#include "executor/tstoreReceiver.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "replication/worker_internal.h"
#include "storage/lmgr.h"
#include "utils/catcache.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/node.h"
#include "track/capture/capture.h"

/* Will the counts of the rows that are being written come by themselves? */
bool
publisher_sends_counts(const Tracker *tracker)
{
	return IsLogicalWorker() && is_within_subscription(tracker->table->relid);
}

/* Has a subscription yet to finish its first copy of the table? */
bool
is_being_copied(Oid relid)
{
	CatCList *subscriptions =
		SearchSysCacheList1(SUBSCRIPTIONRELMAP, ObjectIdGetDatum(relid));
	bool copying = false;

	for (int i = 0; i < subscriptions->n_members; i++)
	{
		HeapTuple tuple = &subscriptions->members[i]->tuple;
		char state = ((Form_pg_subscription_rel) GETSTRUCT(tuple))->srsubstate;

		copying |= state != SUBREL_STATE_SYNCDONE && state != SUBREL_STATE_READY;
	}
	ReleaseSysCacheList(subscriptions);
	return copying;
}

/* The publisher's rows replace those of a count that the subscriber has kept so far. */
void
make_way_for_copy(Oid relid)
{
	LOCKTAG tag;

	if (!is_copy_of_publisher(relid))
		return;
	/* A transaction from before the table was subscribed may still be counting. */
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	WaitForLockers(tag, ShareLock, false);
	empty_part(relid);
}

/*
 * For a bucket table that we have locked to drop it.  An apply worker remembers by name that
 * a table is subscribed, and would write to its successor, which counts for itself.
 */
void
restart_subscriptions_to(Oid relid)
{
	ListCell *cell;

	foreach(cell, catalog_oids(SubscriptionRelRelationId,
							   SubscriptionRelSrrelidSrsubidIndexId,
							   Anum_pg_subscription_rel_srrelid, relid,
							   Anum_pg_subscription_rel_srsubid, NULL))
		logicalrep_worker_stop(lfirst_oid(cell), InvalidOid);
}

/* Would a new table beside this one be published without being named? */
bool
publishes_new_tables(Oid neighbour)
{
	return GetAllTablesPublications() != NIL ||
		   GetSchemaPublications(get_rel_namespace(neighbour)) != NIL;
}

/*
 * For a state table that is about to be dropped, and so tells only its subscribers.  Those
 * have the old query until they are retracked too.
 */
void
retire_published_state(Oid state, bool query_changes)
{
	spi_run("TRUNCATE %s", qualified_name(state));
	if (query_changes)
		insert_state(state, STATE_RETRACKED);
}

/*
 * Makes an unlogged table logged, in such a way that subscribers receive its rows, and if
 * asked lose those that they have.  The caller has the table to itself.
 */
void
publish_part(Oid relid, bool truncate_copies)
{
	const char *name = qualified_name(relid);
	Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
	DestReceiver *dest = CreateDestReceiver(DestTuplestore);
	Relation rel = relation_open(relid, NoLock);
	EphemeralNamedRelationData saved_rows = {
		.md = {.name = "saved_rows",
			   .enrtype = ENR_NAMED_TUPLESTORE,
			   .tupdesc = CreateTupleDescCopy(RelationGetDescr(rel))},
		.reldata = rows};
	SavedRole saved;

	relation_close(rel, NoLock);
	SetTuplestoreDestReceiverParams(dest, rows, CurrentMemoryContext, true, NULL, NULL);
	push_fresh_snapshot();
	become_owner_of_rows(owner_of(relid), &saved);
	spi_read_into(psprintf("TABLE %s", name), 0, dest);
	restore_role(&saved);
	PopActiveSnapshot();

	spi_run("TRUNCATE %s", name);
	spi_run("ALTER TABLE %s SET LOGGED", name);
	if (truncate_copies)
		spi_run("TRUNCATE %s", name);

	if (SPI_register_relation(&saved_rows) != SPI_OK_REL_REGISTER)
		elog(ERROR, "SPI_register_relation failed");
	become_owner_of_rows(owner_of(relid), &saved);
	spi_run("INSERT INTO %s TABLE saved_rows", name);
	restore_role(&saved);
	SPI_unregister_relation(saved_rows.md.name);
	tuplestore_end(rows);
}
