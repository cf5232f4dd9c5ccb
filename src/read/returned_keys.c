/*
 * returned_keys.c
 *		The keys that a scan has returned, for one that may have to start again.
 *
 * Few scans ever do, so the keys are only listed as they go by.  They are made
 * searchable, in memory, at the first question.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "lib/rbtree.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "read/merge_scan.h"

typedef struct KeyNode
{
	RBTNode node;
	NullableDatum *key;
} KeyNode;

struct ReturnedKeys
{
	const CounterTable *table;
	Tuplestorestate *listed; /* not yet in the tree */
	TupleTableSlot *slot;
	MemoryContext tree_context;
	RBTree *tree; /* NULL until it is needed */
};

ReturnedKeys *
returned_keys_begin(const CounterTable *table, EState *estate)
{
	ReturnedKeys *keys = palloc0(sizeof(ReturnedKeys));

	keys->table = table;
	keys->listed = tuplestore_begin_heap(false, false, work_mem);
	keys->slot =
		ExecInitExtraTupleSlot(estate, key_descriptor(table), &TTSOpsMinimalTuple);
	keys->tree_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter returned keys", ALLOCSET_SMALL_SIZES);
	return keys;
}

void
returned_keys_add(ReturnedKeys *keys, const NullableDatum *key)
{
	NullableDatum plain[INDEX_MAX_KEYS];
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];

	/* A rollback can take a key's TOAST data with it. */
	row_copy(keys->table, plain, key, keys->table->nkeys);
	for (int i = 0; i < keys->table->nkeys; i++)
	{
		values[i] = plain[i].value;
		isnull[i] = plain[i].isnull;
	}
	tuplestore_putvalues(keys->listed, keys->slot->tts_tupleDescriptor, values, isnull);
}

static int
compare_nodes(const RBTNode *a, const RBTNode *b, void *keys)
{
	return key_compare(((ReturnedKeys *) keys)->table, ((const KeyNode *) a)->key,
					   ((const KeyNode *) b)->key);
}

static void
keep_first_node(RBTNode *existing, const RBTNode *added, void *keys)
{
}

static RBTNode *
allocate_node(void *keys)
{
	return MemoryContextAlloc(((ReturnedKeys *) keys)->tree_context, sizeof(KeyNode));
}

/* From now on, returned_keys_hold knows all that have been added so far. */
void
returned_keys_index(ReturnedKeys *keys)
{
	MemoryContext caller = MemoryContextSwitchTo(keys->tree_context);
	int nkeys = keys->table->nkeys;

	if (keys->tree == NULL)
		keys->tree = rbt_create(sizeof(KeyNode), compare_nodes, keep_first_node,
								allocate_node, NULL, keys);
	while (tuplestore_gettupleslot(keys->listed, true, false, keys->slot))
	{
		KeyNode added = {.key = palloc(nkeys * sizeof(NullableDatum))};
		bool is_new;

		CHECK_FOR_INTERRUPTS();
		row_from_slot(keys->slot, added.key, nkeys);
		row_copy(keys->table, added.key, added.key, nkeys);
		(void) rbt_insert(keys->tree, &added.node, &is_new);
	}
	tuplestore_clear(keys->listed);
	MemoryContextSwitchTo(caller);
}

bool
returned_keys_hold(const ReturnedKeys *keys, const NullableDatum *key)
{
	KeyNode probe = {.key = unconstify(NullableDatum *, key)};

	return keys->tree != NULL && rbt_find(keys->tree, &probe.node) != NULL;
}

void
returned_keys_clear(ReturnedKeys *keys)
{
	tuplestore_clear(keys->listed);
	MemoryContextReset(keys->tree_context);
	keys->tree = NULL;
}

void
returned_keys_end(ReturnedKeys *keys)
{
	tuplestore_end(keys->listed);
}
