/*
 * named.h
 *		Named counters: a total and a time for each text key.
 */
#ifndef SC_NAMED_H
#define SC_NAMED_H

#include "table/builtin.h"

/* The positions in a row of sc_counters */
enum
{
	NAMED_KEY,
	NAMED_TOTAL,
	NAMED_LAST_SEEN,
	NAMED_COLUMNS
};

/* saved_indexes.c */
extern void save_named_indexes(const CounterTable *root);
extern void follow_named_indexes(void);
extern void named_after_ddl(const struct DdlCommand *command);

/* named.c */
extern const CounterKind named_kind;
extern const BuiltinCounter named_counters;

static inline void
named_row(NullableDatum *row, Datum key, int64 amount, TimestampTz last_seen)
{
	row[NAMED_KEY] = (NullableDatum){key};
	row[NAMED_TOTAL] = (NullableDatum){Int64GetDatum(amount)};
	row[NAMED_LAST_SEEN] = (NullableDatum){TimestampTzGetDatum(last_seen)};
}

/* The total in a row, or 0 for a key that has none */
static inline Datum
named_total(const NullableDatum *row)
{
	return row == NULL || row[NAMED_TOTAL].isnull ? Int64GetDatum(0)
												  : row[NAMED_TOTAL].value;
}

#endif /* SC_NAMED_H */
