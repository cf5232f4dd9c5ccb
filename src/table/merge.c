/*
 * merge.c
 *		How the values of a merged column combine, and come apart again.
 *
 * NULL merges as "no change".  Results are allocated in the current memory
 * context, or are one of the inputs.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_aggregate.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "common/int.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"
#include "utils/regproc.h"
#include "utils/ruleutils.h"
#include "utils/syscache.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/kind.h"
#include "table/merge.h"

typedef struct CounterType
{
	const char *name;
	Oid base; /* invalid for a base type */
	MergeKind kind;
	Oid function; /* invalid if it is the extension's _<name>_merge */
} CounterType;

static const CounterType counter_types[] = {
	{"sc_count", INT8OID, MERGE_COUNT, F_INT8PL},
	{"sc_sum", NUMERICOID, MERGE_SUM, F_NUMERIC_ADD},
	{"sc_min", NUMERICOID, MERGE_EXTREME, F_NUMERIC_SMALLER},
	{"sc_max", NUMERICOID, MERGE_EXTREME, F_NUMERIC_LARGER},
	{"sc_earliest", TIMESTAMPTZOID, MERGE_EXTREME, F_TIMESTAMPTZ_SMALLER},
	{"sc_latest", TIMESTAMPTZOID, MERGE_LATEST, F_TIMESTAMPTZ_LARGER},
	{"sc_stats", InvalidOid, MERGE_FUNCTION, InvalidOid},
};

static const CounterType *
find_counter_type(Oid type)
{
	HeapTuple tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));
	const CounterType *found = NULL;
	Form_pg_type form;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for type %u", type);
	form = (Form_pg_type) GETSTRUCT(tuple);
	for (size_t i = 0; i < lengthof(counter_types); i++)
		if (strcmp(NameStr(form->typname), counter_types[i].name) == 0 &&
			form->typbasetype == counter_types[i].base &&
			form->typnamespace == extension_schema())
			found = &counter_types[i];
	ReleaseSysCache(tuple);
	return found;
}

bool
type_merges_itself(Oid type)
{
	return find_counter_type(type) != NULL;
}

/* Straight from the catalog, since the caller may have no USAGE on our schema */
static Oid
own_merge_function(const CounterType *counter_type, Oid type)
{
	Oid args[2] = {type, type};

	return GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid,
						   CStringGetDatum(psprintf("_%s_merge", counter_type->name)),
						   PointerGetDatum(buildoidvector(args, 2)),
						   ObjectIdGetDatum(extension_schema()));
}

/* An aggregate runs as the table's owner, so its author must have those rights. */
static bool
aggregate_is_trusted(Oid aggregate, Oid table_owner)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(aggregate));
	Oid author;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", aggregate);
	author = ((Form_pg_proc) GETSTRUCT(tuple))->proowner;
	ReleaseSysCache(tuple);
	return has_privs_of_role(author, table_owner);
}

/* Does the function take nargs of this type and return one? */
static bool
is_closed_over(Oid function, int nargs, Oid type)
{
	Oid *declared;
	int ndeclared;
	Oid result = get_func_signature(function, &declared, &ndeclared);

	if (ndeclared != nargs)
		return false;
	for (int i = 0; i < nargs; i++)
		if (!IsBinaryCoercible(type, declared[i]))
			return false;
	return getBaseType(result) == getBaseType(declared[0]);
}

/* The built-in functions that pass repeated_function's other tests, but fail if called alone */
static bool
runs_only_in_aggregate(Oid function)
{
	return function == F_RANGE_INTERSECT_AGG_TRANSFN ||
		   function == F_MULTIRANGE_INTERSECT_AGG_TRANSFN ||
		   function == F_INT4_AVG_COMBINE;
}

/* The harmless built-in function that an aggregate merely repeats, if any */
static Oid
repeated_function(Oid aggregate, Oid type)
{
	HeapTuple tuple;
	Form_pg_aggregate form;
	Oid function;
	bool starts_empty;

	if (aggregate == F_SUM_INTERVAL)
		return F_INTERVAL_PL;

	tuple = SearchSysCache1(AGGFNOID, ObjectIdGetDatum(aggregate));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for aggregate %u", aggregate);
	form = (Form_pg_aggregate) GETSTRUCT(tuple);
	(void) SysCacheGetAttr(AGGFNOID, tuple, Anum_pg_aggregate_agginitval,
						   &starts_empty);
	function =
		starts_empty && !OidIsValid(form->aggfinalfn) ? form->aggtransfn : InvalidOid;
	ReleaseSysCache(tuple);

	if (OidIsValid(function) && function < FirstGenbkiObjectId &&
		is_written_in_c(function) && !runs_only_in_aggregate(function) &&
		func_strict(function) && func_volatile(function) == PROVOLATILE_IMMUTABLE &&
		is_closed_over(function, 2, type))
		return function;
	return InvalidOid;
}

