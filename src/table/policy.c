/*
 * policy.c
 *		Row security on a bucket table.
 *
 * PostgreSQL would test its policies against the owner, with whose rights the view
 * reads and the upsert writes.  We test them against the view's user instead: in the
 * plan of a read (read/row_security.c), and here for each key that is written.  A
 * policy reads only key columns (rules.c), so it takes or leaves a key's rows together.
 *
 * The user is the current one, or the owner of another view through which the statement
 * reaches the counter's, as for a plain table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/pg_policy.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_relation.h"
#include "rewrite/rewriteHandler.h"
#include "rewrite/rewriteManip.h"
#include "tcop/tcopprot.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

#include "table/policy.h"

#define FILTER_TEXT "row-level security policy of a counter"

static Node *
note_column(Var *column, replace_rte_variables_context *context)
{
	Policy *policy = context->callback_arg;

	policy->columns = bms_add_member(
		policy->columns, column->varattno - FirstLowInvalidHeapAttributeNumber);
	return (Node *) column;
}

static Node *
read_condition(Policy *policy, HeapTuple tuple, TupleDesc tupdesc, AttrNumber field)
{
	bool isnull;
	Datum stored = heap_getattr(tuple, field, tupdesc, &isnull);

	/* Unlike pull_varattnos, this looks into subqueries. */
	return isnull ? NULL
				  : replace_rte_variables(stringToNode(TextDatumGetCString(stored)), 1,
										  0, note_column, policy, NULL);
}

static Policy *
read_policy(HeapTuple tuple, TupleDesc tupdesc)
{
	Form_pg_policy form = (Form_pg_policy) GETSTRUCT(tuple);
	Policy *policy = palloc(sizeof(Policy));
	bool isnull;
	ArrayType *roles = DatumGetArrayTypeP(
		heap_getattr(tuple, Anum_pg_policy_polroles, tupdesc, &isnull));

	*policy = (Policy){form->oid, pstrdup(NameStr(form->polname)), form->polcmd,
					   form->polpermissive};
	for (int i = 0; i < ARR_DIMS(roles)[0]; i++)
		policy->roles = lappend_oid(policy->roles, ((Oid *) ARR_DATA_PTR(roles))[i]);
	policy->using = read_condition(policy, tuple, tupdesc, Anum_pg_policy_polqual);
	policy->with_check =
		read_condition(policy, tuple, tupdesc, Anum_pg_policy_polwithcheck);
	return policy;
}

