/*
 * claim.c
 *		Taking a bucket for oneself without waiting for it.
 *
 * Locking rules:
 *
 * A claim is a heavyweight lock on (table, key hash, bucket).  Whoever inserts,
 * updates or locks a bucket's row holds its claim while doing so, and releases
 * it straight after: from then on the row itself shows that it is taken, until
 * its transaction ends, prepared or not.  So a backend holds only a few claims,
 * and none between statements.
 *
 * A writer only ever tries for a claim.  With it, nobody else can begin to
 * change the bucket, and a dirty read shows whether somebody already has.  If
 * so the writer moves on; if not, its INSERT or UPDATE has nobody to wait for.
 * A dirty read takes no predicate locks.
 *
 * Resets and takes of stock may wait, for a claim and then for its row, while
 * they hold the key's lock.  Writers step around both.  A quota's reset waits
 * for one bucket only, and holds nothing meanwhile.
 *
 * A statement run by hand on a bucket table takes no claims.  Writers step
 * around its rows too, unless it slips in between their probe and their write.
 */
#include "postgres.h"

#include <sched.h>

#include "access/heapam.h"
#include "access/multixact.h"
#include "access/relscan.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

#include "table/node.h"
#include "write/claim.h"

/* On idle processors, these take about as long as one holder keeps a brief lock. */
#define TRIES_BEFORE_SLEEPING 50

static void
set_bucket_lock(LOCKTAG *lock, const CounterTable *table, uint32 hash, int32 bucket)
{
	/* Multiplying by an odd number keeps the buckets of one key apart. */
	SET_LOCKTAG_ADVISORY(*lock, MyDatabaseId, table->relid,
						 hash + (uint32) bucket * 0x9E3779B1U, BUCKET_LOCK_CLASS);
}

static bool
take_claim(Claim *claim, const CounterTable *table, uint32 hash, int32 bucket,
		   bool wait)
{
	set_bucket_lock(&claim->lock, table, hash, bucket);
	claim->bucket = bucket;
	claim->holder = InvalidTransactionId;
	claim->locked =
		LockAcquire(&claim->lock, ExclusiveLock, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
	return claim->locked;
}

/* For a bucket whose row cannot show that it is taken; see citus/write.c. */
bool
claim_until_commit(const CounterTable *table, uint32 hash, int32 bucket)
{
	LOCKTAG lock;

	set_bucket_lock(&lock, table, hash, bucket);
	return lock_until_end(&lock, ExclusiveLock, false);
}

/* A row that this transaction wrote is its own claim. */
void
claim_own_row(Claim *claim, int32 bucket, ItemPointerData tid, TransactionId xmin)
{
	*claim = (Claim){.bucket = bucket, .has_row = true, .tid = tid, .xmin = xmin};
}

void
claim_release(const Claim *claim)
{
	if (claim->locked)
		LockRelease(&claim->lock, ExclusiveLock, false);
}

/* Keeps those who lock all of a key's rows from deadlocking.  Writers ignore it. */
void
lock_whole_key(const CounterTable *table, uint32 hash, Claim *claim)
{
	SET_LOCKTAG_ADVISORY(claim->lock, MyDatabaseId, table->relid, hash, KEY_LOCK_CLASS);
	(void) LockAcquire(&claim->lock, ExclusiveLock, false, false);
	claim->locked = true;
}

static bool
acquire_without_sleeping(const LOCKTAG *lock)
{
	for (int i = 0; i < TRIES_BEFORE_SLEEPING; i++)
	{
		if (LockAcquire(lock, ExclusiveLock, false, true) != LOCKACQUIRE_NOT_AVAIL)
			return true;
		(void) sched_yield();
	}
	return false;
}

/*
 * Another lock on a key, which nobody holds while waiting for a transaction or a claim.
 *
 * A lock that is granted to a sleeping process is of no use until that has woken, which
 * takes longer than the holder's work.  So we stay awake for a while, and then a crowd
 * sleeps at a gate, where the next in line wakes while the lock is still in use.
 */
void
lock_key_briefly(const CounterTable *table, uint32 hash, Claim *claim)
{
	LOCKTAG gate;

	SET_LOCKTAG_ADVISORY(claim->lock, MyDatabaseId, table->relid, hash,
						 BRIEF_KEY_LOCK_CLASS);
	if (!acquire_without_sleeping(&claim->lock))
	{
		SET_LOCKTAG_ADVISORY(gate, MyDatabaseId, table->relid, hash, GATE_LOCK_CLASS);
		(void) LockAcquire(&gate, ExclusiveLock, false, false);
		if (!acquire_without_sleeping(&claim->lock))
			(void) LockAcquire(&claim->lock, ExclusiveLock, false, false);
		LockRelease(&gate, ExclusiveLock, false);
	}
	claim->locked = true;
}

#ifdef USE_ASSERT_CHECKING
static bool
holds_whole_key(const CounterTable *table, uint32 hash)
{
	LOCKTAG lock;

	SET_LOCKTAG_ADVISORY(lock, MyDatabaseId, table->relid, hash, KEY_LOCK_CLASS);
	return holds_lock(&lock, ExclusiveLock);
}
#endif

void
probe_begin(Probe *probe, CounterTable *table, Snapshot reader)
{
	InitDirtySnapshot(probe->dirty);
	probe->reader = reader;
	bucket_scan_begin(&probe->scan, table, &probe->dirty, SCAN_BUCKET);
}

void
probe_end(Probe *probe)
{
	bucket_scan_end(&probe->scan);
}

/* Another running transaction among those in a row's xmax, if there is one */
static TransactionId
other_locker(HeapTupleHeader header)
{
	TransactionId xmax = HeapTupleHeaderGetRawXmax(header);
	MultiXactMember *members;
	int count;

	if (!(header->t_infomask & HEAP_XMAX_IS_MULTI))
		return TransactionIdIsCurrentTransactionId(xmax) ? InvalidTransactionId : xmax;

	count = GetMultiXactIdMembers(xmax, &members, false,
								  HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask));
	for (int i = 0; i < count; i++)
		if (!TransactionIdIsCurrentTransactionId(members[i].xid) &&
			TransactionIdIsInProgress(members[i].xid))
			return members[i].xid;
	return InvalidTransactionId;
}

