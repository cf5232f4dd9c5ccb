/*
 * transfer.c
 *		Moving grants, comments and defaults to a relation that takes another's place.
 *
 * Grants are copied as stored: GRANT statements would lose who granted them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "commands/comment.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "ddl/ddl.h"
#include "support/sql.h"

/* Replaces the grants on a relation, or on one column, and returns the old ones. */
static Acl *
swap_acl(Oid relid, AttrNumber attnum, Oid owner, Acl *acl)
{
	bool on_column = attnum != InvalidAttrNumber;
	Relation catalog = table_open(on_column ? AttributeRelationId : RelationRelationId,
								  RowExclusiveLock);
	int field = on_column ? Anum_pg_attribute_attacl : Anum_pg_class_relacl;
	HeapTuple tuple = on_column ? SearchSysCacheCopyAttNum(relid, attnum)
								: SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid));
	Datum value;
	bool isnull;
	Acl *old_acl;
	Oid *old_roles;
	Oid *new_roles;
	int nold;
	int nnew;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for attribute %d of relation %u", attnum,
			 relid);
	value = heap_getattr(tuple, field, RelationGetDescr(catalog), &isnull);
	old_acl = isnull ? NULL : DatumGetAclPCopy(value);

	value = PointerGetDatum(acl);
	isnull = acl == NULL;
	tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog), 1, &field,
									  &value, &isnull);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	table_close(catalog, RowExclusiveLock);

	nold = aclmembers(old_acl, &old_roles);
	nnew = aclmembers(acl, &new_roles);
	updateAclDependencies(RelationRelationId, relid, attnum, owner, nold, old_roles,
						  nnew, new_roles);
	CommandCounterIncrement();
	return old_acl;
}

static void
move_grants_and_comment(Oid from, AttrNumber from_attnum, Oid to, AttrNumber to_attnum,
						Oid owner)
{
	(void) swap_acl(to, to_attnum, owner, swap_acl(from, from_attnum, owner, NULL));
	CreateComments(to, RelationRelationId, to_attnum,
				   GetComment(from, RelationRelationId, from_attnum));
	CreateComments(from, RelationRelationId, from_attnum, NULL);
	CommandCounterIncrement();
}

/* Leaves a new relation as it would be without default privileges. */
void
clear_grants(Oid relid)
{
	(void) swap_acl(relid, InvalidAttrNumber, owner_of(relid), NULL);
}

/* Those of the relation itself, and not of its columns */
void
transfer_grants_and_comment(Oid from, Oid to)
{
	move_grants_and_comment(from, InvalidAttrNumber, to, InvalidAttrNumber,
							owner_of(from));
}

static void
copy_default(Oid from, AttrNumber attnum, Oid to, const char *column)
{
	spi_read_latest(psprintf(
		"SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = '%u' AND adnum = %d",
		from, attnum));
	spi_run("ALTER TABLE %s ALTER COLUMN %s %s", qualified_name(to),
			quote_identifier(column),
			SPI_processed > 0 ? psprintf("SET DEFAULT %s", spi_text(0, 1))
							  : "DROP DEFAULT");
}

/* Columns are matched by name. */
static void
transfer(Oid from, Oid to, bool with_defaults)
{
	Relation rel = relation_open(from, NoLock);
	TupleDesc tupdesc = CreateTupleDescCopy(RelationGetDescr(rel));
	Oid owner = rel->rd_rel->relowner;

	relation_close(rel, NoLock);
	transfer_grants_and_comment(from, to);
	for (int i = 0; i < tupdesc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(tupdesc, i);
		AttrNumber attnum = get_attnum(to, NameStr(attribute->attname));

		if (attribute->attisdropped || attnum == InvalidAttrNumber)
			continue;
		move_grants_and_comment(from, attribute->attnum, to, attnum, owner);
		if (with_defaults)
			copy_default(from, attribute->attnum, to, NameStr(attribute->attname));
	}
}

/*
 * Gives one relation what users see of another, for the columns of the same
 * name.  Both are locked exclusively and have the same owner.
 */
void
transfer_properties(Oid from, Oid to)
{
	transfer(from, to, true);
}

void
transfer_properties_except_defaults(Oid from, Oid to)
{
	transfer(from, to, false);
}
