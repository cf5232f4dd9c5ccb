/*
 * saved_indexes.c
 *		Getting the indexes on sc_counters through a dump.
 *
 * pg_dump leaves out the indexes of an extension's own table.  So they are listed
 * in an object that it does dump, with or without data, and drops with the
 * extension: a function that does nothing, as the default of its one argument.
 *
 * 	CREATE FUNCTION _sc_counters_indexes(text[] DEFAULT '{name, columns, ...}') ...
 *
 * Our event triggers keep the list in step with the indexes.  When a restore
 * creates the function, they build the indexes that it lists.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "named/named.h"
#include "support/role.h"
#include "support/sql.h"

#define LIST_FUNCTION "_sc_counters_indexes"

typedef struct SavedIndex
{
	char *name;
	char *columns;
} SavedIndex;

typedef struct SavedList
{
	Oid function; /* invalid if there is none */
	Oid owner;
	List *indexes;
} SavedList;

/* Anybody who may create in the schema could have written the function. */
static List *
read_default(HeapTuple function)
{
	List *indexes = NIL;
	bool isnull;
	Datum stored =
		SysCacheGetAttr(PROCOID, function, Anum_pg_proc_proargdefaults, &isnull);
	const Const *list =
		isnull ? NULL : linitial(stringToNode(TextDatumGetCString(stored)));
	Datum *texts;
	bool *nulls;
	int count;

	if (list == NULL || !IsA(list, Const) || list->consttype != TEXTARRAYOID ||
		list->constisnull)
		return NIL;
	deconstruct_array(DatumGetArrayTypeP(list->constvalue), TEXTOID, -1, false,
					  TYPALIGN_INT, &texts, &nulls, &count);
	for (int i = 0; i + 1 < count && !nulls[i] && !nulls[i + 1]; i += 2)
	{
		SavedIndex *index = palloc(sizeof(SavedIndex));

		*index = (SavedIndex){TextDatumGetCString(texts[i]),
							  TextDatumGetCString(texts[i + 1])};
		indexes = lappend(indexes, index);
	}
	return indexes;
}

static SavedList
read_list(void)
{
	Oid argument = TEXTARRAYOID;
	HeapTuple tuple = SearchSysCache3(PROCNAMEARGSNSP, CStringGetDatum(LIST_FUNCTION),
									  PointerGetDatum(buildoidvector(&argument, 1)),
									  ObjectIdGetDatum(extension_schema()));
	SavedList list = {0};

	if (!HeapTupleIsValid(tuple))
		return list;
	list =
		(SavedList){((Form_pg_proc) GETSTRUCT(tuple))->oid,
					((Form_pg_proc) GETSTRUCT(tuple))->proowner, read_default(tuple)};
	ReleaseSysCache(tuple);
	return list;
}

static Oid
named_view(void)
{
	return get_relname_relid(named_counters.view, extension_schema());
}

static bool
is_missing(const SavedIndex *index)
{
	return !OidIsValid(get_relname_relid(index->name, extension_schema()));
}

/* Any member of the table's owner may change its indexes, so the superuser does this. */
static void
write_list(const CounterTable *root, Oid owner)
{
	ArrayBuildState *texts = NULL;
	const char *function;
	SavedRole saved;
	ListCell *cell;

	foreach(cell, totals_indexes_of(root))
	{
		const char *fields[] = {get_rel_name(lfirst_oid(cell)),
								index_column_list(root, lfirst_oid(cell))};

		for (size_t i = 0; i < lengthof(fields); i++)
			texts = accumArrayResult(texts, CStringGetTextDatum(fields[i]), false,
									 TEXTOID, CurrentMemoryContext);
	}

	become_owner_for_ddl(BOOTSTRAP_SUPERUSERID, &saved);
	spi_connect();
	function = psprintf("%s." LIST_FUNCTION, extension_prefix());
	if (OidIsValid(read_list().function))
		spi_run("DROP FUNCTION %s(text[])", function);
	if (texts != NULL)
	{
		spi_run("CREATE FUNCTION %s(text[] DEFAULT %s) RETURNS void LANGUAGE sql AS ''",
				function,
				quote_literal_cstr(OidOutputFunctionCall(
					F_ARRAY_OUT, makeArrayResult(texts, CurrentMemoryContext))));
		spi_run("ALTER FUNCTION %s(text[]) DEPENDS ON EXTENSION sharded_counter",
				function);
		spi_run("ALTER FUNCTION %s(text[]) OWNER TO %s", function,
				quote_identifier(GetUserNameFromId(owner, false)));
	}
	spi_finish();
	restore_role(&saved);
}

void
save_named_indexes(const CounterTable *root)
{
	if (root->view == named_view())
		write_list(root, GetUserId());
}

/* After any drop or rename.  Locks nothing unless a listed index has gone. */
void
follow_named_indexes(void)
{
	SavedList list = read_list();
	ListCell *cell;

	foreach(cell, list.indexes)
		if (is_missing(lfirst(cell)))
		{
			const CounterTable *root = counter_try_open(named_view(), AccessShareLock);

			if (root != NULL)
				write_list(root, list.owner);
			return;
		}
}

/* This takes the rights that sc_create_index does. */
static void
restore_named_indexes(void)
{
	ListCell *cell;

	foreach(cell, read_list().indexes)
	{
		const SavedIndex *index = lfirst(cell);

		if (is_missing(index))
			build_index_now(named_view(), index->columns,
							cstring_to_text(quote_identifier(index->name)));
	}
}

void
named_after_ddl(const DdlCommand *command)
{
	const Node *statement = command->statement;

	if (IsA(statement, RenameStmt))
		follow_named_indexes();
	else if (IsA(statement, CreateFunctionStmt) &&
			 strcmp(strVal(llast(((const CreateFunctionStmt *) statement)->funcname)),
					LIST_FUNCTION) == 0)
		restore_named_indexes();
}
