/*
 * node.h
 *		Which buckets are this server's to change.
 */
#ifndef SC_NODE_H
#define SC_NODE_H

#include "table/table.h"

/* A bucket number is node * BUCKETS_PER_NODE + slot.  Stored data depends on this. */
#define BUCKETS_PER_NODE 65536

/* In a part of another counter, the bucket that only that counter's filing writes */
#define FILED_BUCKET (-1)

extern void node_init(void);
extern int32 first_own_bucket(void);
extern bool is_fed_by_other_nodes(Oid relid);
extern bool database_has_subscriptions(void);
extern bool is_within_subscription(Oid relid);
extern bool is_copy_of_publisher(Oid relid);
extern void refuse_copy_of_publisher(const CounterTable *table);
extern void refuse_rows_of_other_nodes(const CounterTable *table,
									   const NullableDatum *key);

static inline bool
is_own_bucket(int32 bucket)
{
	return (uint32) bucket - (uint32) first_own_bucket() < BUCKETS_PER_NODE;
}

#endif /* SC_NODE_H */
