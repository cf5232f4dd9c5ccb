/*
 * policy.h
 *		Row security on a bucket table.
 */
#ifndef SC_POLICY_H
#define SC_POLICY_H

#include "nodes/plannodes.h"

#include "table/table.h"

/* A row of pg_policy */
typedef struct Policy
{
	Oid oid;
	char *name;
	char command; /* polcmd */
	bool is_permissive;
	List *roles;
	Node *using; /* either may be NULL */
	Node *with_check;
	Bitmapset *columns; /* that they read, numbered as by pull_varattnos */
} Policy;

/* Tests keys for one statement.  For a function that the user calls, set only the context. */
typedef struct KeyFilter
{
	MemoryContext context;
	enum
	{
		FOR_CALL,
		FOR_STATEMENT,
		FOR_UNKNOWN_STATEMENT
	} use;
	Oid role;	/* of a statement, if that is not the current user */
	bool reads; /* does the statement read the rows that it writes? */
	PlannedStmt *plans[CMD_NOTHING];
} KeyFilter;

#define COMPARE_AS_OWN_TYPE \
	"Equal values are one key. Compare the column only by its own type's operators " \
	"and collation, and cast the other side to that type."

/* policy.c */
extern List *policies_of(Oid relid);
extern bool policies_bind_caller(const CounterTable *table);
extern List *policy_conditions(Oid relid, CmdType command, Oid role, bool reads);
extern bool policies_pass(KeyFilter *filter, const CounterTable *root, CmdType command,
						  const NullableDatum *key);

/* spelling.c */
extern char *spelling_fault(const Policy *policy, Oid relid);
extern void refuse_spelling(List *conditions, int rti, Oid relid);

#endif /* SC_POLICY_H */
