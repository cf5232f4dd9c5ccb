/*
 * index.c
 *		sc_create_index and sc_drop_index.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/index.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "remove/remove.h"
#include "support/arguments.h"
#include "support/procedure.h"
#include "support/sql.h"
#include "support/version.h"
#include "table/kind.h"
#include "table/privileges.h"
#include "table/totals_index.h"

PG_FUNCTION_INFO_V1(sc_create_index);
PG_FUNCTION_INFO_V1(sc_drop_index);

/* The index would be of little use until then, and that of unsettled keys be bloated. */
static void
settle_all_keys(Oid view, Progress *progress)
{
	ListCell *cell;

	foreach(cell, leaf_tables(counter_open(view, AccessShareLock)->relid, NoLock))
		compact_table(view, lfirst_oid(cell), COMPACT_COMMITTING, progress);
}

/* Bad input fails here, before any long work.  Returns the view, which may be a new one. */
static Oid
prepare_counter(FunctionCallInfo fcinfo, Oid view, const char *columns, text *name,
				bool can_commit)
{
	const CounterTable *root =
		open_to_index(view, can_commit ? AccessShareLock : ShareUpdateExclusiveLock);
	const CounterKind *kind = root->kind;

	if (!make_index_request(root, columns, name)->needs_bounds ||
		kind->store_bounds == NULL)
		return view;
	if (can_commit)
		(void) connect_procedure(fcinfo);
	else
		spi_connect();
	view = kind->store_bounds(view, can_commit);
	finish_procedure(can_commit);
	return view;
}

/* sc_create_index(counters regclass, columns text, name text) */
Datum
sc_create_index(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	char *columns = TextDatumGetCString(required_argument(fcinfo, 1, "columns").value);
	text *name = PG_ARGISNULL(2) ? NULL : PG_GETARG_TEXT_P_COPY(2);
	/* A concurrent build commits behind SPI's back, which a calling procedure cannot survive. */
	bool can_commit = procedure_can_commit(fcinfo) && !SPI_inside_nonatomic_context();
	Progress progress;

	check_can_write("sc_create_index()");
	require_current_catalog();
	refuse_hidden_part(view);
	view = prepare_counter(fcinfo, view, columns, name, can_commit);
	if (!can_commit)
	{
		build_index_now(view, columns, name);
		announce_index(view);
		PG_RETURN_VOID();
	}

	progress_start(&progress);
	(void) connect_procedure(fcinfo);
	settle_all_keys(view, &progress);
	finish_procedure(true);
	build_index_beside_writers(view, columns, name, &progress);
	PG_RETURN_VOID();
}

/* The OIDs of a locked table's indexes on totals */
List *
totals_indexes_of(const CounterTable *root)
{
	Relation rel = table_open(root->relid, NoLock);
	List *indexes = RelationGetIndexList(rel);
	ListCell *cell;

	table_close(rel, NoLock);
	foreach(cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (!is_totals_index(index, root->bucket.attnum))
			indexes = foreach_delete_current(indexes, cell);
		index_close(index, AccessShareLock);
	}
	return indexes;
}

static void
refuse_other_relation(Oid relid)
{
	ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("\"%s\" is not an index that sc_create_index() made",
				   get_rel_name(relid)));
}

/* sc_drop_index(name regclass) returns void */
Datum
sc_drop_index(PG_FUNCTION_ARGS)
{
	Oid index = DatumGetObjectId(required_argument(fcinfo, 0, "name").value);
	int guc_level = begin_ddl("sc_drop_index()");
	const CounterTable *root;
	List *indexes;
	Oid view;

	check_owner(index);
	view = linked_view(IndexGetRelation(index, true), NULL);
	if (!OidIsValid(view))
		refuse_other_relation(index);

	/* The weaker lock waits for a build, without holding writers up behind us. */
	lock_relation_until_end(view, ShareUpdateExclusiveLock);
	root = counter_open(view, AccessExclusiveLock);
	indexes = totals_indexes_of(root);
	if (!list_member_oid(indexes, index))
		refuse_other_relation(index);

	spi_run("DROP INDEX %s", qualified_name(index));
	if (list_length(indexes) == 1 && OidIsValid(root->unsettled_index))
		spi_run("DROP INDEX %s", qualified_name(root->unsettled_index));
	end_ddl(guc_level);
	PG_RETURN_VOID();
}
