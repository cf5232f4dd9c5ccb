/*
 * kind.c
 *		What the core needs to know about tracked counts.
 */
#include "postgres.h"

#include "rewrite/rewriteSupport.h"
#include "utils/lsyscache.h"

#include "monitor/monitor.h"
#include "table/merge.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "track/life/life.h"

static bool
has_form(const CounterTable *table)
{
	return table->merges[0].kind == MERGE_COUNT && !table->partitioned;
}

/* The first merged column counts the group's rows.  A group stays stored at zero. */
static bool
group_has_no_rows(const CounterTable *table, const NullableDatum *row)
{
	return !row[table->nkeys].isnull && DatumGetInt64(row[table->nkeys].value) == 0;
}

/* A barrier view further up may hide the group, so only those who can read all are told. */
static bool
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

static bool
can_recompute(Oid view)
{
	TrackedParts parts;

	return OidIsValid(get_rewrite_oid(view, ViewSelectRuleName, true)) &&
		   read_parts(view, &parts) &&
		   (!parts.inserts_only || OidIsValid(view_replaced_by(view)));
}

const CounterKind tracked_kind = {
	.name = "tracked",
	.takes_policies = true,
	.has_form = has_form,
	.hides_row = group_has_no_rows,
	.warn_of_row = warn_of_negative_group,
	.diagnose = diagnose_count,
	.needs_mending = needs_recount,
	.mend = recount_as_owner,
	.can_recompute = can_recompute,
	.before_ddl = track_before_ddl,
	.after_ddl = track_after_ddl,
	.after_drop = write_stale_states,
	.before_table_drop = track_before_table_drop,
	.on_attribute_change = note_attribute_change,
};
