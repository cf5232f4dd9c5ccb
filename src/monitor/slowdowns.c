/*
 * slowdowns.c
 *		Noticing a counter that is right, but getting slow.
 *
 * This goes by statistics and by index entries.  Rows are read only to confirm that an
 * index is behind, and then only so many.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/pg_am.h"
#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"

#include "monitor/monitor.h"
#include "support/sql.h"
#include "table/buckets.h"
#include "table/node.h"
#include "table/totals_index.h"

/* Each query by an index on totals pays some microseconds for each. */
#define MANY_UNSETTLED_ROWS 10000

#define MANY_DEAD_ROWS 10000

/*
 * What has kept rows from being removed for over a thousand transactions.  A snapshot is
 * as old as the oldest transaction that was open in any database, so that comes first.
 */
#define OLDEST_HOLDER_SQL \
	"WITH processes AS (SELECT *, format('process %s', pid) AS holder," \
	"  format('SELECT pg_terminate_backend(%s, 5000)', pid) AS remedy FROM pg_stat_activity" \
	"  WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker')" \
	" SELECT holder, remedy FROM (" \
	"  SELECT backend_xid, 1, holder, remedy FROM processes" \
	"  UNION ALL SELECT transaction, 1, format('prepared transaction %L', gid)," \
	"   format('ROLLBACK PREPARED %L', gid) FROM pg_prepared_xacts" \
	"  UNION ALL SELECT backend_xmin, 2, holder, remedy FROM processes" \
	"   WHERE datname = current_database() OR datid IS NULL" \
	"  UNION ALL SELECT xmin, 2, format('replication slot %L', slot_name)," \
	"   format('SELECT pg_drop_replication_slot(%L)', slot_name) FROM pg_replication_slots" \
	" ) holders (horizon, rank, holder, remedy)" \
	" WHERE age(horizon) BETWEEN 1000 AND 2147483646 ORDER BY age(horizon) DESC, rank LIMIT 1"

/* Some may be of rows that are dead.  A scan that visits those drops their entries. */
static int
count_unsettled_entries(const CounterTable *leaf, int limit)
{
	Relation heap = table_open(leaf->relid, NoLock);
	Relation index = index_open(leaf->unsettled_index, AccessShareLock);
	IndexScanDesc scan = begin_index_scan(heap, index, GetActiveSnapshot(), 0);
	int entries = 0;

	index_rescan(scan, NULL, 0, NULL, 0);
	while (entries < limit && index_getnext_tid(scan, ForwardScanDirection) != NULL)
		entries++;
	index_endscan(scan);
	index_close(index, NoLock);
	table_close(heap, NoLock);
	return entries;
}

/* It stops at a row of another node, whose key nothing here could settle. */
static int
count_unsettled_rows(CounterTable *leaf, int limit)
{
	NullableDatum *row = row_alloc(leaf);
	BucketScan scan;
	int rows = 0;

	bucket_scan_begin(&scan, leaf, GetActiveSnapshot(), SCAN_TABLE);
	scan.index_oid = leaf->unsettled_index;
	bucket_scan_seek(&scan, NULL, 0);
	while (rows < limit && bucket_scan_next(&scan) &&
		   is_own_bucket(read_stored_row(leaf, scan.slot, row)))
		rows++;
	bucket_scan_end(&scan);
	return rows;
}

static bool
can_be_settled(const CounterTable *leaf)
{
	return OidIsValid(leaf->unsettled_index) && !RecoveryInProgress() &&
		   leaf->settled_bucket == first_own_bucket();
}

static bool
index_is_far_behind(List *leaves)
{
	int entries = 0;
	int rows = 0;
	ListCell *cell;

	foreach(cell, leaves)
		if (can_be_settled(lfirst(cell)))
			entries +=
				count_unsettled_entries(lfirst(cell), MANY_UNSETTLED_ROWS - entries);
	if (entries < MANY_UNSETTLED_ROWS)
		return false;
	foreach(cell, leaves)
		if (can_be_settled(lfirst(cell)))
			rows += count_unsettled_rows(lfirst(cell), MANY_UNSETTLED_ROWS - rows);
	return rows == MANY_UNSETTLED_ROWS;
}

/* It orders the keys as the table's unique index does. */
static char *
unsettled_index_sql(const CounterTable *root, int32 settled_bucket)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "CREATE INDEX ON %s (", qualified_name(root->relid));
	for (int i = 0; i < root->nkeys; i++)
	{
		const Column *key = &root->columns[i];
		Oid opclass = get_index_column_opclass(root->index, i + 1);

		appendStringInfo(&sql, "%s%s", i > 0 ? ", " : "", quote_identifier(key->name));
		if (root->keys[i].collation != key->collation)
			appendStringInfo(&sql, " COLLATE %s",
							 generate_collation_name(root->keys[i].collation));
		if (opclass != GetDefaultOpClass(key->type, BTREE_AM_OID))
			appendStringInfo(&sql, " %s", generate_opclass_name(opclass));
	}
	appendStringInfo(&sql, ") WHERE %s <> %d", quote_identifier(root->bucket.name),
					 settled_bucket);
	return sql.data;
}

/* Writers keep up an index on totals, but no query can use it without the other. */
static void
diagnose_lost_unsettled_index(const CounterTable *root, Diagnosis *diagnosis)
{
	ListCell *cell;

	if (!root->indexes_values || OidIsValid(root->unsettled_index))
		return;
	foreach(cell, root->indexes)
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);
		int32 settled_bucket;

		if (is_finished_totals_index(index, root->bucket.attnum, &settled_bucket))
			note_problem(
				diagnosis, STATE_READY,
				"its index on totals is unused, because that of unsettled keys is missing",
				unsettled_index_sql(root, settled_bucket));
		index_close(index, AccessShareLock);
	}
}

static bool
is_mostly_dead(const CounterTable *leaf)
{
	Datum relid = ObjectIdGetDatum(leaf->relid);

	return DatumGetInt64(DirectFunctionCall1(pg_stat_get_dead_tuples, relid)) >=
		   Max(DatumGetInt64(DirectFunctionCall1(pg_stat_get_live_tuples, relid)),
			   MANY_DEAD_ROWS);
}

static void
blame_oldest_holder(Diagnosis *diagnosis)
{
	MemoryContext caller = CurrentMemoryContext;

	spi_connect();
	spi_read_latest(OLDEST_HOLDER_SQL);
	MemoryContextSwitchTo(caller);
	if (SPI_processed > 0)
		note_problem(
			diagnosis, STATE_READY,
			psprintf("it is bloated, because %s keeps old rows from being removed",
					 spi_text(0, 1)),
			spi_text(0, 2));
	spi_finish();
}

/* The descriptions are prepared for writes, and the session's settings pinned. */
void
diagnose_upkeep(const CounterTable *root, List *leaves, Diagnosis *diagnosis)
{
	ListCell *cell;

	diagnose_lost_unsettled_index(root, diagnosis);
	if (index_is_far_behind(leaves))
		note_problem(diagnosis, STATE_READY, "its index on totals is far behind",
					 call_sql("CALL", "sc_compact", root->view));
	foreach(cell, leaves)
		if (is_mostly_dead(lfirst(cell)))
		{
			blame_oldest_holder(diagnosis);
			return;
		}
}
