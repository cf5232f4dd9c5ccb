/*
 * stats_io.c
 *		The stored, text and binary forms of sc_stats.
 *
 *	stored	StoredStats, then sum, squares, min and max as int-aligned numerics
 *	text	(count,sum,squares,min,max), or on input just one number
 *	binary	version byte, int64 count, then each numeric's binary form after
 *			its int32 length
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "compat.h"
#include "typed/stats.h"

PG_FUNCTION_INFO_V1(sc_stats_in);
PG_FUNCTION_INFO_V1(sc_stats_out);
PG_FUNCTION_INFO_V1(sc_stats_recv);
PG_FUNCTION_INFO_V1(sc_stats_send);

#define WHITESPACE " \t\n\r\f\v"

typedef struct StoredStats
{
	int32 varlena_header;
	int32 version;
	int64 count;
} StoredStats;

Stats
stats_unpack(Datum stored)
{
	StoredStats *header = (StoredStats *) PG_DETOAST_DATUM(stored);
	char *position = (char *) (header + 1);
	Stats stats;

	if (header->version != STATS_VERSION)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("unsupported sc_stats version %d", header->version));
	memcpy(&stats.count, &header->count, sizeof(stats.count));
	for (int i = 0; i < STATS_FIELDS; i++)
	{
		stats.fields[i] = PointerGetDatum(position);
		position += INTALIGN(VARSIZE(position));
	}
	return stats;
}

Datum
stats_pack(const Stats *stats)
{
	Size size = sizeof(StoredStats);
	StoredStats *header;
	char *position;

	for (int i = 0; i < STATS_FIELDS; i++)
		size += INTALIGN(VARSIZE(DatumGetPointer(stats->fields[i])));
	header = palloc0(size);
	SET_VARSIZE(header, size);
	header->version = STATS_VERSION;
	header->count = stats->count;
	position = (char *) (header + 1);
	for (int i = 0; i < STATS_FIELDS; i++)
	{
		Pointer number = DatumGetPointer(stats->fields[i]);

		memcpy(position, number, VARSIZE(number));
		position += INTALIGN(VARSIZE(number));
	}
	return PointerGetDatum(header);
}

bool
is_finite_numeric(Datum number)
{
	return !numeric_is_nan(DatumGetNumeric(number)) &&
		   !numeric_is_inf(DatumGetNumeric(number));
}

static bool
at_most(Datum a, Datum b)
{
	return DatumGetBool(DirectFunctionCall2(numeric_le, a, b));
}

/* What makes it impossible for any numbers to have these statistics, or NULL */
static const char *
find_contradiction(const Stats *stats)
{
	const Datum *fields = stats->fields;
	bool finite =
		is_finite_numeric(fields[STATS_MIN]) && is_finite_numeric(fields[STATS_MAX]);
	Numeric count = int64_to_numeric(stats->count);
	bool overflows = false;
	Numeric least;
	Numeric most = NULL;

	if (stats->count < 1)
		return "The count must be positive.";
	if (!at_most(fields[STATS_MIN], fields[STATS_MAX]))
		return "The minimum must not exceed the maximum.";
	if (!at_most(NumericGetDatum(int64_to_numeric(0)), fields[STATS_SQUARES]))
		return "The sum of squares must not be negative.";
	if (finite != is_finite_numeric(fields[STATS_SUM]) ||
		finite != is_finite_numeric(fields[STATS_SQUARES]))
		return "The sums must be finite exactly if the minimum and maximum are.";
	if (!finite)
		return NULL;
	least =
		numeric_mul_opt_error(count, DatumGetNumeric(fields[STATS_MIN]), &overflows);
	if (!overflows)
		most = numeric_mul_opt_error(count, DatumGetNumeric(fields[STATS_MAX]),
									 &overflows);
	if (overflows)
		return "The minimum or the maximum is too large to have been squared.";
	if (!at_most(NumericGetDatum(least), fields[STATS_SUM]) ||
		!at_most(fields[STATS_SUM], NumericGetDatum(most)))
		return "The average must lie between the minimum and the maximum.";
	return NULL;
}

/* Here and below, an error goes into the context if there is one, as for COPY's ON_ERROR. */
static Datum
pack_if_possible(const Stats *stats, int sqlstate, Node *context)
{
	const char *contradiction = find_contradiction(stats);

	if (contradiction == NULL)
		return stats_pack(stats);
	errsave(context, errcode(sqlstate), errmsg("invalid sc_stats value"),
			errdetail_internal("%s", contradiction));
	return (Datum) 0;
}

static bool
parse_number(char *text, Datum *number, Node *context)
{
	return DirectInputFunctionCallSafe(numeric_in, text, InvalidOid, -1, context,
									   number);
}

static Datum
parse_one_number(char *input, Node *context)
{
	Stats stats = {.count = 1};
	bool overflows = false;
	Datum number;

	if (!parse_number(input, &number, context))
		return (Datum) 0;
	stats.fields[STATS_SUM] = stats.fields[STATS_MIN] = stats.fields[STATS_MAX] =
		number;
	stats.fields[STATS_SQUARES] = NumericGetDatum(numeric_mul_opt_error(
		DatumGetNumeric(number), DatumGetNumeric(number), &overflows));
	if (!overflows)
		return stats_pack(&stats);
	errsave(context, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("value overflows numeric format"));
	return (Datum) 0;
}

