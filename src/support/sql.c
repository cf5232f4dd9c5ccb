/*
 * sql.c
 *		Running a statement through SPI, and reading its result.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "support/sql.h"

void
spi_connect(void)
{
	if (SPI_connect() != SPI_OK_CONNECT)
		elog(ERROR, "SPI_connect failed");
}

void
spi_finish(void)
{
	if (SPI_finish() != SPI_OK_FINISH)
		elog(ERROR, "SPI_finish failed");
}

/* Runs a statement once.  The caller has pinned search_path and quoted the names. */
void
spi_run(const char *format, ...)
{
	StringInfoData sql;
	int needed = 0;
	int result;

	initStringInfo(&sql);
	do
	{
		va_list args;

		enlargeStringInfo(&sql, needed);
		va_start(args, format);
		needed = appendStringInfoVA(&sql, format, args);
		va_end(args);
	} while (needed > 0);

	result = SPI_execute(sql.data, false, 0);
	if (result < 0)
		elog(ERROR, "SPI_execute returned %s for %s", SPI_result_code_string(result),
			 sql.data);
	pfree(sql.data);
}

/* Like spi_run, but sees all that is committed, however old the transaction's snapshot. */
void
spi_read_latest(const char *sql)
{
	SPIPlanPtr plan = SPI_prepare(sql, 0, NULL);

	if (plan == NULL ||
		SPI_execute_snapshot(plan, NULL, NULL, GetLatestSnapshot(), InvalidSnapshot,
							 false, false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not run %s", sql);
	SPI_freeplan(plan);
}

/* Sends a query's rows, as the active snapshot sees them, to a receiver. */
void
spi_read_into(const char *sql, int cursor_options, DestReceiver *dest)
{
	SPIExecuteOptions options = {.read_only = true, .dest = dest};
	SPIPlanPtr plan;

	spi_connect();
	plan = SPI_prepare_cursor(sql, 0, NULL, cursor_options);
	if (plan == NULL || SPI_execute_plan_extended(plan, &options) < 0)
		elog(ERROR, "could not run %s", sql);
	spi_finish();
}

/* A field of the last result, counting columns from 1.  NULL if it is null. */
char *
spi_text(uint64 row, int column)
{
	Assert(row < SPI_tuptable->numvals);
	return SPI_getvalue(SPI_tuptable->vals[row], SPI_tuptable->tupdesc, column);
}

Oid
spi_oid(uint64 row, int column)
{
	bool isnull;
	Datum value =
		SPI_getbinval(SPI_tuptable->vals[row], SPI_tuptable->tupdesc, column, &isnull);

	return isnull ? InvalidOid : DatumGetObjectId(value);
}

/* The first column of the last result */
List *
spi_oids(void)
{
	List *oids = NIL;

	for (uint64 i = 0; i < SPI_processed; i++)
		oids = lappend_oid(oids, spi_oid(i, 1));
	return oids;
}
