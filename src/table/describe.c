/*
 * describe.c
 *		Reading a counter's definition from the system catalogs.
 *
 * There is no registry.  A counter is a table and a view that point at each
 * other, in ways that PostgreSQL itself dumps, renames and drops:
 *
 *	CREATE VIEW v AS SELECT ... FROM t WHERE _sc_per_key(bucket, ARRAY[...]);
 *	CREATE CONSTRAINT TRIGGER sc_counter ... ON t FROM v ... _sc_link('kind');
 *
 * Anyone can write such a view over another's table, so it is the trigger
 * that makes it the counter's view.  The table's unique index that ends in
 * the bucket column gives the key.  Every other column is merged: by the
 * aggregate at its position in the array if there is one, else by its type.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/nbtree.h"
#include "access/relation.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "nodes/makefuncs.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/typcache.h"

#include "citus/citus.h"
#include "table/merge.h"
#include "table/table.h"

/* What a counter's view says */
typedef struct ViewShape
{
	Oid table;
	AttrNumber bucket;
	List *aggregates; /* OIDs, by merged column; may stop short */
	List *targets;
} ViewShape;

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

/* No lock keeps a schema from being renamed, so use the name at once. */
char *
qualified_name(Oid relid)
{
	AcceptInvalidationMessages();
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relid)),
									  get_rel_name(relid));
}

/* A partition counts until its DETACH CONCURRENTLY has waited for those who use it. */
bool
is_or_is_under(Oid relid, Oid ancestor)
{
	while (relid != ancestor && get_rel_relispartition(relid))
		relid = get_partition_parent(relid, true);
	return relid == ancestor;
}

/* Is this a call of _sc_per_key?  Cheap when it is not. */
bool
is_per_key_call(Node *node)
{
	FuncExpr *call = (FuncExpr *) node;

	return IsA(node, FuncExpr) && call->funcid >= FirstUnpinnedObjectId &&
		   list_length(call->args) == 2 && OidIsValid(get_func_support(call->funcid)) &&
		   strcmp(get_func_name(call->funcid), "_sc_per_key") == 0;
}

/* The view that a table's link trigger names, or InvalidOid */
Oid
linked_view(Relation rel, char **kind)
{
	for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers; i++)
	{
		Trigger *trigger = &rel->trigdesc->triggers[i];

		if (strcmp(trigger->tgname, LINK_TRIGGER) == 0 && trigger->tgnargs == 1 &&
			OidIsValid(trigger->tgconstrrelid))
		{
			if (kind != NULL)
				*kind = pstrdup(trigger->tgargs[0]);
			return trigger->tgconstrrelid;
		}
	}
	return InvalidOid;
}

static List *
listed_aggregates(Node *array)
{
	List *aggregates = NIL;
	ListCell *cell;

	if (!IsA(array, ArrayExpr))
		return NIL;
	foreach(cell, ((ArrayExpr *) array)->elements)
	{
		Const *element = lfirst(cell);
		bool given = IsA(element, Const) && !element->constisnull;

		aggregates = lappend_oid(
			aggregates, given ? DatumGetObjectId(element->constvalue) : InvalidOid);
	}
	return aggregates;
}

static bool
read_query(Query *query, ViewShape *shape)
{
	RangeTblEntry *source;
	ListCell *cell;

	if (list_length(query->jointree->fromlist) != 1 ||
		!IsA(linitial(query->jointree->fromlist), RangeTblRef))
		return false;
	source = rt_fetch(((RangeTblRef *) linitial(query->jointree->fromlist))->rtindex,
					  query->rtable);
	if (source->rtekind != RTE_RELATION)
		return false;

	foreach(cell, make_ands_implicit((Expr *) query->jointree->quals))
	{
		FuncExpr *call = lfirst(cell);

		if (is_per_key_call((Node *) call) && IsA(linitial(call->args), Var))
		{
			shape->table = source->relid;
			shape->bucket = ((Var *) linitial(call->args))->varattno;
			shape->aggregates = listed_aggregates(lsecond(call->args));
			shape->targets = query->targetList;
			return true;
		}
	}
	return false;
}

static bool
read_view(Oid view, ViewShape *shape)
{
	Relation rel = try_relation_open(view, AccessShareLock);
	Query *query = NULL;

	if (rel == NULL)
		return false;
	if (rel->rd_rel->relkind == RELKIND_VIEW)
		query = copyObject(get_view_query(rel));
	relation_close(rel, NoLock);
	return query != NULL && read_query(query, shape);
}

/* The table that a view claims to merge, or InvalidOid */
Oid
bucket_table_of(Oid view)
{
	ViewShape shape;

	return read_view(view, &shape) ? shape.table : InvalidOid;
}

