/*
 * key_list.c
 *		A list of keys that is written once, read once, and outlasts transactions.
 *
 * Beyond work_mem it goes to a temporary file, a chunk at a time.  A tuplestore
 * would not do: after a failed write it cannot be closed, and no transaction's end
 * closes a file that is meant to outlast it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "remove/key_list.h"
#include "write/temp_file.h"

struct KeyList
{
	int nkeys;
	Oid types[INDEX_MAX_KEYS];
	StringInfoData chunk; /* being written, or being read */
	bool is_being_read;

	File file;		   /* -1 until it is needed */
	List *chunk_sizes; /* of those in the file */
	int chunks_read;
	off_t offset;
};

/* It lasts as long as the current memory context.  End it even after an error. */
KeyList *
key_list_begin(void)
{
	KeyList *list = palloc0(sizeof(KeyList));

	initStringInfo(&list->chunk);
	list->file = -1;
	return list;
}

static void
write_chunk(KeyList *list)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(list));

	if (list->file < 0)
		list->file = OpenTemporaryFile(true);
	temp_file_write(list->file, &list->chunk, list->offset);
	list->offset += list->chunk.len;
	list->chunk_sizes = lappend_int(list->chunk_sizes, list->chunk.len);
	resetStringInfo(&list->chunk);
	MemoryContextSwitchTo(caller);
}

/* The key must point to no TOAST table, whose rows may go before it is read. */
void
key_list_add(KeyList *list, const CounterTable *table, const NullableDatum *key)
{
	Assert(!list->is_being_read);
	list->nkeys = table->nkeys;
	for (int i = 0; i < table->nkeys; i++)
		list->types[i] = table->columns[i].type;
	put_values(&list->chunk, table->columns, key, table->nkeys);
	if (list->chunk.len >= Min(work_mem, 16 * 1024) * 1024)
		write_chunk(list);
}

/* Does the table still have the key that the listed keys are values of? */
bool
key_list_fits(const KeyList *list, const CounterTable *table)
{
	if (table->nkeys != list->nkeys)
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].type != list->types[i])
			return false;
	return true;
}

/* Gives the next key, in the current memory context.  False at the end. */
bool
key_list_next(KeyList *list, NullableDatum *key)
{
	if (!list->is_being_read && list->file >= 0)
	{
		if (list->chunk.len > 0)
			write_chunk(list);
		list->offset = 0;
	}
	list->is_being_read = true;

	if (list->chunk.cursor == list->chunk.len)
	{
		if (list->chunks_read == list_length(list->chunk_sizes))
			return false;
		temp_file_read(list->file, &list->chunk,
					   list_nth_int(list->chunk_sizes, list->chunks_read++),
					   list->offset);
		list->offset += list->chunk.len;
	}
	get_values(&list->chunk, key, list->nkeys);
	return true;
}

/* Cannot fail. */
void
key_list_end(KeyList *list)
{
	if (list->file >= 0)
		FileClose(list->file);
	list->file = -1;
}
