/*
 * kept_plan.c
 *		Statements that are prepared once, and run as a counter's owner.
 *
 * The owner may lack USAGE on the schemas that a kept statement names:
 * pg_database_owner usually does.  So keep_plan resolves names as the
 * superuser.  That runs no user's code; planning and execution, which do,
 * happen as the owner.  PostgreSQL must never parse the statement again by
 * itself, so nothing may take in invalidations between kept_plan_is_usable or
 * keep_plan and the execution: no catalog read, and no lock not yet held.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "utils/plancache.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "support/role.h"
#include "support/sql.h"

/*
 * PostgreSQL would parse a statement again under another search_path.  Ours qualify their
 * names or were parsed under the pinned one, so we tell it that they had the present path.
 */
static void
adopt_search_path(SPIPlanPtr plan)
{
	CachedPlanSource *source = linitial(SPI_plan_get_plan_sources(plan));
	SearchPathMatcher *former = source->search_path;

	if (search_path_is_current(former))
		return;
	source->search_path = GetSearchPathMatcher(source->query_context);
	list_free(former->schemas);
	pfree(former);
}

/* False if PostgreSQL would parse the statement again, which is for keep_plan to do. */
bool
kept_plan_is_usable(SPIPlanPtr plan)
{
	if (plan == NULL || !SPI_plan_is_valid(plan))
		return false;

	/* Working out the search_path can take in an invalidation. */
	adopt_search_path(plan);
	return SPI_plan_is_valid(plan);
}

/* Prepares a statement in place of *plan, and keeps it. */
void
keep_plan(SPIPlanPtr *plan, const char *sql, int nargs, Oid *types)
{
	SavedRole saved;
	SPIPlanPtr prepared;

	become_owner(BOOTSTRAP_SUPERUSERID, false, &saved);
	prepared = SPI_prepare_cursor(sql, nargs, types, CURSOR_OPT_GENERIC_PLAN);
	restore_role(&saved);
	if (prepared == NULL)
		elog(ERROR, "SPI_prepare returned %s for %s",
			 SPI_result_code_string(SPI_result), sql);

	/* No policy binds the superuser, and the owner must not have them applied again. */
	((CachedPlanSource *) linitial(SPI_plan_get_plan_sources(prepared)))->dependsOnRLS =
		false;

	/* Work out the owner's search_path while invalidations still pass the plan by. */
	adopt_search_path(prepared);
	SPI_keepplan(prepared);
	if (*plan != NULL)
		SPI_freeplan(*plan);
	*plan = prepared;
}

/* Like spi_read_latest, for a query on the catalogs whose plan is kept in *plan */
void
spi_read_kept(SPIPlanPtr *plan, const char *sql)
{
	if (*plan == NULL)
		keep_plan(plan, sql, 0, NULL);
	if (SPI_execute_snapshot(*plan, NULL, NULL, GetLatestSnapshot(), InvalidSnapshot,
							 false, false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not run %s", sql);
}
