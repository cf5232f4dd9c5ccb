/*
 * dml.h
 *		Statements on a counter's rows: INSERT, COPY and DELETE on its view, and sc_compact.
 */
#ifndef SC_DML_H
#define SC_DML_H

#include "commands/trigger.h"
#include "executor/execdesc.h"

#include "table/policy.h"

/* local_storage.c */
extern const struct Storage local_storage;

/* view_hooks.c */
extern void view_hooks_init(void);

/* view_statements.c */
extern void note_view_statement(const QueryDesc *query, bool has_new_snapshot);
extern bool push_new_snapshot(const QueryDesc *query);
extern KeyFilter filter_for_trigger(FunctionCallInfo fcinfo);
extern bool bind_filter(KeyFilter *filter, EState *estate, const Trigger *trigger);

/* view_writes.c */
extern PGDLLEXPORT Datum sc_view_write(PG_FUNCTION_ARGS);
extern void check_unseen_inserts(const QueryDesc *query);

#endif /* SC_DML_H */
