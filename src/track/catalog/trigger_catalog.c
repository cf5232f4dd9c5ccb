/*
 * trigger_catalog.c
 *		Finding a tracked count's triggers, without locking their tables.
 *
 * Each names the count's view in its WHEN.  Making one takes the TRIGGER
 * privilege on its table, so a trigger proves what a view cannot: that the
 * count has a right to that table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "track/catalog/catalog.h"

/* The view that a WHEN of ours starts with, or InvalidOid */
static Oid
view_in(const Node *condition)
{
	Const *view = NULL;

	if (condition != NULL && IsA(condition, NullTest))
		view = (Const *) ((NullTest *) condition)->arg;
	else if (condition != NULL && IsA(condition, FuncExpr) &&
			 ((FuncExpr *) condition)->args != NIL)
		view = linitial(((FuncExpr *) condition)->args);
	if (view == NULL || !IsA(view, Const) || view->consttype != REGCLASSOID)
		return InvalidOid;
	return DatumGetObjectId(view->constvalue);
}

/* The view in the WHEN of a trigger of ours, given as stored, or InvalidOid */
Oid
view_named_by(const char *stored_condition)
{
	return view_in(stored_condition != NULL ? stringToNode(stored_condition) : NULL);
}

static List *
read_arguments(HeapTuple tuple, TupleDesc tupdesc)
{
	bool isnull;
	Datum stored = heap_getattr(tuple, Anum_pg_trigger_tgargs, tupdesc, &isnull);
	const char *argument = VARDATA_ANY(DatumGetByteaPP(stored));
	List *arguments = NIL;

	for (int i = 0; i < ((Form_pg_trigger) GETSTRUCT(tuple))->tgnargs; i++)
	{
		arguments = lappend(arguments, pstrdup(argument));
		argument += strlen(argument) + 1;
	}
	return arguments;
}

/* NULL if it is not one of ours */
static CountTrigger *
read_trigger(HeapTuple tuple, TupleDesc tupdesc)
{
	Form_pg_trigger form = (Form_pg_trigger) GETSTRUCT(tuple);
	bool watches_truncation = is_extension_function(form->tgfoid, "_sc_track_truncate");
	CountTrigger *trigger;
	Datum condition;
	bool isnull;

	if (!watches_truncation && (!is_extension_function(form->tgfoid, "_sc_link") ||
								strcmp(NameStr(form->tgname), PART_TRIGGER) == 0))
		return NULL;
	condition = heap_getattr(tuple, Anum_pg_trigger_tgqual, tupdesc, &isnull);
	if (isnull)
		return NULL;

	trigger = palloc(sizeof(CountTrigger));
	trigger->oid = form->oid;
	trigger->relid = form->tgrelid;
	trigger->condition = stringToNode(TextDatumGetCString(condition));
	trigger->view = view_in(trigger->condition);
	trigger->name = pstrdup(NameStr(form->tgname));
	trigger->firing = form->tgenabled;
	trigger->events = form->tgtype;
	trigger->is_clone = OidIsValid(form->tgparentid);
	trigger->has_column_list = form->tgattr.dim1 > 0;
	trigger->arguments = read_arguments(tuple, tupdesc);
	if (watches_truncation)
		trigger->job = WATCHES_TRUNCATION;
	else if (strcmp(NameStr(form->tgname), LINK_TRIGGER) == 0)
		trigger->job = LINKS_QUERY;
	else
		trigger->job = COUNTS_ROWS;
	return OidIsValid(trigger->view) ? trigger : NULL;
}

/* Appends the triggers of ours that an index scan of pg_trigger finds. */
static List *
add_matching(List *triggers, Oid index, ScanKey key, Snapshot snapshot)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, index, true, snapshot, 1, key);
	HeapTuple tuple;

	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		CountTrigger *trigger = read_trigger(tuple, RelationGetDescr(catalog));

		if (trigger != NULL)
			triggers = lappend(triggers, trigger);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return triggers;
}

static List *
add_triggers(List *triggers, Oid index, AttrNumber column, Oid value, Snapshot snapshot)
{
	ScanKeyData key;

	ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
	return add_matching(triggers, index, &key, snapshot);
}

/* The link on the query's view of every count */
List *
query_links(void)
{
	ScanKeyData key;

	ScanKeyInit(&key, Anum_pg_trigger_tgname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum(LINK_TRIGGER));
	return add_matching(NIL, TriggerRelidNameIndexId, &key, NULL);
}

/* Of any count */
List *
count_triggers_on(Oid relid)
{
	return add_triggers(NIL, TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid, relid,
						NULL);
}

/* On a table and its partitions: those of one count, or of any if the view is invalid */
List *
triggers_under(Oid view, Oid top)
{
	List *triggers = NIL;
	ListCell *cell;

	foreach(cell, find_all_inheritors(top, NoLock, NULL))
		triggers = list_concat(
			triggers, OidIsValid(view) ? source_triggers_of(view, lfirst_oid(cell))
									   : count_triggers_on(lfirst_oid(cell)));
	return triggers;
}

/* On any table.  The snapshot may be NULL, as for any catalog scan. */
List *
triggers_of_count(Oid view, Snapshot snapshot)
{
	List *triggers = NIL;
	ListCell *cell;

	foreach(cell, dependents_of(RelationRelationId, view, TriggerRelationId, snapshot))
		triggers = add_triggers(triggers, TriggerOidIndexId, Anum_pg_trigger_oid,
								lfirst_oid(cell), snapshot);
	foreach(cell, triggers)
		if (((CountTrigger *) lfirst(cell))->view != view)
			triggers = foreach_delete_current(triggers, cell);
	return triggers;
}

/* NULL if the count has no such trigger on this relation */
const CountTrigger *
find_count_trigger(Oid view, Oid relid, TriggerJob job)
{
	ListCell *cell;

	foreach(cell, count_triggers_on(relid))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->view == view && trigger->job == job)
			return trigger;
	}
	return NULL;
}

/* The count's triggers on the source itself, or on one partition */
List *
source_triggers_of(Oid view, Oid source)
{
	List *triggers = count_triggers_on(source);
	ListCell *cell;

	foreach(cell, triggers)
		if (((CountTrigger *) lfirst(cell))->view != view)
			triggers = foreach_delete_current(triggers, cell);
	return triggers;
}

/* For a function that anybody may call, and only our triggers should */
void
refuse_trigger_call(const char *function)
{
	ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			errmsg("function \"%s\" must be called by a trigger that sc_track made",
				   function));
}

/* Would it miss an ordinary write? */
bool
is_idle(const CountTrigger *trigger)
{
	return trigger->firing == TRIGGER_DISABLED ||
		   trigger->firing == TRIGGER_FIRES_ON_REPLICA;
}
