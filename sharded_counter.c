/*
 * sharded_counter.c
 *		Module set-up, and the functions of named counters.
 *
 * A counter is spread over (key, bucket) rows.  An increment is collected in
 * memory (src/write/collect.c); at commit it claims a free bucket picked by the
 * clock (claim.c, spread.c) and is upserted there through SPI (upsert.c).  A
 * read merges the key's rows with what is still pending (src/read).
 * src/README.md has the whole account.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "async/async.h"
#include "citus/citus.h"
#include "ddl/ddl.h"
#include "dml/dml.h"
#include "join/join.h"
#include "named/named.h"
#include "quota/quota.h"
#include "read/read.h"
#include "remove/remove.h"
#include "share/share.h"
#include "slot/slot.h"
#include "stock/stock.h"
#include "support/arguments.h"
#include "table/node.h"
#include "table/privileges.h"
#include "table/storage.h"
#include "throttle/throttle.h"
#include "track/track.h"
#include "transaction/transaction.h"
#include "typed/typed.h"
#include "worker/upkeep.h"
#include "write/cursors.h"
#include "write/pending.h"
#include "write/spread.h"
#include "write/write.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(sc_increment);
PG_FUNCTION_INFO_V1(sc_total);
PG_FUNCTION_INFO_V1(sc_reset);

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	register_kind(&named_kind);
	register_kind(&typed_kind);
	register_joined_kind();
	register_tracked_kinds();
	register_kind(&stock_kind);
	register_kind(&quota_kind);
	register_kind(&slot_kind);

	register_storage(&citus_storage);
	register_storage(&local_storage);

	/* These define settings and set hooks, in any order. */
	table_cache_init();
	node_init();
	pending_init();
	cursors_init();
	spread_init();
	merge_plan_init();
	ddl_hooks_init();
	view_hooks_init();
	unmerged_init();
	remote_read_init();
	track_init();
	async_init();
	share_init();
	upkeep_init();
	throttle_init();
	transaction_init();
	foreign_init();

	MarkGUCPrefixReserved("sharded_counter");
}

/* sc_increment(key text, delta bigint) returns void */
Datum
sc_increment(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&named_counters, ACL_INSERT, RowExclusiveLock};
	NullableDatum row[NAMED_COLUMNS] = {
		[NAMED_KEY] = required_argument(fcinfo, 0, "key"),
		[NAMED_TOTAL] = required_argument(fcinfo, 1, "delta"),
		[NAMED_LAST_SEEN] = {
			TimestampTzGetDatum(GetCurrentTransactionStartTimestamp())}};

	check_can_write("sc_increment()");
	collect(builtin_open(&access), row);
	PG_RETURN_VOID();
}

/* sc_total(key text) returns bigint */
Datum
sc_total(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&named_counters, ACL_SELECT, AccessShareLock};
	NullableDatum key = required_argument(fcinfo, 0, "key");
	CounterTable *table = builtin_open(&access);

	check_key(table, &key);
	return named_total(read_key(table, &key));
}

/* sc_reset(key text) returns bigint */
Datum
sc_reset(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&named_counters, ACL_DELETE, RowExclusiveLock};
	NullableDatum key = required_argument(fcinfo, 0, "key");
	CounterTable *table;

	check_can_write("sc_reset()");
	table = builtin_open(&access);
	check_key(table, &key);
	return named_total(reset_key(table, &key));
}
