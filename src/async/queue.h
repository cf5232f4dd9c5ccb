/*
 * queue.h
 *		Committed increments that wait in shared memory.
 */
#ifndef SC_QUEUE_H
#define SC_QUEUE_H

#include "common/hashfn.h"
#include "datatype/timestamp.h"
#include "lib/ilist.h"
#include "nodes/pg_list.h"
#include "utils/dsa.h"

#include "compat.h"

#define NUM_STRIPES 16

/* The merge of some increments of one key */
typedef struct Delta
{
	int64 amount;
	TimestampTz last_seen;
	TimestampTz since; /* when the first arrived; 0 if there are none */
} Delta;

/* A key in one stripe of one queue */
typedef struct QueuedKey
{
	slist_node in_chain;
	slist_node in_lane;
	dsa_pointer self;
	uint64 hash;
	Delta waiting;
	Delta taken;	 /* what the worker is writing */
	uint64 reserved; /* how far committing transactions may yet move the amount */
	int reservations;
	int queue_number;
	int16 stripe;
	uint16 failures;				 /* of the taken delta, when written alone */
	char key[FLEXIBLE_ARRAY_MEMBER]; /* a text value */
} QueuedKey;

/* A queue's part of a stripe */
typedef struct Lane
{
	slist_head keys;
	int nkeys;
	bool open;
} Lane;

/* What waits for one installation of the extension, and how it has fared */
typedef struct Queue
{
	Oid database;
	Oid view;
	TimestampTz launched_at; /* identifies its worker; 0 if it has none */
	TimestampTz used_at;
	TimestampTz flushed_at;
	int64 fallbacks;
	int64 errors;
	bool failed_to_connect; /* the worker's own */
	Lane lanes[NUM_STRIPES];
} Queue;

/* One transaction's increments of a key */
typedef struct Increment
{
	const text *key;
	uint64 hash;
	int64 amount;
	QueuedKey *reservation;
} Increment;

typedef struct QueueStatus
{
	int64 pending_keys;
	TimestampTz oldest;
	TimestampTz flushed_at;
	int64 fallbacks;
	int64 errors;
} QueueStatus;

/* memory.c */
extern void queue_init(void (*load)(void));
extern bool queues_exist(void);

/* directory.c */
extern void worker_register_at_start(int queue_number, TimestampTz launched_at);
extern TimestampTz queue_request_worker(Oid view, Queue **found);
extern Queue *queue_attach(int number, TimestampTz launched_at);
extern void queue_detach(Queue *queue);
extern void queue_note_fallbacks(Oid view, int64 calls);
extern void queue_note_flush(Queue *queue);
extern void queue_note_error(Queue *queue);
extern QueueStatus queue_status(Oid view);

/* queue.c, for transactions */
extern bool queue_reserve(Queue *queue, Oid view, Increment *increments, int count);
extern void queue_resolve(Increment *increments, int count, bool committed);

/* queue.c, for the postmaster while it is alone */
extern List *queues_with_keys(void);
extern QueuedKey *queue_restore_key(Queue *queue, int stripe, const text *key);

/* queue.c, for the worker */
extern void queue_set_open(Queue *queue, bool open);
extern int queue_size(Queue *queue);
extern QueuedKey **queue_take(Queue *queue, int *count);
extern void queue_clear_taken(QueuedKey **keys, int count);
extern void queue_sweep(Queue *queue);

static inline uint64
hash_of_key(const text *key)
{
	return hash_bytes_extended((const unsigned char *) VARDATA(key),
							   (int) (VARSIZE(key) - VARHDRSZ), 0);
}

#endif /* SC_QUEUE_H */
