/*
 * dependents.c
 *		What users have built on a relation, and the statements that remove it.
 *
 * PostgreSQL's own walk, findDependentObjects, is private, and can be reached only by
 * dropping the relation.  It then answers in prose, and advises a CASCADE.
 *
 * Callers are connected to SPI and have pinned search_path.
 */
#include "postgres.h"

#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/sql.h"

/*
 * What depends on an object, on its row type or on an array of that, each with the
 * statement that drops it.  A relation's own rules and policies are part of it.
 */
#define DEPENDENTS_SQL \
	"SELECT o.identity, CASE WHEN o.type = 'table column'" \
	" THEN format('ALTER TABLE %%s DROP COLUMN %%I', objid::regclass, attname)" \
	" WHEN o.type = 'composite type column'" \
	" THEN format('ALTER TYPE %%s DROP ATTRIBUTE %%I', objid::regclass, attname)" \
	" ELSE format('DROP %%s %%s', upper(o.type), o.identity) END," \
	" a.class, a.id, objsubid" \
	" FROM (SELECT '%u'::oid, '%u'::oid, %d, '%u'::oid, '%u'::oid)" \
	"  s (class, id, part, type, array_type)" \
	" JOIN pg_depend ON deptype = 'n' AND s.part IN (0, refobjsubid)" \
	"  AND (refclassid, refobjid) IN ((s.class, s.id)," \
	"   ('pg_type'::regclass, s.type), ('pg_type'::regclass, s.array_type))" \
	" LEFT JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid)" \
	" LEFT JOIN pg_policy p ON (classid, objid) = (p.tableoid, p.oid)" \
	" LEFT JOIN pg_attribute ON classid = 'pg_class'::regclass" \
	"  AND (attrelid, attnum) = (objid, objsubid)," \
	" LATERAL (SELECT CASE rulename WHEN '_RETURN' THEN 'pg_class'::regclass ELSE classid END," \
	"  CASE rulename WHEN '_RETURN' THEN ev_class ELSE objid END) a (class, id)," \
	" pg_identify_object(a.class, a.id, objsubid) o" \
	" WHERE (s.part <> 0 OR coalesce(ev_class, polrelid) IS DISTINCT FROM s.id)" \
	" AND o.type IN ('view', 'materialized view', 'rule', 'function', 'procedure'," \
	"  'aggregate', 'policy', 'type', 'table column', 'composite type column')" \
	" ORDER BY 2"

typedef struct Dependent
{
	ObjectAddress address;
	char *name;
	char *statement;
} Dependent;

/* A walk from some relations to all that is built on them */
typedef struct Walk
{
	ObjectAddresses *seen;
	const char *first; /* the name of something that depends on one directly */
	List *statements;  /* in an order in which they can run */
} Walk;

/* A list of Dependent */
static List *
direct_dependents(const ObjectAddress *object)
{
	Oid type = InvalidOid;
	List *dependents = NIL;

	if (object->classId == TypeRelationId)
		type = object->objectId;
	else if (object->classId == RelationRelationId && object->objectSubId == 0)
		type = get_rel_type_id(object->objectId);
	spi_read_latest(psprintf(DEPENDENTS_SQL, object->classId, object->objectId,
							 object->objectSubId, type, get_array_type(type)));
	for (uint64 i = 0; i < SPI_processed; i++)
	{
		Dependent *dependent = palloc(sizeof(Dependent));

		dependent->name = spi_text(i, 1);
		dependent->statement = spi_text(i, 2);
		ObjectAddressSubSet(dependent->address, spi_oid(i, 3), spi_oid(i, 4),
							pg_strtoint32(spi_text(i, 5)));
		dependents = lappend(dependents, dependent);
	}
	return dependents;
}

/* CASCADE would be shorter, but would not show what has to be created again. */
static void
walk_dependents(Walk *walk, const ObjectAddress *object)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, direct_dependents(object))
	{
		const Dependent *dependent = lfirst(cell);

		if (object_address_present(&dependent->address, walk->seen))
			continue;
		add_exact_object_address(&dependent->address, walk->seen);
		if (walk->first == NULL)
			walk->first = dependent->name;
		walk_dependents(walk, &dependent->address);
		walk->statements = lappend(walk->statements, dependent->statement);
	}
}

/*
 * Dependents would keep a view from being dropped, and would follow a table that is
 * sharded, and read its buckets as whole rows.  The relations go together, and may depend
 * on each other.  The first names them.
 */
void
refuse_dependents(List *relids, const char *verb)
{
	Walk walk = {new_object_addresses()};
	ObjectAddress relation;
	StringInfoData statements;
	ListCell *cell;

	foreach(cell, relids)
	{
		ObjectAddressSet(relation, RelationRelationId, lfirst_oid(cell));
		add_exact_object_address(&relation, walk.seen);
	}
	foreach(cell, relids)
	{
		ObjectAddressSet(relation, RelationRelationId, lfirst_oid(cell));
		walk_dependents(&walk, &relation);
	}
	if (walk.first == NULL)
		return;

	initStringInfo(&statements);
	foreach(cell, walk.statements)
		appendStringInfo(&statements, " %s;", (char *) lfirst(cell));
	ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot %s \"%s\" because %s depends on it", verb,
				   get_rel_name(linitial_oid(relids)), walk.first),
			errhint("Create %s again afterwards, and first run:%s",
					list_length(walk.statements) > 1 ? "these" : "it",
					statements.data));
}
