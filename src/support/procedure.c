/*
 * procedure.c
 *		Procedures that commit as they go, where their caller allows it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "nodes/parsenodes.h"
#include "utils/guc.h"

#include "support/procedure.h"
#include "support/sql.h"

bool
procedure_can_commit(FunctionCallInfo fcinfo)
{
	return fcinfo->context != NULL && IsA(fcinfo->context, CallContext) &&
		   !((CallContext *) fcinfo->context)->atomic && !IsSubTransaction();
}

/*
 * Connects to SPI, and returns whether the procedure may commit.  If so it is
 * now at READ COMMITTED, and stays there by using SPI_commit_and_chain.
 */
bool
connect_procedure(FunctionCallInfo fcinfo)
{
	bool can_commit = procedure_can_commit(fcinfo);

	if (SPI_connect_ext(can_commit ? SPI_OPT_NONATOMIC : 0) != SPI_OK_CONNECT)
		elog(ERROR, "SPI_connect_ext failed");
	if (can_commit)
	{
		SPI_commit();
		SetConfigOption("transaction_isolation", "read committed", PGC_USERSET,
						PGC_S_SESSION);
	}
	return can_commit;
}

void
finish_procedure(bool can_commit)
{
	/* The caller's next transaction gets the session's isolation level again. */
	if (can_commit)
		SPI_commit();
	spi_finish();
}
