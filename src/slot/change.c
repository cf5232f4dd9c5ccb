/*
 * change.c
 *		Acquiring, renewing and releasing slots, at once and without waiting.
 *
 * Until a transaction commits, others count every slot that it could leave held.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/fmgroids.h"
#include "utils/timestamp.h"

#include "slot/slot.h"
#include "write/changes.h"
#include "write/upsert.h"

/* An acquisition removes up to this many expired slots, and leaves the rest to the worker. */
#define MOST_SLOTS_TIDIED 8

/* Claims those of a slot's firm rows that are free, and returns how many. */
static int
claim_rows(const Pool *pool, const Slot *slot, BucketWrite *claimed)
{
	uint32 hash = key_hash(pool->table, slot->key);
	int count = 0;
	ListCell *cell;
	Probe probe;

	probe_begin(&probe, pool->table, NULL);
	foreach(cell, slot->buckets)
	{
		Claim *claim = &claimed[count].claim;

		if (!is_own_bucket(lfirst_int(cell)) ||
			!claim_if_free(&probe, slot->key, hash, lfirst_int(cell), claim))
			continue;
		if (claim->has_row)
			count++;
		else
			claim_release(claim);
	}
	probe_end(&probe);
	return count;
}

static void
delete_claimed(const Pool *pool, BucketWrite *claimed, int count)
{
	List *tids = NIL;

	for (int i = 0; i < count; i++)
		tids = lappend(tids, &claimed[i].claim.tid);
	delete_locked_rows(pool->table, tids);
	release_claims(claimed, count);
	CommandCounterIncrement();
}

/* Deletes all of a slot's rows, or none if any is in use. */
static bool
try_to_remove(const Pool *pool, const Slot *slot)
{
	BucketWrite *claimed = palloc(list_length(slot->buckets) * sizeof(BucketWrite));
	int count;

	if (slot->is_in_use)
		return false;
	if ((count = claim_rows(pool, slot, claimed)) < list_length(slot->buckets))
	{
		release_claims(claimed, count);
		return false;
	}
	delete_claimed(pool, claimed, count);
	return true;
}

/* Writes a slot's row in the lowest bucket that is free. */
static void
write_row(const Pool *pool, const Slot *slot, TimestampTz expires_at, bool released)
{
	NullableDatum row[SLOT_COLUMNS] = {
		[SLOT_EXPIRES_AT] = {TimestampTzGetDatum(expires_at)},
		[SLOT_RELEASED] = {Int64GetDatum(released)},
		[SLOT_OLDEST_HELD] = {TimestampTzGetDatum(slot->oldest_held)}};
	BucketWrite write = {.row = row};
	Probe probe;

	memcpy(row, slot->key, sizeof(slot->key));
	do
	{
		probe_begin(&probe, pool->table, NULL);
		claim_any_bucket(&probe, row, SPREAD_NEVER, true, &write.claim);
		probe_end(&probe);
		upsert_buckets(pool->table, &write, 1);
		CommandCounterIncrement();
	} while (write.missed);
	note_lapse(released ? pool->now : expires_at);
}

static int
compare_expiry(const ListCell *left, const ListCell *right)
{
	return timestamp_cmp_internal(((const Slot *) lfirst(left))->expires_at,
								  ((const Slot *) lfirst(right))->expires_at);
}

/* Until enough of the held slots have expired to leave one free */
static int64
time_to_wait(const Pool *pool, List *held, int32 limit)
{
	if (limit == 0)
		return WAIT_FOREVER;
	list_sort(held, compare_expiry);
	return ((Slot *) list_nth(held, list_length(held) - limit))->expires_at - pool->now;
}

