/*
 * kind.c
 *		The inserts_only count, which counts each row once as it arrives, and forgets none.
 *
 * The ordinary kind's event triggers follow DDL for this one too.
 */
#include "postgres.h"

#include "track/inserts_only/inserts_only.h"

/* What sc_retrack is filling has no history that the count beside it lacks. */
static bool
is_replacement(Oid view)
{
	return OidIsValid(view_replaced_by(view));
}

const TrackedKind inserts_only_kind = {
	.counter.name = LINK_BUCKETS,
	.counter.takes_policies = true,
	.counter.has_form = has_tracked_form,
	.counter.hides_row = group_has_no_rows,
	.counter.warn_of_row = warn_of_negative_group,
	.counter.diagnose = diagnose_count,
	.counter.can_recompute = is_replacement,
	.counter.before_ddl = note_changed_names,
	.screen_rows = screen_moves,
	.fill = fill_once,
	.after_attach = count_attached_rows,
	.after_detach = mark_as_counted,
	.refuse_losing_trigger = refuse_losing_trigger,
	.note_interruption = note_interruption,
	.adopt = check_adopted_names,
	.plan_history = plan_history,
	.counted_tables = tables_counted_by,
};
