/*
 * status.c
 *		What the view sc_status cannot find in the catalogs.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "admin/admin.h"
#include "table/kind.h"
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
	bool dropped = false;

	if (pg_class_aclcheck_ext(view, GetUserId(), ACL_SELECT, &dropped) != ACLCHECK_OK &&
		!dropped)
		counter_check_privilege(view, ACL_SELECT);
	return !dropped;
}

/* The state of a counter of any kind, or NULL if it has just been dropped */
Datum
sc_track_state(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	const CounterTable *table;
	const char *state;

	if (!check_may_read_status(view))
		PG_RETURN_NULL();
	if (counter_fault(view) != NULL)
		PG_RETURN_TEXT_P(cstring_to_text(STATE_BROKEN));
	if ((table = counter_try_open(view, AccessShareLock)) == NULL)
		PG_RETURN_NULL();

	state = table->kind->state != NULL ? table->kind->state(table) : NULL;
	PG_RETURN_TEXT_P(cstring_to_text(state != NULL ? state : STATE_READY));
}

/* NULL if the counter is broken or has just been dropped, or its rows cannot be read from here */
Datum
sc_bucket_rows(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	const CounterTable *root;
	int64 rows;

	if (!check_may_read_status(view) || counter_fault(view) != NULL ||
		(root = counter_try_open(view, AccessShareLock)) == NULL ||
		(rows = root->storage->count_rows(root)) < 0)
		PG_RETURN_NULL();
	PG_RETURN_INT64(rows);
}
