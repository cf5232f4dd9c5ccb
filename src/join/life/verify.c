/*
 * verify.c
 *		Comparing a count through joins with its query, in the caller's snapshot.
 */
#include "postgres.h"

#include "executor/tstoreReceiver.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "join/life/life.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/policy.h"

typedef struct Comparison
{
	char *sql;
	DestReceiver *dest;
} Comparison;

/* Without GROUP BY or aggregates, a row is known by all that can be sorted, but its subqueries. */
static bool
is_key(const Query *query, const TargetEntry *target)
{
	if (query->hasAggs || query->groupClause != NIL)
		return target->ressortgroupref != 0;
	return !checkExprHasSubLink((Node *) target->expr) &&
		   OidIsValid(
			   lookup_type_cache(exprType((Node *) target->expr), TYPECACHE_LT_OPR)
				   ->lt_opr);
}

/* The columns are c1, c2, ... here.  This lists the keys or the others. */
static char *
list_columns(const Query *query, bool keys, bool with_names)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, query->targetList)
	{
		const TargetEntry *target = lfirst(cell);

		if (!target->resjunk && is_key(query, target) == keys)
			appendStringInfo(&sql, "%sc%d%s%s", sql.len > 0 ? ", " : "", target->resno,
							 with_names ? " AS " : "",
							 with_names ? quote_identifier(target->resname) : "");
	}
	return sql.data;
}

/* A query may leave keys out, so several rows can have the same.  Those are paired in order. */
static char *
comparison_sql(Oid view, Oid definition)
{
	const Query *query = query_of_view(definition);
	char *keys = list_columns(query, true, false);
	char *values = psprintf("(SELECT to_jsonb(j.*) FROM (SELECT %s) j)",
							list_columns(query, false, true));
	StringInfoData aliases;
	ListCell *cell;

	initStringInfo(&aliases);
	foreach(cell, query->targetList)
		if (!lfirst_node(TargetEntry, cell)->resjunk)
			appendStringInfo(&aliases, ", c%d", lfirst_node(TargetEntry, cell)->resno);
	return psprintf(
		"SELECT (SELECT to_jsonb(j.*) FROM (SELECT %1$s) j) AS key, expected, actual"
		" FROM (SELECT %2$s%3$s"
		"  array_agg(sc_row) FILTER (WHERE sc_surplus > 0) AS sc_expected,"
		"  array_agg(sc_row) FILTER (WHERE sc_surplus < 0) AS sc_actual"
		"  FROM (SELECT %2$s%3$s %4$s AS sc_row, sum(sc_side) AS sc_surplus"
		"   FROM (SELECT 1, * FROM %5$s UNION ALL SELECT -1, * FROM %6$s) sides (sc_side%7$s)"
		"   GROUP BY %2$s%3$s sc_row HAVING sum(sc_side) <> 0) surplus"
		"  GROUP BY %2$s%3$s ()) compared,"
		" unnest(sc_expected, sc_actual) paired (expected, actual) ORDER BY 1",
		list_columns(query, true, true), keys, *keys != '\0' ? "," : "", values,
		qualified_name(definition), qualified_name(view), aliases.data);
}

static void
run_comparison(void *comparison)
{
	spi_read_into(((Comparison *) comparison)->sql, 0,
				  ((Comparison *) comparison)->dest);
}

static void
compare(Oid view, Tuplestorestate *differences, TupleDesc tupdesc)
{
	Comparison comparison = {.dest = CreateDestReceiver(DestTuplestore)};
	CounterTable *count;
	const Chain *chain;
	SavedRole saved;
	ListCell *cell;

	foreach(cell, bases_of(view))
		check_row_security(lock_source_first(lfirst_oid(cell), AccessShareLock).source,
						   owner_of(view));
	count = counter_open(view, AccessShareLock);
	chain = chain_of(count);
	SetTuplestoreDestReceiverParams(comparison.dest, differences, CurrentMemoryContext,
									false, tupdesc, "unexpected result of comparison");
	become_owner_of_rows(count->owner, &saved);
	pin_count_settings(chain->settings);
	comparison.sql =
		comparison_sql(view, ((ChainPart *) llast(chain->parts))->stage.query);
	read_even_if_stale(run_comparison, &comparison);
	restore_role(&saved);

	/* Partitions that have changed since the snapshot show in the query, and not in the count. */
	foreach(cell, tuplestore_tuple_count(differences) > 0 ? bases_of(view) : NIL)
		if (read_state(required_parts(lfirst_oid(cell)).state).is_repartitioned)
			refuse_old_snapshot(view);
}

/* The result has been set up, and the caller may read the view. */
void
verify_joined_count(Oid view, ReturnSetInfo *result)
{
	if (policies_bind_caller(counter_open(view, AccessShareLock)))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("cannot verify \"%s\", whose policies hide groups from you",
					   get_rel_name(view)),
				errhint("Call sc_verify as a role that bypasses row security."));
	compare(view, result->setResult, result->setDesc);
}

int64
count_differences(Oid view)
{
	Tuplestorestate *differences = tuplestore_begin_heap(false, false, work_mem);
	int64 count;

	compare(view, differences, NULL);
	count = tuplestore_tuple_count(differences);
	tuplestore_end(differences);
	return count;
}
