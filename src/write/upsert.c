/*
 * upsert.c
 *		The SPI statements that change a bucket table.
 *
 * The claim has settled whether a bucket has a row, so the upsert is a plain
 * INSERT or a plain UPDATE by TID.  ON CONFLICT would search the index again,
 * and lock the row and log that lock before updating it.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/kind.h"
#include "table/node.h"
#include "write/by_tid.h"
#include "write/changes.h"
#include "write/upsert.h"

/* Fewer rows than this are quicker with a statement each. */
#define MIN_ROWS_FOR_BATCH 3

/*
 * A statement's inputs for one row: parameters $1.., or columns c1.. of the
 * relation "batch".  INSERT takes the row and the bucket; UPDATE takes the
 * TID, the xmin and the merged columns.
 */
typedef struct Inputs
{
	int count;
	Oid *types;
	Datum *values;
	bool *isnull;
} Inputs;

/* What to go back to after the statements */
typedef struct Caller
{
	SavedRole role;
	bool pinned;
} Caller;

static void
add_input(Inputs *inputs, Oid type, Datum value, bool isnull)
{
	inputs->types[inputs->count] = type;
	inputs->values[inputs->count] = value;
	inputs->isnull[inputs->count++] = isnull;
}

static void
allocate_inputs(Inputs *inputs, const CounterTable *table)
{
	int most = table->ncolumns + 1;

	inputs->count = 0;
	inputs->types = palloc(most * sizeof(Oid));
	inputs->values = palloc(most * sizeof(Datum));
	inputs->isnull = palloc(most * sizeof(bool));
}

static void
fill_inputs(Inputs *inputs, const CounterTable *table, const BucketWrite *write)
{
	const Claim *claim = &write->claim;

	inputs->count = 0;
	if (claim->has_row)
	{
		add_input(inputs, TIDOID, PointerGetDatum(&claim->tid), false);
		add_input(inputs, XIDOID, TransactionIdGetDatum(claim->xmin), false);
	}
	for (int i = claim->has_row ? table->nkeys : 0; i < table->ncolumns; i++)
		add_input(inputs, table->columns[i].type, write->row[i].value,
				  write->row[i].isnull);
	if (!claim->has_row)
		add_input(inputs, INT4OID, Int32GetDatum(claim->bucket), false);
}

static char *
insert_sql(const CounterTable *table, bool batch)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "INSERT INTO %s (", qualified_name(table->relid));
	for (int i = 0; i < table->ncolumns; i++)
		appendStringInfo(&sql, "%s, ", quote_identifier(table->columns[i].name));
	appendStringInfo(&sql, "%s) SELECT ", quote_identifier(table->bucket.name));
	for (int i = 0; i <= table->ncolumns; i++)
		appendStringInfo(&sql, "%s%s%d", i > 0 ? ", " : "", batch ? "c" : "$", i + 1);
	if (batch)
		appendStringInfoString(&sql, " FROM batch");
	return sql.data;
}

static char *
update_sql(const CounterTable *table, bool batch)
{
	const char *input = batch ? "batch.c" : "$";
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "UPDATE ONLY %s t SET ", qualified_name(table->relid));
	for (int i = 0; i < table->nvalues; i++)
		appendStringInfo(&sql, "%s%s = %s%d", i > 0 ? ", " : "",
						 quote_identifier(table->columns[table->nkeys + i].name), input,
						 i + 3);
	appendStringInfo(&sql, "%s WHERE t.ctid " EQUALS " %s1 AND t.xmin " EQUALS " %s2",
					 batch ? " FROM batch" : "", input, input);
	return sql.data;
}

static char *
statement_sql(const CounterTable *table, TableStatement statement)
{
	if (statement == DELETE_MANY)
		return psprintf("DELETE FROM ONLY %s WHERE ctid " EQUALS " ANY ($1)",
						qualified_name(table->relid));
	if (statement == INSERT_ONE || statement == INSERT_MANY)
		return insert_sql(table, statement == INSERT_MANY);
	if (statement == TRY_INSERT_ONE || statement == TRY_INSERT_MANY)
		return psprintf("%s ON CONFLICT DO NOTHING",
						insert_sql(table, statement == TRY_INSERT_MANY));
	return update_sql(table, statement == UPDATE_MANY);
}

