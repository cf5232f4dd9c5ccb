/*
 * changes.c
 *		When this transaction last changed each counter, other than by adding.
 *
 * A take, a removal, a compaction or an early write moves amounts between
 * stored rows and pending deltas, and works on the rows' newest versions.  An
 * older snapshot of the same transaction could then count an amount twice, or
 * miss it, so readers ask here whether to catch up.  A change that was rolled
 * back still counts, which is harmless.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "write/changes.h"
#include "write/cursors.h"

typedef struct Change
{
	Oid root;
	CommandId command;
	SubTransactionId subxact; /* no later subtransaction has changed the counter */
	struct Change *next;
} Change;

static Change *changes;
static Oid being_written;
static bool met_unsettled_key;
static bool left_spare_rows;
static LeafSet spare_rows_in; /* valid if left_spare_rows */
static TimestampTz lapse = DT_NOEND;
static dlist_head watches = DLIST_STATIC_INIT(watches);

void
changes_at_xact_end(void)
{
	changes = NULL;
	being_written = InvalidOid;
	met_unsettled_key = false;
	left_spare_rows = false;
	lapse = DT_NOEND;
}

/* Subtransactions are numbered as they start, so those from this one on are inside it. */
void
changes_at_subxact_end(bool committed, SubTransactionId subxact)
{
	dlist_iter iter;

	if (committed)
		return;
	being_written = InvalidOid;
	for (Change *change = changes; change != NULL; change = change->next)
		change->subxact = Min(change->subxact, subxact - 1);
	dlist_foreach(iter, &watches)
	{
		ChangeWatch *watch = dlist_container(ChangeWatch, link, iter.cur);

		watch->undone |= watch->subxact >= subxact;
	}
}

static Change *
find_change(const CounterTable *table)
{
	Change *change = changes;

	while (change != NULL && change->root != table->root->relid)
		change = change->next;
	return change;
}

void
note_change(const CounterTable *table)
{
	Change *change = find_change(table);

	overtake_cursors();
	if (change == NULL)
	{
		change = MemoryContextAlloc(TopTransactionContext, sizeof(Change));
		*change = (Change){.root = table->root->relid, .next = changes};
		changes = change;
	}
	change->command = GetCurrentCommandId(true);
	change->subxact = Max(change->subxact, GetCurrentSubTransactionId());
}

/* For the length of a statement of ours on a leaf table, and then InvalidOid */
void
note_writing(Oid leaf)
{
	being_written = leaf;
}

bool
is_being_written(Oid leaf)
{
	return leaf == being_written;
}

/* By this command or a later one? */
bool
changed_since(const CounterTable *table, CommandId command)
{
	const Change *change = find_change(table);

	return change != NULL && change->command >= command;
}

bool
any_counter_changed_since(CommandId command)
{
	for (const Change *change = changes; change != NULL; change = change->next)
		if (change->command >= command)
			return true;
	return false;
}

static void
end_watch(void *arg)
{
	dlist_delete(&((ChangeWatch *) arg)->link);
}

/*
 * The watch lasts as long as the current memory context.  NULL if no rollback to
 * a savepoint could undo any of the changes so far, nor any delta, if those count.
 */
const ChangeWatch *
watch_changes(const CounterTable *table, bool with_deltas)
{
	const Change *change = find_change(table);
	SubTransactionId subxact = with_deltas ? pending_changed_in() : TopSubTransactionId;
	ChangeWatch *watch;

	if (change != NULL)
		subxact = Max(subxact, change->subxact);
	if (subxact == TopSubTransactionId)
		return NULL;
	watch = palloc(sizeof(ChangeWatch));
	*watch = (ChangeWatch){.subxact = subxact, .end = {end_watch, watch}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &watch->end);
	dlist_push_head(&watches, &watch->link);
	return watch;
}

/* The transaction has left a row that compaction could remove, once its key is quiet. */
void
note_spare_rows(Oid leaf)
{
	if (!left_spare_rows)
		spare_rows_in = (LeafSet){0};
	left_spare_rows = true;
	leaf_set_add(&spare_rows_in, leaf);
}

/* NULL if there are none */
const LeafSet *
leaves_with_spare_rows(void)
{
	return left_spare_rows ? &spare_rows_in : NULL;
}

/* The transaction has written or read a key that compaction could settle. */
void
note_unsettled_key(void)
{
	met_unsettled_key = true;
}

/*
 * For each row that is read from a table with an index on totals.  After a restart,
 * say, no writer has asked for it to be settled, and the planner may shun the index.
 */
void
note_row_read(const CounterTable *table, int32 bucket)
{
	met_unsettled_key |= bucket != table->settled_bucket;
}

bool
any_key_unsettled(void)
{
	return met_unsettled_key;
}

/* The transaction has met rows that compaction will remove from this time on. */
void
note_lapse(TimestampTz at)
{
	lapse = Min(lapse, at);
}

/* DT_NOEND if it has met none */
TimestampTz
earliest_lapse(void)
{
	return lapse;
}
