/*
 * chain.c
 *		Finding the parts of a count.
 *
 * Its view names the parts that it reads, and so do theirs.  Each names the count in turn, by
 * its trigger sc_part.  Owners can alter both, and we read the parts' rows with no check of
 * privileges, so a part is used only if the two agree and it has the count's owner.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "join/keep/keep.h"
#include "monitor/monitor.h"
#include "table/merge.h"

/* The first merged column counts the group's rows, and the others can be subtracted too. */
bool
has_additive_form(const CounterTable *table)
{
	for (int i = table->nkeys; i < table->ncolumns; i++)
	{
		Oid type = getBaseType(table->columns[i].type);

		if (type != INT8OID && type != NUMERICOID && type != INTERVALOID &&
			type != MONEYOID)
			return false;
	}
	return table->merges[0].kind == MERGE_COUNT &&
		   table->columns[table->nkeys].notnull && !table->partitioned &&
		   merges_without_user_code(table);
}

/* NULL if the relation has none */
static const Trigger *
part_trigger_of(Oid relid)
{
	Relation rel = try_relation_open(relid, AccessShareLock);
	const TriggerDesc *triggers = rel != NULL ? CopyTriggerDesc(rel->trigdesc) : NULL;

	if (rel != NULL)
		relation_close(rel, AccessShareLock);
	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
		if (strcmp(triggers->triggers[i].tgname, PART_TRIGGER) == 0)
			return &triggers->triggers[i];
	return NULL;
}

/* Like whole_of, but for a view */
Oid
whole_named_on(Oid relid)
{
	const Trigger *trigger = part_trigger_of(relid);

	return trigger != NULL ? view_named_by(trigger->tgqual) : InvalidOid;
}

List *
part_trigger_arguments(Oid relid)
{
	const Trigger *trigger = part_trigger_of(relid);
	List *arguments = NIL;

	for (int i = 0; trigger != NULL && i < trigger->tgnargs; i++)
		arguments = lappend(arguments, trigger->tgargs[i]);
	return arguments;
}

/* Returns its position, or -1 if it is no part. */
static int
add_part(List **parts, Oid view, Oid whole, List *above)
{
	ChainPart *part = palloc0(sizeof(ChainPart));
	ListCell *cell;

	check_stack_depth();
	foreach(cell, *parts)
		if (((ChainPart *) lfirst(cell))->view == view)
			return foreach_current_index(cell);
	part->view = view;
	part->is_base = read_parts(view, &part->base);
	if (list_member_oid(above, view) ||
		!(part->is_base || read_stage_call(view, &part->stage)) ||
		(view != whole && whole_of(bucket_table_of(view)) != whole))
		return -1;
	foreach(cell, part->stage.inputs)
		part->inputs =
			lappend_int(part->inputs, add_part(parts, lfirst_oid(cell), whole,
											   lcons_oid(view, list_copy(above))));
	*parts = lappend(*parts, part);
	return list_length(*parts) - 1;
}

/* ChainParts, as far as they can be found.  A stage of another count can be given too. */
List *
parts_of(Oid view)
{
	Oid whole = whole_of(bucket_table_of(view));
	List *parts = NIL;

	(void) add_part(&parts, view, OidIsValid(whole) ? whole : view, NIL);
	return parts;
}

/* Their views */
List *
bases_of(Oid view)
{
	List *bases = NIL;
	ListCell *cell;

	foreach(cell, parts_of(view))
		if (((ChainPart *) lfirst(cell))->is_base)
			bases = lappend_oid(bases, ((ChainPart *) lfirst(cell))->view);
	return bases;
}

static void
report_lost_part(const CounterTable *count)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("tracked count \"%s\" has lost the link to one of its parts",
			   get_rel_name(count->view)),
		errhint("If a restore is running, wait for it to finish. Otherwise remove the "
				"count with sc_untrack(), and track the query again."));
}

static Oid
whole_count(const CounterTable *count)
{
	return OidIsValid(count->whole) ? count->whole : count->view;
}

static void
release_plans(void *chain)
{
	ListCell *cell;

	foreach(cell, ((Chain *) chain)->parts)
		if (((ChainPart *) lfirst(cell))->plan != NULL)
			SPI_freeplan(((ChainPart *) lfirst(cell))->plan);
}

static void
check_stage(CounterTable *count, const ChainPart *stage)
{
	if (stage->inputs == NIL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is suspended", get_rel_name(count->view)),
				errhint("Run: %s;", call_sql("CALL", "sc_retrack", count->view)));
	table_watch(count, stage->stage.changes);
	if (list_member_int(stage->inputs, -1) ||
		whole_named_on(stage->stage.changes) != whole_count(count) ||
		owner_of(stage->stage.changes) != count->owner)
		report_lost_part(count);
}

/* It lasts as long as the description. */
Chain *
chain_of(CounterTable *count)
{
	MemoryContext context;
	MemoryContext caller;
	const ChainPart *first;
	Chain *chain;
	ListCell *cell;

	if (count->kind_cache != NULL)
		return count->kind_cache;
	context = AllocSetContextCreate(CurrentMemoryContext, "sharded_counter chain",
									ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);
	chain = palloc0(sizeof(Chain));
	if ((chain->parts = parts_of(count->view)) == NIL ||
		((ChainPart *) llast(chain->parts))->is_base)
		report_lost_part(count);
	foreach(cell, chain->parts)
	{
		const ChainPart *part = lfirst(cell);

		table_watch(count, part->view);
		if (!part->is_base)
			check_stage(count, part);
	}
	first = linitial(chain->parts);
	Assert(first->is_base);
	chain->settings = resolve_settings(record_of(first->view, first->base.query));
	MemoryContextSwitchTo(caller);

	chain->release = (MemoryContextCallback){release_plans, chain};
	MemoryContextRegisterResetCallback(context, &chain->release);
	MemoryContextSetParent(context, count->context);
	return count->kind_cache = chain;
}

CounterTable *
open_part(const CounterTable *count, Oid view, LOCKMODE lockmode)
{
	CounterTable *table = counter_try_open(view, lockmode);

	if (table == NULL || table->owner != count->owner || !has_additive_form(table) ||
		(view != count->view && table->whole != whole_count(count)))
		report_lost_part(count);
	return table;
}
