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

/* The plans that test keys for one statement.  Only the context needs setting. */
typedef struct KeyFilter
{
	MemoryContext context;
	PlannedStmt *plans[CMD_NOTHING];
} KeyFilter;

extern List *policies_of(Oid relid);
extern bool policies_bind_caller(const CounterTable *table);
extern List *policy_conditions(Oid relid, CmdType command, Oid role);
extern bool policies_pass(KeyFilter *filter, const CounterTable *root, CmdType command,
						  const NullableDatum *key);

#endif /* SC_POLICY_H */