static void
describe_column(Column *column, Relation rel, AttrNumber attnum, List *view_targets)
{
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(rel), attnum - 1);
	ListCell *cell;

	column->name = pstrdup(NameStr(attribute->attname));
	column->attnum = attnum;
	column->type = attribute->atttypid;
	column->typmod = attribute->atttypmod;
	column->collation = attribute->attcollation;
	column->len = attribute->attlen;
	column->byval = attribute->attbyval;
	column->notnull = attribute->attnotnull;

	foreach(cell, view_targets)
	{
		TargetEntry *target = lfirst(cell);

		if (!target->resjunk && IsA(target->expr, Var) &&
			((Var *) target->expr)->varattno == attnum)
		{
			column->view_attnum = target->resno;
			break;
		}
	}
}

static void
describe_key(KeyOps *ops, Relation index, int position, const Column *column)
{
	Oid family = index->rd_opfamily[position];
	Oid input = index->rd_opcintype[position];
	Oid equal = get_opfamily_member(family, input, input, BTEqualStrategyNumber);
	Oid equal_image = get_opfamily_proc(family, input, input, BTEQUALIMAGE_PROC);
	TypeCacheEntry *defaults =
		lookup_type_cache(column->type, TYPECACHE_EQ_OPR | TYPECACHE_HASH_PROC);

	ops->opfamily = family;
	ops->opcintype = input;
	ops->collation = index->rd_indcollation[position];
	ops->less = get_opfamily_member(family, input, input, BTLessStrategyNumber);
	fmgr_info(get_opcode(equal), &ops->equal);
	fmgr_info(get_opfamily_proc(family, input, input, BTORDER_PROC), &ops->order);
	if (defaults->eq_opr == equal && OidIsValid(defaults->hash_proc))
		fmgr_info(defaults->hash_proc, &ops->hash);
	ops->equal_is_image = OidIsValid(equal_image) &&
						  DatumGetBool(OidFunctionCall1Coll(equal_image, ops->collation,
															ObjectIdGetDatum(input)));
	/* Its operator class overlooks that a bpchar of no fixed length keeps trailing blanks. */
	if (input == BPCHAROID && column->typmod < 0)
		ops->equal_is_image = false;

	ops->sort.ssup_cxt = CurrentMemoryContext;
	ops->sort.ssup_collation = ops->collation;
	PrepareSortSupportFromOrderingOp(ops->less, &ops->sort);
}

static bool
is_key_index(Relation index, AttrNumber bucket)
{
	Form_pg_index form = index->rd_index;
	int ncolumns = form->indnkeyatts;

	if (!form->indisunique || !form->indisvalid || !form->indimmediate ||
		index->rd_rel->relam != BTREE_AM_OID || ncolumns < 2 ||
		form->indkey.values[ncolumns - 1] != bucket ||
		/* RelationGetIndexPredicate would run the owner's functions as the caller. */
		!heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL))
		return false;
	for (int i = 0; i < ncolumns; i++)
		if (form->indkey.values[i] <= 0 || index->rd_indoption[i] != 0)
			return false;
	return true;
}

static bool
has_keys_of_root(Relation index, const CounterTable *table)
{
	if (index->rd_index->indnkeyatts != table->nkeys + 1)
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (index->rd_index->indkey.values[i] != table->columns[i].attnum ||
			index->rd_opfamily[i] != table->keys[i].opfamily ||
			index->rd_indcollation[i] != table->keys[i].collation)
			return false;
	return true;
}

static Relation
open_key_index(Relation rel, const CounterTable *table)
{
	ListCell *cell;

	foreach(cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (is_key_index(index, table->bucket.attnum) &&
			(table->root == table || has_keys_of_root(index, table)))
			return index;
		index_close(index, AccessShareLock);
	}
	return NULL;
}

static bool
describe_root(CounterTable *table, Relation rel, const ViewShape *shape)
{
	TupleDesc tupdesc = RelationGetDescr(rel);
	Bitmapset *unmerged = bms_make_singleton(shape->bucket);
	Relation index;

	table->root = table;
	describe_column(&table->bucket, rel, shape->bucket, NIL);
	index = open_key_index(rel, table);
	if (index == NULL)
		return false;

	table->index = RelationGetRelid(index);
	table->nkeys = index->rd_index->indnkeyatts - 1;
	table->columns = palloc0(tupdesc->natts * sizeof(Column));
	table->keys = palloc0(table->nkeys * sizeof(KeyOps));
	table->merges = palloc0(tupdesc->natts * sizeof(MergeRule));
	for (int i = 0; i < table->nkeys; i++)
	{
		AttrNumber attnum = index->rd_index->indkey.values[i];

		describe_column(&table->columns[i], rel, attnum, shape->targets);
		describe_key(&table->keys[i], index, i, &table->columns[i]);
		unmerged = bms_add_member(unmerged, attnum);
	}
	index_close(index, AccessShareLock);

	for (int attnum = 1; attnum <= tupdesc->natts; attnum++)
	{
		int position = table->nvalues;
		Column *column = &table->columns[table->nkeys + position];

		if (TupleDescAttr(tupdesc, attnum - 1)->attisdropped ||
			bms_is_member(attnum, unmerged))
			continue;
		describe_column(column, rel, (AttrNumber) attnum, shape->targets);
		merge_rule_init(&table->merges[position], table, column,
						position < list_length(shape->aggregates)
							? list_nth_oid(shape->aggregates, position)
							: InvalidOid);
		table->nvalues++;
	}
	table->ncolumns = table->nkeys + table->nvalues;
	return true;
}

