/*
 * typed.h
 *		Turning a user's table into a counter and back.
 */
#ifndef SC_TYPED_H
#define SC_TYPED_H

#include "table/kind.h"

/* shard.c */
extern const CounterKind typed_kind;

/* indexes.c */
extern List *take_plain_indexes(Oid table);
extern void give_totals_indexes(List *indexes, Oid view);
extern List *take_totals_indexes(const CounterTable *root);
extern void give_plain_indexes(List *indexes, Oid table);

/* unmerged.c */
extern void rewrite_frozen(Oid leaf);
extern void unmerged_init(void);

/* shardable.c */
extern Bitmapset *index_key_columns(Oid index);
extern Oid check_shardable(Relation rel);
extern Oid find_merge_aggregate(Oid type, Oid table_schema);
extern void report_unmergeable(const char *column, Oid type, const char *remedy);

#endif /* SC_TYPED_H */
