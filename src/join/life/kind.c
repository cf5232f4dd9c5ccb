/*
 * kind.c
 *		What the core, and tracked counts on one table, need to know about those through joins.
 */
#include "postgres.h"

#include "join/join.h"
#include "join/life/life.h"

static const CounterKind joined_kind = {
	.name = LINK_BUCKETS,
	.claims = is_joined_count,
	.takes_policies = true,
	.has_form = has_additive_form,
	.unfiled_deltas = unfiled_deltas,
	.file = file_changes,
	.hides_row = group_has_no_rows,
	.warn_of_row = warn_of_negative_group,
	.diagnose = diagnose_joined_count,
	.needs_mending = has_base_to_recount,
	.mend = recount_bases,
	.can_recompute = is_joined_count,
	.before_ddl = join_before_ddl,
	.after_ddl = join_after_ddl,
	.after_drop = join_after_drop,
};

static const CompoundCounts counts_through_joins = {
	.is_needed_for = needs_stages,
	.is_one = is_joined_count,
	.create = create_joined_count,
	.bases = bases_of,
	.fill = fill_joined_count,
	.repair = repair_joined_count,
	.relations = relations_of,
	.sources = sources_of,
	.record = record_of_joined_count,
	.reread = reread_joined_query,
	.unlink = unlink_joined_count,
	.relink = relink_joined_count,
	.drop_hidden = drop_hidden_parts,
	.suspend = suspend_joined_count,
	.follow_outside_write = follow_write_to_stage,
	.refile = file_afresh,
	.verify = verify_joined_count,
	.untrack = untrack_joined_count,
	.refuse_if_built_on = refuse_if_built_on,
};

void
register_joined_kind(void)
{
	register_kind(&joined_kind);
	compound_counts = &counts_through_joins;
}
