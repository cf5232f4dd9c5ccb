/*
 * wanted.c
 *		Working out only the changes that can reach the key that a query asks for.
 *
 * Any part can leave out the groups that have another value in some column.  A stage passes
 * that on to its inputs if every one of them has the column.  It does not pass it on to some
 * only, or it would take their replaced rows for kept, and pair those with the others' new ones.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "utils/lsyscache.h"

#include "join/keep/keep.h"

#define NOT_CHOSEN (-2)

/* For one of a stage's inputs, or NO_COLUMN */
static int
shared_column(const ChainPart *stage, int column, int input)
{
	List *shared = stage->stage.shared_keys;
	int ninputs = list_length(stage->inputs);

	if (column == NO_COLUMN || list_length(shared) < (column + 1) * ninputs)
		return NO_COLUMN;
	for (int i = 0; i < ninputs; i++)
		if (list_nth_int(shared, column * ninputs + i) <= 0)
			return NO_COLUMN;
	return list_nth_int(shared, column * ninputs + input) - 1;
}

/* From the count down.  A part that several stages read must serve them all. */
void
choose_wanted_columns(Evaluation *evaluation, WantedKey wanted)
{
	int last = list_length(evaluation->chain->parts) - 1;
	ListCell *cell;

	for (int i = 0; i < last; i++)
		evaluation->changes[i].wanted_column = NOT_CHOSEN;
	evaluation->changes[last].wanted_column = OidIsValid(wanted.type) ? 0 : NO_COLUMN;
	for (int i = last; i >= 0; i--)
	{
		const ChainPart *stage = list_nth(evaluation->chain->parts, i);

		foreach(cell, stage->inputs)
		{
			int *chosen = &evaluation->changes[lfirst_int(cell)].wanted_column;
			int column = shared_column(
				stage, Max(evaluation->changes[i].wanted_column, NO_COLUMN),
				foreach_current_index(cell));

			*chosen = *chosen == NOT_CHOSEN || *chosen == column ? column : NO_COLUMN;
		}
	}
}

/* Once the part is open.  If its column does not compare as the count's, it leaves nothing out. */
void
prepare_wanted(Changes *changes, const CounterTable *count, WantedKey wanted)
{
	const CounterTable *table = changes->table;
	int column = changes->wanted_column;
	Oid order = InvalidOid;

	if (column >= 0 && column < table->nkeys && !table->keys[column].runs_user_code &&
		table->keys[column].opfamily == count->keys->opfamily &&
		table->keys[column].collation == count->keys->collation &&
		(!IsPolymorphicType(wanted.type) ||
		 table->columns[column].type == count->columns->type))
		order = get_opfamily_proc(count->keys->opfamily, table->keys[column].opcintype,
								  wanted.type, BTORDER_PROC);
	if (OidIsValid(order))
		fmgr_info(order, &changes->order);
	else
		changes->wanted_column = NO_COLUMN;
	changes->wanted = (NullableDatum){wanted.value, false};
}

bool
has_wanted_value(Changes *changes, const NullableDatum *key)
{
	int column = changes->wanted_column;

	return column == NO_COLUMN ||
		   (!key[column].isnull &&
			DatumGetInt32(FunctionCall2Coll(
				&changes->order, changes->table->keys[column].collation,
				key[column].value, changes->wanted.value)) == 0);
}

/* The part's pending deltas, or at least the wanted ones among them */
PendingScan *
scan_wanted(Changes *changes, PendingStore *store, const PendingSnapshot *snapshot)
{
	KeyRange *range = NULL;

	if (changes->wanted_column == 0)
	{
		FmgrInfo **orders = palloc(sizeof(FmgrInfo *));
		KeyBound bound = {1, &changes->wanted, orders};

		*orders = &changes->order;
		range = palloc(sizeof(KeyRange));
		*range = (KeyRange){bound, bound};
	}
	return pending_scan_begin(store, snapshot, range, ForwardScanDirection);
}
