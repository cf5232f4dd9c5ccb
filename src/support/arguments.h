/*
 * arguments.h
 *		Checking the arguments of SQL functions.
 */
#ifndef SC_ARGUMENTS_H
#define SC_ARGUMENTS_H

#include "fmgr.h"

static inline NullableDatum
required_argument(FunctionCallInfo fcinfo, int position, const char *name)
{
	if (unlikely(PG_ARGISNULL(position)))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("%s must not be null", name));
	return fcinfo->args[position];
}

#endif /* SC_ARGUMENTS_H */
