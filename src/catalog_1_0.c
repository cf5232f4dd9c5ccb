/*
 * catalog_1_0.c
 *		Functions that only version 1.0's catalog names.
 *
 * A database keeps that catalog, under this library, until its owner runs ALTER
 * EXTENSION UPDATE.
 */
#include "postgres.h"

#include "commands/event_trigger.h"

#include "admin/admin.h"

PG_FUNCTION_INFO_V1(sc_stock_write);
PG_FUNCTION_INFO_V1(sc_track_event);

Datum
sc_stock_write(PG_FUNCTION_ARGS)
{
	return sc_view_write(fcinfo);
}

/*
 * There sc_before_ddl fires for two commands only, and this for all, so those
 * two get it twice, which is harmless.  The other events need no second call.
 */
Datum
sc_track_event(PG_FUNCTION_ARGS)
{
	if (CALLED_AS_EVENT_TRIGGER(fcinfo) &&
		strcmp(((EventTriggerData *) fcinfo->context)->event, "ddl_command_start") != 0)
		PG_RETURN_VOID();
	return sc_before_ddl(fcinfo);
}