static void
init_from_aggregate(MergeRule *rule, const CounterTable *table)
{
	Oid type = rule->column->type;
	Oid function;

	if (get_func_prokind(rule->aggregate) != PROKIND_AGGREGATE ||
		!is_closed_over(rule->aggregate, 1, type))
		ereport(ERROR, errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
				errmsg("%s cannot merge column \"%s\"",
					   format_procedure(rule->aggregate), rule->column->name),
				errdetail("It must be an aggregate that takes and returns type %s.",
						  format_type_be(type)));

	function = repeated_function(rule->aggregate, type);
	if (OidIsValid(function))
	{
		rule->kind = MERGE_FUNCTION;
		fmgr_info(function, &rule->function);
		return;
	}

	if (!aggregate_is_trusted(rule->aggregate, table->owner))
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg(
				"aggregate %s belongs to a role without the rights of the table's owner",
				format_procedure(rule->aggregate)),
			errhint("Run: ALTER AGGREGATE %s OWNER TO %s;",
					format_procedure_qualified(rule->aggregate),
					quote_identifier(GetUserNameFromId(table->owner, false))));
	rule->kind = MERGE_AGGREGATE;
	rule->owner = table->owner;
}

void
merge_rule_init(MergeRule *rule, const CounterTable *table, const Column *column,
				Oid aggregate)
{
	const CounterType *counter_type = find_counter_type(column->type);

	rule->column = column;
	if (counter_type != NULL)
	{
		rule->kind = counter_type->kind;
		fmgr_info(OidIsValid(counter_type->function)
					  ? counter_type->function
					  : own_merge_function(counter_type, column->type),
				  &rule->function);
	}
	else if (OidIsValid(aggregate))
	{
		rule->aggregate = aggregate;
		init_from_aggregate(rule, table);
	}
	else
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("column \"%s\" of bucket table %s is neither key nor mergeable",
					   column->name, table->name),
				errhint_add_column(table->relid));
}

void
merge_rule_release(MergeRule *rule)
{
	if (rule->plan != NULL)
		SPI_freeplan(rule->plan);
	rule->plan = NULL;
}

/* Does merging run only PostgreSQL's functions and ours? */
bool
merges_without_user_code(const CounterTable *table)
{
	for (int i = 0; i < table->nvalues; i++)
		if (table->merges[i].kind == MERGE_AGGREGATE)
			return false;
	return true;
}

static bool
step_is_parallel_unsafe(Oid aggregate, AttrNumber step)
{
	Oid function = GetSysCacheOid1(AGGFNOID, step, ObjectIdGetDatum(aggregate));

	return OidIsValid(function) && func_parallel(function) == PROPARALLEL_UNSAFE;
}

/* Few people label an aggregate, so an unsafe one is judged by its functions. */
bool
merges_allow_parallel_mode(const CounterTable *table)
{
	/* Looking one up runs a query that the planner has not seen. */
	if (table->nbounds > 0)
		return false;
	for (int i = 0; i < table->nvalues; i++)
	{
		Oid aggregate = table->merges[i].aggregate;

		if (table->merges[i].kind == MERGE_AGGREGATE &&
			func_parallel(aggregate) == PROPARALLEL_UNSAFE &&
			(step_is_parallel_unsafe(aggregate, Anum_pg_aggregate_aggtransfn) ||
			 step_is_parallel_unsafe(aggregate, Anum_pg_aggregate_aggfinalfn)))
			return false;
	}
	return true;
}

/* The name could lead to an overload, which anybody who may create in its schema can add. */
static void
check_aggregate_called(MergeRule *rule)
{
	CachedPlanSource *source = linitial(SPI_plan_get_plan_sources(rule->plan));
	Query *query = linitial_node(Query, source->query_list);
	Aggref *call = (Aggref *) linitial_node(TargetEntry, query->targetList)->expr;

	if (IsA(call, Aggref) && call->aggfnoid == rule->aggregate)
		return;
	merge_rule_release(rule);
	ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_FUNCTION),
			errmsg("another function hides aggregate %s, which merges column \"%s\"",
				   format_procedure(rule->aggregate), rule->column->name));
}

