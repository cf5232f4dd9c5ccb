/*
 * admin.h
 *		What the features share for creating and looking after counters.
 */
#ifndef SC_ADMIN_H
#define SC_ADMIN_H

#include "datatype/timestamp.h"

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

/* A segment of shared memory.  Keep it in a static variable, with the first two fields set. */
typedef struct SharedMemory
{
	/* A library of another version may be running too, so change it with the layout. */
	const char *name;
	void (*set_up)(void *address);

	void *address;
	TimestampTz failed_at;
} SharedMemory;

/* A counter's row in sc_health */
typedef struct Diagnosis
{
	const char *state;
	Oid source;
	const char *problem; /* NULL if it is sound */
	const char *remedy;	 /* NULL if no one statement would do */
} Diagnosis;

/* The states that sc_status shows for every kind */
#define STATE_READY "ready"
#define STATE_BROKEN "broken"
#define STATE_LOCKED "locked"

#define INSERT_THE_DIFFERENCE \
	"INSERT the difference, or give the key a value with sc_set()."

/* attempt.c */
extern bool error_is_lasting(const ErrorData *error);
extern ErrorData *attempt(void (*action)(void *arg), void *arg, bool keep);
extern ErrorData *attempt_on_counter(void (*action)(Oid view), Oid view);
extern const char *counter_fault(Oid view);

/* carry.c */
extern void clear_grants(Oid relid);
extern void carry_grants_and_comment(Oid from, Oid to);
extern void carry_over(Oid from, Oid to);
extern void carry_over_without_defaults(Oid from, Oid to);

/* ddl_hooks.c */
extern void ddl_hooks_init(void);

/* define.c */
extern int begin_ddl(const char *command);
extern void end_ddl(int guc_level);
extern const char *extension_prefix(void);
extern List *leaf_tables(Oid relid, LOCKMODE lockmode);
extern char *per_key_condition(const char *bucket_column, List *aggregates);
extern void set_leaf_options(Oid relid);
extern void create_link(Oid table, Oid view, const char *kind);
extern void set_owner(Oid relid, Oid owner);
extern void drop_trigger(Oid trigger);
extern void drop_relation(Oid relid, DropBehavior behavior);

/* degraded.c */
extern void diagnose_upkeep(const CounterTable *root, List *leaves,
							Diagnosis *diagnosis);

/* dependents.c */
extern void refuse_dependents(Relation rel, const char *verb);
extern void refuse_dependents_of_all(List *relids, const char *verb);

/* events.c */
extern PGDLLEXPORT Datum sc_before_ddl(PG_FUNCTION_ARGS);

/* health.c */
extern void note_problem(Diagnosis *diagnosis, const char *state, const char *problem,
						 const char *remedy);
extern char *call_sql(const char *verb, const char *function, Oid view);
extern bool may_see_health(Oid view);
extern Diagnosis diagnose(Oid view, bool for_health);

/* policies.c */
extern char *create_policy_sql(const Policy *policy, Oid from, Oid to);
extern void copy_row_security(Oid from, Oid to);
extern void diagnose_policies(const CounterTable *root, Diagnosis *diagnosis);

/* procedure.c */
extern bool procedure_can_commit(FunctionCallInfo fcinfo);
extern bool connect_procedure(FunctionCallInfo fcinfo);
extern void finish_procedure(bool can_commit);

/* protect.c */
extern void before_trigger_drop(Oid trigger);
extern void forget_unlinked(Oid table);
extern void refuse_losing_counts(Oid table);

/* local_storage.c */
extern const struct Storage local_storage;

/* shared_memory.c */
extern void *attach_shared_memory(SharedMemory *memory, Size size);

/* statements.c */
extern Node *event_statement(FunctionCallInfo fcinfo);
extern Oid altered_relation(Node *statement);
extern Oid detached_partition(Node *statement, bool *concurrent);
extern bool drops_sharded_table(void);
extern bool regenerates_column(Node *statement);
extern bool reshapes_rows(Node *statement);
extern bool switches_triggers(Node *statement);
extern DdlCommand describe_command(Node *statement);
extern CommandEffects command_effects(void);

/* view_triggers.c */
extern bool fire_always(Oid view, const char *name);
extern bool run_enable_always(Node *statement);
extern void diagnose_view_triggers(const CounterTable *root, Diagnosis *diagnosis);
extern void diagnose_view(const CounterTable *root, Diagnosis *diagnosis);
extern void read_as_invoker(Oid view);
extern char *write_trigger_sql(Oid view);

/* view_statements.c */
extern void view_writes_init(void);
extern PGDLLEXPORT Datum sc_view_write(PG_FUNCTION_ARGS);

static inline NullableDatum
required_argument(FunctionCallInfo fcinfo, int position, const char *name)
{
	if (unlikely(PG_ARGISNULL(position)))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("%s must not be null", name));
	return fcinfo->args[position];
}

#endif /* SC_ADMIN_H */
