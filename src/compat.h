/*
 * compat.h
 *		Everything that differs between PostgreSQL 15, 16, 17 and 18.
 */
#ifndef SC_COMPAT_H
#define SC_COMPAT_H

#include "utils/guc.h"

/* A version that happened to compile could still differ in what src/README.md says we lean on. */
#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 190000
#error \
	"sharded_counter supports PostgreSQL 15 to 18; set PG_CONFIG to the pg_config of one of those"
#endif

#if PG_VERSION_NUM >= 160000
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "nodes/miscnodes.h"
#include "varatt.h"

#define owns_relation(relid, role) object_ownercheck(RelationRelationId, relid, role)
#define owns_schema(schema, role) object_ownercheck(NamespaceRelationId, schema, role)
#define schema_aclcheck(schema, role, mode) \
	object_aclcheck(NamespaceRelationId, schema, role, mode)
#define parse_type_name(name, type, typmod) parseTypeString(name, type, typmod, NULL)
#define all_settings(count) get_guc_variables(count)
#define file_of(rel) ((rel)->rd_locator)
#define define_checked_index(relid, statement) \
	DefineIndex(relid, statement, InvalidOid, InvalidOid, InvalidOid, -1, false, true, \
				true, false, false)
#define holds_no_predicate_lock(xact) dlist_is_empty(&(xact)->predicateLocks)
#define VIEW_KEEPS_ITS_ENTRY true
#define permissions_of(query, entry) getRTEPermissionInfo((query)->rteperminfos, entry)
#define permissions_in(estate, entry) \
	getRTEPermissionInfo((estate)->es_rteperminfos, entry)
#define take_range_table(query, parser) \
	((query)->rtable = (parser)->p_rtable, \
	 (query)->rteperminfos = (parser)->p_rteperminfos)
#define set_trigger_firing(rel, name, firing) \
	EnableDisableTrigger(rel, name, InvalidOid, firing, false, true, \
						 ShareRowExclusiveLock)
#else
#define owns_relation(relid, role) pg_class_ownercheck(relid, role)
#define owns_schema(schema, role) pg_namespace_ownercheck(schema, role)
#define schema_aclcheck(schema, role, mode) pg_namespace_aclcheck(schema, role, mode)
#define parse_type_name(name, type, typmod) parseTypeString(name, type, typmod, false)
#define all_settings(count) (*(count) = GetNumConfigOptions(), get_guc_variables())
#define file_of(rel) ((rel)->rd_node)
#define define_checked_index(relid, statement) \
	DefineIndex(relid, statement, InvalidOid, InvalidOid, InvalidOid, false, true, \
				true, false, false)
#define holds_no_predicate_lock(xact) SHMQueueEmpty(&(xact)->predicateLocks)
#define VIEW_KEEPS_ITS_ENTRY false
#define permissions_of(query, entry) (entry)
#define permissions_in(estate, entry) (entry)
#define take_range_table(query, parser) ((query)->rtable = (parser)->p_rtable)
#define set_trigger_firing(rel, name, firing) \
	EnableDisableTrigger(rel, name, firing, false, ShareRowExclusiveLock)
#endif

#if PG_VERSION_NUM >= 170000
#define search_path_is_current(path) SearchPathMatchesCurrentEnvironment(path)
#define holds_lock(tag, lockmode) LockHeldByMe(tag, lockmode, false)
#else
#define SearchPathMatcher OverrideSearchPath
#define GetSearchPathMatcher(context) GetOverrideSearchPath(context)
#define search_path_is_current(path) OverrideSearchPathMatchesCurrent(path)
#define holds_lock(tag, lockmode) LockHeldByMe(tag, lockmode)
#endif

/*
 * Before 17, each change of role makes PostgreSQL work out search_path anew,
 * unless it is overridden.  An override also defeats SET, so it is only for
 * statements that run no user's code.
 */
#if PG_VERSION_NUM >= 170000
#define begin_fixed_search_path() ((void) 0)
#define end_fixed_search_path() ((void) 0)
#else
#define begin_fixed_search_path() \
	PushOverrideSearchPath(&(OverrideSearchPath){.addCatalog = true})
#define end_fixed_search_path() PopOverrideSearchPath()
#endif

/* Before 16, an input function has no way to report an error but to raise it. */
#if PG_VERSION_NUM < 160000
#define errsave(context, ...) ereport(ERROR, __VA_ARGS__)
#define SOFT_ERROR_OCCURRED(context) false
#define pg_strtoint64_safe(text, context) pg_strtoint64(text)
#define DirectInputFunctionCallSafe(function, text, ioparam, typmod, context, result) \
	(*(result) = \
		 DirectFunctionCall3(function, CStringGetDatum(text), \
							 ObjectIdGetDatum(ioparam), Int32GetDatum(typmod)), \
	 true)
