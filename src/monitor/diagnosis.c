/*
 * diagnosis.c
 *		Putting a diagnosis into words.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "monitor/monitor.h"

/* The first problem is the one that is shown, so note them with the worst first. */
void
note_problem(Diagnosis *diagnosis, const char *state, const char *problem,
			 const char *remedy)
{
	if (diagnosis->problem != NULL)
		return;
	diagnosis->problem = problem;
	diagnosis->remedy = remedy;
	if (strcmp(diagnosis->state, STATE_READY) == 0)
		diagnosis->state = state;
}

/* A call of one of our functions on a counter, given as "SELECT" or "CALL" and its name */
char *
call_sql(const char *verb, const char *function, Oid view)
{
	return psprintf("%s %s.%s(%s)", verb, extension_prefix(), function,
					quote_literal_cstr(qualified_name(count_shown_for(view))));
}
