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
#include "utils/rel.h"

#include "table/node.h"
#include "table/privileges.h"
#include "track/capture/capture.h"
#include "write/changes.h"

PG_FUNCTION_INFO_V1(sc_track_row);
PG_FUNCTION_INFO_V1(sc_track_truncate);

/* One trigger on one table, for the length of a statement */
typedef struct RowCall
{
	Tracker *tracker; /* NULL if the table's rows are not to be counted */
	int ncolumns;
	int old_at; /* the first argument for OLD's columns, or 0 */
	int new_at;
	int old_ctid_at; /* or 0 if it is not passed */
	int new_ctid_at;
	RowScreen *screen; /* usually NULL */
	uint32 *tally;	   /* of a restore, or NULL */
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

/* Are the arguments from this one on of the query's types?  It notes their lengths. */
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
static void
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

/*
 * The arguments are the view, then tableoid and the columns of OLD, NEW or
 * both, and then perhaps their ctids.  Of OLD, a kind that screens its rows gets
 * only tableoid and ctid.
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
	Oid view = PG_GETARG_OID(0);
	const TrackedKind *kind;
	TrackedParts parts;
	Tracker *tracker;
	int next;

	if (PG_ARGISNULL(0) || !(has_old || is_tableoid_of(arguments, 1, OUTER_VAR)))
		refuse_trigger_call("_sc_track_row");

	/*
	 * A row that changes partition was counted as a DELETE and an INSERT.  For
	 * foreign keys it comes again as an UPDATE of the parent, with no tableoid.
	 */
	if (!OidIsValid(relid) || is_being_restored(view, relid))
		return call;

	/* A count over a sharded table follows our own writes to its buckets. */
	if (!is_being_written(relid))
		check_can_write("INSERT");
	if ((tracker = tracker_open_for_table(view, relid)) != NULL)
	{
		if (publisher_sends_counts(tracker) ||
			(!has_old && session_is_restoring() &&
			 restored_rows_are_counted(tracker, &call->tally)))
			return call;
		refuse_shared_counts(tracker);
		break_quiet(view, relid);
	}
	parts = tracker != NULL ? tracker->parts : required_parts(view);
	kind = kind_of_count(&parts);
	if (kind->screen_rows != NULL && has_old)
	{
		if (is_ctid_of(arguments, 2, INNER_VAR))
		{
			call->old_ctid_at = 2;
			call->screen = kind->screen_rows(view, tracker, fcinfo, true);
		}
		else if (tracker != NULL)
			refuse_trigger_call("_sc_track_row");
		return call;
	}
	if (kind->screen_rows != NULL)
		call->screen = kind->screen_rows(view, tracker, fcinfo, false);
	if ((call->tracker = tracker) == NULL)
		return call;

	call->ncolumns = list_length(tracker->query.columns);
	call->old_at = has_old ? 2 : 0;
	next = has_old ? 2 + call->ncolumns : 1;
	call->new_at = is_tableoid_of(arguments, next, OUTER_VAR) ? next + 1 : 0;
	if (!has_column_types(call, arguments, call->old_at) ||
		!has_column_types(call, arguments, call->new_at))
	{
		if (!state_lasts(&parts))
			mark_stale(view);
		*call = (RowCall){0};
	}
	else
		find_ctids(call, arguments, fcinfo->flinfo->fn_mcxt);
	return call;
}

/* By their bytes, since equal values can count differently */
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

/* _sc_track_row(counters regclass, VARIADIC "any"): always false */
Datum
sc_track_row(PG_FUNCTION_ARGS)
{
	RowCall *call = fcinfo->flinfo->fn_extra;
	const NullableDatum *args = fcinfo->args;
	uint64 counted;

	if (unlikely(call == NULL))
		call = fcinfo->flinfo->fn_extra = begin_row_call(fcinfo);
	if (call->screen != NULL &&
		!call->screen->admits(
			call->screen, PG_GETARG_OID(1),
			ctid_at(fcinfo, Max(call->old_ctid_at, call->new_ctid_at))))
		PG_RETURN_BOOL(false);
	if (unlikely(call->virtual_arguments != NULL))
		args = arguments_for_count(call->virtual_arguments, call->tracker, fcinfo,
								   ctid_at(fcinfo, call->old_ctid_at),
								   ctid_at(fcinfo, call->new_ctid_at));
	if (call->old_at > 0 && call->new_at > 0 &&
		columns_are_unchanged(call, &args[call->old_at], &args[call->new_at]))
		PG_RETURN_BOOL(false);
	if (call->old_at > 0)
		(void) count_row(call->tracker, &args[call->old_at], true);
	if (call->new_at == 0)
		PG_RETURN_BOOL(false);
	counted = count_row(call->tracker, &args[call->new_at], false);
	if (unlikely(call->tally != NULL))
		*call->tally += (uint32) counted;
	PG_RETURN_BOOL(false);
}

/* BEFORE TRUNCATE of a leaf partition, and AFTER that of the source */
Datum
sc_track_truncate(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	Tracker *tracker;
	Oid relid;
	Oid view = InvalidOid;

	if (CALLED_AS_TRIGGER(fcinfo) && TRIGGER_FIRED_BY_TRUNCATE(trigger->tg_event))
		view = view_named_by(trigger->tg_trigger->tgqual);
	if (!OidIsValid(view))
		refuse_trigger_call("_sc_track_truncate");
	check_can_write("TRUNCATE");
	relid = RelationGetRelid(trigger->tg_relation);
	tracker = tracker_open_for_table(view, relid);
	if (tracker != NULL && kind_of_count(&tracker->parts)->on_truncate != NULL &&
		!publisher_sends_counts(tracker))
	{
		refuse_shared_counts(tracker);
		kind_of_count(&tracker->parts)->on_truncate(tracker, relid);
	}
	return PointerGetDatum(NULL);
}
