/*
 * spill.c
 *		Pending deltas that no longer fit in memory.
 *
 * A run is entries in key order, cut into blocks.  The first key of each block
 * stays in memory, so that finding a key reads one block of a run; so does a
 * Bloom filter, so that a run without the key is seldom read at all.
 *
 * A block is its keys' records, then the offset of each, then their number.  A
 * record is the key, then its entries oldest first, each as its versions newest
 * first.
 *
 * All runs share one temporary file, which lasts until the transaction ends.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/resowner.h"

#include "write/pending_store.h"
#include "write/temp_file.h"

/* A block ends after this many bytes, if it has the entries to be worth its key. */
#define BLOCK_BYTES 7168
#define BLOCK_MIN_ENTRIES 32
#define BLOCK_MAX_BYTES (1024 * 1024)

/*
 * A key sets four bits in one word of the filter, which then lets about 2% of
 * other keys pass.  PostgreSQL's bloomfilter.c takes a megabyte at the least.
 */
#define KEYS_PER_FILTER_WORD 6

typedef struct RunBlock
{
	off_t offset;
	int size;
	NullableDatum first_key[FLEXIBLE_ARRAY_MEMBER];
} RunBlock;

/* What comes after a version in its record */
typedef enum Follower
{
	OLDER_VERSION,
	LATER_ENTRY,
	END_OF_RECORD
} Follower;

