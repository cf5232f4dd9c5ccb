/*
 * ddl.h
 *		Creating counters, and keeping them sound through users' DDL.
 */
#ifndef SC_DDL_H
#define SC_DDL_H

#include "table/policy.h"

/* What a command and its subcommands have done, as lists of OIDs */
typedef struct CommandEffects
{
	List *tables; /* created or altered, and the parents of those */
	List *
		touched_tables; /* those, and any that gained an index, trigger, rule, policy or referrer */
	List *new_partitions;
	List *linked_tables; /* those that were given a link trigger */
} CommandEffects;

/* A DDL command that has just run.  An OID that does not apply is invalid. */
typedef struct DdlCommand
{
	Node *statement;
	Oid altered; /* what ALTER TABLE or its like names */
	Oid attached;
	Oid detached;
	bool detached_concurrently;
	Oid reowned;
	Oid new_owner;
	CommandEffects effects;
} DdlCommand;

/* transfer.c */
extern void clear_grants(Oid relid);
extern void transfer_grants_and_comment(Oid from, Oid to);
extern void transfer_properties(Oid from, Oid to);
extern void transfer_properties_except_defaults(Oid from, Oid to);

/* hooks.c */
extern void ddl_hooks_init(void);

/* define.c */
extern int begin_ddl(const char *command);
extern void end_ddl(int guc_level);
extern char *per_key_condition(const char *bucket_column, List *aggregates);
extern void set_leaf_options(Oid relid);
extern char *options_clause(Oid relid, const char *keyword);
extern void create_link(Oid table, Oid view, const char *kind);
extern void set_owner(Oid relid, Oid owner);
extern void drop_trigger(Oid trigger);
extern void drop_relation(Oid relid, DropBehavior behavior);

/* dependents.c */
extern void refuse_dependents(List *relids, const char *verb);

/* events.c */
extern PGDLLEXPORT Datum sc_before_ddl(PG_FUNCTION_ARGS);

/* policies.c */
extern char *create_policy_sql(const Policy *policy, Oid from, Oid to);
extern void copy_row_security(Oid from, Oid to);

/* protect.c */
extern void before_trigger_drop(Oid trigger);
extern void forget_unlinked(Oid table);
extern void refuse_losing_counts(Oid table);

/* statements.c */
extern Node *event_statement(FunctionCallInfo fcinfo);
extern Oid altered_relation(Node *statement);
extern Oid attached_partition(Node *statement);
extern Oid detached_partition(Node *statement, bool *concurrent);
extern bool drops_sharded_table(void);
extern bool regenerates_column(Node *statement);
extern bool reshapes_rows(Node *statement);
extern bool switches_triggers(Node *statement);
extern DdlCommand describe_command(Node *statement);
extern CommandEffects command_effects(void);

/* view_triggers.c */
extern List *view_triggers(Oid view);
extern bool is_security_invoker(Oid view);
extern bool fire_always(Oid view, const char *name);
extern bool run_enable_always(Node *statement);
extern void read_as_invoker(Oid view);
extern char *write_trigger_sql(Oid view);

#endif /* SC_DDL_H */
