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

typedef struct Change
{
	Oid root;
	CommandId command;
	struct Change *next;
} Change;

static Change *changes;

void
changes_at_xact_end(void)
{
	changes = NULL;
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

	if (change == NULL)
	{
		change = MemoryContextAlloc(TopTransactionContext, sizeof(Change));
		*change = (Change){.root = table->root->relid, .next = changes};
		changes = change;
	}
	change->command = GetCurrentCommandId(true);
}

/* By this command or a later one? */
bool
changed_since(const CounterTable *table, CommandId command)
{
	const Change *change = find_change(table);

	return change != NULL && change->command >= command;
}
