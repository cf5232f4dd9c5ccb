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
#include "commands/trigger.h"
#include "nodes/nodeFuncs.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "dml/dml.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/node.h"
#include "table/privileges.h"
#include "track/inserts_only.h"
#include "write/pending.h"

PG_FUNCTION_INFO_V1(sc_track_row);
PG_FUNCTION_INFO_V1(sc_track_truncate);
PG_FUNCTION_INFO_V1(sc_track_refuse);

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

void
refuse_trigger_call(const char *function)
{
	ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			errmsg("function \"%s\" must be called by a trigger that sc_track made",
				   function));
}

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
	if (count_row(call->tracker, &args[call->new_at], false) &&
		unlikely(call->tally != NULL))
		++*call->tally;
	PG_RETURN_BOOL(false);
}

/* Like the source, the counts then look empty even to older snapshots. */
static void
truncate_counts(Tracker *tracker)
{
	SavedRole saved;
	ListCell *cell;

	pending_discard(tracker->table->relid);
	become_owner_for_ddl(tracker->table->owner, &saved);
	spi_connect();
	/* A statement that truncates every table has them open, and has emptied them. */
	foreach(cell, list_make2_oid(tracker->table->relid, tracker->parts.state))
		if (!holds_no_rows(lfirst_oid(cell)))
			spi_run("TRUNCATE %s", qualified_name(lfirst_oid(cell)));
	spi_finish();
	restore_role(&saved);
	unlist_as_stale(tracker->table->view);

	/* A trigger that fired before ours may have written new rows. */
	if (!holds_no_rows(tracker->parts.source))
		count_latest_rows(tracker, tracker->parts.source, tracker->table->owner);
}

/*
 * BEFORE a partition is truncated, the counts become stale: even an empty one
 * may yet be written by another trigger.  AFTER the whole source is, they are
 * truncated too, state and all.
 */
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
	if (tracker == NULL || tracker->parts.inserts_only ||
		publisher_sends_counts(tracker))
		return PointerGetDatum(NULL);

	refuse_shared_counts(tracker);
	if (relid != tracker->parts.source)
	{
		add_state(tracker, STATE_STALE);
		return PointerGetDatum(NULL);
	}

	/* Readers of a min or max lock the counts before the source, so we cannot lock them out. */
	if (looks_up_extremes(&tracker->query))
	{
		add_state(tracker, STATE_STALE);
		write_stale_states();
		(void) recount(tracker, NULL);
	}
	else
		truncate_counts(tracker);

	/* That has emptied the state table, but a trigger may still be off. */
	if (trigger_fault(tracker) != NULL)
		add_state(tracker, STATE_STALE);
	return PointerGetDatum(NULL);
}

static KeyFilter *
filter_of(FunctionCallInfo fcinfo)
{
	FmgrInfo *call = fcinfo->flinfo;

	if (call->fn_extra == NULL)
	{
		call->fn_extra = MemoryContextAlloc(call->fn_mcxt, sizeof(KeyFilter));
		*(KeyFilter *) call->fn_extra = filter_for_trigger(fcinfo);
	}
	return call->fn_extra;
}

/* BEFORE each write to the view, and INSTEAD OF each row.  Only expiring is allowed. */
Datum
sc_track_refuse(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	TrackedParts parts = {0};
	Oid view;

	if (!CALLED_AS_TRIGGER(fcinfo))
		refuse_trigger_call("_sc_track_refuse");
	view = RelationGetRelid(trigger->tg_relation);
	(void) read_parts(view, &parts);
	if (!parts.inserts_only || !TRIGGER_FIRED_BY_DELETE(trigger->tg_event))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot write to tracked count \"%s\"", get_rel_name(view)),
			errhint(
				parts.inserts_only
					? "Write to the table that it tracks, or DELETE groups."
					: "Write to the table that it tracks, or correct it with sc_repair()."));

	if (TRIGGER_FIRED_INSTEAD(trigger->tg_event) &&
		expire_group(view, trigger->tg_trigslot, filter_of(fcinfo)))
		return PointerGetDatum(trigger->tg_trigtuple);
	return PointerGetDatum(NULL);
}
