/*
 * collect.c
 *		The way into the write path.
 *
 * Whatever can be known to fail is checked here, at the call, and the leaf
 * table is locked here, so that the commit has only the writing left to do.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "utils/lsyscache.h"

#include "table/kind.h"
#include "table/node.h"
#include "table/storage.h"
#include "write/pending.h"
#include "write/write.h"

static inline void
check_not_null(const CounterTable *table, const NullableDatum *row, int from, int to)
{
	for (int i = from; i < to; i++)
		if (unlikely(row[i].isnull) && table->columns[i].notnull)
			ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					errmsg("column \"%s\" of counter \"%s\" must not be null",
						   name_in_view(table, &table->columns[i]),
						   get_rel_name(table->view)));
}

static inline Size
value_bytes(const Column *column, Datum value)
{
	Pointer stored = DatumGetPointer(value);

	if (column->len > 0)
		return column->len;
	if (VARATT_IS_EXTERNAL(stored) || VARATT_IS_COMPRESSED(stored))
		return toast_raw_datum_size(value) - VARHDRSZ;
	return VARSIZE_ANY_EXHDR(stored);
}

/* Of a row's first columns, before any compression */
Size
row_bytes(const CounterTable *table, const NullableDatum *row, int ncolumns)
{
	Size bytes = 0;

	for (int i = 0; i < ncolumns; i++)
		if (!row[i].isnull)
			bytes += value_bytes(&table->columns[i], row[i].value);
	return bytes;
}

/* Raises an error for a key that could not be stored. */
void
check_key(const CounterTable *table, const NullableDatum *key)
{
	Size bytes = row_bytes(table, key, table->nkeys);

	check_not_null(table, key, 0, table->nkeys);
	if (unlikely(bytes > MAX_KEY_BYTES))
		ereport(
			ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			errmsg("key is too long for counter \"%s\"",
				   get_rel_name(count_shown_for(table->view))),
			errdetail("The key has %zu bytes, and the limit is %d.", bytes,
					  MAX_KEY_BYTES),
			OidIsValid(table->whole) || table->kind->file != NULL
				? errhint(
					  "A count through joins makes a key of the values that it reads from a row. Leave long ones out of its query, and join them when you read it.")
				: errhint("Count under a hash of the key, such as md5()."));
}

static void
check_constraints(CounterTable *table, const NullableDatum *row)
{
	const char *violated = violated_check(table, row);

	if (violated != NULL)
		ereport(ERROR, errcode(ERRCODE_CHECK_VIOLATION),
				errmsg("new row for counter \"%s\" violates check constraint \"%s\"",
					   get_rel_name(table->view), violated),
				errdetail("Failing key has %s.", key_as_condition(table, row)));
}

/* Raises an error for a row that could not be written, or returns its locked leaf table. */
CounterTable *
check_row(CounterTable *root, const NullableDatum *row)
{
	CounterTable *leaf = root;

	check_key(root, row);
	if (root->partitioned &&
		(leaf = table_for_key(root, row, RowExclusiveLock)) == NULL)
		ereport(ERROR, errcode(ERRCODE_CHECK_VIOLATION),
				errmsg("no partition of counter \"%s\" found for key",
					   get_rel_name(root->view)),
				errdetail("Failing key has %s.", key_as_condition(root, row)),
				errhint("Create a partition of %s that holds it.", root->name));
	refuse_copy_of_publisher(
		leaf); /* also an error if the session has lost its node_id */
	if (unlikely(!leaf->writable))
		table_prepare_for_writes(leaf);
	if (unlikely(leaf->storage->check_caller != NULL))
		leaf->storage->check_caller(leaf);
	check_not_null(leaf, row, leaf->nkeys, leaf->ncolumns);
	if (leaf->checks != NULL)
		check_constraints(leaf, row);
	return leaf;
}

/*
 * Adds a row to a counter, as part of this transaction.  The caller has
 * checked privileges and opened the counter with RowExclusiveLock, and
 * provides a short-lived memory context.
 */
void
collect(CounterTable *root, const NullableDatum *row)
{
	pending_add(check_row(root, row), row);
}
