/*
 * switch.c
 *		Giving a count the parts of its replacement.
 *
 * The replacement is a whole count of its own, whose view is named after the OID of
 * the one that it replaces.  The switch drops that view and the old parts.
 *
 * Locking rules: the switch needs the sources and the views to itself.  Users lock
 * those in either order, and queue behind us.  So we wait only a moment for each, and
 * start over if that is not enough.  Under steady load only the users' own order can
 * succeed, because they wait for our first lock while holding our second.  So the tries
 * alternate between the two orders.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "track/life/life.h"
#include "write/write.h"

#define FIRST_PATIENCE_MS 20
#define TRIES_WHEN_IMPATIENT 4

/* What is built on a view, or on a part, and is not the count's own */
#define DEPENDENTS_SQL \
	"SELECT string_agg(DISTINCT coalesce(" \
	"  (SELECT pg_describe_object('pg_class'::regclass, ev_class, 0) FROM pg_rewrite r" \
	"   WHERE (r.tableoid, r.oid) = (classid, objid) AND rulename = '_RETURN')," \
	"  pg_describe_object(classid, objid, 0)), ', ') FROM pg_depend" \
	" WHERE (refclassid, refobjid) IN (('pg_class'::regclass, '%1$u'::oid)," \
	"  ('pg_type'::regclass, '%3$u'::oid))" \
	" AND (deptype = 'n' OR deptype = 'a' AND classid NOT IN" \
	"  ('pg_class'::regclass, 'pg_constraint'::regclass, 'pg_attrdef'::regclass))" \
	" AND NOT EXISTS (SELECT FROM pg_rewrite r WHERE (r.tableoid, r.oid) = (classid, objid)" \
	"  AND ev_class IN ('%1$u', '%2$u') AND rulename = '_RETURN')" \
	" AND NOT EXISTS (SELECT FROM pg_policy p WHERE (p.tableoid, p.oid) = (classid, objid)" \
	"  AND polrelid = '%1$u')" \
	" AND NOT EXISTS (SELECT FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid" \
	"  WHERE (t.tableoid, t.oid) = (classid, objid) AND pronamespace = '%4$u'" \
	"  AND proname ~ '^_sc_')"

/* Those who hold one of these relations, and wait for us, directly or not */
#define STUCK_HOLDERS_SQL \
	"WITH RECURSIVE waits (holder, pid) AS (" \
	"  SELECT pid, unnest(pg_blocking_pids(pid)) FROM (SELECT DISTINCT pid FROM pg_locks" \
	"   WHERE granted AND database = '%u' AND relation = ANY ('{%s}')) holders" \
	"  UNION SELECT holder, unnest(pg_blocking_pids(pid)) FROM waits)" \
	" SELECT holder FROM waits WHERE pid = pg_backend_pid()"

/* The view's owner can make it name any relation, so each must name the view in turn. */
Count
count_of(Oid view)
{
	Count count = {view, bucket_table_of(view),
				   .is_compound = compound_counts->is_one(view)};
	List *relations = count.is_compound ? compound_counts->relations(view) : NIL;

	if (list_length(relations) >= 3)
	{
		count.parts.query = lthird_oid(relations);
		count.hidden = list_copy_tail(relations, 3);
	}
	if (linked_view(count.buckets, NULL) != view ||
		(count.is_compound
			 ? compound_counts->record(view) == NIL || list_length(relations) < 3
			 : !read_parts(view, &count.parts) ||
				   !is_state_of(view, count.parts.state) ||
				   find_count_trigger(view, count.parts.query, LINKS_QUERY) == NULL))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" has lost the link to one of its parts",
					   get_rel_name(view)),
				errhint("Remove it with sc_untrack(), and track the query again."));
	return count;
}

static List *
own_relations(const Count *count)
{
	return list_delete_oid(list_make4_oid(count->view, count->buckets,
										  count->parts.state, count->parts.query),
						   InvalidOid);
}

