/*
 * reservations.c
 *		Reading and writing the table sc_quota_reservations.
 *
 * Locking rules: a reservation is locked before it is released or deleted, and
 * never by the holder of a quota's brief lock.  Readers lock none.
 *
 * Snapshot rules: a scan reads every version and then tests it against its
 * snapshot, so as to take no predicate locks.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "dml/dml.h"
#include "quota/reservations.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/storage.h"
#include "write/by_tid.h"

#define TABLE_NAME "sc_quota_reservations"

/* The table starts as a quota's key does.  Up to expires_at it is the index by expiry. */
enum
{
	RESERVATION_RELEASED = QUOTA_TIME_ZONE,
	RESERVATION_EXPIRES_AT,
	RESERVATION_RESETS_AT,
	RESERVATION_AMOUNT,
	RESERVATION_NODE,
	RESERVATION_ID,
	RESERVATION_TIME_ZONE, /* not under 1.1's catalog */
	RESERVATION_COLUMNS
};

static Oid column_types[RESERVATION_COLUMNS] = {
	TEXTOID,		INTERVALOID, BOOLOID, TIMESTAMPTZOID, BOOLOID, TIMESTAMPTZOID,
	TIMESTAMPTZOID, INT8OID,	 INT4OID, UUIDOID,		  TEXTOID};

static void
report_altered(const char *name)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("relation \"%s\" of extension \"sharded_counter\" is missing or was "
				   "altered",
				   name));
}

/* The database's owner can alter the table, and we read raw datums. */
static bool
has_expected_form(Relation heap, int ncolumns)
{
	TupleDesc tupdesc = RelationGetDescr(heap);

	if (heap->rd_rel->relkind != RELKIND_RELATION ||
		heap->rd_tableam != GetHeapamTableAmRoutine() ||
		storage_of(RelationGetRelid(heap)) != &local_storage ||
		tupdesc->natts != ncolumns)
		return false;
	for (int i = 0; i < ncolumns; i++)
		if (TupleDescAttr(tupdesc, i)->atttypid != column_types[i])
			return false;
	return true;
}

void
reservations_open(Reservations *reservations, const CounterTable *table,
				  LOCKMODE lockmode)
{
	Oid relid = get_relname_relid(TABLE_NAME, extension_schema());
	int ncolumns = has_all_columns(table) ? RESERVATION_COLUMNS : RESERVATION_TIME_ZONE;

	if (!OidIsValid(relid))
		report_altered(TABLE_NAME);
	lock_relation_until_end(relid, lockmode);
	*reservations =
		(Reservations){.heap = table_open(relid, NoLock), .ncolumns = ncolumns};
	if (!has_expected_form(reservations->heap, ncolumns))
		report_altered(TABLE_NAME);
	reservations->slot = table_slot_create(reservations->heap, NULL);
}

static void
end_scan(Reservations *reservations)
{
	if (reservations->scan == NULL)
		return;
	ExecClearTuple(reservations->slot);
	index_endscan(reservations->scan);
	index_close(reservations->index, NoLock);
	reservations->scan = NULL;
}

void
reservations_close(Reservations *reservations)
{
	end_scan(reservations);
	ExecDropSingleTupleTableSlot(reservations->slot);
	table_close(reservations->heap, NoLock);
}

static void
seek(Reservations *reservations, Snapshot snapshot, int first_column, int last_column,
	 ScanKey keys, int nkeys)
{
	Oid index = find_btree_on(reservations->heap, first_column + 1,
							  last_column - first_column + 1);

	if (!OidIsValid(index))
		report_altered(TABLE_NAME);
	end_scan(reservations);
	reservations->snapshot = snapshot;
	reservations->time_zone = NULL;
	reservations->index = index_open(index, NoLock);
	reservations->scan =
		begin_index_scan(reservations->heap, reservations->index, SnapshotAny, nkeys);
	index_rescan(reservations->scan, keys, nkeys, NULL, 0);
}

void
seek_all(Reservations *reservations, Snapshot snapshot)
{
	seek(reservations, snapshot, QUOTA_KEY, RESERVATION_EXPIRES_AT, NULL, 0);
}

void
seek_id(Reservations *reservations, Snapshot snapshot, Datum id)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_UUID_EQ, id);
	seek(reservations, snapshot, RESERVATION_ID, RESERVATION_ID, &key, 1);
}

