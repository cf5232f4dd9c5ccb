/*
 * triggers.c
 *		What runs when the source table is written.
 *
 * Rows are counted by the WHEN condition of an AFTER ROW trigger, which is
 * always false.  PostgreSQL evaluates it as each row is stored, so nothing is
 * queued or fetched again, a bulk load needs no memory for each row, and the
 * counts already match the table when other AFTER triggers run.
 *
 * Anyone may call these functions, so each first establishes that a write to
 * the counter's own source is what called it.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "nodes/nodeFuncs.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "table/node.h"
#include "table/privileges.h"
#include "track/inserts_only/inserts_only.h"

PG_FUNCTION_INFO_V1(sc_track_row);

/* One trigger on one table, for the length of a statement */
typedef struct RowCall
{
	Tracker *tracker; /* NULL if the table's rows are not to be counted */
	int ncolumns;
	int old_at; /* the first argument for OLD's columns, or 0 */
	int new_at;
	int old_ctid_at; /* or 0 if it is not passed */
	int new_ctid_at;
	bool watches_moves;
	bool rows_may_return;
	const void *writer; /* see moves.c */
	Oid copied_from;	/* see reattach.c; usually invalid */
	uint32 *tally;		/* of a restore, or NULL */
	VirtualArguments *virtual_arguments;
	int16 lens[FUNC_MAX_ARGS];
	bool byvals[FUNC_MAX_ARGS];
} RowCall;

/*
 * Only in a trigger's WHEN is a system column read from the inner (OLD) or the
 * outer (NEW) tuple.  So this argument proves the caller, and names its table.
 */
static bool
is_system_column(List *arguments, int position, int varno, AttrNumber attnum)
{
	Var *column =
		position < list_length(arguments) ? list_nth(arguments, position) : NULL;

	return column != NULL && IsA(column, Var) && column->varno == varno &&
		   column->varattno == attnum;
}

static bool
is_tableoid_of(List *arguments, int position, int varno)
{
	return is_system_column(arguments, position, varno, TableOidAttributeNumber);
}

static bool
is_ctid_of(List *arguments, int position, int varno)
{
	return is_system_column(arguments, position, varno, SelfItemPointerAttributeNumber);
}

static bool
has_column_types(RowCall *call, List *arguments, int first)
{
	for (int i = 0; first > 0 && i < call->ncolumns; i++)
	{
		Oid type = source_column_type(call->tracker, i);

		if (first + i >= list_length(arguments) ||
			exprType(list_nth(arguments, first + i)) != type)
			return false;
		get_typlenbyval(type, &call->lens[i], &call->byvals[i]);
	}
	return true;
}

/* Every node would count the same rows in its backfill, and truncate the others' counts. */
void
refuse_shared_counts(const Tracker *tracker)
{
	if (is_fed_by_other_nodes(tracker->table->relid))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("tracked count \"%s\" is kept by another node",
				   get_rel_name(tracker->table->view)),
			errdetail("A subscription writes to %s.", tracker->table->name),
			errhint("Replicate only the tracked table, and track it on each node."));
}

/*
 * A parallel restore may give a partition its parent's row triggers before it
 * loads the rows, whose counts are in the dump.  The partition's own TRUNCATE
 * trigger always comes after them.  Every dump turns check_function_bodies off.
 */
static bool
is_being_restored(Oid view, Oid relid)
{
	return !check_function_bodies && get_rel_relispartition(relid) &&
		   find_count_trigger(view, relid, WATCHES_TRUNCATION) == NULL;
}

/* They follow the columns, if they are passed at all. */
static void
find_ctids(RowCall *call, List *arguments, MemoryContext context)
{
	int old_ctid_at = Max(call->old_at, call->new_at) + call->ncolumns;
	int new_ctid_at = old_ctid_at + (call->old_at > 0 ? 1 : 0);

	if ((call->old_at > 0 && !is_ctid_of(arguments, old_ctid_at, INNER_VAR)) ||
		(call->new_at > 0 && !is_ctid_of(arguments, new_ctid_at, OUTER_VAR)))
		return;
	call->old_ctid_at = call->old_at > 0 ? old_ctid_at : 0;
	call->new_ctid_at = call->new_at > 0 ? new_ctid_at : 0;
	call->virtual_arguments =
		prepare_virtual_arguments(list_truncate(list_copy(arguments), old_ctid_at),
								  call->old_at > 0, call->new_at > 0, context);
}

/* The table is not in the source, or the count cannot be kept up. */
static void
begin_uncounted_call(RowCall *call, Oid view, Oid relid, List *arguments)
{
	TrackedParts parts;

	if (is_ctid_of(arguments, 2, INNER_VAR))
	{
		call->tracker = tracker_of_former_table(view, relid);
		call->watches_moves = call->rows_may_return = call->tracker != NULL;
	}
	else if (is_tableoid_of(arguments, 1, OUTER_VAR) && read_parts(view, &parts) &&
			 is_within_source(relid, parts.source))
		refuse_rows_if_interrupted(view);
}

/*
 * The arguments are the view, then tableoid and the columns of OLD, NEW or
 * both, and then perhaps their ctids.  Of OLD, an inserts_only count gets only
 * tableoid and ctid.
 */