/* The tables that have triggers of the count or of its replacement, and their own relations */
static List *
relations_to_lock(Oid view, bool tables_first)
{
	List *tables = NIL;
	List *own = NIL;
	ListCell *each;
	ListCell *cell;

	foreach(each,
			list_delete_oid(list_make2_oid(view, replacement_of(view)), InvalidOid))
	{
		Count count = count_of(lfirst_oid(each));

		own = list_concat(list_concat(own, own_relations(&count)), count.hidden);
		if (count.is_compound)
			tables = list_concat(tables, compound_counts->sources(count.view));
		foreach(cell, triggers_of_count(count.view, NULL))
			if (((CountTrigger *) lfirst(cell))->job != LINKS_QUERY)
				tables = lappend_oid(tables, ((CountTrigger *) lfirst(cell))->relid);
	}
	tables = distinct_oids(tables);
	return tables_first ? list_concat(tables, own) : list_concat(own, tables);
}

static void
lock_all(Oid view, LOCKMODE lockmode, bool tables_first)
{
	ListCell *cell;

	foreach(cell, relations_to_lock(view, tables_first))
		lock_relation_until_end(lfirst_oid(cell), lockmode);
}

static void
lock_tables_first(Oid view)
{
	lock_all(view, AccessExclusiveLock, true);
}

static void
lock_views_first(Oid view)
{
	lock_all(view, AccessExclusiveLock, false);
}

/* NULL on success.  On failure no lock is kept. */
static ErrorData *
try_to_lock(void (*lock)(Oid view), Oid view, int milliseconds)
{
	int guc_level = NewGUCNestLevel();
	ErrorData *failure;

	pin_setting("lock_timeout", psprintf("%d", milliseconds));
	failure = try_on_relation(lock, view);
	AtEOXact_GUC(false, guc_level);
	return failure;
}

/* Our waits are too short for PostgreSQL to look for a deadlock, so we do, between them. */
static void
check_for_deadlock(Oid view)
{
	int guc_level = pin_session_settings();
	StringInfoData relids;
	ListCell *cell;

	initStringInfo(&relids);
	foreach(cell, relations_to_lock(view, true))
		appendStringInfo(&relids, "%s%u", relids.len > 0 ? "," : "", lfirst_oid(cell));
	spi_read_latest(psprintf(STUCK_HOLDERS_SQL, MyDatabaseId, relids.data));
	if (SPI_processed > 0)
		ereport(
			ERROR, errcode(ERRCODE_T_R_DEADLOCK_DETECTED), errmsg("deadlock detected"),
			errdetail(
				"Process %s uses tracked count \"%s\" or its table, and waits for this process.",
				spi_text(0, 1), get_rel_name(view)));
	AtEOXact_GUC(false, guc_level);
}

/* Locks a count and its replacement.  If patient, it tries until lock_timeout or a deadlock. */
void
lock_for_switch(Oid view, bool patient)
{
	int patience = FIRST_PATIENCE_MS;
	int64 waited = 0;

	/* This holds up no reader or writer, and autovacuum gives way to it. */
	if (patient)
		lock_all(view, ShareUpdateExclusiveLock, true);
	for (int tries = 1;; tries++)
	{
		ErrorData *failure = try_to_lock(
			tries % 2 == 1 ? lock_tables_first : lock_views_first, view, patience);

		if (failure == NULL)
			return;
		waited += 3 * (int64) patience;
		if ((failure->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE &&
			 failure->sqlerrcode != ERRCODE_T_R_DEADLOCK_DETECTED) ||
			(LockTimeout > 0 && waited >= LockTimeout) ||
			(!patient && tries == TRIES_WHEN_IMPATIENT))
			ReThrowError(failure);
		FreeErrorData(failure);
		pg_usleep(2000L * patience);
		CHECK_FOR_INTERRUPTS();
		if (waited >= DeadlockTimeout)
			check_for_deadlock(view);

		/* Transactions that overlap end only while new ones are held.  None may detect a deadlock. */
		patience = Max(Min(patience + patience / 4, DeadlockTimeout / 2), 1);
	}
}

/* NULL if there are none */
static char *
dependents_on(Oid relid, Oid view)
{
	spi_read_latest(psprintf(DEPENDENTS_SQL, relid, view, get_rel_type_id(relid),
							 extension_schema()));
	return spi_text(0, 1);
}

