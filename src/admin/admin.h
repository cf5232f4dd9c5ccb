/*
 * admin.h
 *		What the features share for creating and looking after counters.
 */
#ifndef SC_ADMIN_H
#define SC_ADMIN_H

#include "table/table.h"

/* What a command and its subcommands have done, as lists of OIDs */
typedef struct CommandEffects
{
	List *tables; /* created or altered, and the parents of those */
	List *
		touched_tables; /* those, and any that gained an index, trigger, rule or referrer */
	List *new_partitions;
	List *linked_tables; /* those that were given a link trigger */
} CommandEffects;

/* define.c */
extern int begin_ddl(const char *command);
extern void end_ddl(int guc_level);
extern const char *extension_prefix(void);
extern List *leaf_tables(Oid relid, LOCKMODE lockmode);
extern char *per_key_condition(const char *bucket_column, List *aggregates);
extern void set_leaf_options(Oid relid);
extern void create_link(Oid table, Oid view, const char *kind);
extern void set_owner(Oid relid, Oid owner);
extern void drop_relation(Oid relid, DropBehavior behavior);

/* health.c */
extern bool error_is_lasting(const ErrorData *error);
extern ErrorData *attempt_on_counter(void (*action)(Oid view), Oid view);
extern const char *counter_fault(Oid view);

/* procedure.c */
extern bool connect_procedure(FunctionCallInfo fcinfo);
extern void finish_procedure(bool can_commit);

/* status.c */
extern bool check_may_read_status(Oid view);

/* statements.c */
extern Node *event_statement(FunctionCallInfo fcinfo);
extern Oid altered_relation(Node *statement);
extern Oid attached_partition(Node *statement);
extern Oid detached_partition(Node *statement, bool *concurrent);
extern bool regenerates_column(Node *statement);
extern Oid reowned_relation(Node *statement, Oid *owner);
extern CommandEffects command_effects(void);

/* view_writes.c */
extern void view_writes_init(void);
extern NullableDatum *row_of_view(const CounterTable *table, TupleTableSlot *slot);

#endif /* SC_ADMIN_H */
