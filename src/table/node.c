/*
 * node.c
 *		Which buckets are this server's to change.
 *
 * Locking rules: a node reads every row of a key, but changes and locks only
 * those in its own range.  So logical replication between nodes meets no
 * conflict, and never waits for us.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_subscription_rel.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc_tables.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "support/pinning.h"
#include "table/node.h"

#define NODE_SETTING "sharded_counter.node_id"

static int node_id;

/*
 * Before the library is loaded, any client can give the setting any value.
 * PostgreSQL then rejects it with a warning, but has forgotten the server's
 * own, and we must not take that for node 0.
 */
static bool node_id_was_lost;

/* What pg_subscription_rel said, until it changes */
static bool subscriptions_are_known;
static bool has_subscriptions;
static Oid unsubscribed[64]; /* some tables that no subscription writes to, by hash */

/* A table can also come under a subscription by being attached. */
static void
forget_subscriptions(Datum argument, int cache, uint32 hash)
{
	if (cache == SUBSCRIPTIONRELMAP)
		subscriptions_are_known = false;
	if (has_subscriptions)
		memset(unsubscribed, 0, sizeof(unsubscribed));
}

static bool
note_valid_node_id(int *value, void **extra, GucSource source)
{
	if (source != PGC_S_DEFAULT && source != PGC_S_TEST && source != PGC_S_SESSION)
		node_id_was_lost = false;
	return true;
}

void
node_init(void)
{
	const struct config_generic *placeholder = find_setting(NODE_SETTING);

	node_id_was_lost =
		placeholder != NULL && placeholder->reset_source != PGC_S_DEFAULT;
	DefineCustomIntVariable(
		NODE_SETTING, "Sets the range of bucket numbers that this server writes.",
		"Servers that replicate counters to each other each need their own.", &node_id,
		0, 0, PG_INT32_MAX / BUCKETS_PER_NODE, PGC_SUSET, SETTING_FLAGS,
		note_valid_node_id, NULL, NULL);
	CacheRegisterSyscacheCallback(SUBSCRIPTIONRELMAP, forget_subscriptions, 0);
	CacheRegisterSyscacheCallback(RELOID, forget_subscriptions, 0);
}

int32
first_own_bucket(void)
{
	if (unlikely(node_id_was_lost))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot change a counter without a valid \"%s\"", NODE_SETTING),
				errdetail("The value that this session started with was rejected."),
				errhint("Set it in postgresql.conf, not in the connection's options."));
	return node_id * BUCKETS_PER_NODE;
}

/* Given InvalidOid, is any table? */
static bool
is_subscribed(Oid relid)
{
	Relation catalog = table_open(SubscriptionRelRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	bool found;

	ScanKeyInit(&key, Anum_pg_subscription_rel_srrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan = systable_beginscan(catalog, SubscriptionRelSrrelidSrsubidIndexId, true, NULL,
							  OidIsValid(relid) ? 1 : 0, &key);
	found = HeapTupleIsValid(systable_getnext(scan));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/* A subscriber with the default id is taken for a plain copy of its publisher. */
bool
is_fed_by_other_nodes(Oid relid)
{
	return first_own_bucket() != 0 && is_subscribed(relid);
}

/* Does a subscription write to the table, or to one that it is a partition of? */
bool
is_within_subscription(Oid relid)
{
	ListCell *cell;

	foreach(cell, lcons_oid(relid, get_partition_ancestors(relid)))
		if (is_subscribed(lfirst_oid(cell)))
			return true;
	return false;
}

/* Is it a plain copy, whose rows only its publisher may change? */
bool
is_copy_of_publisher(Oid relid)
{
	return first_own_bucket() == 0 && is_within_subscription(relid);
}

bool
database_has_subscriptions(void)
{
	if (unlikely(!subscriptions_are_known))
	{
		has_subscriptions = is_subscribed(InvalidOid);
		subscriptions_are_known = true;
	}
	return has_subscriptions;
}

/* Every write comes here.  The publisher's next update of a row would undo ours. */
void
refuse_copy_of_publisher(const CounterTable *table)
{
	Oid *known = &unsubscribed[table->relid % lengthof(unsubscribed)];

	if (first_own_bucket() != 0)
		return;
	if (likely(!database_has_subscriptions()) || *known == table->relid)
		return;
	if (is_within_subscription(table->relid))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot change counter \"%s\", which is a copy of its publisher's",
				   get_rel_name(table->view)),
			errdetail("A subscription writes to %s, and this server has no node_id.",
					  table->name),
			errhint(
				"Change it on the publisher, or give this server a \"%s\" of its own.",
				NODE_SETTING));
	*known = table->relid;
}

void
refuse_rows_of_other_nodes(const CounterTable *table, const NullableDatum *key)
{
	char *condition = key_for_reader(table, key);

	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("counter \"%s\" has rows of other nodes where %s",
			   get_rel_name(table->view), condition),
		errdetail("A node changes only its own rows, and this is node %d.", node_id),
		errhint("Each node can remove its own share. On this one, run: "
				"DELETE FROM %s WHERE %s AND %s / %d = %d RETURNING *;",
				table->root->name, condition, quote_identifier(table->bucket.name),
				BUCKETS_PER_NODE, node_id));
}
