/*
 * procedure.h
 *		Procedures that commit as they go, where their caller allows it.
 */
#ifndef SC_PROCEDURE_H
#define SC_PROCEDURE_H

#include "fmgr.h"

extern bool procedure_can_commit(FunctionCallInfo fcinfo);
extern bool connect_procedure(FunctionCallInfo fcinfo);
extern void finish_procedure(bool can_commit);

#endif /* SC_PROCEDURE_H */
