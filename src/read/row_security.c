/*
 * row_security.c
 *		Binding a scan of a bucket table by its policies for the view's user.
 *
 * The rewriter has applied them for the view's owner.  We put the user's in their
 * place while the planner simplifies the view's WHERE, which is before it looks at
 * security conditions.  From there on they are PostgreSQL's own, and the merge node
 * tests them first, on stored and pending keys alike.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "parser/parse_relation.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "read/read.h"
#include "table/policy.h"

/* Before 16, a view's query starts with two entries for the view; the first has its user. */
#define ENTRIES_BEFORE_TABLE 2

static bool
marks_scan(Node *node, void *rti)
{
	if (is_call_of(node, "_sc_per_key"))
	{
		const Var *bucket = linitial(((FuncExpr *) node)->args);

		return IsA(bucket, Var) && bucket->varlevelsup == 0 &&
			   bucket->varno == *(int *) rti;
	}
	return expression_tree_walker(node, marks_scan, rti);
}

/* Another view's owner, if that is how the query reaches the relation */
static Oid
user_of_entry(Query *query, RangeTblEntry *entry)
{
	Oid role = permissions_of(query, entry)->checkAsUser;

	return OidIsValid(role) ? role : GetUserId();
}

/* From 16 on, nothing tells which of a view's entries a scan came from. */
static Oid
common_user(Query *query, Oid view, bool flattened)
{
	Oid user = InvalidOid;
	ListCell *cell;

	foreach(cell, query->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind != RTE_SUBQUERY || entry->relid != view ||
			(entry->subquery == NULL) != flattened)
			continue;
		if (OidIsValid(user) && user != user_of_entry(query, entry))
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot read counter \"%s\" as two roles in one join",
					   get_rel_name(view)),
				errdetail(
					"It has row security, and one use is through another role's view."),
				errhint("Read that view in a MATERIALIZED WITH query."));
		user = user_of_entry(query, entry);
	}
	return user;
}

/* The view's entry as what a DELETE or the like writes to, or NULL */
static RangeTblEntry *
target_entry(const PlannerInfo *root, Oid view)
{
	RangeTblEntry *target;

	if (root == NULL || root->parse->resultRelation == 0)
		return NULL;
	target = rt_fetch(root->parse->resultRelation, root->parse->rtable);
	return target->relid == view ? target : NULL;
}

/* InvalidOid if the scan does not come from the view */
static Oid
user_of_view(PlannerInfo *root, int rti, Oid view)
{
	Oid user;

	if (!VIEW_KEEPS_ITS_ENTRY)
	{
		RangeTblEntry *entry;

		if (rti <= ENTRIES_BEFORE_TABLE)
			return InvalidOid;
		entry = rt_fetch(rti - ENTRIES_BEFORE_TABLE, root->parse->rtable);
		if (entry->relid != view)
			return InvalidOid;

		/* The rewriter moves the user and the privileges to the target's own entry. */
		if (permissions_of(root->parse, entry)->requiredPerms == 0)
			for (const PlannerInfo *level = root; level != NULL;
				 level = level->parent_root)
				if (target_entry(level, view) != NULL)
					return user_of_entry(level->parse, target_entry(level, view));
		return user_of_entry(root->parse, entry);
	}
	user = common_user(root->parse, view, true);
	return OidIsValid(user) || root->parent_root == NULL
			   ? user
			   : common_user(root->parent_root->parse, view, false);
}

/*
 * The planner chose whether to allow parallel mode before it had these conditions.  It
 * may have made a Gather since, from which the merge node takes the workers.
 */
static void
allow_for_parallel_hazard(PlannerGlobal *glob, List *conditions)
{
	Query *holder = makeNode(Query);

	holder->havingQual = (Node *) conditions;
	if (glob->parallelModeOK && max_parallel_hazard(holder) == PROPARALLEL_UNSAFE)
	{
		glob->maxParallelHazard = PROPARALLEL_UNSAFE;
		glob->parallelModeOK = glob->parallelModeNeeded = false;
	}
}

/*
 * Anybody can call _sc_per_key anywhere, so the call that brings us here proves
 * nothing.  One in the join tree does: the first call for that scan then comes in time.
 *
 * The last argument says whether the statement's INSTEAD OF trigger gets the scan's rows.
 */
void
apply_policies_for_reader(PlannerInfo *root, int rti, bool feeds_trigger)
{
	Query *query = root->parse;
	RangeTblEntry *buckets;
	RangeTblEntry *target;
	Oid view;
	Oid user;

	if (root->simple_rel_array != NULL || rti < 1 || rti > list_length(query->rtable))
		return;
	buckets = rt_fetch(rti, query->rtable);
	if (buckets->rtekind != RTE_RELATION || buckets->security_barrier ||
		check_enable_rls(buckets->relid, InvalidOid, true) == RLS_NONE ||
		!marks_scan((Node *) query->jointree, &rti))
		return;

	/* This field means nothing for a table, so it can say that we have been here. */
	buckets->security_barrier = true;

	/* Under security_invoker, the rewriter has gone by the user already. */
	view = linked_view(buckets->relid, NULL);
	if (!OidIsValid(view) ||
		permissions_of(query, buckets)->checkAsUser != owner_of(view) ||
		!OidIsValid(user = user_of_view(root, rti, view)))
	{
		refuse_spelling(buckets->securityQuals, rti, buckets->relid);
		return;
	}

	if (feeds_trigger && query->commandType == CMD_DELETE &&
		(target = target_entry(root, view)) != NULL)
		buckets->securityQuals = policy_conditions(
			buckets->relid, CMD_DELETE, user,
			(permissions_of(query, target)->requiredPerms & ACL_SELECT) != 0);
	else
		buckets->securityQuals =
			policy_conditions(buckets->relid, CMD_SELECT, user, true);
	ChangeVarNodes((Node *) buckets->securityQuals, 1, rti, 0);
	query->hasSubLinks |= checkExprHasSubLink((Node *) buckets->securityQuals);
	root->qual_security_level =
		Max(root->qual_security_level, list_length(buckets->securityQuals));
	allow_for_parallel_hazard(root->glob, buckets->securityQuals);
	root->glob->dependsOnRole = true;
}
