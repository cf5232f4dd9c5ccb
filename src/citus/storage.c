/*
 * storage.c
 *		The storage of a bucket table that Citus has distributed.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "citus/citus.h"

static void
check_writable(const CounterTable *table)
{
	refuse_distribution_by(table->relid, table->bucket.attnum);
}

static int64
count_rows(const CounterTable *root)
{
	if (pg_class_aclcheck(root->relid, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
		return -1;
	return remote_count(root);
}

static void
before_ddl(Node *statement)
{
	if (IsA(statement, CreateTrigStmt))
		loosen_link_on_worker((CreateTrigStmt *) statement);
}

const Storage citus_storage = {
	.remote_system = "Citus",
	.holds = citus_has_distributed,
	.check_writable = check_writable,
	.write = remote_write,
	.read_key = remote_read,
	.reset_key = remote_reset_key,
	.list_keys_to_compact = remote_list_keys,
	.compact_batch = remote_compact_key,
	.count_rows = count_rows,
	.check_caller = remote_admit_writer,
	.table_of_shard = table_of_shard,
	.check_sharding = refuse_distribution_by,
	.before_ddl = before_ddl,
};