/* Those of a quota that expire after one time, and no later than another */
void
seek_expiring(Reservations *reservations, Snapshot snapshot, const NullableDatum *key,
			  bool released, TimestampTz after, TimestampTz until)
{
	static const Oid equal[RESERVATION_RELEASED] = {F_TEXTEQ, F_INTERVAL_EQ, F_BOOLEQ,
													F_TIMESTAMPTZ_EQ};
	ScanKeyData keys[RESERVATION_RELEASED + 3];
	ScanKey next = keys;

	for (int i = 0; i < RESERVATION_RELEASED; i++)
		ScanKeyInit(next++, (AttrNumber) (i + 1), BTEqualStrategyNumber, equal[i],
					key[i].value);
	ScanKeyInit(next++, RESERVATION_RELEASED + 1, BTEqualStrategyNumber, F_BOOLEQ,
				BoolGetDatum(released));
	ScanKeyInit(next++, RESERVATION_EXPIRES_AT + 1, BTGreaterStrategyNumber,
				F_TIMESTAMPTZ_GT, TimestampTzGetDatum(after));
	ScanKeyInit(next, RESERVATION_EXPIRES_AT + 1, BTLessEqualStrategyNumber,
				F_TIMESTAMPTZ_LE, TimestampTzGetDatum(until));
	seek(reservations, snapshot, QUOTA_KEY, RESERVATION_EXPIRES_AT, keys,
		 lengthof(keys));
	if (reservations->ncolumns == RESERVATION_COLUMNS)
		reservations->time_zone = &key[QUOTA_TIME_ZONE];
}

static void
read_found(Reservations *reservations)
{
	Reservation *found = &reservations->found;
	NullableDatum row[RESERVATION_COLUMNS] = {0};

	row_from_slot(reservations->slot, row, reservations->ncolumns);
	for (int i = 0; i < reservations->ncolumns; i++)
		if (row[i].isnull)
			report_altered(TABLE_NAME);
	memcpy(found->key, row, sizeof(found->key));
	found->key[QUOTA_TIME_ZONE] = row[RESERVATION_TIME_ZONE];
	found->released = DatumGetBool(row[RESERVATION_RELEASED].value);
	found->expires_at = DatumGetTimestampTz(row[RESERVATION_EXPIRES_AT].value);
	found->resets_at = DatumGetTimestampTz(row[RESERVATION_RESETS_AT].value);
	found->amount = DatumGetInt64(row[RESERVATION_AMOUNT].value);
	found->node = DatumGetInt32(row[RESERVATION_NODE].value);
	found->tid = reservations->slot->tts_tid;
	if (found->amount <= 0 || !IS_VALID_TIMESTAMP(found->expires_at) ||
		!IS_VALID_TIMESTAMP(found->resets_at))
		report_altered(TABLE_NAME);
}

static bool
is_in_wanted_zone(const Reservations *reservations)
{
	return reservations->time_zone == NULL ||
		   DatumGetBool(DirectFunctionCall2Coll(
			   texteq, C_COLLATION_OID, reservations->time_zone->value,
			   reservations->found.key[QUOTA_TIME_ZONE].value));
}

bool
next_reservation(Reservations *reservations)
{
	while (index_getnext_slot(reservations->scan, ForwardScanDirection,
							  reservations->slot))
	{
		CHECK_FOR_INTERRUPTS();
		if (!table_tuple_satisfies_snapshot(reservations->heap, reservations->slot,
											reservations->snapshot))
			continue;
		read_found(reservations);
		if (is_in_wanted_zone(reservations))
			return true;
	}
	return false;
}

/*
 * Locks the last version of the one found, and reads that.  False if it is gone,
 * or is in use and we are not to wait.
 */
bool
lock_reservation(Reservations *reservations, bool wait)
{
	TM_FailureData failure;

	if (table_tuple_lock(reservations->heap, &reservations->found.tid,
						 reservations->snapshot, reservations->slot,
						 GetCurrentCommandId(true), LockTupleExclusive,
						 wait ? LockWaitBlock : LockWaitSkip,
						 TUPLE_LOCK_FLAG_FIND_LAST_VERSION, &failure) != TM_Ok)
		return false;
	read_found(reservations);
	return true;
}

/* Has the owner added nothing that could run a query during a write? */
static bool
has_plain_writes(Relation heap)
{
	const TupleConstr *constraints = RelationGetDescr(heap)->constr;

	return heap->trigdesc == NULL && heap->rd_rules == NULL &&
		   !heap->rd_rel->relrowsecurity &&
		   (constraints == NULL || constraints->num_check == 0);
}

