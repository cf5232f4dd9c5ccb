/*
 * guard.c
 *		Noticing a statement on a count's own tables that is not ours.
 *
 * The bucket table and the state table each have a statement trigger.  It fires for our
 * own writes too, which it tells by the role that they run under (support/role.c).
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "replication/logicalworker.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "support/role.h"
#include "support/sql.h"
#include "support/version.h"
#include "track/trust/trust.h"

PG_FUNCTION_INFO_V1(sc_track_guard);

#define GUARD_TRIGGER "sc_guard"
#define GUARD_FUNCTION "_sc_track_guard"

/* The view of a compound count, or of a stage of one, if this is its table */
static Oid
stage_stored_in(Oid relid)
{
	Oid view = linked_view(relid, NULL);

	return OidIsValid(view) && compound_counts->is_one(view) ? view : InvalidOid;
}

static Oid
count_guarded_at(Oid relid)
{
	TrackedParts parts;
	Oid view = count_stored_in(relid, &parts);

	return OidIsValid(view) ? view : stage_stored_in(relid);
}

/* A guard cannot be turned off. */
void
arm_guard(Oid relid)
{
	if (OidIsValid(get_trigger_oid(relid, GUARD_TRIGGER, true)) &&
		OidIsValid(count_guarded_at(relid)))
		fire_trigger_always(relid, GUARD_TRIGGER);
}

/* Unless it has one.  The caller is connected to SPI, and has pinned the session's settings. */
void
guard_part(Oid relid)
{
	if (!catalog_is_current() ||
		OidIsValid(get_trigger_oid(relid, GUARD_TRIGGER, true)))
		return;
	spi_run("CREATE TRIGGER " GUARD_TRIGGER
			" BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s"
			" EXECUTE FUNCTION %s." GUARD_FUNCTION "()",
			qualified_name(relid), extension_prefix());
	fire_trigger_always(relid, GUARD_TRIGGER);
}

static void
refuse_losing_guard(const RangeVar *table)
{
	Oid view = count_guarded_at(RangeVarGetRelid(table, NoLock, true));

	if (OidIsValid(view) && !session_is_restoring())
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot remove trigger \"%s\" because tracked count \"%s\" needs it",
				   GUARD_TRIGGER, get_rel_name(view)));
}

/* A table gets its guard with its link, since a dump may have none.  One that has replaces it. */
void
before_guard_created(CreateTrigStmt *statement)
{
	if (strcmp(statement->trigname, GUARD_TRIGGER) != 0)
		return;
	if (strcmp(strVal(llast(statement->funcname)), GUARD_FUNCTION) == 0)
		statement->replace = true;
	else if (statement->replace)
		refuse_losing_guard(statement->relation);
}

void
before_guard_dropped(const RangeVar *table, const char *trigger)
{
	if (strcmp(trigger, GUARD_TRIGGER) == 0)
		refuse_losing_guard(table);
}

/* A crash would empty the table, and leave the count readable. */
void
refuse_unlogged_part(Oid relid)
{
	Oid view;

	if (get_rel_relkind(relid) == RELKIND_RELATION &&
		get_rel_persistence(relid) == RELPERSISTENCE_UNLOGGED &&
		OidIsValid(view = count_guarded_at(relid)) &&
		!OidIsValid(view_replaced_by(view)))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("table \"%s\" of tracked count \"%s\" cannot be unlogged",
					   get_rel_name(relid), get_rel_name(view)),
				errdetail("A crash would empty it, and the count would be wrong."));
}

/* The buckets of an inserts_only count are its history, which is its owner's to correct. */
static void
follow_outside_write(Oid relid, bool inserting)
{
	TrackedParts parts;
	Oid view = count_stored_in(relid, &parts);

	if (!OidIsValid(view))
	{
		if (OidIsValid(view = stage_stored_in(relid)))
			compound_counts->follow_outside_write(view, relid, inserting);
	}
	else if (IsLogicalWorker())
	{
		/* A subscription fires no statement trigger for a row, so this is its first copy. */
		if (inserting)
			make_way_for_copy(relid);
	}
	else if (relid != parts.state && inserting && session_is_restoring())
		begin_loading_counts(view);
	else if (can_recount(&parts) &&
			 (relid != parts.state || (!inserting && state_lasts(&parts))))
		mark_stale(view);
}

/* BEFORE each statement that writes a bucket table or a state table */
Datum
sc_track_guard(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo) || TRIGGER_FIRED_FOR_ROW(trigger->tg_event))
		refuse_trigger_call(GUARD_FUNCTION);
	if (unlikely(!inside_counter()))
		follow_outside_write(RelationGetRelid(trigger->tg_relation),
							 TRIGGER_FIRED_BY_INSERT(trigger->tg_event));
	return PointerGetDatum(NULL);
}
