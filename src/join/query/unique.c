/*
 * unique.c
 *		The unique keys of a query's tables and subqueries.
 *
 * They are asked for only when a count is made.  Its stages count each row as often as it
 * is there, so they stay exact if a key is dropped, deferred, or seen twice by a snapshot.
 * What a key ensures is that a join has no more rows than one of its tables.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "join/query/query.h"

/* NIL unless it is unique, or if never_null and some column of it can be null */
static List *
key_of_index(Relation table, Relation index, int varno, bool never_null)
{
	List *expressions = RelationGetIndexExpressions(index);
	List *key = NIL;
	int used = 0;

	if (!index->rd_index->indisunique || !index->rd_index->indisvalid ||
		RelationGetIndexPredicate(index) != NIL || (never_null && expressions != NIL))
		return NIL;
	ChangeVarNodes((Node *) expressions, 1, varno, 0);
	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
	{
		AttrNumber attnum = index->rd_index->indkey.values[i];
		Form_pg_attribute column;

		if (attnum == InvalidAttrNumber)
		{
			key = lappend(key, list_nth(expressions, used++));
			continue;
		}
		column = TupleDescAttr(RelationGetDescr(table), attnum - 1);
		if (never_null && !column->attnotnull)
			return NIL;
		key = lappend(key, makeVar(varno, attnum, column->atttypid, column->atttypmod,
								   column->attcollation, 0));
	}
	return key;
}

/* A list of expressions for each */
static List *
keys_of_table(const JoinQuery *query, int varno, bool never_null)
{
	Relation table = table_open(rt_fetch(varno, query->rtable)->relid, AccessShareLock);
	List *keys = NIL;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(table))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);
		List *key = key_of_index(table, index, varno, never_null);

		if (key != NIL)
			keys = lappend(keys, key);
		index_close(index, AccessShareLock);
	}
	table_close(table, NoLock);
	return keys;
}

/* The expressions that a join's conditions equate with the other side, or with a constant */
static List *
fixed_by(List *conditions, Relids side, Relids other)
{
	List *fixed = NIL;
	ListCell *cell;

	foreach(cell, conditions)
	{
		const OpExpr *test = lfirst(cell);

		if (!is_opclause(test) || list_length(test->args) != 2 ||
			!op_mergejoinable(test->opno, exprType(linitial(test->args))))
			continue;
		for (int i = 0; i < 2; i++)
			if (reads_only(list_nth(test->args, i), side) &&
				bms_is_subset(relids_of(list_nth(test->args, 1 - i)), other))
				fixed =
					lappend(fixed, strip_implicit_coercions(list_nth(test->args, i)));
	}
	return fixed;
}

static bool
covers(List *fixed, List *key)
{
	ListCell *cell;

	foreach(cell, key)
		if (!list_member(fixed, strip_implicit_coercions(lfirst(cell))))
			return false;
	return true;
}

static bool has_key_among(const JoinQuery *query, const From *from, List *fixed);

/* A key of a table inside will do too: GROUP BY p.id, p.title is unique by p.id. */
static bool
subquery_has_key_among(const JoinQuery *query, const From *from, List *fixed)
{
	const Select *select = from->select;
	List *inside = NIL;
	ListCell *cell;

	foreach(cell, fixed)
	{
		const Var *column = lfirst(cell);

		if (IsA(column, Var) && column->varno == from->varno)
			inside =
				lappend(inside, strip_implicit_coercions(
									(Node *) list_nth_node(TargetEntry, select->outputs,
														   column->varattno - 1)
										->expr));
	}
	return (select->is_grouped && !select->is_per_row &&
			covers(inside, select->keys)) ||
		   has_key_among(query, select->from, inside);
}

static bool
has_key_among(const JoinQuery *query, const From *from, List *fixed)
{
	ListCell *cell;

	if (from->kind == FROM_JOIN)
		return has_key_among(query, from->left, fixed) ||
			   has_key_among(query, from->right, fixed);
	if (from->kind == FROM_SUBQUERY)
		return subquery_has_key_among(query, from, fixed);
	foreach(cell,
			from->kind == FROM_TABLE ? keys_of_table(query, from->varno, false) : NIL)
		if (covers(fixed, lfirst(cell)))
			return true;
	return false;
}

static const char *
name_of(const JoinQuery *query, const From *from)
{
	if (from->kind == FROM_JOIN)
		return name_of(query, from->left);
	return from->kind == FROM_TABLE
			   ? get_rel_name(rt_fetch(from->varno, query->rtable)->relid)
			   : list_nth(query->aliases, from->varno - 1);
}

/* The conditions are all that hold at the join. */
void
require_unique_key(const JoinQuery *query, const From *join, List *conditions)
{
	const From *left = join->left;
	const From *right = join->right;

	if (!follows_rows(right) &&
		!has_key_among(query, left,
					   fixed_by(conditions, left->relids, right->relids)) &&
		!has_key_among(query, right, fixed_by(conditions, right->relids, left->relids)))
		refuse_query(psprintf("a join to \"%s\" that is on no unique key",
							  name_of(query, right)),
					 "Equate all columns of a primary key or a unique index of either "
					 "side, or all that a subquery groups by.");
}

/* Expressions that tell all its rows apart, for a query that has no GROUP BY */
List *
row_identity(JoinQuery *query, const From *from)
{
	List *identity = NIL;
	List *keys;
	ListCell *cell;

	if (from->kind == FROM_JOIN)
		return list_concat(row_identity(query, from->left),
						   row_identity(query, from->right));
	if (from->kind == FROM_TABLE &&
		(keys = keys_of_table(query, from->varno, true)) != NIL)
		return linitial(keys);
	if (from->kind != FROM_SUBQUERY)
		refuse_query(psprintf("no GROUP BY, unless \"%s\" has a primary key",
							  name_of(query, from)),
					 "Give it one, or GROUP BY what tells its rows apart.");
	if (from->select->is_per_row)
		return NIL;
	foreach(cell, from->select->is_grouped ? from->select->keys
										   : row_identity(query, from->select->from))
		identity = lappend(identity, add_output(query, from, lfirst(cell)));
	return identity;
}
