/*
 * settle.c
 *		Replacing a reservation by what was really used.
 *
 * Locking rules: we lock the reservation first, waiting for another settlement or a
 * reset, and only then take the quota's brief lock.
 *
 * Snapshot rules: the latest committed reservation decides, at every isolation level.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/reservations.h"
#include "write/changes.h"

/* False if there is none to settle */
static bool
find_and_lock(Reservations *reservations, Datum id)
{
	const Reservation *found = &reservations->found;
	Snapshot latest;
	bool locked = false;

	CommandCounterIncrement();
	latest = RegisterSnapshot(GetLatestSnapshot());
	seek_id(reservations, latest, id);
	if (next_reservation(reservations) &&
		GetCurrentTimestamp() < found->expires_at + GRACE_USECS)
	{
		if (found->node != own_node())
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot settle a reservation of another node"),
					errhint("Settle it on node %d, which made it.", found->node));
		locked = lock_reservation(reservations, true);
	}
	UnregisterSnapshot(latest);
	return locked;
}

/* Did this transaction make the reservation that it has locked? */
static bool
is_own(Reservations *reservations)
{
	HeapTuple tuple = ExecFetchSlotHeapTuple(reservations->slot, false, NULL);

	return !reservations->found.released &&
		   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
}

static void
charge_band(const QuotaSurvey *survey, Band band, const Usage *change)
{
	if (!usage_is_zero(change))
		charge_quota(survey->quota, band, vacant_bucket(survey, band), change);
}

/*
 * Until we commit, others are to count the greater of the two amounts, which takes
 * a single change.  But a reservation that has expired counts for nothing.
 */
static void
charge_settlement(const QuotaSurvey *survey, Reservations *reservations, int64 amount)
{
	const Reservation *found = &reservations->found;
	Age age = age_in(survey->period, found->resets_at);
	int64 held = found->released ? 0 : found->amount;
	Usage use = {found->resets_at, .used = {amount}};
	Usage release = {found->resets_at, .reserved = {-held}};
	Usage both = {found->resets_at, .used = {amount}, .reserved = {-held}};
	bool own = is_own(reservations);

	if (age == AGE_LAPSED)
		return;
	if (own || (held > 0 && survey->now < found->expires_at))
	{
		/*
		 * Others cannot see our own one expire, so it can go from the row that it is in.
		 * An overrun goes there too, or what we give back elsewhere could hide it.
		 */
		check_room_in_bigint(survey, age, amount - held);
		charge_band(survey, own || amount > held ? BAND_ADMISSIONS : BAND_CORRECTIONS,
					&both);
		return;
	}
	check_room_in_bigint(survey, age, amount);
	charge_band(survey, BAND_ADMISSIONS, &use);
	charge_band(survey, BAND_CORRECTIONS, &release);
}

/* The caller has checked privileges, and that the amount is not negative. */
bool
quota_settle(CounterTable *table, Datum id, int64 amount)
{
	Reservations reservations;
	bool found;

	reservations_open(&reservations, RowExclusiveLock);
	if ((found = find_and_lock(&reservations, id)))
	{
		NullableDatum key[QUOTA_KEY_COLUMNS];
		QuotaSurvey survey;
		Quota quota;

		row_copy(table, key, reservations.found.key, QUOTA_KEY_COLUMNS);
		quota = quota_of(table, key);
		survey_begin(&survey, &quota, true);
		charge_settlement(&survey, &reservations, amount);
		survey_end(&survey);
		note_lapse(lapse_of(&quota.calendar, reservations.found.resets_at));
		delete_reservations(&reservations, add_found_tid(&reservations, NIL));
	}
	reservations_close(&reservations);
	return found;
}
