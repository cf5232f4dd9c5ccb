/*
 * take.c
 *		Deciding whether an amount fits, and if not, when it will.
 *
 * Only an amount that fits is written, so a refusal needs no transaction ID.
 */
#include "postgres.h"

#include "quota/reservations.h"
#include "write/changes.h"

/* A refusal must be cheap, and a later time to retry at is still a true one. */
#define MOST_EXPIRIES_CONSIDERED 100

typedef struct Take
{
	const Request *request;
	QuotaSurvey survey;
	Reservations reservations; /* its heap is NULL until it is needed */
	int64 load[LIVE_AGES];	   /* all that counts against the limit */
	int64 expiring[LIVE_AGES]; /* the part of that which reservations hold */
} Take;

/* Starts a scan of those that the quota's rows include. */
static void
seek_unreleased(Take *take, TimestampTz after, TimestampTz until)
{
	if (take->reservations.heap == NULL)
		reservations_open(&take->reservations, take->survey.quota->table,
						  AccessShareLock);
	seek_expiring(&take->reservations, take->survey.snapshot, take->survey.quota->key,
				  false, after, until);
}

static void
measure_load(Take *take)
{
	const QuotaSurvey *survey = &take->survey;
	const Usage *firm = &survey->firm;
	int64 expired[LIVE_AGES] = {0};

	if (firm->reserved[AGE_CURRENT] > 0 ||
		(take->request->sliding && firm->reserved[AGE_PREVIOUS] > 0))
	{
		seek_unreleased(take, DT_NOBEGIN, survey->now);
		sum_reservations(&take->reservations, survey->period, expired);
	}

	/* Nothing is negative unless rows were removed by hand. */
	for (Age age = 0; age < LIVE_AGES; age++)
	{
		take->expiring[age] = Max(Max(firm->reserved[age], 0) - expired[age], 0);
		take->load[age] =
			saturating_add(saturating_add(Max(firm->used[age], 0), survey->open[age]),
						   take->expiring[age]);
	}
	if (!take->request->sliding)
		take->load[AGE_PREVIOUS] = take->expiring[AGE_PREVIOUS] = 0;
}

/* When the amount would fit beside this load, if nothing else changed */
static TimestampTz
time_of_room(Take *take, const int64 *load)
{
	QuotaSurvey *survey = &take->survey;
	int64 room = take->request->limit - take->request->amount;

	if (load[AGE_CURRENT] <= room)
		return time_when_gone(&survey->schedule, survey->period,
							  load[AGE_PREVIOUS] - (room - load[AGE_CURRENT]));
	if (!take->request->sliding)
		return survey->period.end;
	return time_when_gone(&survey->schedule,
						  period_at(&survey->quota->calendar, survey->period.end),
						  load[AGE_CURRENT] - room);
}

/* The same, but sooner if reservations that expire meanwhile would leave room */
static TimestampTz
time_to_retry(Take *take)
{
	const Reservation *found = &take->reservations.found;
	TimestampTz soonest = time_of_room(take, take->load);
	int64 load[LIVE_AGES];

	for (Age age = 0; age < LIVE_AGES; age++)
		load[age] = take->load[age] - take->expiring[age];
	if (time_of_room(take, load) >= soonest)
		return soonest;

	memcpy(load, take->load, sizeof(load));
	seek_unreleased(take, take->survey.now, soonest);
	for (int i = 0;
		 i < MOST_EXPIRIES_CONSIDERED && next_reservation(&take->reservations) &&
		 found->expires_at < soonest;
		 i++)
	{
		Age age = age_in(take->survey.period, found->resets_at);
		TimestampTz time;

		if (age == AGE_LAPSED)
			continue;
		load[age] = Max(load[age] - found->amount, 0);
		time = time_of_room(take, load);
		soonest = Min(soonest, Max(time, found->expires_at));
	}
	return soonest;
}

static void
admit(const Take *take)
{
	const QuotaSurvey *survey = &take->survey;
	Usage change = {.resets_at = survey->period.end};

	if (take->request->lifetime != NULL)
		change.reserved[AGE_CURRENT] = take->request->amount;
	else
		change.used[AGE_CURRENT] = take->request->amount;
	check_room_in_bigint(survey, AGE_CURRENT, take->request->amount);
	charge_surveyed(survey, BAND_ADMISSIONS, &change);
}

static NullableDatum
record_reservation(Take *take)
{
	const QuotaSurvey *survey = &take->survey;
	Reservation reservation = {.resets_at = survey->period.end,
							   .expires_at =
								   time_after(survey->now, *take->request->lifetime),
							   .amount = take->request->amount};

	memcpy(reservation.key, survey->quota->key, sizeof(reservation.key));
	note_lapse(reservation.expires_at);
	return (NullableDatum){insert_reservation(&take->reservations, &reservation)};
}

/* Begins a survey, and returns what the limit leaves.  That is negative after an overrun. */
static int64
survey_room(Take *take, const Quota *quota, bool lock)
{
	QuotaSurvey *survey = &take->survey;
	int64 room;
	int64 gone;

	survey_begin(survey, quota,
				 (lock ? SURVEY_LOCKED : 0) |
					 (take->request->sliding ? SURVEY_SLICES : 0));
	measure_load(take);
	room = take->request->limit - take->load[AGE_CURRENT];
	gone = amount_gone(&survey->schedule, survey->period, survey->now);
	return room < 0 ? room : room - Max(take->load[AGE_PREVIOUS] - gone, 0);
}

/*
 * The same, but spares a flood of refusals the lock.  If the firm amounts alone leave
 * too little, then a refusal was right at the moment of the snapshot.
 */
static int64
find_room(Take *take, const Quota *quota)
{
	static uint32 refused_lately[256]; /* hashes; only a guess */
	uint32 *refused = &refused_lately[quota->hash % lengthof(refused_lately)];
	int64 room;

	if (*refused == quota->hash)
	{
		room = survey_room(take, quota, false);
		if (room < take->request->amount && take->survey.open[AGE_CURRENT] == 0 &&
			take->survey.open[AGE_PREVIOUS] == 0)
			return room;
		survey_end(&take->survey);
	}
	room = survey_room(take, quota, true);
	*refused = room < take->request->amount ? quota->hash : 0;
	return room;
}

/* The caller has checked privileges and the arguments. */
Answer
quota_take(const Quota *quota, const Request *request)
{
	Take take = {.request = request};
	Answer answer = {.reservation.isnull = true};
	Verdict *verdict = &answer.verdict;
	int64 room;

	if (request->lifetime != NULL && request->amount > 0)
		reservations_open(&take.reservations, quota->table, RowExclusiveLock);
	room = find_room(&take, quota);
	verdict->allowed = room >= request->amount;
	verdict->remaining = verdict->allowed ? room - request->amount : Max(room, 0);
	answer.resets_at = take.survey.period.end;
	if (!verdict->allowed)
		verdict->wait_usecs = request->amount > request->limit
								  ? WAIT_FOREVER
								  : time_to_retry(&take) - take.survey.now;
	else if (request->amount > 0)
		admit(&take);
	survey_end(&take.survey);

	note_lapse(lapse_of(&quota->calendar, answer.resets_at));
	if (verdict->allowed && request->lifetime != NULL && request->amount > 0)
		answer.reservation = record_reservation(&take);
	if (take.reservations.heap != NULL)
		reservations_close(&take.reservations);
	return answer;
}