static RowCall *
begin_row_call(FunctionCallInfo fcinfo)
{
	FuncExpr *expression = (FuncExpr *) fcinfo->flinfo->fn_expr;
	List *arguments =
		expression != NULL && IsA(expression, FuncExpr) ? expression->args : NIL;
	RowCall *call = MemoryContextAllocZero(fcinfo->flinfo->fn_mcxt, sizeof(RowCall));
	bool has_old = is_tableoid_of(arguments, 1, INNER_VAR);
	Oid relid = PG_GETARG_OID(1);
	Tracker *tracker;
	int next;

	if (PG_ARGISNULL(0) || !(has_old || is_tableoid_of(arguments, 1, OUTER_VAR)))
		refuse_trigger_call("_sc_track_row");

	/*
	 * A row that changes partition was counted as a DELETE and an INSERT.  For
	 * foreign keys it comes again as an UPDATE of the parent, with no tableoid.
	 */
	if (!OidIsValid(relid))
		return call;
	if (is_being_restored(PG_GETARG_OID(0), relid))
		return call;

	check_can_write("INSERT");
	if ((tracker = tracker_open_for_table(PG_GETARG_OID(0), relid)) == NULL)
	{
		begin_uncounted_call(call, PG_GETARG_OID(0), relid, arguments);
		return call;
	}
	if (publisher_sends_counts(tracker) ||
		(!has_old && session_is_restoring() &&
		 restored_rows_are_counted(tracker, &call->tally)))
		return call;

	refuse_shared_counts(tracker);
	call->tracker = tracker;
	if (tracker->parts.inserts_only)
		call->writer = writer_of_rows(tracker, fcinfo);
	if (has_old && tracker->parts.inserts_only)
	{
		if (!is_ctid_of(arguments, 2, INNER_VAR))
			refuse_trigger_call("_sc_track_row");
		call->watches_moves = true;
		call->rows_may_return =
			is_under_default_partition(relid, tracker->parts.source);
		return call;
	}

	if (tracker->parts.inserts_only)
		call->copied_from = former_table_being_read(tracker);
	call->ncolumns = list_length(tracker->query.columns);
	call->old_at = has_old ? 2 : 0;
	next = has_old ? 2 + call->ncolumns : 1;
	call->new_at = is_tableoid_of(arguments, next, OUTER_VAR) ? next + 1 : 0;
	if (!has_column_types(call, arguments, call->old_at) ||
		!has_column_types(call, arguments, call->new_at))
	{
		(void) ensure_stale(tracker->table->view, &tracker->parts);
		*call = (RowCall){0};
	}
	else
		find_ctids(call, arguments, fcinfo->flinfo->fn_mcxt);
	return call;
}

static bool
columns_are_unchanged(const RowCall *call, const NullableDatum *old,
					  const NullableDatum *new)
{
	for (int i = 0; i < call->ncolumns; i++)
	{
		if (old[i].isnull != new[i].isnull)
			return false;
		/* The first test spares reading a TOASTed value that was not assigned. */
		if (!old[i].isnull &&
			!datumIsEqual(old[i].value, new[i].value, call->byvals[i], call->lens[i]) &&
			!datum_image_eq(old[i].value, new[i].value, call->byvals[i], call->lens[i]))
			return false;
	}
	return true;
}

static inline ItemPointer
ctid_at(FunctionCallInfo fcinfo, int position)
{
	return position > 0 ? (ItemPointer) PG_GETARG_POINTER(position) : NULL;
}

Datum
sc_track_row(PG_FUNCTION_ARGS)
{
	RowCall *call = fcinfo->flinfo->fn_extra;
	const NullableDatum *args = fcinfo->args;
	uint64 counted;

	if (unlikely(call == NULL))
		call = fcinfo->flinfo->fn_extra = begin_row_call(fcinfo);
	if (call->watches_moves)
		note_departure(call->tracker, call->writer, PG_GETARG_OID(1),
					   ctid_at(fcinfo, 2), call->rows_may_return);
	if (unlikely(call->virtual_arguments != NULL))
		args = arguments_for_count(call->virtual_arguments, call->tracker, fcinfo,
								   ctid_at(fcinfo, call->old_ctid_at),
								   ctid_at(fcinfo, call->new_ctid_at));
	if (call->old_at > 0 && call->new_at > 0 &&
		columns_are_unchanged(call, &args[call->old_at], &args[call->new_at]))
		PG_RETURN_BOOL(false);
	if (call->old_at > 0)
		(void) count_row(call->tracker, &args[call->old_at], true);
	if (call->new_at == 0 ||
		(call->tracker->parts.inserts_only &&
		 arrival_is_move(call->tracker, call->writer, PG_GETARG_OID(1),
						 ctid_at(fcinfo, call->new_ctid_at))))
		PG_RETURN_BOOL(false);
	if (unlikely(OidIsValid(call->copied_from)))
		refuse_copied_row(call->tracker, call->copied_from);
	counted = count_row(call->tracker, &args[call->new_at], false);
	if (unlikely(call->tally != NULL))
		*call->tally += (uint32) counted;
	PG_RETURN_BOOL(false);
}
