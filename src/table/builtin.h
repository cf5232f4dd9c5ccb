/*
 * builtin.h
 *		Finding the counters that the extension itself installs.
 */
#ifndef SC_BUILTIN_H
#define SC_BUILTIN_H

#include "utils/timestamp.h"

#include "table/kind.h"

/* One of the extension's own counters, which has a text key unless its kind checks its form */
typedef struct BuiltinCounter
{
	const CounterKind *kind;
	const char *view;
	int nvalues;	   /* 0 if has_form has checked them all */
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

extern void builtin_at_xact_end(void);
extern CounterTable *builtin_open(BuiltinAccess *access);
extern CounterTable *builtin_reopen(const BuiltinCounter *counter, Oid view,
									LOCKMODE lockmode);

#endif /* SC_BUILTIN_H */
