/*
 * named.h
 *		Finding the counters that the extension itself installs.
 */
#ifndef SC_NAMED_H
#define SC_NAMED_H

#include "utils/timestamp.h"

#include "table/table.h"

/* The positions in a row of sc_counters */
enum
{
	NAMED_KEY,
	NAMED_TOTAL,
	NAMED_LAST_SEEN,
	NAMED_COLUMNS
};

/* One of the extension's own counters, which has a text key */
typedef struct BuiltinCounter
{
	const char *view;
	int nvalues;
	Oid base_types[2]; /* of the merged columns */
} BuiltinCounter;

/* One use of such a counter, and what it last checked.  Keep it in a static variable. */
typedef struct BuiltinAccess
{
	const BuiltinCounter *counter;
	AclMode privilege; /* ACL_NO_RIGHTS if it has been checked already */
	LOCKMODE lockmode;

	Oid view;
	CounterTable *table;
	uint64 transaction;
	SubTransactionId subxact;
	CommandId command;
	TimestampTz statement;
	Oid role;
} BuiltinAccess;

extern const BuiltinCounter named_counters;

extern void builtin_init(void);
extern CounterTable *builtin_open(BuiltinAccess *access);
extern CounterTable *builtin_reopen(const BuiltinCounter *counter, Oid view,
									LOCKMODE lockmode);

static inline void
named_row(NullableDatum *row, Datum key, int64 amount, TimestampTz last_seen)
{
	row[NAMED_KEY] = (NullableDatum){key};
	row[NAMED_TOTAL] = (NullableDatum){Int64GetDatum(amount)};
	row[NAMED_LAST_SEEN] = (NullableDatum){TimestampTzGetDatum(last_seen)};
}

static inline NullableDatum
required_argument(FunctionCallInfo fcinfo, int position, const char *name)
{
	if (unlikely(PG_ARGISNULL(position)))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("%s must not be null", name));
	return fcinfo->args[position];
}

#endif /* SC_NAMED_H */