#endif

/*
 * For every setting of ours.  Defining one assigns its value, which PostgreSQL
 * otherwise refuses if the library is first loaded in a parallel query.  Minor
 * releases before November 2024 lack the flag.
 */
#ifdef GUC_ALLOW_IN_PARALLEL
#define SETTING_FLAGS GUC_ALLOW_IN_PARALLEL
#else
#define SETTING_FLAGS 0
#endif

/* As the commands on subscriptions do */
#define needs_password(sub) ((sub)->passwordrequired && !superuser_arg((sub)->owner))
#if PG_VERSION_NUM >= 170000
#define connect_to_publisher(sub, failure) \
	walrcv_connect((sub)->conninfo, true, true, needs_password(sub), (sub)->name, \
				   failure)
#elif PG_VERSION_NUM >= 160000
#define connect_to_publisher(sub, failure) \
	walrcv_connect((sub)->conninfo, true, needs_password(sub), (sub)->name, failure)
#else
#define connect_to_publisher(sub, failure) \
	walrcv_connect((sub)->conninfo, true, (sub)->name, failure)
#endif

#define HAS_TRANSACTION_TIMEOUT (PG_VERSION_NUM >= 170000)
#define HAS_DSM_REGISTRY (PG_VERSION_NUM >= 170000)

/* JSON_VALUE or JSON_QUERY */
#if PG_VERSION_NUM >= 170000
#define is_json_expression(node) IsA(node, JsonExpr)
#else
#define is_json_expression(node) false
#endif

/* Does a btree scan stay in order with "= ANY" on any of its columns? */
#define BTREE_ORDERS_ALL_ARRAYS (PG_VERSION_NUM >= 170000)

/* ALTER COLUMN ... SET EXPRESSION */
#define HAVE_SET_EXPRESSION (PG_VERSION_NUM >= 170000)
#if !HAVE_SET_EXPRESSION
#define AT_SetExpression AT_DropExpression
#endif

#if PG_VERSION_NUM >= 180000
#define stands_for_expressions(entry) \
	((entry)->rtekind == RTE_JOIN || (entry)->rtekind == RTE_GROUP)
#define expressions_of(entry) \
	((entry)->rtekind == RTE_JOIN ? (entry)->joinaliasvars : (entry)->groupexprs)
#define over_input(query, node) flatten_group_exprs(NULL, query, (Node *) (node))
#define begin_index_scan(heap, index, snapshot, nkeys) \
	index_beginscan(heap, index, snapshot, NULL, nkeys, 0)
#define cost_sort_of(result, root, input) \
	cost_sort(result, root, NIL, (input)->disabled_nodes, (input)->total_cost, \
			  (input)->rows, (input)->pathtarget->width, 0.0, work_mem, -1.0)
#define copy_disabled_nodes(to, from) ((to)->disabled_nodes = (from)->disabled_nodes)
#define check_is_enforced(check) ((check)->ccenforced)
#define has_virtual_columns(tupdesc) \
	((tupdesc)->constr != NULL && (tupdesc)->constr->has_generated_virtual)
#define run_executor(query) ExecutorRun(query, ForwardScanDirection, 0)
#define EXECUTOR_RUN_PARAMETERS QueryDesc *query, ScanDirection direction, uint64 count
#define EXECUTOR_RUN_ARGUMENTS query, direction, count
#else
#define stands_for_expressions(entry) ((entry)->rtekind == RTE_JOIN)
#define expressions_of(entry) ((entry)->joinaliasvars)
#define over_input(query, node) ((Node *) (node))
#define begin_index_scan(heap, index, snapshot, nkeys) \
	index_beginscan(heap, index, snapshot, nkeys, 0)
#define cost_sort_of(result, root, input) \
	cost_sort(result, root, NIL, (input)->total_cost, (input)->rows, \
			  (input)->pathtarget->width, 0.0, work_mem, -1.0)
#define copy_disabled_nodes(to, from) ((void) 0)
#define check_is_enforced(check) true
#define has_virtual_columns(tupdesc) false
#define run_executor(query) ExecutorRun(query, ForwardScanDirection, 0, true)
#define EXECUTOR_RUN_PARAMETERS \
	QueryDesc *query, ScanDirection direction, uint64 count, bool once
#define EXECUTOR_RUN_ARGUMENTS query, direction, count, once
#endif

#endif /* SC_COMPAT_H */