/* Of any table, whether or not its row security is enabled */
List *
policies_of(Oid relid)
{
	Relation catalog = table_open(PolicyRelationId, AccessShareLock);
	List *policies = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_policy_polrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan =
		systable_beginscan(catalog, PolicyPolrelidPolnameIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		policies = lappend(policies, read_policy(tuple, RelationGetDescr(catalog)));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return policies;
}

/* As on a plain table, those of the root count, and not a partition's. */
bool
policies_bind_caller(const CounterTable *table)
{
	return table->root->has_row_security &&
		   check_enable_rls(table->root->relid, InvalidOid, true) == RLS_ENABLED;
}

static Query *
new_query(CmdType command, List *from, Node *where)
{
	Query *query = makeNode(Query);

	query->commandType = command;
	query->canSetTag = true;
	query->jointree = makeFromExpr(from, where);
	query->hasSubLinks = checkExprHasSubLink(where);
	return query;
}

/* A SELECT, INSERT or DELETE of a locked table by a role, which is never run */
static Query *
stand_in_statement(Oid relid, CmdType command, Oid role, bool reads)
{
	ParseState *parser = make_parsestate(NULL);
	Relation rel = table_open(relid, NoLock);
	RangeTblEntry *entry =
		addRangeTableEntryForRelation(parser, rel, AccessShareLock, NULL, false, true)
			->p_rte;
	RangeTblRef *from = makeNode(RangeTblRef);
	Query *query =
		new_query(command, command != CMD_INSERT ? list_make1(from) : NIL, NULL);

	table_close(rel, NoLock);
	from->rtindex = 1;
	query->resultRelation = command != CMD_SELECT ? 1 : 0;
	take_range_table(query, parser);
	permissions_of(query, entry)->checkAsUser = role;
	permissions_of(query, entry)->requiredPerms = reads ? ACL_SELECT : 0;
	return query;
}

/*
 * What the rewriter would have a row satisfy, over range table entry 1, and with its
 * subqueries rewritten.  NIL if no policy binds the role.  A write that reads its rows,
 * in WHERE or RETURNING, has to pass the policies for SELECT too.
 */
List *
policy_conditions(Oid relid, CmdType command, Oid role, bool reads)
{
	List *queries = QueryRewrite(stand_in_statement(relid, command, role, reads));
	const Query *query;
	List *conditions;
	ListCell *cell;

	if (list_length(queries) != 1)
		elog(ERROR, "a rule rewrote a statement on \"%s\"", get_rel_name(relid));
	query = linitial(queries);
	conditions = linitial_node(RangeTblEntry, query->rtable)->securityQuals;
	foreach(cell, query->withCheckOptions)
		conditions = lappend(conditions, lfirst_node(WithCheckOption, cell)->qual);
	refuse_spelling(conditions, 1, relid);
	return conditions;
}

static Node *
key_parameter(Var *column, replace_rte_variables_context *context)
{
	const CounterTable *root = context->callback_arg;
	Param *parameter = makeNode(Param);
	int position = 0;

	while (position < root->nkeys && root->columns[position].attnum != column->varattno)
		position++;
	if (position == root->nkeys)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("a policy on %s reads more than its key", root->name));
	parameter->paramkind = PARAM_EXTERN;
	parameter->paramid = position + 1;
	parameter->paramtype = column->vartype;
	parameter->paramtypmod = column->vartypmod;
	parameter->paramcollid = column->varcollid;
	parameter->location = -1;
	return (Node *) parameter;
}

/* A SELECT that returns a row if the key in its parameters passes */
static PlannedStmt *
plan_filter(const KeyFilter *filter, const CounterTable *root, CmdType command)
{
	Node *condition = (Node *) make_ands_explicit(policy_conditions(
		root->relid, command, OidIsValid(filter->role) ? filter->role : GetUserId(),
		filter->use == FOR_CALL ? command != CMD_INSERT : filter->reads));

	condition = replace_rte_variables(condition, 1, 0, key_parameter,
									  unconstify(CounterTable *, root), NULL);
	return pg_plan_query(new_query(CMD_SELECT, NIL, condition), FILTER_TEXT, 0, NULL);
}

static bool
run_filter(PlannedStmt *plan, const CounterTable *root, const NullableDatum *key)
{
	ParamListInfo parameters = makeParamList(root->nkeys);
	QueryDesc *query;
	bool passes;

	for (int i = 0; i < root->nkeys; i++)
		parameters->params[i] = (ParamExternData){
			key[i].value, key[i].isnull, PARAM_FLAG_CONST, root->columns[i].type};
	query = CreateQueryDesc(plan, FILTER_TEXT, GetActiveSnapshot(), InvalidSnapshot,
							None_Receiver, parameters, NULL, 0);
	ExecutorStart(query, 0);
	run_executor(query);
	passes = query->estate->es_processed > 0;
	ExecutorFinish(query);
	ExecutorEnd(query);
	FreeQueryDesc(query);
	pfree(parameters);
	return passes;
}

/* May the filter's user SELECT, INSERT or DELETE this key?  It can run any user's function. */
bool
policies_pass(KeyFilter *filter, const CounterTable *root, CmdType command,
			  const NullableDatum *key)
{
	if (!root->has_row_security)
		return true;
	if (filter->use == FOR_UNKNOWN_STATEMENT)
		elog(ERROR, "could not find the statement that writes to %s", root->name);
	if (check_enable_rls(root->relid, filter->role, false) != RLS_ENABLED)
		return true;
	if (filter->plans[command] == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(filter->context);

		filter->plans[command] = plan_filter(filter, root, command);
		MemoryContextSwitchTo(caller);
	}
	return run_filter(filter->plans[command], root, key);
}
