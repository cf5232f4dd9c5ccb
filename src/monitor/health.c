/*
 * health.c
 *		What is wrong with a counter, and the statement that cures it.
 *
 * A diagnosis names no key and no count, since pg_monitor may see it.
 *
 * Locking rules: each counter is looked at in a subtransaction that is rolled back,
 * so a look at thousands holds the locks of one at a time.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_authid.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "monitor/monitor.h"
#include "support/pinning.h"
#include "support/subtransaction.h"
#include "table/kind.h"

PG_FUNCTION_INFO_V1(sc_diagnose);

/* A scrape must not queue behind a migration. */
#define PATIENCE "20ms"

typedef struct Examination
{
	Oid view;
	bool for_health; /* or only for the state */
	MemoryContext context;
	Diagnosis diagnosis;
} Examination;

/* Fills in the diagnosis, or raises the error that keeps the counter from being used. */
static void
examine(void *arg)
{
	Examination *of = arg;
	Diagnosis *diagnosis = &of->diagnosis;
	CounterTable *root;
	List *leaves = NIL;
	ListCell *cell;

	/* Leaving the subtransaction undoes these.  The first is for statement_in. */
	error_context_stack = NULL;
	(void) pin_session_settings();
	if (of->for_health)
		pin_setting("lock_timeout", PATIENCE);

	MemoryContextSwitchTo(of->context);
	if ((root = counter_try_open(of->view, AccessShareLock)) == NULL)
	{
		if (get_rel_name(of->view) == NULL)
			diagnosis->state = NULL;
		else
			note_problem(diagnosis, STATE_BROKEN,
						 "its view and its bucket table are no longer linked", NULL);
		return;
	}
	table_prepare_for_writes(root);
	foreach(cell, leaf_tables(root->relid, AccessShareLock))
	{
		leaves = lappend(leaves, table_get(lfirst_oid(cell)));
		table_prepare_for_writes(llast(leaves));
	}
	if (root->kind->diagnose != NULL)
		root->kind->diagnose(root, diagnosis);
	diagnose_alterations(root, diagnosis);
	if (of->for_health && diagnosis->problem == NULL)
		diagnose_upkeep(root, leaves, diagnosis);
}

/*
 * The statement that a hint of ours gives, up to its semicolon.  An owner must not get to
 * choose it: an error from a function has a context, and names can be anywhere but first.
 */
static char *
statement_in(const ErrorData *failure)
{
	static const char *const leads[] = {"Run: ", "To do without it, run: "};
	const char *hint = failure->context == NULL ? failure->hint : NULL;

	for (size_t i = 0; hint != NULL && i < lengthof(leads); i++)
		if (strncmp(hint, leads[i], strlen(leads[i])) == 0)
			return pnstrdup(hint + strlen(leads[i]),
							strlen(hint) - strlen(leads[i]) - 1);
	return NULL;
}

/* The state is NULL for what is no view, or has just been dropped. */
Diagnosis
diagnose(Oid view, bool for_health)
{
	Examination of = {view, for_health, CurrentMemoryContext, {STATE_READY}};
	ErrorData *failure;

	if (get_rel_relkind(view) != RELKIND_VIEW)
		return (Diagnosis){0};
	if ((failure = try_in_subtransaction(examine, &of, false)) == NULL)
		return of.diagnosis;
	if (for_health && failure->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE)
		return (Diagnosis){STATE_LOCKED};
	if (!error_is_lasting(failure))
		ReThrowError(failure);
	return (Diagnosis){STATE_BROKEN, of.diagnosis.source, failure->message,
					   statement_in(failure)};
}

/* Its rows in sc_health and sc_status */
bool
may_see_health(Oid view)
{
	bool dropped = false;

	return has_privs_of_role(GetUserId(), ROLE_PG_MONITOR) ||
		   pg_class_aclcheck_ext(view, GetUserId(), ACL_SELECT, &dropped) ==
			   ACLCHECK_OK;
}

/* _sc_diagnose(counters regclass) returns (state, source, problem, remedy), or no row */
Datum
sc_diagnose(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	Oid view = PG_GETARG_OID(0);
	Diagnosis found = {0};

	InitMaterializedSRF(fcinfo, 0);
	if (may_see_health(view) && count_shown_for(view) == view)
		found = diagnose(view, true);
	if (found.state != NULL)
	{
		const char *fields[] = {
			found.state, OidIsValid(found.source) ? psprintf("%u", found.source) : NULL,
			found.problem, found.remedy};

		tuplestore_puttuple(
			result->setResult,
			BuildTupleFromCStrings(TupleDescGetAttInMetadata(result->setDesc),
								   (char **) fields));
	}
	return (Datum) 0;
}