/* Returns the number of rows changed.  The caller is connected, and is the owner. */
static uint64
execute(CounterTable *table, TableStatement statement, const Inputs *parameters)
{
	char *nulls = palloc(parameters->count + 1);

	for (int i = 0; i < parameters->count; i++)
		nulls[i] = parameters->isnull[i] ? 'n' : ' ';
	if (!kept_plan_is_usable(table->plans[statement]))
		prepare_by_tid(&table->plans[statement], table->relid,
					   statement_sql(table, statement), parameters->count,
					   parameters->types);

	return execute_by_tid(table->plans[statement], table->relid, parameters->values,
						  nulls, statement == DELETE_MANY || table->has_write_triggers,
						  table->has_plain_writes && table_is_current(table));
}

static TupleDesc
describe_batch(const Inputs *inputs)
{
	TupleDesc tupdesc = CreateTemplateTupleDesc(inputs->count);

	for (int i = 0; i < inputs->count; i++)
		TupleDescInitEntry(tupdesc, (AttrNumber) (i + 1), psprintf("c%d", i + 1),
						   inputs->types[i], -1, 0);
	return tupdesc;
}

static uint64
execute_batch(CounterTable *table, List *writes, TableStatement statement)
{
	Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
	EphemeralNamedRelationData batch = {.md = {.name = "batch",
											   .enrtype = ENR_NAMED_TUPLESTORE,
											   .enrtuples = MIN_ROWS_FOR_BATCH},
										.reldata = rows};
	Inputs none = {0};
	Inputs inputs;
	ListCell *cell;
	uint64 changed;

	allocate_inputs(&inputs, table);
	foreach(cell, writes)
	{
		fill_inputs(&inputs, table, lfirst(cell));
		if (batch.md.tupdesc == NULL)
			batch.md.tupdesc = describe_batch(&inputs);
		tuplestore_putvalues(rows, batch.md.tupdesc, inputs.values, inputs.isnull);
	}

	if (SPI_register_relation(&batch) != SPI_OK_REL_REGISTER)
		elog(ERROR, "SPI_register_relation failed");
	changed = execute(table, statement, &none);
	SPI_unregister_relation(batch.md.name);
	tuplestore_end(rows);
	return changed;
}

static uint64
execute_each(CounterTable *table, List *writes, TableStatement statement)
{
	uint64 changed = 0;
	Inputs inputs;
	ListCell *cell;

	allocate_inputs(&inputs, table);
	foreach(cell, writes)
	{
		fill_inputs(&inputs, table, lfirst(cell));
		changed += execute(table, statement, &inputs);
	}
	return changed;
}

/* A statement that takes no claims got to some rows first.  Finds out which. */
static void
mark_missed(CounterTable *table, List *updates)
{
	Relation heap = table_open(table->relid, NoLock);
	TupleTableSlot *slot = table_slot_create(heap, NULL);
	ListCell *cell;

	foreach(cell, updates)
	{
		BucketWrite *write = lfirst(cell);
		HeapTupleHeader header;

		write->missed = true;
		if (!table_tuple_fetch_row_version(heap, &write->claim.tid, SnapshotAny, slot))
			continue;
		header = ExecFetchSlotHeapTuple(slot, false, NULL)->t_data;
		write->missed =
			HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask) ||
			!TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetUpdateXid(header));
	}
	ExecDropSingleTupleTableSlot(slot);
	table_close(heap, NoLock);
}

/* Runs whichever form of a statement is quicker.  False if it passed over some row. */
static bool
write_rows(CounterTable *table, List *writes, TableStatement for_one,
		   TableStatement for_many)
{
	return writes == NIL || (list_length(writes) < MIN_ROWS_FOR_BATCH
								 ? execute_each(table, writes, for_one)
								 : execute_batch(table, writes, for_many)) ==
								(uint64) list_length(writes);
}

static Caller
begin_statements(CounterTable *table)
{
	Caller caller;

	refuse_copy_of_publisher(table);
	table_prepare_for_writes(table);
	note_change(table);
	note_writing(table->relid);

	/* A caller may hold only a stronger lock, and a kept plan must need no new one. */
	LockRelationOid(table->relid, RowExclusiveLock);

	/* Our lock does not hold off new statistics or indexes, with their expressions. */
	AcceptInvalidationMessages();
	caller.pinned = table->pin_settings || !table_is_current(table);
	become_owner(table->owner, caller.pinned, &caller.role);
	if (!caller.pinned)
		begin_fixed_search_path();
	spi_connect();
	return caller;
}

