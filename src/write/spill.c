/*
 * spill.c
 *		Pending deltas that no longer fit in memory.
 *
 * A run is a tree's entries in key order, cut into blocks.  The first key of
 * each block stays in memory, so that finding a key reads one block a run.
 * All runs share one temporary file, which lasts until the transaction ends.
 * A BufFile would not do: after a failed write it cannot even be closed, and
 * the transaction may carry on from a savepoint.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/datum.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "write/pending_store.h"

/* A block ends after this many bytes, if it has the entries to be worth its key. */
#define BLOCK_BYTES 8192
#define BLOCK_MIN_ENTRIES 32
#define BLOCK_MAX_BYTES (1024 * 1024)

/* Precedes a version's values */
typedef struct VersionHeader
{
	uint64 epoch;
	CommandId erased_by;
	bool has_delta;
	bool is_oldest;
} VersionHeader;

static File file = -1;
static off_t file_size;

static void
open_file(void)
{
	ResourceOwner caller = CurrentResourceOwner;

	PrepareTempTablespaces();
	CurrentResourceOwner = TopTransactionResourceOwner;
	file = OpenTemporaryFile(false);
	CurrentResourceOwner = caller;
	file_size = 0;
}

void
spill_close_file(void)
{
	File closing = file;

	file = -1;
	if (closing >= 0)
		FileClose(closing);
}

static void
put_values(StringInfo out, const Column *columns, const NullableDatum *values,
		   int count)
{
	for (int i = 0; i < count; i++)
	{
		char *end;

		enlargeStringInfo(out,
						  (int) datumEstimateSpace(values[i].value, values[i].isnull,
												   columns[i].byval, columns[i].len));
		end = out->data + out->len;
		datumSerialize(values[i].value, values[i].isnull, columns[i].byval,
					   columns[i].len, &end);
		out->len = (int) (end - out->data);
	}
}

static void
get_values(StringInfo in, NullableDatum *values, int count)
{
	char *position = in->data + in->cursor;

	for (int i = 0; i < count; i++)
		values[i].value = datumRestore(&position, &values[i].isnull);
	in->cursor = (int) (position - in->data);
}

static void
put_entry(StringInfo out, const CounterTable *table, const Entry *entry)
{
	put_values(out, table->columns, entry->key, table->nkeys);
	for (const Version *version = entry->newest; version != NULL;
		 version = version->older)
	{
		VersionHeader header;

		memset(&header, 0, sizeof(header));
		header.epoch = version->epoch;
		header.erased_by = version->erased_by;
		header.has_delta = version->has_delta;
		header.is_oldest = version->older == NULL;
		appendBinaryStringInfo(out, (char *) &header, sizeof(header));
		if (version->has_delta)
			put_values(out, table->columns + table->nkeys, version->values,
					   table->nvalues);
	}
}

static void
write_block(RunBlock *block, StringInfo bytes)
{
	errno = 0;
	if (FileWrite(file, bytes->data, bytes->len, file_size, WAIT_EVENT_BUFFILE_WRITE) !=
		bytes->len)
	{
		if (errno == 0)
			errno = ENOSPC;
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not write to file \"%s\": %m", FilePathName(file)));
	}
	block->offset = file_size;
	block->size = bytes->len;
	file_size += bytes->len;
	resetStringInfo(bytes);
}

/* Copies the store's tree to the file.  The run is in the current memory context. */
Run *
spill_write_run(PendingStore *store)
{
	const CounterTable *table = store->table;
	Run *run = palloc0(sizeof(Run));
	RBTreeIterator iterator;
	StringInfoData bytes;
	Entry *entry;
	int nentries = 0;

	if (file < 0)
		open_file();
	run->void_from = EPOCH_NEVER;
	initStringInfo(&bytes);
	rbt_begin_iterate(store->tree, LeftRightWalk, &iterator);
	while ((entry = (Entry *) rbt_iterate(&iterator)) != NULL)
	{
		if (entry->newest == NULL)
			continue;
		if (nentries++ == 0)
		{
			RunBlock *block = palloc(sizeof(RunBlock));

			block->first_key = palloc(table->nkeys * sizeof(NullableDatum));
			row_copy(table, block->first_key, entry->key, table->nkeys);
			run->blocks = lappend(run->blocks, block);
		}
		put_entry(&bytes, table, entry);
		if (bytes.len >=
			(nentries >= BLOCK_MIN_ENTRIES ? BLOCK_BYTES : BLOCK_MAX_BYTES))
		{
			CHECK_FOR_INTERRUPTS();
			write_block(llast(run->blocks), &bytes);
			nentries = 0;
		}
	}
	if (nentries > 0)
		write_block(llast(run->blocks), &bytes);
	pfree(bytes.data);
	return run;
}

/* Starts at the block where the prefix would; earlier keys may come first. */
void
spill_begin_read(RunReader *reader, const PendingStore *store, const Run *run,
				 const KeyPrefix *prefix)
{
	int low = 0;
	int high = list_length(run->blocks) - 1;

	while (low < high)
	{
		int middle = (low + high + 1) / 2;
		const RunBlock *block = list_nth(run->blocks, middle);

		if (compare_with_prefix(store->table, block->first_key, prefix) < 0)
			low = middle;
		else
			high = middle - 1;
	}
	reader->store = store;
	reader->run = run;
	reader->next_block = low;
	initStringInfo(&reader->block);
}

static void
read_block(StringInfo bytes, const RunBlock *block)
{
	int nread;

	resetStringInfo(bytes);
	enlargeStringInfo(bytes, block->size);
	nread = FileRead(file, bytes->data, block->size, block->offset,
					 WAIT_EVENT_BUFFILE_READ);
	if (nread < 0)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", FilePathName(file)));
	if (nread != block->size)
		ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("could not read file \"%s\": read %d of %d", FilePathName(file),
					   nread, block->size));
	bytes->len = nread;
}

/* The next entry, in the current memory context, or NULL. */
Entry *
spill_read_entry(RunReader *reader)
{
	const CounterTable *table = reader->store->table;
	StringInfo in = &reader->block;
	VersionHeader header;
	Entry *entry;
	Version **link;

	if (in->cursor == in->len)
	{
		if (reader->next_block == list_length(reader->run->blocks))
			return NULL;
		read_block(in, list_nth(reader->run->blocks, reader->next_block++));
	}

	entry = palloc(sizeof(Entry));
	entry->key = palloc(table->nkeys * sizeof(NullableDatum));
	get_values(in, entry->key, table->nkeys);
	link = &entry->newest;
	do
	{
		Version *version = palloc0(version_size(table));

		memcpy(&header, in->data + in->cursor, sizeof(header));
		in->cursor += sizeof(header);
		version->epoch = header.epoch;
		version->erased_by = header.erased_by;
		version->has_delta = header.has_delta;
		if (header.has_delta)
			get_values(in, version->values, table->nvalues);
		*link = version;
		link = &version->older;
	} while (!header.is_oldest);
	return entry;
}
