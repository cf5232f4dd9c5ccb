/*
 * settle.c
 *		Correcting what a quota was charged: settling a reservation, or refunding a take.
 *
 * Locking rules: we lock the reservation first, waiting for another settlement or a
 * reset, and only then take the quota's brief lock.
 *
 * Snapshot rules: the latest committed reservation decides, at every isolation level.
 */
#include "postgres.h"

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
	return !reservations->found.released && version_is_own(reservations->slot);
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
		charge_surveyed(
			survey, own || amount > held ? BAND_ADMISSIONS : BAND_CORRECTIONS, &both);
	}
	else
	{
		check_room_in_bigint(survey, age, amount);
		charge_surveyed(survey, BAND_ADMISSIONS, &use);
		charge_surveyed(survey, BAND_CORRECTIONS, &release);
	}
	sweep_if_unused(survey, &both);
}

/* The caller has checked privileges, and that the amount is not negative. */
bool
quota_settle(CounterTable *table, Datum id, int64 amount)
{
	Reservations reservations;
	bool found;

	reservations_open(&reservations, table, RowExclusiveLock);
	if ((found = find_and_lock(&reservations, id)))
	{
		NullableDatum key[QUOTA_KEY_COLUMNS];
		QuotaSurvey survey;
		Quota quota;

		row_copy(table, key, reservations.found.key, table->nkeys);
		quota = quota_of(table, key);
		survey_begin(&survey, &quota, SURVEY_LOCKED);
		charge_settlement(&survey, &reservations, amount);
		survey_end(&survey);
		note_lapse(lapse_of(&quota.calendar, reservations.found.resets_at));
		delete_reservations(&reservations, add_found_tid(&reservations, NIL));
	}
	reservations_close(&reservations);
	return found;
}

/*
 * Returns what it gave back: nothing once the time is past resets_at.
 *
 * Others cannot give back what we may be giving back.  If we have taken, we refund in
 * that same row, so that they count only what goes beyond our own takes.
 */
int64
quota_refund(const Quota *quota, int64 amount, TimestampTz resets_at)
{
	QuotaSurvey survey;

	survey_begin(&survey, quota, SURVEY_LOCKED | SURVEY_SLICES);
	amount = resets_at > Max(survey.now, survey.period.start)
				 ? Min(amount, Max(survey.refundable[AGE_CURRENT], 0))
				 : 0;
	if (amount > 0)
	{
		Usage change = {survey.period.end, .used = {-amount}};
		bool has_taken = survey.vacancies[BAND_ADMISSIONS].own != NO_BUCKET;

		charge_surveyed(&survey, has_taken ? BAND_ADMISSIONS : BAND_CORRECTIONS,
						&change);

		/* The worker removes the rows if they now add up to nothing. */
		note_lapse(amount >= survey.refundable[AGE_CURRENT]
					   ? survey.now
					   : lapse_of(&quota->calendar, survey.period.end));
	}
	survey_end(&survey);
	return amount;
}
