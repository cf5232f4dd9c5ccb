/*
 * retired.c
 *		Entry points that only an older release's catalog names.
 *
 * They have to exist for pg_upgrade to carry such a catalog over, and for its
 * event triggers to let ALTER EXTENSION UPDATE start.  All they do is ask for
 * that statement.
 */
#include "postgres.h"

#include "ddl/ddl.h"
#include "support/version.h"
#include "track/catalog/catalog.h"

PG_FUNCTION_INFO_V1(sc_stock_write);
PG_FUNCTION_INFO_V1(sc_track_event);

/* 1.0's trigger on the view sc_stock */
Datum
sc_stock_write(PG_FUNCTION_ARGS)
{
	report_outdated_catalog();
	PG_RETURN_VOID();
}

/* 1.0's event trigger, which alone is told in time that a tracked table is to be altered */
Datum
sc_track_event(PG_FUNCTION_ARGS)
{
	Oid altered = altered_relation(event_statement(fcinfo));

	if (OidIsValid(altered) && counters_tracking(altered) != NIL)
		require_current_catalog();
	PG_RETURN_VOID();
}