/* Could we update the row that the probe found, without waiting? */
static bool
found_row_is_free(Probe *probe, Claim *claim)
{
	BufferHeapTupleTableSlot *slot = (BufferHeapTupleTableSlot *) probe->scan.slot;
	HeapTuple tuple = slot->base.tuple;
	TM_Result state;
	bool is_free;

	claim->holder =
		TransactionIdIsValid(probe->dirty.xmin) ? probe->dirty.xmin : probe->dirty.xmax;
	if (TransactionIdIsValid(claim->holder))
		return false;

	/* A dirty read does not report those who merely locked the row. */
	LockBuffer(slot->buffer, BUFFER_LOCK_SHARE);
	state = HeapTupleSatisfiesUpdate(tuple, GetCurrentCommandId(false), slot->buffer);
	if (state == TM_BeingModified)
		claim->holder = other_locker(tuple->t_data);
	is_free = state == TM_Ok ||
			  (state == TM_BeingModified && !TransactionIdIsValid(claim->holder));
	if (is_free && probe->reader != NULL)
		is_free = HeapTupleSatisfiesVisibility(tuple, probe->reader, slot->buffer);
	claim->xmin = HeapTupleHeaderGetRawXmin(tuple->t_data);
	LockBuffer(slot->buffer, BUFFER_LOCK_UNLOCK);

	claim->tid = slot->base.base.tts_tid;
	return is_free;
}

/*
 * Finds the live version of a bucket's row, for a caller who holds its claim.
 *
 * A transaction that wrote the row before we took the claim needs no claim to
 * update it again.  If that update adds an index entry after we have read the
 * index page, and commits before we visit the heap, every entry that we read
 * leads to a dead version.  We would then insert a duplicate of a row that
 * exists.  So a search that found only dead versions is repeated.  Once is
 * enough: that transaction has now ended, and any other needs our claim.
 */
static bool
search_index(BucketScan *scan, const NullableDatum *key, int32 bucket)
{
	bucket_scan_seek(scan, key, bucket);
	if (bucket_scan_next(scan))
		return true;
	if (!scan->passed_dead)
		return false;
	bucket_scan_seek(scan, key, bucket);
	return bucket_scan_next(scan);
}

/* Leaves the live version of a claimed bucket's row in the scan's slot, if it has one. */
static bool
find_row(BucketScan *scan, const NullableDatum *key, uint32 hash, int32 bucket)
{
	if (bucket_scan_revisit(scan, key, hash, bucket))
		return true;
	if (!search_index(scan, key, bucket))
		return false;
	remember_place(scan, hash, bucket);
	return true;
}

