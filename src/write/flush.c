/*
 * flush.c
 *		Writing a table's pending deltas.
 *
 * They are normally written at commit, so no row is locked while the application
 * thinks.  DDL, a repair or a distributed read can have them written earlier; a
 * rollback to a savepoint then makes them pending again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "support/role.h"
#include "table/kind.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/pending.h"
#include "write/write.h"

static void
write_by_kind(CounterTable *table, PendingStore *store, WriteMode mode)
{
	PendingScan *scan = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter delta", ALLOCSET_DEFAULT_SIZES);
	NullableDatum *delta;

	while ((delta = pending_scan_next(scan)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		table->kind->write_delta(table, delta, mode == WRITE_AT_COMMIT);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
	pending_scan_end(scan);
}

static void
write_by_clock(CounterTable *table, PendingStore *store, WriteMode mode)
{
	NullableDatum *delta;
	PendingScan *scan;
	Writer *writer;
	WriteBatch batch;

	/* Most transactions have one batch, and can spare the memory of a scan and a writer. */
	batch.mode = mode;
	batch.caller = pending_added_by(store);
	batch.count = pending_list(store, batch.deltas, WRITE_BATCH_ROWS);
	if (batch.count > 0)
		table->storage->write(table, &batch);
	if (batch.count >= 0)
		return;

	scan = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);
	writer = writer_begin(table, mode, batch.caller);
	while ((delta = pending_scan_next(scan)) != NULL)
		writer_add(writer, delta);
	writer_end(writer);
	pending_scan_end(scan);
}

/* Its triggers add to other stores meanwhile. */
static void
write_with_triggers(CounterTable *table, PendingStore *store, WriteMode mode)
{
	pending_pin(store);
	PG_TRY();
	{
		write_by_clock(table, store, mode);
	}
	PG_FINALLY();
	{
		pending_pin(NULL);
	}
	PG_END_TRY();
}

static bool
has_row_triggers(CounterTable *table)
{
	if (unlikely(!table->writable))
		table_prepare_for_writes(table);
	return table->has_row_triggers;
}

/* Leaves the deltas pending too.  Returns whether a user's function may have run. */
static bool
write_pending(Oid relid, WriteMode mode)
{
	CounterTable *table = table_get(relid);
	PendingStore *store = pending_store(table, NULL);

	if (table->kind->write_delta != NULL)
		write_by_kind(table, store, mode);
	else if (has_row_triggers(table))
		write_with_triggers(table, store, mode);
	else
		write_by_clock(table, store, mode);
	return table->pin_settings || table->keys_run_user_code ||
		   !table_is_current(table) || !merges_without_user_code(table);
}

/* At commit, while their triggers may still add deltas.  Returns whether there were any. */
bool
write_tables_with_triggers(void)
{
	bool wrote = false;
	ListCell *cell;

	foreach(cell, pending_tables())
		if (has_row_triggers(table_get(lfirst_oid(cell))))
		{
			(void) write_pending(lfirst_oid(cell), WRITE_AT_COMMIT);
			pending_discard(lfirst_oid(cell));
			wrote = true;
		}
	return wrote;
}

/* At commit.  Returns whether a user's function may have run. */
bool
write_all_pending(void)
{
	bool ran_user_code = false;
	ListCell *cell;

	foreach(cell, pending_tables())
		ran_user_code |= write_pending(lfirst_oid(cell), WRITE_AT_COMMIT);
	return ran_user_code;
}

static void
flush_leaf(Oid relid)
{
	if (inside_counter())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot write pending increments from a function that a counter "
					   "calls"));
	(void) write_pending(relid, WRITE_EARLY);
	pending_discard(relid);
	CommandCounterIncrement();
}

/* Writes what is pending for a table and its partitions now. */
void
flush_table(Oid relid)
{
	ListCell *cell;

	foreach(cell, pending_tables())
		if (is_or_is_under(lfirst_oid(cell), relid))
			flush_leaf(lfirst_oid(cell));
}

void
flush_all_tables(void)
{
	ListCell *cell;

	foreach(cell, pending_tables())
		flush_leaf(lfirst_oid(cell));
}
