/*
 * in_transit.c
 *		Rows that this transaction has deleted from a default or a detached partition.
 *
 * A partition cannot be added while the default one has rows that belong in it.  So tools
 * delete those, add it, and insert them again or attach them with it.  A row that comes
 * back unchanged in the same transaction is no new arrival.
 *
 * Rows are known by a hash of 128 bits.  What a subtransaction changes is logged, and is
 * undone at the next use if that has been rolled back.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "track/inserts_only/inserts_only.h"

typedef struct Fingerprint
{
	uint64 halves[2];
} Fingerprint;

typedef struct EqualRows
{
	Fingerprint fingerprint;
	int64 count;
} EqualRows;

typedef struct Change
{
	struct Change *previous;
	EqualRows *rows;
	TransactionId made_by;
	int step;
} Change;

/* In TopTransactionContext */
static HTAB *in_transit;
static Change *last_change;

static void
forget_rows(void *arg)
{
	in_transit = NULL;
	last_change = NULL;
}

static void
create_table_of_rows(void)
{
	static MemoryContextCallback at_xact_end = {forget_rows};
	HASHCTL control = {.keysize = sizeof(Fingerprint),
					   .entrysize = sizeof(EqualRows),
					   .hcxt = TopTransactionContext};

	in_transit = hash_create("sharded_counter rows in transit", 256, &control,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	MemoryContextRegisterResetCallback(TopTransactionContext, &at_xact_end);
}

/* Every change comes after this, so those that were rolled back are the last in the log. */
static void
undo_rolled_back_changes(void)
{
	while (last_change != NULL &&
		   !TransactionIdIsCurrentTransactionId(last_change->made_by))
	{
		Change *change = last_change;

		change->rows->count -= change->step;
		last_change = change->previous;
		pfree(change);
	}
}

/* In a way that a rollback to a savepoint undoes */
static void
change_count(EqualRows *rows, int step)
{
	Assert(rows->count + step >= 0);
	if (IsSubTransaction())
	{
		TransactionId xid = GetCurrentTransactionId();
		Change *change = MemoryContextAlloc(TopTransactionContext, sizeof(Change));

		*change = (Change){last_change, rows, xid, step};
		last_change = change;
	}
	rows->count += step;
}

static uint64
hash_value(Datum value, Form_pg_attribute column, uint64 seed)
{
	struct varlena *whole;

	if (column->attbyval)
	{
		Datum bytes = 0;

		store_att_byval(&bytes, value, column->attlen);
		return hash_bytes_extended((unsigned char *) &bytes, sizeof(bytes), seed);
	}
	if (column->attlen > 0)
		return hash_bytes_extended((unsigned char *) DatumGetPointer(value),
								   column->attlen, seed);
	whole = PG_DETOAST_DATUM_PACKED(value);
	return hash_bytes_extended((unsigned char *) VARDATA_ANY(whole),
							   VARSIZE_ANY_EXHDR(whole), seed);
}

/* Partitions can have their columns in any order, so it is a sum over names and values. */
static Fingerprint
fingerprint_of(const Tracker *tracker, Relation rel, TupleTableSlot *row)
{
	Fingerprint sum = {{tracker->table->view, 0}};

	slot_getallattrs(row);
	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
	{
		Form_pg_attribute column = TupleDescAttr(row->tts_tupleDescriptor, i);
		const char *name = NameStr(column->attname);

		if (column->attisdropped || row->tts_isnull[i])
			continue;
		for (int half = 0; half < 2; half++)
			sum.halves[half] += hash_value(
				row->tts_values[i], column,
				hash_bytes_extended((unsigned char *) name, strlen(name), half + 1));
	}
	return sum;
}

/* The memory context is short-lived. */
void
note_row_in_transit(const Tracker *tracker, Relation rel, TupleTableSlot *row)
{
	Fingerprint fingerprint = fingerprint_of(tracker, rel, row);
	EqualRows *rows;
	bool found;

	if (in_transit == NULL)
		create_table_of_rows();
	undo_rolled_back_changes();
	rows = hash_search(in_transit, &fingerprint, HASH_ENTER, &found);
	if (!found)
		rows->count = 0;
	change_count(rows, 1);
}

bool
has_rows_in_transit(void)
{
	return in_transit != NULL;
}

/* Is this stored row one of them?  If so it has arrived.  The memory context is short-lived. */
bool
take_row_in_transit(const Tracker *tracker, Oid relid, ItemPointer tid)
{
	Relation rel = relation_open(relid, NoLock);
	TupleTableSlot *row = fetch_row_version(rel, tid);
	Fingerprint fingerprint = fingerprint_of(tracker, rel, row);
	EqualRows *rows;

	Assert(has_rows_in_transit());
	ExecDropSingleTupleTableSlot(row);
	relation_close(rel, NoLock);
	undo_rolled_back_changes();
	rows = hash_search(in_transit, &fingerprint, HASH_FIND, NULL);
	if (rows == NULL || rows->count == 0)
		return false;
	change_count(rows, -1);
	return true;
}
