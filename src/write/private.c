/*
 * private.c
 *		Deltas that one query works out for itself, and that are never written.
 *
 * They are a store like any other, but only one snapshot leads to it, and sees nothing
 * else.  So whatever reads pending deltas reads these too.  No savepoint affects them.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "write/pending_store.h"

/* Those whose memory context is still there */
static dlist_head open_deltas = DLIST_STATIC_INIT(open_deltas);

static void
release_deltas(void *arg)
{
	PendingSnapshot *deltas = arg;

	if (deltas->own == NULL)
		return;
	dlist_delete(&deltas->link);
	store_destroy(deltas->own);
	deltas->own = NULL;
}

/* They last as long as the memory context. */
PendingSnapshot *
private_deltas_begin(CounterTable *table, MemoryContext context)
{
	PendingSnapshot *deltas = MemoryContextAlloc(context, sizeof(PendingSnapshot));

	*deltas = (PendingSnapshot){.epoch = EPOCH_NEVER,
								.release = {release_deltas, deltas},
								.own = store_create(table, TopTransactionContext)};
	deltas->own->is_private = true;
	MemoryContextRegisterResetCallback(context, &deltas->release);
	dlist_push_head(&open_deltas, &deltas->link);
	return deltas;
}

/* Like a sort, each has a limit of its own: a writer could not make it spill, to get under theirs. */
void
private_deltas_add(PendingSnapshot *deltas, const NullableDatum *row)
{
	if (deltas->own->tree_bytes > (Size) Min(work_mem, maintenance_work_mem / 4) * 1024)
		tree_spill(deltas->own);
	store_add(deltas->own, row);
}

/* A failed query's memory outlasts its transaction, and so the temporary file. */
void
private_deltas_at_xact_end(void)
{
	while (!dlist_is_empty(&open_deltas))
		release_deltas(dlist_head_element(PendingSnapshot, link, &open_deltas));
}
