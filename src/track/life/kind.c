/*
 * kind.c
 *		The ordinary tracked count, which equals its query or fails its reads.
 */
#include "postgres.h"

#include "rewrite/rewriteSupport.h"
#include "utils/lsyscache.h"

#include "monitor/monitor.h"
#include "table/merge.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "track/life/life.h"

/* The first merged column must be able to count the group's rows. */
bool
has_tracked_form(const CounterTable *table)
{
	return table->merges[0].kind == MERGE_COUNT && !table->partitioned;
}

/* The first merged column counts the group's rows.  A group stays stored at zero. */
bool
group_has_no_rows(const CounterTable *table, const NullableDatum *row)
{
	return !row[table->nkeys].isnull && DatumGetInt64(row[table->nkeys].value) == 0;
}

/* A barrier view further up may hide the group, so only those who can read all are told. */
bool
warn_of_negative_group(const CounterTable *table, const NullableDatum *row)
{
	if (row[table->nkeys].isnull || DatumGetInt64(row[table->nkeys].value) >= 0 ||
		!counter_has_privilege(table->view, ACL_SELECT) || policies_bind_caller(table))
		return false;
	ereport(WARNING, errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("tracked count \"%s\" has a group with fewer than no rows",
				   get_rel_name(table->view)),
			errdetail("Rows were deleted that its triggers had not counted."),
			errhint("Run: %s;", call_sql("SELECT", "sc_repair", table->view)));
	return true;
}

/* The view may be half dropped already. */
static bool
equals_a_query(Oid view)
{
	TrackedParts parts;

	return OidIsValid(get_rewrite_oid(view, ViewSelectRuleName, true)) &&
		   read_parts(view, &parts) && can_recount(&parts);
}

const TrackedKind tracked_kind = {
	.counter.name = LINK_BUCKETS,
	.counter.claims = equals_a_query,
	.counter.takes_policies = true,
	.counter.has_form = has_tracked_form,
	.counter.has_bounds = true,
	.counter.finish_row = resolve_bounds,
	.counter.may_renew_bounds = may_renew_bounds,
	.counter.store_bounds = retrack_with_bounds,
	.counter.hides_row = group_has_no_rows,
	.counter.warn_of_row = warn_of_negative_group,
	.counter.diagnose = diagnose_count,
	.counter.needs_mending = needs_recount,
	.counter.mend = recount_as_owner,
	.counter.can_recompute = equals_a_query,
	.counter.before_ddl = track_before_ddl,
	.counter.after_ddl = track_after_ddl,
	.counter.after_drop = write_stale_states,
	.counter.before_table_drop = track_before_table_drop,
	.counter.on_attribute_change = note_attribute_change,
	.fill = restore_and_recount,
	.after_attach = follow_attach,
	.after_detach = follow_detach,
	.on_truncate = follow_truncate,
};