/* A partition has its root's columns, perhaps in another order. */
static bool
describe_partition(CounterTable *table, Relation rel, CounterTable *root)
{
	Relation index;

	table->root = root;
	table->nkeys = root->nkeys;
	table->nvalues = root->nvalues;
	table->ncolumns = root->ncolumns;
	table->keys = root->keys;
	table->merges = root->merges;
	table->columns = palloc(root->ncolumns * sizeof(Column));
	for (int i = 0; i < root->ncolumns; i++)
	{
		table->columns[i] = root->columns[i];
		table->columns[i].attnum = get_attnum(table->relid, root->columns[i].name);
		table->columns[i].notnull =
			TupleDescAttr(RelationGetDescr(rel), table->columns[i].attnum - 1)
				->attnotnull;
	}
	table->bucket = root->bucket;
	table->bucket.attnum = get_attnum(table->relid, root->bucket.name);

	index = open_key_index(rel, table);
	if (index == NULL)
		return false;
	table->index = RelationGetRelid(index);
	index_close(index, AccessShareLock);
	return true;
}

/* On a worker the link may name no view, so take the owner's that has the right shape. */
static bool
read_view_over(Oid table, Oid owner, ViewShape *shape)
{
	ListCell *cell;

	foreach(cell, views_on_table(table, owner))
	{
		bool found = read_view(lfirst_oid(cell), shape) && shape->table == table;

		/* This transaction's DDL may need the view, over another connection. */
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
		if (found)
			return true;
	}
	return false;
}

/* A shard is only ever read.  It stands alone, as if it were its own view. */
static bool
describe_shard(CounterTable *table, Relation rel)
{
	Oid distributed = table_of_shard(rel);
	ViewShape shape;

	if (!OidIsValid(distributed))
		return false;
	if (get_rel_relispartition(distributed))
		distributed = llast_oid(get_partition_ancestors(distributed));
	if (!read_view_over(distributed, table->owner, &shape) || shape.bucket <= 0)
		return false;
	refuse_distribution_by(distributed, shape.bucket);

	table->is_shard = true;
	table->view = table->relid;
	table->kind = KIND_TYPED;
	shape.bucket =
		get_attnum(table->relid, get_attname(distributed, shape.bucket, false));
	shape.targets = NIL;
	return shape.bucket > 0 && describe_root(table, rel, &shape);
}

static bool
describe_open_table(CounterTable *table, Relation rel, bool missing_index_ok)
{
	ViewShape shape;
	bool has_index;

	table->view = linked_view(rel, &table->kind);
	table->owner = rel->rd_rel->relowner;
	table->name = qualified_name(table->relid);
	table->partitioned = rel->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
	if (!OidIsValid(table->view))
		return describe_shard(table, rel);
	if (!read_view(table->view, &shape) || shape.bucket <= 0)
		return false;
	table->distributed = is_distributed(table->relid);

	if (shape.table == table->relid)
		has_index = describe_root(table, rel, &shape);
	else if (is_or_is_under(table->relid, shape.table))
	{
		CounterTable *root;

		LockRelationOid(shape.table, AccessShareLock);
		root = missing_index_ok ? table_lookup(shape.table) : table_get(shape.table);
		has_index = root != NULL && describe_partition(table, rel, root);
	}
	else
		return false;

	if (!has_index && !missing_index_ok)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"bucket table \"%s\" has no valid unique index on its key and bucket",
				RelationGetRelationName(rel)),
			errhint("If a restore is running, wait for it to finish."));
	return has_index;
}

/* Fills in a table of which only relid is set.  False if it is no bucket table. */
bool
describe_table(CounterTable *table, bool missing_index_ok)
{
	Relation rel = try_relation_open(table->relid, AccessShareLock);
	bool found;

	if (rel == NULL)
		return false;
	found = describe_open_table(table, rel, missing_index_ok);
	relation_close(rel, AccessShareLock);
	return found;
}
