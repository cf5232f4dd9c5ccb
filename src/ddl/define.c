/*
 * define.c
 *		The pieces of DDL that make a table and a view into a counter.
 *
 * Callers are connected to SPI and have pinned search_path.  Statements run as
 * the calling user.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/pinning.h"
#include "support/sql.h"
#include "support/version.h"
#include "table/privileges.h"

/* Provides what the rest of this file needs, and returns what end_ddl does. */
int
begin_ddl(const char *command)
{
	check_can_write(command);
	require_current_catalog();
	spi_connect();
	return pin_session_settings();
}

void
end_ddl(int guc_level)
{
	AtEOXact_GUC(false, guc_level);
	spi_finish();
}

/*
 * The view's WHERE condition, given an aggregate or InvalidOid for each merged
 * column.  Naming them there makes the view depend on them.
 */
char *
per_key_condition(const char *bucket_column, List *aggregates)
{
	StringInfoData sql;
	int listed = 0;
	ListCell *cell;

	foreach(cell, aggregates)
		if (OidIsValid(lfirst_oid(cell)))
			listed = foreach_current_index(cell) + 1;

	initStringInfo(&sql);
	appendStringInfo(&sql, "%s._sc_per_key(%s, ARRAY[", extension_prefix(),
					 quote_identifier(bucket_column));
	for (int i = 0; i < listed; i++)
	{
		Oid aggregate = list_nth_oid(aggregates, i);

		appendStringInfo(&sql, "%s%s::regprocedure", i > 0 ? ", " : "",
						 OidIsValid(aggregate) ? psprintf("'%u'", aggregate) : "NULL");
	}
	appendStringInfoString(&sql, "]::regprocedure[])");
	return sql.data;
}

/* VACUUM would lock writers out while it truncates. */
void
set_leaf_options(Oid relid)
{
	ListCell *cell;

	foreach(cell, leaf_tables(relid, NoLock))
		spi_run(
			"ALTER TABLE %s SET (vacuum_truncate = off, toast.vacuum_truncate = off)",
			qualified_name(lfirst_oid(cell)));
}

/* Ties a table to a counter's view.  From then on it is dropped with the view. */
void
create_link(Oid table, Oid view, const char *kind)
{
	spi_run("CREATE CONSTRAINT TRIGGER " LINK_TRIGGER " AFTER DELETE ON %s FROM %s "
			"FOR EACH ROW WHEN (false) EXECUTE FUNCTION %s._sc_link(%s)",
			qualified_name(table), qualified_name(view), extension_prefix(),
			quote_literal_cstr(kind));
}

/* Of a view, or of a table and its partitions */
void
set_owner(Oid relid, Oid owner)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
		spi_run("ALTER TABLE %s OWNER TO %s", qualified_name(lfirst_oid(cell)),
				quote_identifier(GetUserNameFromId(owner, false)));
}

/* One of ours, whoever owns its table.  No event trigger hears of it. */
void
drop_trigger(Oid trigger)
{
	ObjectAddress address;

	ObjectAddressSet(address, TriggerRelationId, trigger);
	performDeletion(&address, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/* Drops a part of a counter that is going, whoever owns it. */
void
drop_relation(Oid relid, DropBehavior behavior)
{
	ObjectAddress relation;

	LockRelationOid(relid, AccessExclusiveLock);
	if (get_rel_name(relid) == NULL)
		return;
	ObjectAddressSet(relation, RelationRelationId, relid);
	performDeletion(&relation, behavior, PERFORM_DELETION_INTERNAL);
}

/* A relation's options as " KEYWORD (...)", or "" */
char *
options_clause(Oid relid, const char *keyword)
{
	spi_read_latest(psprintf(
		"SELECT string_agg(format('%%I = %%L', option_name, option_value), ', ')"
		" FROM pg_class, pg_options_to_table(reloptions) WHERE oid = '%u'",
		relid));
	return spi_text(0, 1) != NULL ? psprintf(" %s (%s)", keyword, spi_text(0, 1)) : "";
}
