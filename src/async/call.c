/*
 * call.c
 *		sc_increment_async, and the function behind sc_async_status.
 *
 * A call is checked as sc_increment is, but keeps clear of locks: they are
 * much of the cost, and it need not wait while the table is locked.  So it
 * remembers that the counter was sound, until an invalidation says otherwise.
 * Whoever writes the increment locks the counter and checks it again.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/fmgrprotos.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "async/async.h"
#include "named/named.h"
#include "support/arguments.h"
#include "table/privileges.h"
#include "table/storage.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_increment_async);
PG_FUNCTION_INFO_V1(sc_async_status);

/* If the view is valid, the counter takes any key that is short enough. */
static Oid sound_view;
static Oid sound_table;

static void
relation_changed(Datum arg, Oid relid)
{
	if (!OidIsValid(relid) || relid == sound_view || relid == sound_table)
		sound_view = InvalidOid;
}

void
async_init(void)
{
	worker_init();
	if (!process_shared_preload_libraries_in_progress)
		return;
	queue_init(load_saved_queues);
	register_workers_for_saved_queues();
	CacheRegisterRelcacheCallback(relation_changed, 0);
}

static bool
is_without_checks(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	bool without;

	if (!HeapTupleIsValid(tuple))
		return false;
	without = ((Form_pg_class) GETSTRUCT(tuple))->relchecks == 0;
	ReleaseSysCache(tuple);
	return without;
}

/* The counter's view, if it cannot be examined now and has no rules for keys anyway */
static Oid
view_if_locked(void)
{
	Oid schema = extension_schema();
	Oid view = get_relname_relid(named_counters.view, schema);
	Oid table = get_relname_relid("sc_buckets", schema);

	if (!OidIsValid(view) || !is_without_checks(table) || is_distributed(table) ||
		(ConditionalLockRelationOid(view, AccessShareLock) &&
		 ConditionalLockRelationOid(table, AccessShareLock)))
		return InvalidOid;
	return view;
}

/* Raises sc_increment's errors, or returns the counter's view if a worker can write it. */
static Oid
check_call(const text *key, const NullableDatum *row)
{
	static BuiltinAccess access = {&named_counters, ACL_INSERT, AccessShareLock};
	CounterTable *table;

	if (likely(VARSIZE_ANY_EXHDR(key) <= MAX_KEY_BYTES))
	{
		Oid view = OidIsValid(sound_view) ? sound_view : view_if_locked();

		if (likely(OidIsValid(view)))
		{
			counter_check_privilege(view, ACL_INSERT);
			return view;
		}
	}

	table = builtin_open(&access);
	if (table_is_distributed(table))
		return InvalidOid;
	if (check_row(table, row)->checks == NULL && !table->partitioned &&
		table_is_current(table))
	{
		sound_view = table->view;
		sound_table = table->relid;
	}
	return table->view;
}

/* sc_increment_async(key text, delta bigint) returns void */
Datum
sc_increment_async(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&named_counters, ACL_INSERT, RowExclusiveLock};
	text *key = DatumGetTextPP(required_argument(fcinfo, 0, "key").value);
	int64 amount = DatumGetInt64(required_argument(fcinfo, 1, "delta").value);
	NullableDatum row[NAMED_COLUMNS];
	Oid view;

	check_can_write("sc_increment_async()");
	named_row(row, PointerGetDatum(key), amount, GetCurrentTransactionStartTimestamp());
	view = queues_exist() ? check_call(key, row) : InvalidOid;
	if (!OidIsValid(view) || !batch_add(view, key, amount))
		collect(builtin_open(&access), row);
	PG_RETURN_VOID();
}

/* The columns of sc_async_status */
enum
{
	STATUS_ACTIVE,
	STATUS_PENDING_KEYS,
	STATUS_OLDEST_PENDING,
	STATUS_LAST_FLUSH,
	STATUS_FALLBACKS,
	STATUS_ERRORS,
	STATUS_COLUMNS
};

/* _sc_async_status() returns one row, or none to a caller who may not know */
Datum
sc_async_status(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	Oid view = get_relname_relid(named_counters.view, extension_schema());
	Datum values[STATUS_COLUMNS] = {0};
	bool nulls[STATUS_COLUMNS] = {0};
	QueueStatus status = {0};

	InitMaterializedSRF(fcinfo, 0);
	if (!has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS) &&
		!(OidIsValid(view) && counter_has_privilege(view, ACL_SELECT)))
		PG_RETURN_VOID();
	if (queues_exist())
		status = queue_status(view);

	values[STATUS_ACTIVE] = BoolGetDatum(queues_exist() && !RecoveryInProgress());
	values[STATUS_PENDING_KEYS] = Int64GetDatum(status.pending_keys);
	if (status.oldest != 0)
		values[STATUS_OLDEST_PENDING] = DirectFunctionCall2(
			timestamp_mi, TimestampTzGetDatum(GetCurrentTimestamp()),
			TimestampTzGetDatum(status.oldest));
	nulls[STATUS_OLDEST_PENDING] = status.oldest == 0;
	values[STATUS_LAST_FLUSH] = TimestampTzGetDatum(status.flushed_at);
	nulls[STATUS_LAST_FLUSH] = status.flushed_at == 0;
	values[STATUS_FALLBACKS] = Int64GetDatum(status.fallbacks);
	nulls[STATUS_FALLBACKS] = !queues_exist(); /* there is nowhere to count them */
	values[STATUS_ERRORS] = Int64GetDatum(status.errors);
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	PG_RETURN_VOID();
}