static void
end_statements(const Caller *caller)
{
	note_writing(InvalidOid);
	spi_finish();
	if (!caller->pinned)
		end_fixed_search_path();
	restore_role(&caller->role);
}

void
release_claims(const BucketWrite *writes, int count)
{
	for (int i = 0; i < count; i++)
		claim_release(&writes[i].claim);
}

/* Tells the upkeep worker of the work that a write to a claimed bucket leaves. */
static inline void
note_write(const CounterTable *table, const BucketWrite *write)
{
	const Claim *claim = &write->claim;

	/* Without the claim, the statement could have to wait for another writer. */
	Assert(claim->locked ? holds_lock(&claim->lock, ExclusiveLock) : claim->has_row);
	Assert(is_own_bucket(claim->bucket));
	if (OidIsValid(table->whole))
	{
		note_unsettled_key();
		return;
	}
	if (OidIsValid(table->unsettled_index) && claim->bucket != first_own_bucket())
		note_unsettled_key();
	if (claim->bucket != first_own_bucket() || row_is_hidden(table, write->row))
		note_spare_rows(table->relid);
}

static bool
upsert(CounterTable *table, BucketWrite *writes, int count, bool tentative)
{
	bool written;
	List *inserts = NIL;
	List *updates = NIL;
	Caller caller = begin_statements(table);

	for (int i = 0; i < count; i++)
	{
		writes[i].missed = false;
		if (writes[i].claim.bucket != FILED_BUCKET)
			note_write(table, &writes[i]);
		if (writes[i].claim.has_row)
			updates = lappend(updates, &writes[i]);
		else
			inserts = lappend(inserts, &writes[i]);
	}
	if (!(written = write_rows(table, updates, UPDATE_ONE, UPDATE_MANY)))
		mark_missed(table, updates);
	if (tentative)
		written =
			written && write_rows(table, inserts, TRY_INSERT_ONE, TRY_INSERT_MANY);
	else if (!write_rows(table, inserts, INSERT_ONE, INSERT_MANY))
		elog(ERROR, "rows inserted into %s were not stored", table->name);
	end_statements(&caller);
	return written;
}

static void
finish_writes(CounterTable *table, const BucketWrite *writes, int count)
{
	for (int i = 0; i < count; i++)
	{
		claim_release(&writes[i].claim);
		if (writes[i].claim.has_row && !writes[i].missed)
			serializable_note_write(table, writes[i].row);
	}
}

/* Stores each row in its claimed bucket, and releases the claims. */
void
upsert_buckets(CounterTable *table, BucketWrite *writes, int count)
{
	(void) upsert(table, writes, count, false);
	finish_writes(table, writes, count);
}

/* An abort releases the predicate locks, and expects to find the level that took them. */
static void
restore_isolation_level(int code, Datum level)
{
	XactIsoLevel = DatumGetInt32(level);
}

/*
 * As upsert_buckets, but false, with only some rows stored, if another statement got to
 * any bucket first.  Above READ COMMITTED that would be an error, so the statements run
 * at that level.  The transaction's snapshot may move on meanwhile, and so miss conflicts
 * with readers that have committed.  So it must be committing, and have read nothing.
 */
bool
try_upsert_buckets(CounterTable *table, BucketWrite *writes, int count)
{
	int level = XactIsoLevel;
	bool written;

	PG_ENSURE_ERROR_CLEANUP(restore_isolation_level, Int32GetDatum(level));
	{
		XactIsoLevel = XACT_READ_COMMITTED;
		written = upsert(table, writes, count, true);
	}
	PG_END_ENSURE_ERROR_CLEANUP(restore_isolation_level, Int32GetDatum(level));
	XactIsoLevel = level;
	finish_writes(table, writes, count);
	return written;
}

/* Deletes rows that are claimed or that lock_scanned_row has locked, given as ItemPointers. */
void
delete_locked_rows(CounterTable *table, List *tids)
{
	Inputs inputs;
	Caller caller;

	if (tids == NIL)
		return;
	caller = begin_statements(table);
	allocate_inputs(&inputs, table);
	add_input(&inputs, TIDARRAYOID, tid_array(tids), false);
	if (execute(table, DELETE_MANY, &inputs) != (uint64) list_length(tids))
		elog(ERROR, "locked rows of %s were not deleted", table->name);
	end_statements(&caller);
}