/* Precedes a version's values */
typedef struct VersionHeader
{
	uint64 epoch;
	CommandId erased_by;
	bool has_delta;
	uint8 follower;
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

static inline uint64 *
filter_word(const Run *run, uint32 key_hash)
{
	return &run->filter[key_hash % run->filter_words];
}

static inline uint64
filter_bits(uint32 key_hash)
{
	uint32 mixed = murmurhash32(key_hash);
	uint64 bits = 0;

	for (int i = 0; i < 4; i++, mixed /= 64)
		bits |= UINT64CONST(1) << (mixed % 64);
	return bits;
}

bool
run_may_hold(const Run *run, uint32 key_hash)
{
	return (*filter_word(run, key_hash) & filter_bits(key_hash)) ==
		   filter_bits(key_hash);
}

static void
put_versions(StringInfo out, const CounterTable *table, const Entry *entry)
{
	Assert(entry->newest != NULL);
	for (const Version *version = entry->newest; version != NULL;
		 version = version->older)
	{
		VersionHeader header;

		memset(&header, 0, sizeof(header));
		header.epoch = version->epoch;
		header.erased_by = version->erased_by;
		header.has_delta = version->has_delta;
		if (version->older != NULL)
			header.follower = OLDER_VERSION;
		else
			header.follower = entry->later != NULL ? LATER_ENTRY : END_OF_RECORD;
		appendBinaryStringInfo(out, (char *) &header, sizeof(header));
		if (version->has_delta)
			put_values(out, table->columns + table->nkeys, version->values,
					   table->nvalues);
	}
}

/* The writer's buffers are in the current memory context, and the run in the store's. */
void
run_begin_write(RunWriter *writer, const PendingStore *store, int64 most_keys)
{
	Run *run = MemoryContextAllocZero(store->context, sizeof(Run));

	if (file < 0)
		open_file();
	run->filter_words = (uint32) (most_keys / KEYS_PER_FILTER_WORD + 1);
	run->filter =
		MemoryContextAllocExtended(store->context, run->filter_words * sizeof(uint64),
								   MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	run->written = current_epoch();
	run->void_from = EPOCH_NEVER;
	*writer = (RunWriter){.store = store, .run = run};
	initStringInfo(&writer->block);
	initStringInfo(&writer->offsets);
}

static void
begin_block(RunWriter *writer, const NullableDatum *key)
{
	const CounterTable *table = writer->store->table;
	MemoryContext caller = MemoryContextSwitchTo(writer->store->context);
	RunBlock *block =
		palloc(offsetof(RunBlock, first_key) + table->nkeys * sizeof(NullableDatum));

	row_copy(table, block->first_key, key, table->nkeys);
	writer->run->blocks = lappend(writer->run->blocks, block);
	MemoryContextSwitchTo(caller);
}

static void
end_block(RunWriter *writer)
{
	RunBlock *block = llast(writer->run->blocks);
	StringInfo bytes = &writer->block;
	int count = writer->offsets.len / (int) sizeof(int);

	CHECK_FOR_INTERRUPTS();
	appendBinaryStringInfo(bytes, writer->offsets.data, writer->offsets.len);
	appendBinaryStringInfo(bytes, (char *) &count, sizeof(count));
	temp_file_write(file, bytes, file_size);
	block->offset = file_size;
	block->size = bytes->len;
	file_size += bytes->len;
	resetStringInfo(bytes);
	resetStringInfo(&writer->offsets);
}

/* Adds a key, which follows all those before.  One that was rolled back is left out. */
void
run_write(RunWriter *writer, const Entry *entry)
{
	const CounterTable *table = writer->store->table;
	StringInfo bytes = &writer->block;
	uint32 hash;

	if (entry->newest == NULL)
		return;
	if (bytes->len == 0)
		begin_block(writer, entry->key);
	hash = key_hash(table, entry->key);
	*filter_word(writer->run, hash) |= filter_bits(hash);
	writer->run->nkeys++;

	appendBinaryStringInfo(&writer->offsets, (char *) &bytes->len, sizeof(int));
	put_values(bytes, table->columns, entry->key, table->nkeys);
	for (; entry != NULL; entry = entry->later)
		put_versions(bytes, table, entry);
	if (bytes->len >= (writer->offsets.len / sizeof(int) >= BLOCK_MIN_ENTRIES
						   ? BLOCK_BYTES
						   : BLOCK_MAX_BYTES))
		end_block(writer);
}

/* NULL if there was nothing to write */
Run *
run_end_write(RunWriter *writer)
{
	if (writer->block.len > 0)
		end_block(writer);
	if (writer->run->nkeys > 0)
		return writer->run;
	run_free(writer->run, writer->store->table);
	return NULL;
}

/* Frees its memory.  Its part of the file is not used again. */
void
run_free(Run *run, const CounterTable *table)
{
	ListCell *cell;

	foreach(cell, run->blocks)
	{
		const NullableDatum *key = ((RunBlock *) lfirst(cell))->first_key;

		for (int i = 0; i < table->nkeys; i++)
			if (!table->columns[i].byval && !key[i].isnull)
				pfree(DatumGetPointer(key[i].value));
	}
	list_free_deep(run->blocks);
	pfree(run->filter);
	pfree(run);
}

/* One of the integers at the end of the block, counted from the last */
static int
trailer(const RunReader *reader, int position)
{
	int value;

	memcpy(&value,
		   reader->block.data + reader->block.len - (position + 1) * sizeof(int),
		   sizeof(int));
	return value;
}

static void
read_block(RunReader *reader, int number)
{
	const RunBlock *block = list_nth(reader->run->blocks, number);

	temp_file_read(file, &reader->block, block->size, block->offset);
	reader->block_number = number;
	reader->nentries = trailer(reader, 0);
}

/* Leaves the block's cursor at the record's first version. */
static NullableDatum *
read_key_at(RunReader *reader, int position, NullableDatum *key)
{
	Assert(position >= 0 && position < reader->nentries);
	reader->block.cursor = trailer(reader, reader->nentries - position);
	get_values(&reader->block, key, reader->table->nkeys);
	return key;
}

/* Does the key sort below the cut that a scan's start makes, whichever way it runs? */
static bool
is_below_cut(const Start *start, const NullableDatum *key)
{
	return is_before_start(start, key) == ScanDirectionIsForward(start->direction);
}

/* The last block that begins below the cut, or else the first */
static int
block_at_cut(const Run *run, const Start *start)
{
	int low = 0;
	int high = list_length(run->blocks) - 1;

	while (low < high)
	{
		int middle = (low + high + 1) / 2;

		if (is_below_cut(start,
						 ((RunBlock *) list_nth(run->blocks, middle))->first_key))
			low = middle;
		else
			high = middle - 1;
	}
	return low;
}

static int
count_keys_below_cut(RunReader *reader, const Start *start)
{
	NullableDatum key[INDEX_MAX_KEYS];
	int low = 0;
	int high = reader->nentries;

	while (low < high)
	{
		int middle = (low + high) / 2;

		if (is_below_cut(start, read_key_at(reader, middle, key)))
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* The reader's buffer is in the current memory context. */
void
run_begin_read(RunReader *reader, const Run *run, const Start *start)
{
	*reader =
		(RunReader){.table = start->table, .run = run, .direction = start->direction};
	initStringInfo(&reader->block);
	read_block(reader, block_at_cut(run, start));
	reader->next = count_keys_below_cut(reader, start);
	if (ScanDirectionIsBackward(start->direction))
		reader->next--;
}

/* Reads one entry's versions, less those that were rolled back.  False at the record's end. */
static bool
get_versions(RunReader *reader, Entry *entry)
{
	StringInfo in = &reader->block;
	Version **link = &entry->newest;
	VersionHeader header;

	do
	{
		Version *version = palloc0(version_size(reader->table));

		memcpy(&header, in->data + in->cursor, sizeof(header));
		in->cursor += sizeof(header);
		version->epoch = header.epoch;
		version->erased_by = header.erased_by;
		version->has_delta = header.has_delta;
		if (header.has_delta)
			get_values(in, version->values, reader->table->nvalues);
		if (version->epoch < reader->run->void_from)
		{
			*link = version;
			link = &version->older;
		}
	} while (header.follower == OLDER_VERSION);
	return header.follower == LATER_ENTRY;
}

/* The next key's oldest entry, in the current memory context, or NULL. */
Entry *
run_read(RunReader *reader)
{
	Entry *oldest;

	if (reader->next < 0 || reader->next == reader->nentries)
	{
		int number = reader->block_number + reader->direction;

		if (number < 0 || number == list_length(reader->run->blocks))
			return NULL;
		read_block(reader, number);
		reader->next =
			ScanDirectionIsForward(reader->direction) ? 0 : reader->nentries - 1;
	}

	oldest = palloc0(sizeof(Entry));
	oldest->key = read_key_at(reader, reader->next,
							  palloc(reader->table->nkeys * sizeof(NullableDatum)));
	for (Entry *entry = oldest; get_versions(reader, entry); entry = entry->later)
	{
		entry->later = palloc0(sizeof(Entry));
		entry->later->key = oldest->key;
	}
	reader->next += reader->direction;
	return oldest;
}
