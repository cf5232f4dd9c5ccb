/*
 * stats.c
 *		A libFuzzer target for the text and binary readers of sc_stats.
 *
 * The readers need a backend, so libFuzzer is started from an SQL function.
 * Each input goes to both.  They may refuse it as bad data, but whatever they
 * accept must survive both kinds of dump, and merge into something that does.
 */
#include "postgres.h"

#include "fmgr.h"
#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(fuzz);

extern Datum sc_stats_in(PG_FUNCTION_ARGS);
extern Datum sc_stats_out(PG_FUNCTION_ARGS);
extern Datum sc_stats_recv(PG_FUNCTION_ARGS);
extern Datum sc_stats_send(PG_FUNCTION_ARGS);
extern Datum sc_stats_merge(PG_FUNCTION_ARGS);
extern int LLVMFuzzerRunDriver(int *argc, char ***argv,
							   int (*test)(const uint8 *data, size_t size));

static void
fail(const char *problem)
{
	write_stderr("%s\n", problem);
	abort();
}

static Datum
receive(char *bytes, int length)
{
	StringInfoData message = {.data = bytes, .len = length, .maxlen = length + 1};

	return DirectFunctionCall1(sc_stats_recv, PointerGetDatum(&message));
}

static void
check_round_trips(Datum value)
{
	Datum text = DirectFunctionCall1(sc_stats_out, value);
	bytea *binary = DatumGetByteaP(DirectFunctionCall1(sc_stats_send, value));

	if (!datumIsEqual(value, DirectFunctionCall1(sc_stats_in, text), false, -1))
		fail("the text form reads back differently");
	if (!datumIsEqual(value, receive(VARDATA(binary), VARSIZE(binary) - VARHDRSZ),
					  false, -1))
		fail("the binary form reads back differently");
}

static void
try_reader(bool binary, char *input, int length)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool may_refuse = true;

	PG_TRY();
	{
		Datum value = binary ? receive(input, length)
							 : DirectFunctionCall1(sc_stats_in, CStringGetDatum(input));

		may_refuse = false;
		check_round_trips(value);
		may_refuse = true; /* the sums can overflow */
		value = DirectFunctionCall2(sc_stats_merge, value, value);
		may_refuse = false;
		check_round_trips(value);
	}
	PG_CATCH();
	{
		ErrorData *error;

		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		if (!may_refuse ||
			(ERRCODE_TO_CATEGORY(error->sqlerrcode) != ERRCODE_DATA_EXCEPTION &&
			 error->sqlerrcode != ERRCODE_PROTOCOL_VIOLATION))
			fail(error->message);
	}
	PG_END_TRY();
}

static int
test_input(const uint8 *data, size_t size)
{
	/* Not palloc, past whose end AddressSanitizer would let a reader run. */
	char *input = calloc(size + 1, 1);

	memcpy(input, data, size);
	try_reader(false, input, (int) size);
	try_reader(true, input, (int) size);
	free(input);
	MemoryContextReset(CurrentMemoryContext);
	return 0;
}

/* fuzz(option cstring, corpus cstring) never returns. */
Datum
fuzz(PG_FUNCTION_ARGS)
{
	char *arguments[] = {"fuzz", "-timeout=60", PG_GETARG_CSTRING(0),
						 PG_GETARG_CSTRING(1), NULL};
	char **argv = arguments;
	int argc = lengthof(arguments) - 1;

	ExitOnAnyError = false;

	/* These would keep libFuzzer from installing its own. */
	pqsignal(SIGALRM, SIG_DFL);
	pqsignal(SIGINT, SIG_DFL);
	pqsignal(SIGTERM, SIG_DFL);

	MemoryContextSwitchTo(
		AllocSetContextCreate(TopMemoryContext, "fuzz", ALLOCSET_DEFAULT_SIZES));
	exit(LLVMFuzzerRunDriver(&argc, &argv, test_input));
}
