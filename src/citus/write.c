/*
 * write.c
 *		Claiming and writing buckets whose rows are on other servers.
 *
 * Locking rules: a row on a worker cannot be probed, so its claim is held until
 * the transaction has ended there too.  A transaction claims a bucket for each
 * of its first keys, and comes back to those.  All further keys share one
 * bucket number from the upper half of the node's range, under a single claim.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "citus/citus.h"
#include "support/role.h"
#include "table/kind.h"
#include "write/claim.h"

#define MAX_KEY_CLAIMS 32
#define FIRST_SHARED_SLOT (BUCKETS_PER_NODE / 2)

typedef struct KeyClaim
{
	Oid relid;
	uint32 hash;
	int32 bucket;
} KeyClaim;

/* A rollback to a savepoint may have released any of these. */
static KeyClaim key_claims[MAX_KEY_CLAIMS];
static int nclaims;

void
citus_at_xact_end(void)
{
	nclaims = 0;
}

/* Checks at the call that the current role will be able to write at commit. */
void
remote_admit_writer(const CounterTable *table)
{
	AclMode needed = ACL_SELECT | ACL_INSERT |
					 (merges_without_user_code(table) ? ACL_UPDATE : ACL_DELETE);

	if (!table->kind->runs_on_any_storage)
		refuse_distributed(table, psprintf("%s counting", table->kind->name));
	if (pg_class_aclmask(table->root->relid, GetUserId(), needed, ACLMASK_ALL) !=
		needed)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for table %s", get_rel_name(table->root->relid)),
			errdetail("Citus writes a distributed counter as the caller."),
			errhint("Run: GRANT SELECT, INSERT, %s ON %s TO %s;",
					needed & ACL_UPDATE ? "UPDATE" : "DELETE", table->root->name,
					quote_identifier(GetUserNameFromId(GetUserId(), false))));
}

static int32
claim_shared_bucket(const CounterTable *table)
{
	for (int slot = FIRST_SHARED_SLOT; slot < BUCKETS_PER_NODE; slot++)
		if (claim_until_commit(table, 0, first_own_bucket() + slot))
			return first_own_bucket() + slot;
	ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			errmsg("all shared buckets of %s are in use", table->name));
}

static int32
claim_for_key(const CounterTable *table, uint32 hash, Spreading spreading)
{
	Spread spread;
	int32 bucket;

	for (int i = 0; i < nclaims; i++)
		if (key_claims[i].relid == table->relid && key_claims[i].hash == hash &&
			claim_until_commit(table, hash, key_claims[i].bucket))
			return key_claims[i].bucket;
	if (nclaims == MAX_KEY_CLAIMS)
		return claim_shared_bucket(table);

	bucket = spread_first(&spread, table->relid, hash, spreading);
	while (!claim_until_commit(table, hash, bucket))
		bucket = spread_next(&spread);
	spread_taken(&spread);
	key_claims[nclaims++] = (KeyClaim){table->relid, hash, bucket};
	return bucket;
}

/* Takes a bucket's row out, and returns its merge with the delta. */
static NullableDatum *
merge_here(const CounterTable *table, const NullableDatum *delta, int32 bucket)
{
	Fold fold;

	fold_init(&fold, table);
	fold_add(&fold, delta);
	remote_delete(table, delta, &bucket, &fold);
	return fold_result(&fold);
}

/* Adds a batch of deltas, as a role that remote_admit_writer has admitted. */
void
remote_write(CounterTable *table, const WriteBatch *batch)
{
	NullableDatum *rows[WRITE_BATCH_ROWS];
	int32 buckets[WRITE_BATCH_ROWS];
	SavedRole saved;

	Assert(OidIsValid(batch->caller));
	become_owner(batch->caller, false, &saved);
	PushActiveSnapshot(GetTransactionSnapshot());
	for (int i = 0; i < batch->count; i++)
	{
		rows[i] = batch->deltas[i];
		buckets[i] =
			claim_for_key(table, key_hash(table, rows[i]), spreading_for(batch->mode));
		if (!merges_without_user_code(table))
			rows[i] = merge_here(table, rows[i], buckets[i]);
	}
	remote_upsert(table, rows, buckets, batch->count);
	PopActiveSnapshot();
	restore_role(&saved);
}
