/*
 * tenants.c
 *		Warning that a count shows what its table's row security hides.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "ddl/ddl.h"
#include "table/policy.h"
#include "track/life/life.h"

/* Is the source's column a key of the bucket table, under the same name? */
static bool
is_stored_as_key(const Tracker *tracker, int attnum)
{
	ListCell *cell;

	foreach(cell, tracker->query.keys)
	{
		const Var *key = lfirst(cell);

		if (IsA(key, Var) && key->varno == SOURCE_VARNO && key->varattno == attnum &&
			strcmp(tracker->table->columns[foreach_current_index(cell)].name,
				   get_attname(tracker->parts.source, key->varattno, false)) == 0)
			return true;
	}
	return false;
}

/* The statements that give the count its source's policies for reading, or NULL */
static char *
same_policies_sql(const Tracker *tracker)
{
	Oid buckets = tracker->table->relid;
	char *sql =
		psprintf("ALTER TABLE %s ENABLE ROW LEVEL SECURITY;", qualified_name(buckets));
	ListCell *cell;

	foreach(cell, policies_of(tracker->parts.source))
	{
		const Policy *policy = lfirst(cell);
		int member = -1;

		if (policy->command != ACL_SELECT_CHR && policy->command != '*')
			continue;
		while ((member = bms_next_member(policy->columns, member)) >= 0)
			if (!is_stored_as_key(tracker, member + FirstLowInvalidHeapAttributeNumber))
				return NULL;
		sql = psprintf("%s %s;", sql,
					   create_policy_sql(policy, tracker->parts.source, buckets));
	}
	return sql;
}

/* The caller has pinned the session's settings. */
void
warn_of_row_security(Oid view)
{
	const Tracker *tracker = tracker_open(view, AccessShareLock);
	char *sql;

	if (tracker->table->has_row_security ||
		check_enable_rls(tracker->parts.source, InvalidOid, true) == RLS_NONE)
		return;
	sql = same_policies_sql(tracker);
	ereport(WARNING,
			errmsg("tracked count \"%s\" shows its readers every group, though table "
				   "\"%s\" has row security",
				   get_rel_name(view), get_rel_name(tracker->parts.source)),
			sql != NULL
				? errhint("Run: %s", sql)
				: errhint("Group by the columns that the table's policies read, and "
						  "create such policies on %s.",
						  tracker->table->name));
}
