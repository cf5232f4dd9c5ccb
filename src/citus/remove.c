/*
 * remove.c
 *		Resetting and compacting keys whose rows are on other servers.
 *
 * Locking rules: both hold the key's lock, so that compaction cannot move an
 * amount out of a reset's sight.  They take no claims, so a writer may wait for
 * their rows.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "citus/citus.h"
#include "write/claim.h"
#include "write/pending.h"

NullableDatum *
remote_reset_key(CounterTable *table, const NullableDatum *key)
{
	NullableDatum *delta = pending_find(table, key, NULL);
	Claim key_lock;
	Fold fold;

	fold_init(&fold, table);
	lock_whole_key(table, key_hash(table, key), &key_lock);
	remote_delete(table, key, NULL, &fold);
	claim_release(&key_lock);
	if (delta != NULL)
	{
		fold_add(&fold, delta);
		pending_erase(table, key, GetCurrentCommandId(true));
	}
	CommandCounterIncrement();
	return fold_result(&fold);
}

void
remote_list_keys(Compaction *compaction, CounterTable *table)
{
	Tuplestorestate *keys = tuplestore_begin_heap(false, false, work_mem);
	TupleTableSlot *slot =
		MakeSingleTupleTableSlot(key_descriptor(table), &TTSOpsMinimalTuple);
	NullableDatum key[INDEX_MAX_KEYS];

	if (compaction->mode != COMPACT_COMMITTING)
		refuse_distributed(table, "compaction inside a transaction block");
	PushActiveSnapshot(GetTransactionSnapshot());
	remote_find_wide_keys(table, keys);
	PopActiveSnapshot();
	while (tuplestore_gettupleslot(keys, true, false, slot))
	{
		row_from_slot(slot, key, table->nkeys);
		list_key(compaction, table, key);
	}
	tuplestore_end(keys);
}

/* Writers may wait for these rows.  With one key a transaction, none deadlocks with us. */
void
remote_compact_key(Compaction *compaction, CounterTable *table)
{
	NullableDatum key[INDEX_MAX_KEYS];
	Claim key_lock; /* held until commit */
	Writer *writer;
	Fold fold;

	if (!next_listed_key(compaction, key))
		return;
	remote_admit_writer(table);
	lock_whole_key(table, key_hash(table, key), &key_lock);
	fold_init(&fold, table);
	PushActiveSnapshot(GetTransactionSnapshot());
	remote_delete(table, key, NULL, &fold);
	PopActiveSnapshot();
	if (fold.nrows == 0)
		return;
	writer = writer_begin(table, WRITE_COMPACTED, GetUserId());
	writer_add(writer, fold_result(&fold));
	writer_end(writer);
}