static void
prepare_aggregate(MergeRule *rule)
{
	const Column *column = rule->column;
	Oid types[2] = {column->type, column->type};
	char *collate =
		OidIsValid(column->collation)
			? psprintf(" COLLATE %s", generate_collation_name(column->collation))
			: "";

	keep_plan(&rule->plan,
			  psprintf("SELECT %s(v%s) FROM (VALUES ($1), ($2)) pair (v)",
					   qualified_function_name(rule->aggregate), collate),
			  2, types);
	check_aggregate_called(rule);
}

static Datum
merge_by_aggregate(MergeRule *rule, Datum a, Datum b)
{
	const Column *column = rule->column;
	Datum args[2] = {a, b};
	SavedRole saved;
	Datum merged;
	bool isnull;

	become_owner(rule->owner, true, &saved);
	spi_connect();
	if (!kept_plan_is_usable(rule->plan))
		prepare_aggregate(rule);
	if (SPI_execute_plan(rule->plan, args, NULL, true, 0) != SPI_OK_SELECT ||
		SPI_processed != 1 ||
		getBaseType(SPI_gettypeid(SPI_tuptable->tupdesc, 1)) !=
			getBaseType(column->type))
		elog(ERROR, "unexpected result from %s", format_procedure(rule->aggregate));

	merged = SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &isnull);
	if (isnull)
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("aggregate %s merged two values into null",
					   format_procedure(rule->aggregate)));
	merged = SPI_datumTransfer(merged, column->byval, column->len);
	spi_finish();
	restore_role(&saved);
	return merged;
}

/* Returns +1 or -1 if a count wrapped around, upwards or downwards. */
static inline int
merge_value(MergeRule *rule, NullableDatum *merged, NullableDatum delta)
{
	if (delta.isnull)
		return 0;
	if (merged->isnull)
		*merged = delta;
	else if (rule->kind == MERGE_COUNT)
	{
		int64 a = DatumGetInt64(merged->value);
		int64 b = DatumGetInt64(delta.value);
		int64 sum;

		merged->value = Int64GetDatum((int64) ((uint64) a + (uint64) b));
		if (unlikely(pg_add_s64_overflow(a, b, &sum)))
			return b > 0 ? 1 : -1;
	}
	else if (rule->kind == MERGE_AGGREGATE)
		merged->value = merge_by_aggregate(rule, merged->value, delta.value);
	else
		merged->value = FunctionCall2Coll(&rule->function, rule->column->collation,
										  merged->value, delta.value);
	return 0;
}

static void
report_overflow(const CounterTable *table, const char *condition, int position)
{
	ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("column \"%s\" of counter \"%s\" is out of range for type bigint",
				   table->merges[position].column->name, get_rel_name(table->view)),
			errhint("To remove the key, run: DELETE FROM %s WHERE %s;",
					table->root->name, condition));
}

/* Merges delta's values into those of another row, which may end up pointing at them. */
void
row_merge(const CounterTable *table, NullableDatum *merged, const NullableDatum *delta)
{
	for (int i = 0; i < table->nvalues; i++)
		if (merge_value(&table->merges[i], &merged[table->nkeys + i],
						delta[table->nkeys + i]))
			report_overflow(table, key_as_condition(table, delta), i);
}

/*
 * The same, but returns false, with merged half done, where a value would be out
 * of range.  The merges must run no user's code, and the rows be plain memory.
 *
 * That leaves computing on values, which holds nothing that an abort would have to
 * release.  So its error can be caught without a subtransaction.
 */
bool
row_try_merge(const CounterTable *table, NullableDatum *merged,
			  const NullableDatum *delta)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool in_range = true;

	Assert(merges_without_user_code(table));
	PG_TRY();
	{
		for (int i = 0; in_range && i < table->nvalues; i++)
			in_range = merge_value(&table->merges[i], &merged[table->nkeys + i],
								   delta[table->nkeys + i]) == 0;
	}
	PG_CATCH();
	{
		if (ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_DATA_EXCEPTION &&
			geterrcode() != ERRCODE_PROGRAM_LIMIT_EXCEEDED)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
		in_range = false;
	}
	PG_END_TRY();
	return in_range;
}