/* The first column that CREATE OR REPLACE VIEW could not keep, or NULL */
static char *
column_in_the_way(Oid view, Oid replacement)
{
	spi_read_latest(psprintf(
		"SELECT attname FROM (SELECT attnum, attname, atttypid, atttypmod, attcollation"
		" FROM pg_attribute WHERE attrelid = '%u' EXCEPT"
		" SELECT attnum, attname, atttypid, atttypmod, attcollation"
		" FROM pg_attribute WHERE attrelid = '%u') changed ORDER BY attnum",
		view, replacement));
	return SPI_processed > 0 ? spi_text(0, 1) : NULL;
}

/* Raises an error for anything that the switch would have to drop. */
void
check_switchable(Oid view, Oid replacement)
{
	Count old = count_of(view);
	char *column = column_in_the_way(view, replacement);
	char *dependents;
	ListCell *cell;

	if (column != NULL && (dependents = dependents_on(view, view)) != NULL)
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg(
				"cannot drop or change column \"%s\" of \"%s\" because other objects "
				"depend on the view",
				column, get_rel_name(view)),
			errdetail("They are: %s.", dependents),
			errhint("Keep each column's name, type and place, and add new ones at the "
					"end. Or drop those objects first."));
	for_each_from(cell, own_relations(&old), 1)
		if ((dependents = dependents_on(lfirst_oid(cell), view)) != NULL)
			ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
					errmsg("cannot replace \"%s\" because other objects depend on it",
						   get_rel_name(lfirst_oid(cell))),
					errdetail("They are: %s.", dependents),
					errhint("Drop those first, and create them again afterwards."));
}

/* Returns what it takes to link a compound count's parts again. */
static List *
unlink_parts(const Count *count)
{
	if (count->is_compound)
		return compound_counts->unlink(count->view);
	drop_triggers_of(count->view);
	drop_trigger(get_trigger_oid(count->buckets, LINK_TRIGGER, false));
	drop_trigger(get_trigger_oid(count->parts.state, LINK_TRIGGER, false));
	return NIL;
}

void
rename_relation(Oid relid, const char *name)
{
	RenameRelationInternal(relid, name, true, get_rel_relkind(relid) == RELKIND_INDEX);
	CommandCounterIncrement();
}

/* The new relation takes the old one's name. */
static void
take_place_of(Oid old, Oid new)
{
	char *name = get_rel_name(old);

	drop_relation(old, DROP_RESTRICT);
	CommandCounterIncrement();
	rename_relation(new, name);
}

/* Returns the view that remains: the old one, unless its columns have to change. */
static Oid
switch_view(Oid view, Oid replacement, const char *select)
{
	char *options;

	if (column_in_the_way(view, replacement) == NULL)
	{
		drop_relation(replacement, DROP_RESTRICT);
		CommandCounterIncrement();
		replace_view(view, select);
		return view;
	}
	options = options_clause(view, "WITH");
	spi_run("CREATE OR REPLACE VIEW %s %s AS %s", qualified_name(replacement), options,
			select);
	transfer_properties(view, replacement);
	take_place_of(view, replacement);
	return replacement;
}

/* The key's index, then those on totals in the order of their making, and the unsettled one */
static List *
indexes_of(const CounterTable *table)
{
	List *indexes = lcons_oid(table->index, totals_indexes_of(table));

	return OidIsValid(table->unsettled_index)
			   ? lappend_oid(indexes, table->unsettled_index)
			   : indexes;
}

/* DROP INDEX takes no lock that sc_retrack holds, and the switch pairs them by position. */
static void
check_same_indexes(const CounterTable *old, const CounterTable *new)
{
	if (list_length(totals_indexes_of(old)) != list_length(totals_indexes_of(new)))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the indexes of \"%s\" changed during sc_retrack",
					   get_rel_name(old->view)),
				errhint("Call it again."));
}

