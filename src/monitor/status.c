/*
 * status.c
 *		What the view sc_status cannot find in the catalogs.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "monitor/monitor.h"
#include "table/kind.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "table/storage.h"

PG_FUNCTION_INFO_V1(sc_kinds);
PG_FUNCTION_INFO_V1(sc_track_state);
PG_FUNCTION_INFO_V1(sc_bucket_rows);

/* _sc_kinds() returns text[] */
Datum
sc_kinds(PG_FUNCTION_ARGS)
{
	ArrayBuildState *names = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, counter_kinds)
		accumArrayResult(
			names, CStringGetTextDatum(((const CounterKind *) lfirst(cell))->name),
			false, TEXTOID, CurrentMemoryContext);
	return makeArrayResult(names, CurrentMemoryContext);
}

/* Comes before any lock.  False if the counter has just been dropped. */
static bool
check_may_read_status(Oid view)
{
	if (may_see_health(view))
		return true;
	if (get_rel_name(view) != NULL)
		counter_check_privilege(view, ACL_SELECT);
	return false;
}

/* The state of a counter of any kind, or NULL if it has just been dropped */
Datum
sc_track_state(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	const char *state =
		check_may_read_status(view) ? diagnose(view, false).state : NULL;

	if (state == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(state));
}

/* NULL if the counter is broken or has just been dropped, or the caller cannot read all its rows */
Datum
sc_bucket_rows(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	const CounterTable *root;
	int64 rows;

	if (!check_may_read_status(view) || counter_fault(view) != NULL ||
		(root = counter_try_open(view, AccessShareLock)) == NULL ||
		policies_bind_caller(root) || (rows = root->storage->count_rows(root)) < 0)
		PG_RETURN_NULL();
	PG_RETURN_INT64(rows);
}
