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
#include "access/tableam.h"
#include "catalog/partition.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "nodes/makefuncs.h"
#include "parser/parsetree.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "table/bounds.h"
#include "table/keys.h"
#include "table/kind.h"
#include "table/merge.h"
#include "table/storage.h"
#include "table/table.h"
#include "table/totals_index.h"

/* The view that a constraint trigger of ours names, and its one argument */
static Oid
view_named_by_trigger(Oid relid, const char *trigger, char **kind)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	Oid view = InvalidOid;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	ScanKeyInit(&keys[1], Anum_pg_trigger_tgname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum(trigger));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 2, keys);
	tuple = systable_getnext(scan);
	if (HeapTupleIsValid(tuple) && ((Form_pg_trigger) GETSTRUCT(tuple))->tgnargs == 1)
	{
		bool isnull;
		Datum arguments = heap_getattr(tuple, Anum_pg_trigger_tgargs,
									   RelationGetDescr(catalog), &isnull);

		view = ((Form_pg_trigger) GETSTRUCT(tuple))->tgconstrrelid;
		if (kind != NULL)
			*kind = pstrdup(VARDATA_ANY(DatumGetByteaPP(arguments)));
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return view;
}

/*
 * The view that a table's link trigger names, or InvalidOid.  If wanted, *kind
 * is the trigger's argument.  The table need not be locked.
 */
Oid
linked_view(Oid relid, char **kind)
{
	return view_named_by_trigger(relid, LINK_TRIGGER, kind);
}

/* For the bucket table of a part, the view of the counter that users know */
Oid
whole_of(Oid relid)
{
	return view_named_by_trigger(relid, PART_TRIGGER, NULL);
}

/* What a counter's view says */
typedef struct ViewShape
{
	Oid table;
	AttrNumber bucket;
	List *aggregates; /* OIDs, by merged column; may stop short */
	int rti;		  /* the table's place in the range table */
	List *targets;
} ViewShape;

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
read_view(Oid view, ViewShape *shape)
{
	Query *query = query_of_view(view);
	RangeTblEntry *source;
	ListCell *cell;

	if (query == NULL || list_length(query->jointree->fromlist) != 1 ||
		!IsA(linitial(query->jointree->fromlist), RangeTblRef))
		return false;
	shape->rti = linitial_node(RangeTblRef, query->jointree->fromlist)->rtindex;
	source = rt_fetch(shape->rti, query->rtable);
	if (source->rtekind != RTE_RELATION)
		return false;

	foreach(cell, make_ands_implicit((Expr *) query->jointree->quals))
	{
		FuncExpr *call = lfirst(cell);

		if (is_call_of((Node *) call, "_sc_per_key") && IsA(linitial(call->args), Var))
		{
			shape->table = source->relid;
			shape->bucket = ((Var *) linitial(call->args))->varattno;
			shape->aggregates = listed_aggregates(lsecond(call->args));
			shape->targets = query->targetList;
			return shape->bucket > 0;
		}
	}
	return false;
}

/* The table that a view claims to merge, or InvalidOid */
Oid
bucket_table_of(Oid view)
{
	ViewShape shape;

	return read_view(view, &shape) ? shape.table : InvalidOid;
}

static void
describe_column(Column *column, TupleDesc tupdesc, AttrNumber attnum,
				const ViewShape *shape)
{
	Form_pg_attribute attribute = TupleDescAttr(tupdesc, attnum - 1);
	ListCell *cell;

	column->name = pstrdup(NameStr(attribute->attname));
	column->attnum = attnum;
	column->type = attribute->atttypid;
	column->typmod = attribute->atttypmod;
	column->collation = attribute->attcollation;
	column->len = attribute->attlen;
	column->byval = attribute->attbyval;
	column->notnull = attribute->attnotnull;

	foreach(cell, shape->targets)
	{
		TargetEntry *target = lfirst(cell);
		Var *shown = (Var *) target->expr;

		if (!target->resjunk && IsA(shown, Var) && shown->varno == shape->rti &&
			shown->varattno == attnum)
		{
			column->view_attnum = target->resno;
			break;
		}
	}
}

static bool
is_key_index(Relation index, AttrNumber bucket)
{
	Form_pg_index form = index->rd_index;
	int ncolumns = form->indnkeyatts;
	Bitmapset *columns = NULL;

	if (!form->indisunique || !form->indisvalid || !form->indimmediate ||
		index->rd_rel->relam != BTREE_AM_OID || ncolumns < 2 ||
		form->indkey.values[ncolumns - 1] != bucket ||
		/* RelationGetIndexPredicate would run the owner's functions as the caller. */
		!heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL))
		return false;
	for (int i = 0; i < ncolumns; i++)
	{
		if (form->indkey.values[i] <= 0 || index->rd_indoption[i] != 0)
			return false;
		columns = bms_add_member(columns, form->indkey.values[i]);
	}
	return bms_num_members(columns) == ncolumns;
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
	/* Any catalog lookup may rebuild the relcache entry, and free its descriptor. */
	TupleDesc tupdesc = CreateTupleDescCopyConstr(RelationGetDescr(rel));
	Bitmapset *unmerged = bms_make_singleton(shape->bucket);
	Relation index;

	table->root = table;
	describe_column(&table->bucket, tupdesc, shape->bucket, shape);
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

		describe_column(&table->columns[i], tupdesc, attnum, shape);
		describe_key(&table->keys[i], index, i, &table->columns[i]);
		table->keys_run_user_code |= table->keys[i].runs_user_code;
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
		describe_column(column, tupdesc, (AttrNumber) attnum, shape);
		merge_rule_init(&table->merges[position], table, column,
						position < list_length(shape->aggregates)
							? list_nth_oid(shape->aggregates, position)
							: InvalidOid);
		table->nvalues++;
	}
	table->ncolumns = table->nkeys + table->nvalues;
	FreeTupleDesc(tupdesc);

	return true;
}