/* The two lists of indexes are in the same order. */
static void
switch_buckets(Oid old, List *old_indexes, Oid new, List *new_indexes)
{
	List *names = NIL;
	ListCell *from;
	ListCell *to;

	forboth(from, old_indexes, to, new_indexes)
	{
		names = lappend(names, get_rel_name(lfirst_oid(from)));
		transfer_grants_and_comment(lfirst_oid(from), lfirst_oid(to));
	}
	take_place_of(old, new);
	forboth(from, names, to, new_indexes)
		rename_relation(lfirst_oid(to), lfirst(from));
}

/* Either count may have none. */
static void
switch_state(const Count *old, const Count *new, Oid view)
{
	if (!old->is_compound && !new->is_compound)
	{
		transfer_properties_except_defaults(old->parts.state, new->parts.state);
		take_place_of(old->parts.state, new->parts.state);
	}
	else if (!old->is_compound)
		drop_relation(old->parts.state, DROP_RESTRICT);
	else if (!new->is_compound)
		rename_relation(new->parts.state,
						ChooseRelationName(get_rel_name(view), NULL, "state",
										   get_rel_namespace(new->parts.state), false));
}

/* Gives a count on one table its triggers, given the tables whose rows stay counted. */
static void
resume_counting(Oid view, const Count *old, const Count *new, List *record,
				List *counted)
{
	ListCell *cell;

	link_parts(view, &new->parts, new->buckets, record);
	create_source_triggers(tracker_open(view, AccessExclusiveLock));
	foreach(cell, counted)
		if (!is_within_source(lfirst_oid(cell), new->parts.source))
			kind_of_count(&new->parts)->after_detach(view, lfirst_oid(cell));
	if (new->parts.source != old->parts.source)
		warn_of_row_security(view);
}

/* The caller has locked both counts, and pinned the session's settings. */
void
switch_to_replacement(Oid view)
{
	Count old = count_of(view);
	Count new = count_of(replacement_of(view));
	const char *replacement = get_rel_name(new.view);
	const CounterTable *old_table = counter_open(view, AccessExclusiveLock);
	const CounterTable *new_table = counter_open(new.view, AccessExclusiveLock);
	List *old_indexes = indexes_of(old_table);
	List *new_indexes = indexes_of(new_table);
	List *record = new.is_compound ? compound_counts->record(new.view)
								   : record_of(new.view, new.parts.query);
	const TrackedKind *kind = kind_of_count(&new.parts);
	List *counted = kind->counted_tables != NULL ? kind->counted_tables(view) : NIL;
	bool is_published = get_rel_persistence(new.buckets) == RELPERSISTENCE_UNLOGGED;
	List *unlinked;
	SavedRole saved;

	if (!new.is_compound)
		(void) tracker_open(new.view, AccessExclusiveLock);
	check_switchable(view, new.view);
	check_same_indexes(old_table, new_table);
	write_stale_states();
	flush_table(new.buckets);
	pair_hand_made_indexes(old_table, new_table, &old_indexes, &new_indexes);

	/* Parsing a constant runs the checks of its domains. */
	become_owner_for_ddl(owner_of(view), &saved);
	copy_row_security(old.buckets, new.buckets);
	(void) unlink_parts(&old);
	unlinked = unlink_parts(&new);
	view = switch_view(view, new.view, pg_get_querydef(query_of_view(new.view), false));
	restore_role(&saved);
	if (old.is_compound)
		compound_counts->drop_hidden(old.hidden);

	transfer_properties_except_defaults(old.buckets, new.buckets);
	transfer_properties_except_defaults(old.parts.query, new.parts.query);
	restart_subscriptions_to(old.buckets);
	switch_buckets(old.buckets, old_indexes, new.buckets, new_indexes);
	if (is_published)
	{
		/* A subscriber's worker must lock the buckets before the state, as its readers do. */
		publish_part(new.buckets, true);
		retire_published_state(old.parts.state,
							   can_recount(&new.parts) &&
								   !is_same_query(query_of_view(old.parts.query),
												  query_of_view(new.parts.query)));
	}
	switch_state(&old, &new, view);
	take_place_of(old.parts.query, new.parts.query);
	if (is_published)
		publish_part(new.parts.state, false);

	if (new.is_compound)
		compound_counts->relink(view, unlinked, record, replacement);
	else
		resume_counting(view, &old, &new, record, counted);
}
