/*
 * kind.c
 *		What the core needs to know about tracked counts.
 */
#include "postgres.h"

#include "admin/admin.h"
#include "table/merge.h"
#include "track/track.h"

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

static const char *
state_of_count(const CounterTable *table)
{
	TrackedParts parts;

	if (!read_parts(table->view, &parts) || !is_state_of(table->view, parts.state))
		return STATE_BROKEN;
	return current_state(&parts);
}

const CounterKind tracked_kind = {
	.name = "tracked",
	.has_form = has_form,
	.hides_row = group_has_no_rows,
	.state = state_of_count,
	.before_ddl = track_before_ddl,
	.after_ddl = track_after_ddl,
	.after_drop = write_stale_states,
	.before_table_drop = note_dropped_partition,
	.on_attribute_change = note_attribute_change,
};

/* NULL unless there is a description, and it is of a tracked count */
TrackedCache *
tracked_cache(CounterTable *table)
{
	if (table == NULL || table->kind != &tracked_kind)
		return NULL;
	if (table->kind_cache == NULL)
		table->kind_cache =
			MemoryContextAllocZero(table->context, sizeof(TrackedCache));
	return table->kind_cache;
}
