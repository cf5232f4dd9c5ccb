/*
 * policies.c
 *		Giving one bucket table the row security of another.
 *
 * Callers are connected to SPI, and have pinned the session's settings.
 */
#include "postgres.h"

#include "access/attmap.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_policy.h"
#include "commands/comment.h"
#include "commands/policy.h"
#include "miscadmin.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "support/sql.h"
#include "table/policy.h"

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

/* The key column of the other table that has the same name, or else an error */
static const Column *
counterpart(const CounterTable *from, const Column *column, const CounterTable *to)
{
	const char *name = name_in_view(from, column);
	bool is_shadowed = column->view_attnum == InvalidAttrNumber &&
					   get_attnum(from->view, name) != InvalidAttrNumber;

	for (int i = 0; i < to->nkeys; i++)
		if (strcmp(name_in_view(to, &to->columns[i]), name) == 0 &&
			!(is_shadowed && to->columns[i].view_attnum != InvalidAttrNumber))
			return &to->columns[i];
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
			errmsg("column \"%s\" is not among the new keys of \"%s\"", name,
				   get_rel_name(from->view)));
}

/* The same policy, over the other table's columns */
static Policy
translate_policy(const Policy *policy, const CounterTable *from, const CounterTable *to)
{
	AttrMap *columns = make_attrmap(MaxHeapAttributeNumber);
	Policy translated = *policy;
	bool whole_row;

	for (int i = 0; i < from->nkeys; i++)
		if (bms_is_member(from->columns[i].attnum - FirstLowInvalidHeapAttributeNumber,
						  policy->columns))
			columns->attnums[from->columns[i].attnum - 1] =
				counterpart(from, &from->columns[i], to)->attnum;
	translated.using =
		map_variable_attnos(policy->using, 1, 0, columns, InvalidOid, &whole_row);
	translated.with_check =
		map_variable_attnos(policy->with_check, 1, 0, columns, InvalidOid, &whole_row);
	return translated;
}

static void
copy_policy(const Policy *policy, Oid from, Oid to)
{
	ErrorContextCallback context = {error_context_stack, blame_policy, policy->name};
	Policy translated;

	error_context_stack = &context;
	translated = translate_policy(policy, table_get(from), table_get(to));
	spi_run("%s", create_policy_sql(&translated, to, to));
	error_context_stack = context.previous;
	CreateComments(get_relation_policy_oid(to, policy->name, false), PolicyRelationId,
				   0, GetComment(policy->oid, PolicyRelationId, 0));
	CommandCounterIncrement();
}

/* In place of what the other table has.  Both are linked, and the caller acts as their owner. */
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
