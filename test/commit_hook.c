/*
 * commit_hook.c
 *		A library for the tests, which acts in COMMIT after the extension has.
 *
 * Load it first: PostgreSQL runs the newest callback first.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/guc.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(fail_at_commit);

PGDLLEXPORT void _PG_init(void);

static int gate;
static int write_gate;
static int notice_bytes;
static bool always_fails;
static bool fails_once;

/* As a function or a trigger, it stands for one that leaves work for the commit. */
Datum
fail_at_commit(PG_FUNCTION_ARGS)
{
	fails_once = true;
	return (Datum) 0;
}

/* As pg_advisory_xact_lock_shared(number) would */
static void
pass_gate(int number)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, number, 1);
	if (number != 0)
		(void) LockAcquire(&tag, ShareLock, false, false);
}

/* Only the extension's own statements run as a table's owner. */
static void
on_executor_start(QueryDesc *query, int flags)
{
	if (InSecurityRestrictedOperation())
		pass_gate(write_gate);
	standard_ExecutorStart(query, flags);
}

static void
on_xact_event(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT)
		fails_once = false;
	if (event != XACT_EVENT_PRE_COMMIT)
		return;

	if (notice_bytes > 0 && IsTransactionBlock())
		ereport(NOTICE, errmsg("%*s", notice_bytes, ""));
	pass_gate(gate);

	CHECK_FOR_INTERRUPTS();
	if (fails_once || (always_fails && IsTransactionBlock()))
		ereport(ERROR, errcode(ERRCODE_RAISE_EXCEPTION),
				errmsg("the commit hook failed"));
}

void
_PG_init(void)
{
	DefineCustomIntVariable("commit_hook.gate",
							"An advisory lock that commits wait for.", NULL, &gate, 0,
							0, PG_INT32_MAX, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"commit_hook.write_gate", "One that a counter's rows are not written without.",
		NULL, &write_gate, 0, 0, PG_INT32_MAX, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("commit_hook.notice_bytes",
							"The size of a notice that every COMMIT statement sends.",
							NULL, &notice_bytes, 0, 0, PG_INT32_MAX, PGC_USERSET, 0,
							NULL, NULL, NULL);
	DefineCustomBoolVariable("commit_hook.always_fails",
							 "Fails every COMMIT statement.", NULL, &always_fails,
							 false, PGC_USERSET, 0, NULL, NULL, NULL);
	ExecutorStart_hook = on_executor_start;
	RegisterXactCallback(on_xact_event, NULL);
}
