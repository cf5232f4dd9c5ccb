/*
 * subscribing.c
 *		Refusing to subscribe to the counters of a server that has our node_id.
 *
 * Both would write the same rows, and each one's updates overwrite the other's without an
 * error.  Nothing in a replicated row tells who wrote it, so we ask the publisher, by the
 * connection that the command has just used with the same privileges.
 */
#include "postgres.h"

#include "catalog/pg_subscription.h"
#include "catalog/pg_subscription_rel.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "replication/walreceiver.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/pinning.h"
#include "support/sql.h"
#include "table/node.h"

PG_FUNCTION_INFO_V1(sc_after_subscribing);

/* Null where nobody has set it, unless the library is loaded there */
#define NODE_ID_SQL "SELECT pg_catalog.current_setting('sharded_counter.node_id', true)"

#define SUBSCRIBED_COUNTERS_SQL \
	"SELECT FROM pg_subscription_rel JOIN pg_trigger ON tgrelid = srrelid" \
	" WHERE srsubid = '%u' AND tgname = '" LINK_TRIGGER "' LIMIT 1"

static bool
option_is_off(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return !defGetBoolean(lfirst(cell));
	return false;
}

/* The subscription whose tables the statement has fetched, or NULL */
static const char *
refreshed_subscription(const Node *statement)
{
	const AlterSubscriptionStmt *alter = (const AlterSubscriptionStmt *) statement;

	if (IsA(statement, CreateSubscriptionStmt))
		return ((const CreateSubscriptionStmt *) statement)->subname;
	if (!IsA(statement, AlterSubscriptionStmt) ||
		option_is_off(alter->options, "refresh"))
		return NULL;
	return alter->kind == ALTER_SUBSCRIPTION_REFRESH ||
				   alter->kind == ALTER_SUBSCRIPTION_SET_PUBLICATION ||
				   alter->kind == ALTER_SUBSCRIPTION_ADD_PUBLICATION
			   ? alter->subname
			   : NULL;
}

static bool
brings_counters(Oid subscription)
{
	int guc_level = pin_session_settings();
	bool found;

	spi_connect();
	spi_read_latest(psprintf(SUBSCRIBED_COUNTERS_SQL, subscription));
	found = SPI_processed > 0;
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	return found;
}

static bool
has_our_node_id(WalReceiverConn *publisher)
{
	Oid type = TEXTOID;
	WalRcvExecResult *result = walrcv_exec(publisher, NODE_ID_SQL, 1, &type);
	TupleTableSlot *slot;
	bool isnull = true;
	Datum setting = 0;
	int node;

	if (result->status != WALRCV_OK_TUPLES)
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("could not read the publisher's node_id: %s", result->err));
	slot = MakeSingleTupleTableSlot(result->tupledesc, &TTSOpsMinimalTuple);
	if (tuplestore_gettupleslot(result->tuplestore, true, false, slot))
		setting = slot_getattr(slot, 1, &isnull);
	if (isnull || !parse_int(TextDatumGetCString(setting), &node, 0, NULL))
		node = 0;
	ExecDropSingleTupleTableSlot(slot);
	walrcv_clear_result(result);
	return node == first_own_bucket() / BUCKETS_PER_NODE;
}

/* The error would leave a slot that the statement has created on the publisher. */
static void
check_publisher(const Subscription *subscription, bool created_slot)
{
	WalReceiverConn *publisher;
	char *failure;

	load_file("libpqwalreceiver", false);
	if ((publisher = connect_to_publisher(subscription, &failure)) == NULL)
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("could not connect to the publisher: %s", failure));
	PG_TRY();
	{
		if (has_our_node_id(publisher))
		{
			if (created_slot)
				ReplicationSlotDropAtPubNode(publisher, subscription->slotname, true);
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg(
					"cannot subscribe to the counters of a server that is node %d too",
					first_own_bucket() / BUCKETS_PER_NODE),
				errdetail("Each would overwrite the other's counts."),
				errhint(
					"Give this server a sharded_counter.node_id of its own, or none "
					"if it is only to read."));
		}
	}
	PG_FINALLY();
	{
		walrcv_disconnect(publisher);
	}
	PG_END_TRY();
}

/* A subscriber without an id does not write what it is sent (table/node.c). */
Datum
sc_after_subscribing(PG_FUNCTION_ARGS)
{
	const Node *statement = event_statement(fcinfo);
	const char *name = refreshed_subscription(statement);
	Oid subscription = name != NULL ? get_subscription_oid(name, true) : InvalidOid;

	if (OidIsValid(subscription) && first_own_bucket() != 0 &&
		brings_counters(subscription))
		check_publisher(
			GetSubscription(subscription, false),
			IsA(statement, CreateSubscriptionStmt) &&
				!option_is_off(((const CreateSubscriptionStmt *) statement)->options,
							   "create_slot"));
	PG_RETURN_VOID();
}
