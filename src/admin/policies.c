/*
 * policies.c
 *		Giving one table the row security of another.
 *
 * Callers are connected to SPI, and have pinned the session's settings.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_policy.h"
#include "commands/comment.h"
#include "commands/policy.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "admin/admin.h"
#include "table/policy.h"
#include "table/sql.h"

static const char *
command_keyword(char command)
{
	switch (command)
	{
		case ACL_SELECT_CHR:
			return "SELECT";
		case ACL_INSERT_CHR:
			return "INSERT";
		case ACL_UPDATE_CHR:
			return "UPDATE";
		case ACL_DELETE_CHR:
			return "DELETE";
		default:
			return "ALL";
	}
}

/* The statement that makes a table's policy on another, by its columns' names */
char *
create_policy_sql(const Policy *policy, Oid from, Oid to)
{
	List *names = deparse_context_for(get_rel_name(to), from);
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfo(&sql, "CREATE POLICY %s ON %s%s FOR %s TO ",
					 quote_identifier(policy->name), qualified_name(to),
					 policy->is_permissive ? "" : " AS RESTRICTIVE",
					 command_keyword(policy->command));
	foreach(cell, policy->roles)
		appendStringInfo(
			&sql, "%s%s", foreach_current_index(cell) > 0 ? ", " : "",
			lfirst_oid(cell) == ACL_ID_PUBLIC
				? "PUBLIC"
				: quote_identifier(GetUserNameFromId(lfirst_oid(cell), false)));
	if (policy->using != NULL)
		appendStringInfo(&sql, " USING (%s)",
						 deparse_expression(policy->using, names, false, false));
	if (policy->with_check != NULL)
		appendStringInfo(&sql, " WITH CHECK (%s)",
						 deparse_expression(policy->with_check, names, false, false));
	return sql.data;
}

static void
blame_policy(void *name)
{
	errcontext("keeping policy \"%s\", which DROP POLICY can remove", (char *) name);
}

static void
copy_policy(const Policy *policy, Oid from, Oid to)
{
	ErrorContextCallback context = {error_context_stack, blame_policy, policy->name};

	error_context_stack = &context;
	spi_run("%s", create_policy_sql(policy, from, to));
	error_context_stack = context.previous;
	CreateComments(get_relation_policy_oid(to, policy->name, false), PolicyRelationId,
				   0, GetComment(policy->oid, PolicyRelationId, 0));
	CommandCounterIncrement();
}

/* In place of what the other table has.  The caller acts as the owner of both. */
void
copy_row_security(Oid from, Oid to)
{
	ListCell *cell;

	foreach(cell, policies_of(to))
		spi_run("DROP POLICY %s ON %s",
				quote_identifier(((Policy *) lfirst(cell))->name), qualified_name(to));
	foreach(cell, policies_of(from))
		copy_policy(lfirst(cell), from, to);
	spi_read_latest(
		psprintf("SELECT CASE WHEN relrowsecurity THEN 'ENABLE' ELSE 'DISABLE' END,"
				 " CASE WHEN relforcerowsecurity THEN 'FORCE' ELSE 'NO FORCE' END"
				 " FROM pg_class WHERE oid = '%u'",
				 from));
	spi_run("ALTER TABLE %s %s ROW LEVEL SECURITY, %s ROW LEVEL SECURITY",
			qualified_name(to), spi_text(0, 1), spi_text(0, 2));
}