/* Cuts the text after the opening parenthesis into the count and the numbers. */
static bool
split_fields(const char *rest, char **fields)
{
	for (int i = 0; i <= STATS_FIELDS; i++)
	{
		size_t length = strcspn(rest, ",)");

		if (rest[length] != (i < STATS_FIELDS ? ',' : ')'))
			return false;
		fields[i] = pnstrdup(rest, length);
		rest += length + 1;
	}
	return rest[strspn(rest, WHITESPACE)] == '\0';
}

Datum
sc_stats_in(PG_FUNCTION_ARGS)
{
	char *input = PG_GETARG_CSTRING(0);
	const char *rest = input + strspn(input, WHITESPACE);
	Node *context = fcinfo->context;
	char *fields[1 + STATS_FIELDS];
	Stats stats;

	if (*rest != '(')
		return parse_one_number(input, context);
	if (!split_fields(rest + 1, fields))
	{
		errsave(context, errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
				errmsg("invalid input syntax for type %s: \"%s\"", "sc_stats", input),
				errhint("Give one number, or (count,sum,sum of squares,min,max)."));
		return (Datum) 0;
	}

	stats.count = pg_strtoint64_safe(fields[0], context);
	if (SOFT_ERROR_OCCURRED(context))
		return (Datum) 0;
	for (int i = 0; i < STATS_FIELDS; i++)
		if (!parse_number(fields[1 + i], &stats.fields[i], context))
			return (Datum) 0;
	return pack_if_possible(&stats, ERRCODE_INVALID_TEXT_REPRESENTATION, context);
}

Datum
sc_stats_out(PG_FUNCTION_ARGS)
{
	Stats stats = stats_unpack(PG_GETARG_DATUM(0));
	StringInfoData text;

	initStringInfo(&text);
	appendStringInfo(&text, "(" INT64_FORMAT, stats.count);
	for (int i = 0; i < STATS_FIELDS; i++)
		appendStringInfo(
			&text, ",%s",
			DatumGetCString(DirectFunctionCall1(numeric_out, stats.fields[i])));
	appendStringInfoChar(&text, ')');
	PG_RETURN_CSTRING(text.data);
}

static Datum
receive_number(StringInfo message)
{
	int length = (int) pq_getmsgint(message, 4);
	const char *bytes = pq_getmsgbytes(message, length);
	StringInfoData field;
	Datum number;

	initStringInfo(&field);
	appendBinaryStringInfo(&field, bytes, length);
	number = DirectFunctionCall3(numeric_recv, PointerGetDatum(&field),
								 ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
	if (field.cursor != field.len)
		ereport(ERROR, errcode(ERRCODE_INVALID_BINARY_REPRESENTATION),
				errmsg("incorrect length of a number in external sc_stats value"));
	return number;
}

/*
 * Drivers send a bare number for a type that they do not know.  It cannot be taken as
 * the text form takes one: nothing says whether eight bytes are a bigint or a float8.
 */
static int
hint_at_bare_number(void)
{
	return errhint(
		"The client may have sent a plain number, which sc_stats cannot read in binary. "
		"Use COPY in text or CSV format, or INSERT with a cast such as $1::numeric.");
}

Datum
sc_stats_recv(PG_FUNCTION_ARGS)
{
	StringInfo message = (StringInfo) PG_GETARG_POINTER(0);
	int version = pq_getmsgbyte(message);
	Stats stats;

	if (version != STATS_VERSION)
		ereport(ERROR, errcode(ERRCODE_INVALID_BINARY_REPRESENTATION),
				errmsg("unsupported sc_stats version %d", version),
				hint_at_bare_number());
	/* A number's first byte can happen to be the version. */
	if (message->len - message->cursor < (int) sizeof(stats.count))
		ereport(ERROR, errcode(ERRCODE_INVALID_BINARY_REPRESENTATION),
				errmsg("external sc_stats value is too short"), hint_at_bare_number());
	stats.count = pq_getmsgint64(message);
	for (int i = 0; i < STATS_FIELDS; i++)
		stats.fields[i] = receive_number(message);
	return pack_if_possible(&stats, ERRCODE_INVALID_BINARY_REPRESENTATION, NULL);
}

Datum
sc_stats_send(PG_FUNCTION_ARGS)
{
	Stats stats = stats_unpack(PG_GETARG_DATUM(0));
	StringInfoData message;

	pq_begintypsend(&message);
	pq_sendbyte(&message, STATS_VERSION);
	pq_sendint64(&message, stats.count);
	for (int i = 0; i < STATS_FIELDS; i++)
	{
		bytea *number =
			DatumGetByteaPP(DirectFunctionCall1(numeric_send, stats.fields[i]));
		int length = (int) VARSIZE_ANY_EXHDR(number);

		pq_sendint32(&message, length);
		pq_sendbytes(&message, VARDATA_ANY(number), length);
	}
	PG_RETURN_BYTEA_P(pq_endtypsend(&message));
}