static bool
values_equal(const Column *column, NullableDatum a, NullableDatum b)
{
	if (a.isnull || b.isnull)
		return a.isnull == b.isnull;
	if (datum_image_eq(a.value, b.value, column->byval, column->len))
		return true;
	/* Which of 1.0 and 1.00 is the least depends on the order of merging. */
	return getBaseType(column->type) == NUMERICOID &&
		   DatumGetBool(DirectFunctionCall2(numeric_eq, a.value, b.value));
}

bool
rows_have_same_values(const CounterTable *table, const NullableDatum *a,
					  const NullableDatum *b)
{
	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (!values_equal(&table->columns[i], a[i], b[i]))
			return false;
	return true;
}

/* Are all its sums zero?  For any type, that means that doubling leaves them alone. */
bool
row_is_zero(const CounterTable *table, const NullableDatum *row)
{
	for (int i = 0; i < table->nvalues; i++)
	{
		NullableDatum value = row[table->nkeys + i];
		NullableDatum doubled = value;

		(void) merge_value(&table->merges[i], &doubled, value);
		if (!values_equal(table->merges[i].column, doubled, value))
			return false;
	}
	return true;
}

static bool
subtract_value(const MergeRule *rule, NullableDatum *whole, NullableDatum part)
{
	if (part.isnull)
		return true;
	if (whole->isnull)
		return false;

	switch (rule->kind)
	{
		case MERGE_COUNT:
			whole->value = DirectFunctionCall2(int8mi, whole->value, part.value);
			return true;
		case MERGE_SUM:
			if (numeric_is_nan(DatumGetNumeric(part.value)) ||
				numeric_is_inf(DatumGetNumeric(part.value)))
				return false;
			whole->value = DirectFunctionCall2(numeric_sub, whole->value, part.value);
			return true;
		case MERGE_EXTREME:

			/*
			 * If the whole's extreme is not the part's, it came from the rest, and
			 * stays.  If it is the part's, the rest's own extreme is lost.
			 */
			return !values_equal(rule->column, *whole, part);
		case MERGE_LATEST:
			return true;
		case MERGE_FUNCTION:
		case MERGE_AGGREGATE:
			break;
	}
	return false;
}

/* Can row_subtract always give the rest, if only an upper bound for its latest time? */
bool
rows_always_subtract(const CounterTable *table)
{
	for (int i = 0; i < table->nvalues; i++)
		if (table->merges[i].kind != MERGE_COUNT &&
			table->merges[i].kind != MERGE_SUM && table->merges[i].kind != MERGE_LATEST)
			return false;
	return true;
}

/*
 * Leaves in whole what was merged into it besides part.  Returns NULL, or a
 * column for which that cannot be known.
 */
const Column *
row_subtract(const CounterTable *table, NullableDatum *whole, const NullableDatum *part)
{
	for (int i = 0; i < table->nvalues; i++)
		if (!subtract_value(&table->merges[i], &whole[table->nkeys + i],
							part[table->nkeys + i]))
			return table->merges[i].column;
	return NULL;
}

void
fold_init(Fold *fold, const CounterTable *table)
{
	fold->table = table;
	fold->row = row_alloc(table);
	fold->wraps = palloc(table->nvalues * sizeof(int));
	fold->nrows = 0;
}

/* Copies what it keeps of the row into the current memory context. */
void
fold_add(Fold *fold, const NullableDatum *row)
{
	const CounterTable *table = fold->table;

	if (fold->nrows++ == 0)
	{
		row_copy(table, fold->row, row, table->ncolumns);
		memset(fold->wraps, 0, table->nvalues * sizeof(int));
		return;
	}
	if (table->kind->merge_rows != NULL)
	{
		table->kind->merge_rows(table, fold->row, row);
		return;
	}
	for (int i = 0; i < table->nvalues; i++)
	{
		int position = table->nkeys + i;

		fold->wraps[i] +=
			merge_value(&table->merges[i], &fold->row[position],
						value_copy(&table->columns[position], row[position]));
	}
}

bool
fold_overflows(const Fold *fold)
{
	for (int i = 0; fold->nrows > 0 && i < fold->table->nvalues; i++)
		if (fold->wraps[i] != 0)
			return true;
	return false;
}

/* NULL if no row was added */
NullableDatum *
fold_result(const Fold *fold)
{
	if (fold->nrows == 0)
		return NULL;
	for (int i = 0; i < fold->table->nvalues; i++)
		if (fold->wraps[i] != 0)
			report_overflow(fold->table, key_for_reader(fold->table, fold->row), i);
	return fold->row;
}
