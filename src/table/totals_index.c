/*
 * totals_index.c
 *		Recognizing indexes on totals, and the index of unsettled keys.
 *
 * Expressions are read as they are stored.  The relation cache would simplify
 * them, and so run the owner's functions as the caller.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "catalog/pg_am.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "table/totals_index.h"

/* Is it "bucket = number" or "bucket <> number", as the function says? */
bool
tests_bucket(const Node *condition, AttrNumber bucket, Oid function, int32 *number)
{
	const OpExpr *test = (const OpExpr *) condition;
	const Var *column;
	const Const *value;

	if (!is_opclause(condition) || test->opfuncid != function)
		return false;
	column = linitial(test->args);
	value = lsecond(test->args);
	if (!IsA(column, Var) || column->varattno != bucket || !IsA(value, Const) ||
		value->constisnull)
		return false;
	*number = DatumGetInt32(value->constvalue);
	return true;
}

Expr *
make_bucket_test(AttrNumber bucket, bool equal, int32 number)
{
	Expr *test = make_opclause(
		equal ? Int4EqualOperator : get_negator(Int4EqualOperator), BOOLOID, false,
		(Expr *) makeVar(1, bucket, INT4OID, -1, InvalidOid, 0),
		(Expr *) makeConst(INT4OID, -1, InvalidOid, sizeof(int32),
						   Int32GetDatum(number), false, true),
		InvalidOid, InvalidOid);

	set_opfuncid((OpExpr *) test);
	return test;
}

static bool
computes_something(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	switch (nodeTag(node))
	{
		case T_OpExpr:
			if (((OpExpr *) node)->opfuncid >= FirstGenbkiObjectId ||
				!get_func_leakproof(((OpExpr *) node)->opfuncid))
				return true;
			break;
		case T_Var:
			return ((Var *) node)->varattno <= 0;
		case T_CaseExpr:
		case T_Const:
		case T_List:
		case T_RelabelType:
			break;
		default:
			return true;
	}
	return expression_tree_walker(node, computes_something, arg);
}

/*
 * Does the expression only pass on a column, perhaps after comparing another?
 * A tracked sum is one: it is null where its count is zero.  Such an expression
 * cannot fail, runs no user's code, and reads no setting.
 */
bool
is_stored_value(Node *expression)
{
	return !computes_something(expression, NULL);
}

static Node *
stored_tree(Relation index, AttrNumber field)
{
	bool isnull;
	Datum stored = SysCacheGetAttr(INDEXRELID, index->rd_indextuple, field, &isnull);

	return isnull ? NULL : stringToNode(TextDatumGetCString(stored));
}

/* NIL unless it is a partial B-tree index that enforces nothing */
static List *
predicate_of(Relation index)
{
	if (index->rd_rel->relam != BTREE_AM_OID || index->rd_index->indisunique ||
		index->rd_index->indisexclusion ||
		index->rd_index->indnatts != index->rd_index->indnkeyatts)
		return NIL;
	return make_ands_implicit((Expr *) stored_tree(index, Anum_pg_index_indpred));
}

/* Does it read the bucket, a system column or the whole row?  No view shows those. */
static bool
reads_unshown(Node *expressions, AttrNumber bucket)
{
	Bitmapset *columns = NULL;

	pull_varattnos(expressions, 1, &columns);
	return bms_is_member(bucket - FirstLowInvalidHeapAttributeNumber, columns) ||
		   (!bms_is_empty(columns) &&
			bms_next_member(columns, -1) + FirstLowInvalidHeapAttributeNumber <= 0);
}

/* Its predicate may go on to leave out the rows that the view hides. */
bool
is_totals_index(Relation index, AttrNumber bucket)
{
	List *predicate = predicate_of(index);
	int32 number;

	return predicate != NIL &&
		   tests_bucket(linitial(predicate), bucket, F_INT4EQ, &number) &&
		   is_stored_value((Node *) predicate) &&
		   !reads_unshown(stored_tree(index, Anum_pg_index_indexprs), bucket);
}

bool
is_finished_totals_index(Relation index, AttrNumber bucket, int32 *settled_bucket)
{
	return index->rd_index->indisvalid && is_totals_index(index, bucket) &&
		   strncmp(RelationGetRelationName(index), UNFINISHED, strlen(UNFINISHED)) !=
			   0 &&
		   tests_bucket(linitial(predicate_of(index)), bucket, F_INT4EQ,
						settled_bucket);
}

/* An expression over the bucket table for each */
List *
totals_index_columns(Relation index)
{
	List *expressions = (List *) stored_tree(index, Anum_pg_index_indexprs);
	int expressions_read = 0;
	List *columns = NIL;

	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
	{
		AttrNumber attnum = index->rd_index->indkey.values[i];
		Oid type;
		int32 typmod;
		Oid collation;

		if (attnum == InvalidAttrNumber)
		{
			columns = lappend(columns, list_nth(expressions, expressions_read++));
			continue;
		}
		get_atttypetypmodcoll(index->rd_index->indrelid, attnum, &type, &typmod,
							  &collation);
		columns = lappend(columns, makeVar(1, attnum, type, typmod, collation, 0));
	}
	return columns;
}

/* What a row of the settled bucket has to pass, to be in the index */
Expr *
totals_index_condition(Relation index)
{
	return make_ands_explicit(list_delete_first(predicate_of(index)));
}

/* It has the keys in the order of the table's unique index. */
bool
is_unsettled_index(Relation index, const CounterTable *table, int32 *settled_bucket)
{
	List *predicate = predicate_of(index);

	if (list_length(predicate) != 1 || index->rd_index->indnkeyatts != table->nkeys)
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (index->rd_index->indkey.values[i] != table->columns[i].attnum ||
			index->rd_opfamily[i] != table->keys[i].opfamily ||
			index->rd_indcollation[i] != table->keys[i].collation ||
			index->rd_indoption[i] != 0)
			return false;
	return tests_bucket(linitial(predicate), table->bucket.attnum, F_INT4NE,
						settled_bucket);
}

/* For a table whose columns have been described */
void
find_unsettled_index(CounterTable *table, Relation rel)
{
	ListCell *cell;

	foreach(cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (!OidIsValid(table->unsettled_index) && index->rd_index->indisvalid &&
			is_unsettled_index(index, table, &table->settled_bucket))
			table->unsettled_index = RelationGetRelid(index);
		index_close(index, AccessShareLock);
	}
}
