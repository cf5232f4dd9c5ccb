/*
 * by_tid.c
 *		Running a kept statement that inserts rows, or changes them by TID.
 *
 * Snapshot rules: statements run under the latest snapshot at every isolation
 * level, since they name exactly the rows they change.  They must use TID
 * scans: any other scan would take predicate locks, and make SERIALIZABLE
 * writers fail each other.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "jit/jit.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/array.h"
#include "utils/plancache.h"
#include "utils/snapmgr.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/table.h"
#include "write/by_tid.h"

/* A schema that is renamed just as the statement is parsed could lead to another table. */
static void
check_target(SPIPlanPtr plan, Oid relid)
{
	CachedPlanSource *source = linitial(SPI_plan_get_plan_sources(plan));
	Query *query = linitial_node(Query, source->query_list);

	if (rt_fetch(query->resultRelation, query->rtable)->relid != relid)
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("the schema of %s was renamed concurrently", qualified_name(relid)),
			errhint("The transaction might succeed if retried."));
}

/* The settings that could make the planner choose another scan, or spend long on it */
typedef struct PlannerSettings
{
	bool seqscan;
	bool tidscan;
	bool nestloop;
	bool jit;
	int cache_mode;
	double page_cost;
} PlannerSettings;

static const PlannerSettings for_tid_scans = {.tidscan = true,
											  .nestloop = true,
											  .cache_mode = PLAN_CACHE_MODE_AUTO,
											  .page_cost = DEFAULT_RANDOM_PAGE_COST};

/* Any execution may plan again, and the settings machinery is too slow for each. */
static PlannerSettings
swap_planner_settings(PlannerSettings wanted)
{
	PlannerSettings before = {enable_seqscan, enable_tidscan,  enable_nestloop,
							  jit_enabled,	  plan_cache_mode, random_page_cost};

	enable_seqscan = wanted.seqscan;
	enable_tidscan = wanted.tidscan;
	enable_nestloop = wanted.nestloop;
	jit_enabled = wanted.jit;
	plan_cache_mode = wanted.cache_mode;
	random_page_cost = wanted.page_cost;
	return before;
}

/* For a plan that kept_plan_is_usable has turned down */
void
prepare_by_tid(SPIPlanPtr *plan, Oid relid, const char *sql, int nargs, Oid *types)
{
	keep_plan(plan, sql, nargs, types);
	check_target(*plan, relid);
}

/*
 * A TID scan takes a predicate lock too.  Changing the row drops that, but not in
 * a subtransaction.  So there we use a snapshot that is not MVCC, which takes none.
 * It finds the same rows by TID, but is not fit for a user's function to query with.
 */
static Snapshot
statement_snapshot(bool is_plain, SnapshotData *copy)
{
	if (!is_plain || !IsolationIsSerializable() || !IsSubTransaction())
		return GetLatestSnapshot();
	*copy = *GetLatestSnapshot();
	copy->snapshot_type = SNAPSHOT_SELF;
	return copy;
}

/*
 * Returns the number of rows changed.  The caller is connected, and is the table's
 * owner.  A plain statement is one that runs no user's code.
 */
uint64
execute_by_tid(SPIPlanPtr plan, Oid relid, Datum *values, const char *nulls,
			   bool fire_triggers, bool is_plain)
{
	PlannerSettings session;
	SnapshotData copy;
	int guc_level;

	/* Or PostgreSQL would parse it again, as the owner; see support/kept_plan.c. */
	Assert(inside_counter() && SPI_plan_is_valid(plan));
	session = swap_planner_settings(for_tid_scans);
	guc_level = NewGUCNestLevel();
	PG_TRY();
	{
		int result = SPI_execute_snapshot(plan, values, nulls,
										  statement_snapshot(is_plain, &copy),
										  InvalidSnapshot, false, fire_triggers, 0);

		if (result < 0)
			elog(ERROR, "SPI_execute_snapshot returned %s",
				 SPI_result_code_string(result));
	}
	PG_FINALLY();
	{
		/* A function's SET has saved our values as the ones to go back to, so undo it first. */
		AtEOXact_GUC(false, guc_level);
		(void) swap_planner_settings(session);
	}
	PG_END_TRY();
	check_target(plan, relid);
	return SPI_processed;
}

/* A tid[] of a list of ItemPointers */
Datum
tid_array(List *tids)
{
	Datum *elements = palloc(list_length(tids) * sizeof(Datum));

	for (int i = 0; i < list_length(tids); i++)
		elements[i] = PointerGetDatum(list_nth(tids, i));
	return PointerGetDatum(construct_array(elements, list_length(tids), TIDOID,
										   sizeof(ItemPointerData), false,
										   TYPALIGN_SHORT));
}
