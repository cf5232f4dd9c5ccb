/*
 * owner.c
 *		Who may do what, and running SQL with a counter's owner's rights.
 *
 * Callers are checked against the counter's view.  The bucket table is then
 * written as its owner, in a security-restricted operation, so that whatever
 * code the owner attached to it never runs as the caller.
 *
 * The owner may lack USAGE on the schemas that a kept statement names:
 * pg_database_owner usually does.  So keep_plan resolves names as the
 * superuser.  That runs no user's code; planning and execution, which do,
 * happen as the owner.  PostgreSQL must never parse the statement again by
 * itself, so nothing may take in invalidations between kept_plan_is_usable or
 * keep_plan and the execution: no catalog read, and no lock not yet held.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "jit/jit.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/bytea.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"
#include "utils/snapmgr.h"

#include "table/owner.h"

/*
 * Our own bit in the security context, which PostgreSQL restores on error.
 * It marks code that a counter calls, such as a merge function.  Its caller is
 * in the middle of the pending deltas or of a table's rows, so that code may
 * neither change a counter nor run DDL.
 */
#define SECURITY_INSIDE_COUNTER 0x10000

#define PINNED_SEARCH_PATH "pg_catalog, pg_temp"

bool
counter_has_privilege(Oid view, AclMode privilege)
{
	return pg_class_aclcheck(view, GetUserId(), privilege) == ACLCHECK_OK ||
		   (privilege != ACL_DELETE &&
			pg_attribute_aclcheck_all(view, GetUserId(), privilege, ACLMASK_ALL) ==
				ACLCHECK_OK);
}

void
counter_check_privilege(Oid view, AclMode privilege)
{
	if (!counter_has_privilege(view, privilege))
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_VIEW, get_rel_name(view));
}

void
check_owner(Oid relid)
{
	if (!owns_relation(relid, GetUserId()))
		aclcheck_error(ACLCHECK_NOT_OWNER, get_relkind_objtype(get_rel_relkind(relid)),
					   get_rel_name(relid));
}

bool
inside_counter(void)
{
	Oid role;
	int security_context;

	GetUserIdAndSecContext(&role, &security_context);
	return (security_context & SECURITY_INSIDE_COUNTER) != 0;
}

/* Every call that changes a counter starts here. */
void
check_can_write(const char *command)
{
	PreventCommandIfReadOnly(command);
	PreventCommandIfParallelMode(command);
	if (inside_counter())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot change a counter from a function that a counter calls"));
}

/* Could a function that PostgreSQL calls immutable give an unusual result? */
bool
output_settings_are_unusual(void)
{
	return extra_float_digits <= 0 || bytea_output != BYTEA_OUTPUT_HEX ||
		   quote_all_identifiers;
}

/* NULL if there is no such setting, nor a placeholder for it */
struct config_generic *
find_setting(const char *name)
{
	int count;
	struct config_generic **settings = all_settings(&count);

	for (int i = 0; i < count; i++)
		if (pg_strcasecmp(settings[i]->name, name) == 0)
			return settings[i];
	return NULL;
}

/* Until AtEOXact_GUC ends the present nesting level */
void
pin_setting(const char *setting, const char *value)
{
	(void) set_config_option(setting, value, PGC_USERSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, 0, false);
}

/*
 * Makes names resolve, and values print and read back, alike in every session.
 * Returns the level to give AtEOXact_GUC.
 */
int
pin_session_settings(void)
{
	int level = NewGUCNestLevel();

	pin_setting("search_path", PINNED_SEARCH_PATH);
	if (DateStyle != USE_ISO_DATES)
		pin_setting("datestyle", "ISO");
	if (IntervalStyle != INTSTYLE_POSTGRES)
		pin_setting("intervalstyle", "postgres");
	if (output_settings_are_unusual())
	{
		pin_setting("extra_float_digits", "1");
		pin_setting("bytea_output", "hex");
		pin_setting("quote_all_identifiers", "off");
	}
	if (!Array_nulls)
		pin_setting("array_nulls", "on");
	/* One enable_* that is off makes the smallest query look worth compiling. */
	if (jit_enabled)
		pin_setting("jit", "off");
	return level;
}

static void
switch_role(Oid role, int security_bits, bool pin_settings, SavedRole *saved)
{
	/* A function needs a snapshot, and there is none in COMMIT or just after one. */
	saved->pushed_snapshot = !ActiveSnapshotSet();
	if (saved->pushed_snapshot)
		PushActiveSnapshot(GetTransactionSnapshot());
	GetUserIdAndSecContext(&saved->role, &saved->security_context);
	SetUserIdAndSecContext(role, saved->security_context |
									 SECURITY_LOCAL_USERID_CHANGE |
									 SECURITY_RESTRICTED_OPERATION | security_bits);
	saved->guc_level = pin_settings ? pin_session_settings() : NewGUCNestLevel();
}

/*
 * pin_settings is slow, and needed unless only qualified names will resolve.
 * Either way, restore_role undoes any SET.
 */
void
become_owner(Oid owner, bool pin_settings, SavedRole *saved)
{
	switch_role(owner, SECURITY_INSIDE_COUNTER, pin_settings, saved);
}

/* For our own DDL, whose triggers may do anything.  The caller must hold no rows. */
void
become_owner_for_ddl(Oid owner, SavedRole *saved)
{
	switch_role(owner, 0, true, saved);
}

void
restore_role(const SavedRole *saved)
{
	AtEOXact_GUC(false, saved->guc_level);
	SetUserIdAndSecContext(saved->role, saved->security_context);
	if (saved->pushed_snapshot)
		PopActiveSnapshot();
}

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

static bool
search_path_still_fits(SPIPlanPtr plan)
{
	CachedPlanSource *source = linitial(SPI_plan_get_plan_sources(plan));

	return strcmp(namespace_search_path, PINNED_SEARCH_PATH) != 0 ||
		   search_path_is_current(source->search_path);
}

/*
 * False if PostgreSQL would parse the statement again, which is for keep_plan
 * to do.  Even a pinned search_path changes, with the first temporary table,
 * and working it out can take in an invalidation.
 */
bool
kept_plan_is_usable(SPIPlanPtr plan)
{
	return plan != NULL && SPI_plan_is_valid(plan) && search_path_still_fits(plan) &&
		   SPI_plan_is_valid(plan);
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

	/* Work out the owner's search_path while invalidations still pass the plan by. */
	(void) search_path_still_fits(prepared);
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
