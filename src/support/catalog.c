/*
 * catalog.c
 *		Looking up names, views and dependencies in the system catalogs.
 *
 * The OIDs given here may come from a view or trigger that any owner can
 * write, so their objects may be missing, or somebody else's.  Nothing here
 * keeps a lock on them.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "rewrite/rewriteHandler.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "support/catalog.h"
#include "support/pinning.h"
#include "support/sql.h"

/* InvalidOid if the extension is not installed in this database */
Oid
extension_schema(void)
{
	Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
	Oid schema = InvalidOid;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum("sharded_counter"));
	scan = systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1, &key);
	tuple = systable_getnext(scan);
	if (HeapTupleIsValid(tuple))
		schema = ((Form_pg_extension) GETSTRUCT(tuple))->extnamespace;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return schema;
}

/* The quoted name of the extension's schema */
const char *
extension_prefix(void)
{
	Oid schema = extension_schema();

	if (!OidIsValid(schema))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("extension \"%s\" does not exist", "sharded_counter"));
	return quote_identifier(get_namespace_name(schema));
}

/* Anybody can give a function one of our names, but only a superuser can write it in C. */
bool
is_extension_function(Oid function, const char *name)
{
	HeapTuple tuple;
	Form_pg_proc form;
	bool matches;

	if (function < FirstUnpinnedObjectId)
		return false;
	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	if (!HeapTupleIsValid(tuple))
		return false;
	form = (Form_pg_proc) GETSTRUCT(tuple);
	matches = form->prolang == ClanguageId && strcmp(NameStr(form->proname), name) == 0;
	ReleaseSysCache(tuple);
	return matches;
}

/* Such a function needs no snapshot, and runs no SQL.  True of no function at all. */
bool
is_written_in_c(Oid function)
{
	Oid language =
		GetSysCacheOid1(PROCOID, Anum_pg_proc_prolang, ObjectIdGetDatum(function));

	return !OidIsValid(language) || language == ClanguageId ||
		   language == INTERNALlanguageId;
}

bool
is_call_of(const Node *node, const char *function)
{
	return node != NULL && IsA(node, FuncExpr) &&
		   is_extension_function(((const FuncExpr *) node)->funcid, function);
}

/* No lock keeps a schema from being renamed, so use the name at once. */
char *
qualified_name(Oid relid)
{
	char *name;

	AcceptInvalidationMessages();
	if ((name = get_rel_name(relid)) == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("relation with OID %u does not exist", relid));
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relid)),
									  name);
}

char *
qualified_function_name(Oid function)
{
	char *name = get_func_name(function);

	if (name == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
				errmsg("function with OID %u does not exist", function));
	return quote_qualified_identifier(get_namespace_name(get_func_namespace(function)),
									  name);
}

/* InvalidOid if there is no such relation */
Oid
owner_of(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	Oid owner;

	if (!HeapTupleIsValid(tuple))
		return InvalidOid;
	owner = ((Form_pg_class) GETSTRUCT(tuple))->relowner;
	ReleaseSysCache(tuple);
	return owner;
}

/* A partition counts until its DETACH CONCURRENTLY has waited for those who use it. */
bool
is_or_is_under(Oid relid, Oid ancestor)
{
	while (relid != ancestor && get_rel_relispartition(relid))
		relid = get_partition_parent(relid, true);
	return relid == ancestor;
}

/* The table itself, or the partitions under it that hold rows */
List *
leaf_tables(Oid relid, LOCKMODE lockmode)
{
	List *tables = find_all_inheritors(relid, lockmode, NULL);
	ListCell *cell;

	foreach(cell, tables)
		if (get_rel_relkind(lfirst_oid(cell)) != RELKIND_RELATION)
			tables = foreach_delete_current(tables, cell);
	return tables;
}

/* A copy of a view's query, or NULL if there is no such view */
Query *
query_of_view(Oid view)
{
	Relation rel;
	Query *query;

	if (get_rel_relkind(view) != RELKIND_VIEW ||
		(rel = try_relation_open(view, AccessShareLock)) == NULL)
		return NULL;
	query = copyObject(get_view_query(rel));
	relation_close(rel, AccessShareLock);
	return query;
}

/* One OID column of the catalog rows that have a value in another.  The snapshot may be NULL. */
List *
catalog_oids(Oid catalog, Oid index, AttrNumber by, Oid value, AttrNumber wanted,
			 Snapshot snapshot)
{
	Relation rel = table_open(catalog, AccessShareLock);
	List *oids = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool isnull;

	ScanKeyInit(&key, by, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
	scan = systable_beginscan(rel, index, true, snapshot, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		oids = lappend_oid(oids, DatumGetObjectId(heap_getattr(
									 tuple, wanted, RelationGetDescr(rel), &isnull)));
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return oids;
}

/* Sorts the list in place, and removes repeats and InvalidOid. */
List *
distinct_oids(List *oids)
{
	list_sort(oids, list_oid_cmp);
	list_deduplicate_oid(oids);
	return list_delete_oid(oids, InvalidOid);
}

static List *
dependents_by_type(Oid class, Oid object, Oid dependent_class, DependencyType type,
				   Snapshot snapshot)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	List *oids = NIL;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(class));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(object));
	scan = systable_beginscan(catalog, DependReferenceIndexId, true, snapshot, 2, keys);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend form = (Form_pg_depend) GETSTRUCT(tuple);

		if (form->deptype == (char) type &&
			(form->classid == dependent_class || !OidIsValid(dependent_class)))
			oids = lappend_oid(oids, form->objid);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return distinct_oids(oids);
}

/* The objects that keep this one from being dropped: those of one class, or of any. */
List *
dependents_of(Oid class, Oid object, Oid dependent_class, Snapshot snapshot)
{
	return dependents_by_type(class, object, dependent_class, DEPENDENCY_NORMAL,
							  snapshot);
}

/* The triggers that go with a relation: its own, and those that name it after FROM */
List *
triggers_tied_to(Oid relid)
{
	return dependents_by_type(RelationRelationId, relid, TriggerRelationId,
							  DEPENDENCY_AUTO, NULL);
}

/* The owner's views that read a table, oldest first */
List *
views_on_table(Oid table, Oid owner)
{
	MemoryContext caller = CurrentMemoryContext;
	List *views;
	int guc_level = pin_session_settings();

	spi_connect();
	spi_read_latest(psprintf(
		"SELECT DISTINCT c.oid FROM pg_depend JOIN pg_rewrite r"
		" ON (classid, objid) = (r.tableoid, r.oid) JOIN pg_class c ON c.oid = ev_class"
		" WHERE (refclassid, refobjid) = ('pg_class'::regclass, '%u') AND relowner = '%u'"
		" ORDER BY 1",
		table, owner));
	MemoryContextSwitchTo(caller);
	views = spi_oids();
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	return views;
}
