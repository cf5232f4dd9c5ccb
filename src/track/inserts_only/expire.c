/*
 * expire.c
 *		DELETE on the view of an inserts_only count.
 *
 * Locking rules: sc_retrack copies the count's history in one snapshot, and would
 * miss a later DELETE.  So it holds ShareLock on the query's view, and we hold a
 * conflicting one.  We do not wait for it, since sc_retrack will wait for us.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "dml/dml.h"
#include "remove/remove.h"
#include "table/privileges.h"
#include "table/storage.h"
#include "track/capture/capture.h"
#include "write/pending.h"

PG_FUNCTION_INFO_V1(sc_track_refuse);

static void
hold_off_retracking(const Tracker *tracker)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, tracker->parts.query);
	if (!lock_until_end(&tag, RowExclusiveLock, false))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("cannot delete from \"%s\" while it is being retracked",
					   get_rel_name(tracker->table->view)),
				errhint("Retry when sc_retrack has finished."));
}

/* From a row of the view */
static NullableDatum *
key_of_group(const Tracker *tracker, TupleTableSlot *row)
{
	const CounterTable *table = tracker->table;
	NullableDatum *key = row_alloc(table);

	key[0] = (NullableDatum){BoolGetDatum(true)};
	for (int i = 0; i < list_length(tracker->query.keys); i++)
	{
		if (table->columns[i].view_attnum == InvalidAttrNumber)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg(
					"cannot delete from \"%s\", which does not show all that it groups by",
					get_rel_name(table->view)),
				errhint(
					"Add the GROUP BY expressions to its select list with sc_retrack()."));
		key[i].value = slot_getattr(row, table->columns[i].view_attnum, &key[i].isnull);
	}
	return key;
}

/* Removes a group as the DELETE read it.  False if it is already gone. */
static bool
expire_group(Oid view, TupleTableSlot *row, KeyFilter *filter)
{
	Tracker *tracker;
	CounterTable *table;
	NullableDatum *key;
	NullableDatum *delta;
	Fold scanned;

	check_can_write("DELETE");
	tracker = tracker_open(view, RowExclusiveLock);
	table = tracker->table;
	hold_off_retracking(tracker);
	key = key_of_group(tracker, row);
	if (!policies_pass(filter, table, CMD_DELETE, key))
		return false;

	/* The view shows what it works out from the stored values, so those are read again. */
	fold_init(&scanned, table);
	table->storage->read_key(table, key, &scanned);
	if ((delta = pending_find(table, key, NULL)) != NULL &&
		pending_age(table, key, row->tts_mcxt) != DELTA_LATER)
		fold_add(&scanned, delta);
	return scanned.nrows > 0 &&
		   delete_scanned_key(table, fold_result(&scanned), row->tts_mcxt);
}

/* The policies' filter, kept for the length of the statement */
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