/* The link trigger's argument names the kind. */
static void
describe_kind(CounterTable *table, const char *name)
{
	const CounterKind *kind = kind_of_counter(table->view, name);

	if (kind == NULL || table->nvalues == 0 ||
		(kind->has_form != NULL && !kind->has_form(table)))
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("bucket table %s does not have the form of a \"%s\" counter",
					   table->name, name));
	table->kind = kind;
	describe_bounds(table);
}

/* A partition has its root's columns, perhaps in another order. */
static bool
describe_partition(CounterTable *table, Relation rel, CounterTable *root)
{
	Relation index;

	table->root = root;
	table->kind = root->kind;
	table->nkeys = root->nkeys;
	table->nvalues = root->nvalues;
	table->ncolumns = root->ncolumns;
	table->keys = root->keys;
	table->keys_run_user_code = root->keys_run_user_code;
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
		if (read_view(lfirst_oid(cell), shape) && shape->table == table)
			return true;
	return false;
}

/* A shard is only ever read, which needs nothing from a kind. */
static const CounterKind shard_kind = {.name = "shard"};

/* A shard stands alone, as if it were its own view. */
static bool
describe_shard(CounterTable *table, Relation rel, const Storage *storage)
{
	Oid distributed =
		storage->table_of_shard != NULL ? storage->table_of_shard(rel) : InvalidOid;
	ViewShape shape;

	if (!OidIsValid(distributed))
		return false;
	if (get_rel_relispartition(distributed))
		distributed = llast_oid(get_partition_ancestors(distributed));
	if (!read_view_over(distributed, table->owner, &shape))
		return false;
	storage->check_sharding(distributed, shape.bucket);

	table->is_shard = true;
	table->view = table->relid;
	table->kind = &shard_kind;
	shape.bucket =
		get_attnum(table->relid, get_attname(distributed, shape.bucket, false));
	shape.targets = NIL;
	return shape.bucket > 0 && describe_root(table, rel, &shape) && table->nvalues > 0;
}

static bool
describe_unlinked_table(CounterTable *table, Relation rel)
{
	ListCell *cell;

	foreach(cell, storages)
		if (describe_shard(table, rel, lfirst(cell)))
			return true;
	return false;
}

static bool
describe_open_table(CounterTable *table, Relation rel, bool missing_index_ok)
{
	ViewShape shape;
	char *kind = NULL;
	bool has_index;

	table->view = linked_view(table->relid, &kind);
	table->storage = storage_of(table->relid);
	table->owner = rel->rd_rel->relowner;
	table->name = qualified_name(table->relid);
	table->partitioned = rel->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
	table->has_row_security = rel->rd_rel->relrowsecurity;
	if (!OidIsValid(table->view))
		return describe_unlinked_table(table, rel);
	if (!read_view(table->view, &shape))
		return false;

	if (shape.table == table->relid)
	{
		has_index = describe_root(table, rel, &shape);
		if (has_index)
			describe_kind(table, kind);
	}
	else if (is_or_is_under(table->relid, shape.table) &&
			 linked_view(shape.table, NULL) == table->view)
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
	if (found && !table->partitioned && rel->rd_tableam != GetHeapamTableAmRoutine())
		refuse_unsupported(rel, table->index, false);
	if (found)
	{
		find_unsettled_index(table, rel);
		table->whole = whole_of(table->relid);
	}
	relation_close(rel, AccessShareLock);
	return found;
}

/* The view that messages name: a counter's own, unless it is a part of another.  Takes no lock. */
Oid
count_shown_for(Oid view)
{
	ListCell *trigger;
	ListCell *table;

	foreach(trigger, triggers_tied_to(view))
		foreach(table,
				catalog_oids(TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid,
							 lfirst_oid(trigger), Anum_pg_trigger_tgrelid, NULL))
		{
			Oid whole = whole_of(lfirst_oid(table));

			if (OidIsValid(whole) && linked_view(lfirst_oid(table), NULL) == view)
				return whole;
		}
	return view;
}

/* For a call that a user makes on a counter */
void
refuse_hidden_part(Oid view)
{
	if (count_shown_for(view) != view)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is a part of tracked count \"%s\"", get_rel_name(view),
					   get_rel_name(count_shown_for(view))),
				errhint("Name that count instead."));
}