/* Writes a slot that comes after these in the index, whatever the clock has done. */
static Datum
add_slot(const Pool *pool, NullableDatum key, List *recent, Span lifetime)
{
	Slot added = {
		.key = {[SLOT_KEY] = key, [SLOT_ID] = {OidFunctionCall0(F_GEN_RANDOM_UUID)}}};
	TimestampTz acquired_at = pool->now;
	int tidied = 0;
	ListCell *cell;

	added.oldest_held = DT_NOEND;
	foreach(cell, recent)
	{
		const Slot *slot = lfirst(cell);
		TimestampTz time = DatumGetTimestampTz(slot->key[SLOT_ACQUIRED_AT].value);

		if (!TIMESTAMP_NOT_FINITE(time))
			acquired_at = Max(acquired_at, time + 1);
		if (slot->could_be_held)
			added.oldest_held = time;
		else if (slot->buckets != NIL && tidied < MOST_SLOTS_TIDIED)
			tidied += try_to_remove(pool, slot);
	}
	added.key[SLOT_ACQUIRED_AT].value = TimestampTzGetDatum(acquired_at);
	added.oldest_held = Min(added.oldest_held, acquired_at);
	write_row(pool, &added, time_after(pool->now, lifetime), false);
	return added.key[SLOT_ID].value;
}

/* A refusal writes nothing, and gives a null id. */
Verdict
slot_acquire(CounterTable *table, NullableDatum key, int32 limit, Span lifetime,
			 NullableDatum *id)
{
	Verdict verdict = {0};
	List *held = NIL;
	List *recent;
	ListCell *cell;
	Pool pool;

	pool_begin(&pool, table, key);
	recent = recent_slots(&pool, key);
	foreach(cell, recent)
		if (is_held(&pool, lfirst(cell)))
			held = lappend(held, lfirst(cell));

	verdict.allowed = list_length(held) < limit;
	*id = (NullableDatum){.isnull = !verdict.allowed};
	if (verdict.allowed)
	{
		verdict.remaining = limit - list_length(held) - 1;
		id->value = add_slot(&pool, key, recent, lifetime);
	}
	else
		verdict.wait_usecs = time_to_wait(&pool, held, limit);
	pool_end(&pool);
	return verdict;
}

/* Begins a pool, unless there is no such slot. */
static Slot *
open_slot(Pool *pool, CounterTable *table, Datum id)
{
	NullableDatum key[SLOT_KEY_COLUMNS];
	ListCell *cell;
	Slot *slot;

	if (!find_slot_key(table, id, key))
		return NULL;
	pool_begin(pool, table, key[SLOT_KEY]);
	slot = read_slot(pool, key);
	foreach(cell, slot->buckets)
		if (!is_own_bucket(lfirst_int(cell)))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot change a slot of another node"),
					errhint("Change it on node %d, which gave it out.",
							lfirst_int(cell) / BUCKETS_PER_NODE));
	return slot;
}

/* Of two transactions that release one slot, the second is told so without waiting. */
static bool
can_be_changed(const Pool *pool, const Slot *slot)
{
	return is_held(pool, slot) && slot->will_have_row && !slot->is_being_released;
}

bool
slot_renew(CounterTable *table, Datum id, Span lifetime)
{
	Pool pool;
	Slot *slot = open_slot(&pool, table, id);
	bool renewed;

	if (slot == NULL)
		return false;
	if ((renewed = can_be_changed(&pool, slot) && !is_passed_over(&pool, slot)))
	{
		/* Another of its rows might expire later than we are asked to. */
		if (list_length(slot->buckets) > 1)
			(void) try_to_remove(&pool, slot);
		write_row(&pool, slot, time_after(pool.now, lifetime), false);
	}
	pool_end(&pool);
	return renewed;
}

bool
slot_release(CounterTable *table, Datum id)
{
	Pool pool;
	Slot *slot = open_slot(&pool, table, id);
	bool released;

	if (slot == NULL)
		return false;
	released = can_be_changed(&pool, slot);
	if (!try_to_remove(&pool, slot) && released)
		write_row(&pool, slot, slot->expires_at, true);
	pool_end(&pool);
	return released;
}

/* Compacts one slot, and returns the number of rows that it had. */
int
slot_sweep(CounterTable *table, const NullableDatum *key)
{
	Pool pool;
	Slot *slot;

	pool_begin(&pool, table, key[SLOT_KEY]);
	slot = read_slot(&pool, key);
	if (!is_held(&pool, slot))
		(void) try_to_remove(&pool, slot);
	pool_end(&pool);
	return list_length(slot->buckets);
}
