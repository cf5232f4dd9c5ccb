/*
 * view_writes.h
 *		What the triggers on a counter's view and the executor's hooks tell each other.
 */
#ifndef SC_VIEW_WRITES_H
#define SC_VIEW_WRITES_H

#include "commands/trigger.h"
#include "executor/execdesc.h"

#include "table/policy.h"

/* view_statements.c */
extern KeyFilter filter_for_trigger(FunctionCallInfo fcinfo);
extern bool bind_filter(KeyFilter *filter, EState *estate, const Trigger *trigger);

/* view_writes.c */
extern void check_unseen_inserts(const QueryDesc *query);

#endif /* SC_VIEW_WRITES_H */