/* Claims one bucket of a key, if nobody else is using it. */
bool
claim_if_free(Probe *probe, const NullableDatum *key, uint32 hash, int32 bucket,
			  Claim *claim)
{
	if (!take_claim(claim, probe->scan.table, hash, bucket, false))
		return false;

	claim->has_row = find_row(&probe->scan, key, hash, bucket);
	if (!claim->has_row || found_row_is_free(probe, claim))
		return true;
	claim_release(claim);
	return false;
}

/*
 * Claims a bucket, then waits for a transaction that holds its row, if any does.
 * The caller holds the key's lock, and has to probe the row afterwards.
 */
void
claim_and_wait(CounterTable *table, const NullableDatum *key, uint32 hash, int32 bucket,
			   Claim *claim)
{
	Probe probe;

	Assert(holds_whole_key(table, hash));
	(void) take_claim(claim, table, hash, bucket, true);
	probe_begin(&probe, table, NULL);
	bucket_scan_seek(&probe.scan, key, bucket);
	if (bucket_scan_next(&probe.scan))
		(void) found_row_is_free(&probe, claim);
	probe_end(&probe);
	if (TransactionIdIsValid(claim->holder))
		XactLockTableWait(claim->holder, NULL, NULL, XLTW_None);
}

/* Waits for whoever made claim_if_free fail.  The caller holds no claim, and tries again. */
void
wait_for_bucket(const CounterTable *table, uint32 hash, const Claim *refused)
{
	Claim claim;

	if (TransactionIdIsValid(refused->holder))
		XactLockTableWait(refused->holder, NULL, NULL, XLTW_None);
	else if (take_claim(&claim, table, hash, refused->bucket, true))
		claim_release(&claim);
}

/*
 * Does the transaction's snapshot still show a row in a bucket that the probe has
 * just found empty?  It would show ours beside it, and an index on totals would
 * take each for the key's whole value.  Like the probe, this takes no predicate locks.
 */
static bool
reader_sees_removed_row(const Probe *probe, const NullableDatum *key, int32 bucket)
{
	BucketScan scan;
	bool seen = false;

	if (probe->reader == NULL || !IsolationUsesXactSnapshot() ||
		!probe->scan.passed_dead)
		return false;
	bucket_scan_begin(&scan, probe->scan.table, SnapshotAny, SCAN_BUCKET);
	bucket_scan_seek(&scan, key, bucket);
	while (!seen && bucket_scan_next(&scan))
		seen = table_tuple_satisfies_snapshot(scan.heap, scan.slot, probe->reader);
	bucket_scan_end(&scan);
	return seen;
}

/* Claims the first free bucket that the clock offers, but for the settled one if so asked. */
void
claim_any_bucket(Probe *probe, const NullableDatum *key, Spreading spreading,
				 bool may_settle, Claim *claim)
{
	uint32 hash = key_hash(probe->scan.table, key);
	Spread spread;
	int32 bucket = spread_first(&spread, probe->scan.table->relid, hash, spreading);

	for (;; bucket = spread_next(&spread))
	{
		if ((!may_settle && bucket == first_own_bucket()) ||
			!claim_if_free(probe, key, hash, bucket, claim))
			continue;
		if (claim->has_row || !reader_sees_removed_row(probe, key, bucket))
			break;
		claim_release(claim);
	}
	spread_taken(&spread);
}

/*
 * Locks the row that an MVCC scan has found, until the transaction ends.  At
 * READ COMMITTED that is its newest version.  On TM_Ok it is in locked.
 */
TM_Result
lock_scanned_row(BucketScan *scan, uint32 hash, bool wait, TupleTableSlot *locked)
{
	ItemPointerData tid = scan->slot->tts_tid;
	bool isnull;
	int32 bucket =
		DatumGetInt32(slot_getattr(scan->slot, scan->table->bucket.attnum, &isnull));
	TM_FailureData failure;
	TM_Result result;
	Claim claim;

	Assert(is_own_bucket(bucket) || OidIsValid(scan->table->whole));
	Assert(!wait || holds_whole_key(scan->table, hash));
	if (!take_claim(&claim, scan->table, hash, bucket, wait))
		return TM_WouldBlock;
	result = table_tuple_lock(
		scan->heap, &tid, scan->scan->xs_snapshot, locked, GetCurrentCommandId(true),
		LockTupleExclusive, wait ? LockWaitBlock : LockWaitSkip,
		IsolationUsesXactSnapshot() ? 0 : TUPLE_LOCK_FLAG_FIND_LAST_VERSION, &failure);
	claim_release(&claim);
	return result;
}
