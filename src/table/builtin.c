/*
 * builtin.c
 *		Finding the counters that the extension itself installs.
 *
 * A function call gets what a statement on the view would: the same locks and
 * the same privilege check, and like a statement it gets them only once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "table/builtin.h"
#include "table/privileges.h"
#include "utils/lsyscache.h"

/* Pointers to tables do not outlast a transaction. */
static uint64 transaction = 1;

void
builtin_at_xact_end(void)
{
	transaction++;
}

/* The database's owner can alter these objects, and we pass raw datums to them. */
static bool
has_expected_columns(const CounterTable *table, const BuiltinCounter *counter)
{
	if (table->kind != counter->kind)
		return false;
	if (counter->nvalues == 0)
		return true;
	if (table->nkeys != 1 || table->columns[0].type != TEXTOID ||
		table->nvalues != counter->nvalues)
		return false;
	for (int i = 0; i < table->nvalues; i++)
		if (getBaseType(table->columns[1 + i].type) != counter->base_types[i])
			return false;
	return true;
}

/* A description remembers that it has passed, in its kind_cache. */
static CounterTable *
verified(CounterTable *table, const BuiltinCounter *counter)
{
	if (table == NULL || !has_expected_columns(table, counter))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"view \"%s\" of extension \"sharded_counter\" is missing or was altered",
				counter->view));
	table->kind_cache = unconstify(BuiltinCounter *, counter);
	return table;
}

static CounterTable *
find_counter(const BuiltinCounter *counter, LOCKMODE lockmode)
{
	Oid view = get_relname_relid(counter->view, extension_schema());

	return verified(OidIsValid(view) ? counter_try_open(view, lockmode) : NULL,
					counter);
}

/* Locks a counter that was checked earlier.  NULL if it has been dropped since. */
CounterTable *
builtin_reopen(const BuiltinCounter *counter, Oid view, LOCKMODE lockmode)
{
	CounterTable *table = counter_try_open(view, lockmode);

	return table == NULL && get_rel_name(view) == NULL ? NULL
													   : verified(table, counter);
}

/* The slow path of builtin_open, which remembers for what the check holds */
static CounterTable *
open_and_check(BuiltinAccess *access)
{
	CounterTable *table = OidIsValid(access->view)
							  ? counter_try_open(access->view, access->lockmode)
							  : NULL;

	access->transaction = 0;
	if (table == NULL || table->kind_cache != access->counter)
		table = find_counter(access->counter, access->lockmode);
	if (access->privilege != ACL_NO_RIGHTS)
		counter_check_privilege(table->view, access->privilege);

	access->view = table->view;
	access->table = table;
	access->transaction = transaction;
	access->subxact = GetCurrentSubTransactionId();
	access->command = GetCurrentCommandId(false);
	access->statement = GetCurrentStatementStartTimestamp();
	access->role = GetUserId();
	return table;
}

/* Locks the counter and checks the caller's privilege on it. */
CounterTable *
builtin_open(BuiltinAccess *access)
{
	if (access->transaction == transaction && table_is_current(access->table) &&
		access->subxact == GetCurrentSubTransactionId() &&
		access->command == GetCurrentCommandId(false) &&
		access->statement == GetCurrentStatementStartTimestamp() &&
		access->role == GetUserId())
		return access->table;
	return open_and_check(access);
}