/* Runs a statement as the table's owner.  Its text is split where the table is named. */
static void
change_rows(Reservations *reservations, SPIPlanPtr *plan, const char *verb,
			const char *rest, int nargs, Oid *types, Datum *values, int rows)
{
	Oid relid = RelationGetRelid(reservations->heap);
	SavedRole saved;

	become_owner(reservations->heap->rd_rel->relowner, true, &saved);
	spi_connect();
	if (!kept_plan_is_usable(*plan))
		prepare_by_tid(plan, relid,
					   psprintf("%s %s %s", verb, qualified_name(relid), rest), nargs,
					   types);
	if (execute_by_tid(*plan, relid, values, NULL, true,
					   has_plain_writes(reservations->heap)) != (uint64) rows)
		report_altered(TABLE_NAME);
	spi_finish();
	restore_role(&saved);
	CommandCounterIncrement();
}

/* Returns its id. */
Datum
insert_reservation(Reservations *reservations, const Reservation *reservation)
{
	static SPIPlanPtr plans[2];
	bool has_zone = reservations->ncolumns == RESERVATION_COLUMNS;
	Datum values[RESERVATION_COLUMNS] = {
		[RESERVATION_RELEASED] = BoolGetDatum(false),
		[RESERVATION_EXPIRES_AT] = TimestampTzGetDatum(reservation->expires_at),
		[RESERVATION_RESETS_AT] = TimestampTzGetDatum(reservation->resets_at),
		[RESERVATION_AMOUNT] = Int64GetDatum(reservation->amount),
		[RESERVATION_NODE] = Int32GetDatum(own_node()),
		[RESERVATION_ID] = OidFunctionCall0(F_GEN_RANDOM_UUID),
		[RESERVATION_TIME_ZONE] = reservation->key[QUOTA_TIME_ZONE].value};

	for (int i = 0; i < RESERVATION_RELEASED; i++)
		values[i] = reservation->key[i].value;
	change_rows(reservations, &plans[has_zone], "INSERT INTO",
				has_zone ? "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
						 : "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
				reservations->ncolumns, column_types, values, 1);
	return values[RESERVATION_ID];
}

static void
change_locked_rows(Reservations *reservations, SPIPlanPtr *plan, const char *verb,
				   const char *rest, List *tids)
{
	Oid type = TIDARRAYOID;
	Datum array;

	if (tids == NIL)
		return;
	array = tid_array(tids);
	change_rows(reservations, plan, verb, rest, 1, &type, &array, list_length(tids));
}

void
delete_reservations(Reservations *reservations, List *tids)
{
	static SPIPlanPtr plan;

	change_locked_rows(reservations, &plan, "DELETE FROM ONLY",
					   "WHERE ctid " EQUALS " ANY ($1)", tids);
}

List *
add_found_tid(const Reservations *reservations, List *tids)
{
	ItemPointer tid = palloc(sizeof(ItemPointerData));

	*tid = reservations->found.tid;
	return lappend(tids, tid);
}

/* Adds up the rest of a scan, for the two periods that count. */
void
sum_reservations(Reservations *reservations, Period period, int64 *by_age)
{
	by_age[AGE_CURRENT] = by_age[AGE_PREVIOUS] = 0;
	while (next_reservation(reservations))
	{
		Age age = age_in(period, reservations->found.resets_at);

		if (age != AGE_LAPSED)
			by_age[age] = saturating_add(by_age[age], reservations->found.amount);
	}
}

/*
 * Releases this node's reservations in the rest of a scan, and returns how many.
 * They are taken off a change, which the caller must then charge.
 */
int
release_reservations(Reservations *reservations, const Quota *quota, bool wait,
					 Usage *change)
{
	static SPIPlanPtr plan;
	const Reservation *found = &reservations->found;
	List *tids = NIL;

	while (next_reservation(reservations))
		if (found->node == own_node() && lock_reservation(reservations, wait) &&
			!found->released)
		{
			usage_add(&quota->calendar, change,
					  &(Usage){found->resets_at, .reserved = {-found->amount}});
			tids = add_found_tid(reservations, tids);
		}
	change_locked_rows(reservations, &plan, "UPDATE ONLY",
					   "SET released = true WHERE ctid " EQUALS " ANY ($1)", tids);
	return list_length(tids);
}
