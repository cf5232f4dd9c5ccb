/*
 * saved.c
 *		Keeping what the workers could not write through a clean shutdown.
 *
 * The postmaster writes the queues to a file as it exits, when no other process is
 * left, and reads them back as it starts.  It deletes the file then, before any
 * worker can run, so that nothing is ever counted twice.
 *
 * Only a clean shutdown will do.  After any other, a worker may have committed
 * deltas that it had yet to clear.  And only a primary may take them up: a server
 * that starts in recovery may be a copy, and replay another's storing of them.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "catalog/pg_control.h"
#include "common/controldata_utils.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"

#include "async/memory.h"
#include "write/write.h"

/* Base backups leave out a name with this prefix, and a copy would count the deltas again. */
#define SAVED_FILE "pg_stat/pgsql_tmp.sharded_counter"
#define UNFINISHED_FILE SAVED_FILE ".new"

#define SAVED_FORMAT 0x53430001

/* What a queue has for launched_at until the worker that the postmaster starts has left */
#define LAUNCHED_AT_START 1

/* The file is a header, and then a record and the text of each key. */
typedef struct Header
{
	int32 format;
	int32 nqueues;
	int64 nkeys;
} Header;

typedef struct Record
{
	Delta waiting;
	Delta taken;
	int32 queue_number;
	Oid database;
	Oid view;
	int32 stripe;
	int64 key_length;
} Record;

static void
write_lane(FILE *file, const Queue *queue, int stripe, Header *header)
{
	slist_iter iter;

	slist_foreach(iter, unconstify(slist_head *, &queue->lanes[stripe].keys))
	{
		const QueuedKey *key = slist_container(QueuedKey, in_lane, iter.cur);
		Record record = {.waiting = key->waiting,
						 .taken = key->taken,
						 .queue_number = header->nqueues,
						 .database = queue->database,
						 .view = queue->view,
						 .stripe = stripe,
						 .key_length = VARSIZE(key->key) - VARHDRSZ};

		(void) fwrite(&record, sizeof(record), 1, file);
		(void) fwrite(VARDATA(key->key), 1, record.key_length, file);
		header->nkeys++;
	}
}

/* False, with errno set, unless the whole file is durably in its place. */
static bool
write_file(List *queues)
{
	FILE *file = AllocateFile(UNFINISHED_FILE, PG_BINARY_W);
	Header header = {.format = SAVED_FORMAT};
	bool written;

	if (file == NULL)
		return false;
	(void) fwrite(&header, sizeof(header), 1, file);
	for (; header.nqueues < list_length(queues); header.nqueues++)
		for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
			write_lane(file, list_nth(queues, header.nqueues), stripe, &header);
	written = !ferror(file) && fseek(file, 0, SEEK_SET) == 0 &&
			  fwrite(&header, sizeof(header), 1, file) == 1;
	return FreeFile(file) == 0 && written &&
		   durable_rename(UNFINISHED_FILE, SAVED_FILE, LOG) == 0;
}

static bool
server_stopped_cleanly(void)
{
	bool is_intact;
	DBState state = get_controlfile(DataDir, &is_intact)->state;

	return is_intact && state == DB_SHUTDOWNED;
}

/* In the postmaster, as it exits */
static void
save_queues(int code, Datum argument)
{
	List *queues;
	ListCell *cell;

	/* After a crash, not even the locks can be trusted. */
	if (!server_stopped_cleanly() || (queues = queues_with_keys()) == NIL)
		return;
	if (write_file(queues))
	{
		ereport(LOG,
				errmsg("saved unwritten asynchronous increments for the next start"));
		return;
	}
	ereport(LOG, errcode_for_file_access(),
			errmsg("could not write file \"%s\": %m", UNFINISHED_FILE));
	foreach(cell, queues)
		abandon_queue(lfirst(cell), "They could not be saved at shutdown.");
}

/* As PostgreSQL does for prepared transactions, we would sooner not start than lose them. */
static void
refuse_to_start(const char *remedy)
{
	ereport(
		FATAL, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("could not load the asynchronous increments in file \"%s\"", SAVED_FILE),
		errhint("%s, or remove the file to drop them.", remedy));
}

static void
read_exactly(FILE *file, void *buffer, Size size)
{
	if (fread(buffer, 1, size, file) != size)
		refuse_to_start("Repair the file");
}

/* NULL if nothing was saved */
static FILE *
open_file(Header *header)
{
	FILE *file = AllocateFile(SAVED_FILE, PG_BINARY_R);

	if (file == NULL && errno == ENOENT)
		return NULL;
	if (file == NULL)
		ereport(FATAL, errcode_for_file_access(),
				errmsg("could not open file \"%s\": %m", SAVED_FILE));
	read_exactly(file, header, sizeof(Header));
	if (header->format != SAVED_FORMAT)
		refuse_to_start("Start with the version of sharded_counter that wrote it");
	if (header->nqueues > max_worker_processes)
		refuse_to_start("Increase max_worker_processes");
	return file;
}

/* While the library is being preloaded, which is the only time to ask for such workers */
void
register_workers_for_saved_queues(void)
{
	Header header;
	FILE *file = open_file(&header);

	if (file == NULL)
		return;
	FreeFile(file);
	for (int number = 0; number < header.nqueues; number++)
		worker_register_at_start(number, LAUNCHED_AT_START);
}

static void
load_key(FILE *file, const Header *header, text *name)
{
	QueuedKey *key;
	Queue *queue;
	Record record;

	read_exactly(file, &record, sizeof(record));
	if ((uint64) record.key_length > MAX_KEY_BYTES ||
		(uint32) record.stripe >= NUM_STRIPES ||
		(uint32) record.queue_number >= (uint32) header->nqueues)
		refuse_to_start("Repair the file");
	SET_VARSIZE(name, VARHDRSZ + record.key_length);
	read_exactly(file, VARDATA(name), record.key_length);

	queue = &queue_memory.queues[record.queue_number];
	queue->database = record.database;
	queue->view = record.view;
	queue->launched_at = LAUNCHED_AT_START;
	if ((key = queue_restore_key(queue, record.stripe, name)) == NULL)
		refuse_to_start("Increase sharded_counter.async_memory");
	key->waiting = record.waiting;
	key->taken = record.taken;
}

static void
drop_if_recovering(void)
{
	ListCell *cell;

	if (access(STANDBY_SIGNAL_FILE, F_OK) != 0 &&
		access(RECOVERY_SIGNAL_FILE, F_OK) != 0)
		return;
	foreach(cell, queues_with_keys())
	{
		abandon_queue(
			lfirst(cell),
			"They were saved by a primary, and this server is starting in recovery.");
		queue_sweep(lfirst(cell));
	}
}

/* In the postmaster, whenever it has made the shared memory */
void
load_saved_queues(void)
{
	Header header;
	FILE *file = open_file(&header);

	Assert(!IsUnderPostmaster);
	if (file != NULL)
	{
		text *name = palloc(VARHDRSZ + MAX_KEY_BYTES);

		for (int64 i = 0; i < header.nkeys; i++)
			load_key(file, &header, name);
		pfree(name);
		FreeFile(file);
		(void) durable_unlink(SAVED_FILE, FATAL);
		drop_if_recovering();
	}
	on_shmem_exit(save_queues, 0);
}
