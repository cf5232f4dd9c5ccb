/*
 * table.h
 *		What the rest of the extension knows about a counter's bucket table.
 *
 * A "row" is an array of NullableDatum: the key columns in index order, then
 * the merged columns.  Its layout is the same for every partition, and leaves
 * the bucket number out.  A "key" is a row of which only the key is read.
 */
#ifndef SC_TABLE_H
#define SC_TABLE_H

#include "executor/spi.h"
#include "fmgr.h"
#include "storage/lockdefs.h"
#include "utils/acl.h"
#include "utils/relcache.h"
#include "utils/sortsupport.h"

#include "compat.h"

/* The constraint trigger that ties a bucket table to its view */
#define LINK_TRIGGER "sc_counter"

/* The link trigger's argument, as sc_status shows it */
#define KIND_NAMED "named"
#define KIND_TYPED "typed"
#define KIND_TRACKED "tracked"
#define KIND_STOCK "stock"

typedef struct Column
{
	char *name;
	AttrNumber attnum;
	AttrNumber view_attnum; /* 0 unless the view shows it as it is */
	Oid type;
	int32 typmod;
	Oid collation;
	int16 len;
	bool byval;
	bool notnull;
} Column;

/* How one key column compares, from its index's operator class */
typedef struct KeyOps
{
	Oid opfamily;
	Oid opcintype;
	Oid collation;
	Oid less;
	FmgrInfo equal;
	FmgrInfo order;
	FmgrInfo hash;		 /* fn_oid is invalid if the type has none */
	bool equal_is_image; /* equal values are the same bytes */
	SortSupportData sort;
} KeyOps;

typedef enum TableStatement
{
	INSERT_ONE,
	INSERT_MANY,
	UPDATE_ONE,
	UPDATE_MANY,
	DELETE_MANY,
	NUM_TABLE_STATEMENTS
} TableStatement;

/* A bucket table, or one of its partitions.  Valid until the transaction ends. */
typedef struct CounterTable
{
	Oid relid;
	Oid view;
	Oid index; /* unique on (key columns, bucket) */
	Oid owner;
	char *name; /* for messages; a statement needs qualified_name() */
	char *kind;
	struct CounterTable *root; /* itself, unless this is a partition */
	bool partitioned;
	bool is_shard;
	bool distributed; /* by Citus, so the rows are elsewhere */

	int nkeys;
	int nvalues;
	int ncolumns; /* nkeys + nvalues */
	Column *columns;
	Column bucket;
	KeyOps *keys;			  /* nkeys, shared with the root */
	struct MergeRule *merges; /* nvalues, shared with the root */

	/* Filled in by table_prepare_for_writes */
	bool writable;
	bool pin_settings; /* do writes need a fixed search_path? */
	struct KeyChecks *checks;

	Oid remote_writer;		 /* who last added to it, if it is distributed */
	const void *verified_as; /* the built-in counter that it was found to be */
	struct Tracker *tracker; /* compiled on first use, for a tracked count */
	SPIPlanPtr plans[NUM_TABLE_STATEMENTS];
	MemoryContext context;
	bool stale;
} CounterTable;

/* cache.c */
extern void table_cache_init(void);
extern CounterTable *table_lookup(Oid relid);
extern CounterTable *table_get(Oid relid);
extern CounterTable *counter_try_open(Oid view, LOCKMODE lockmode);
extern CounterTable *counter_open(Oid view, LOCKMODE lockmode);

static inline bool
table_is_current(const CounterTable *table)
{
	return !table->stale && !table->root->stale;
}

/* Is it a counter whose rows change before the commit, and are never negative? */
static inline bool
table_is_stock(const CounterTable *table)
{
	return strcmp(table->kind, KIND_STOCK) == 0;
}

/* describe.c */
extern Oid extension_schema(void);
extern Oid linked_view(Relation rel, char **kind);
extern Oid bucket_table_of(Oid view);
extern bool describe_table(CounterTable *table, bool missing_index_ok);
extern bool is_or_is_under(Oid relid, Oid ancestor);
extern bool is_per_key_call(Node *node);
extern char *qualified_name(Oid relid);

/* rules.c */
extern void refuse_unsupported(Relation rel, Oid key_index, bool defining);
extern void refuse_addition(Relation rel, Oid key_index);
extern void table_prepare_for_writes(CounterTable *table);
extern void table_check_constraints(CounterTable *table, const NullableDatum *row);

/* route.c */
extern CounterTable *table_for_key(CounterTable *root, const NullableDatum *key,
								   LOCKMODE lockmode);

/* row.c */
extern uint32 key_hash(const CounterTable *table, const NullableDatum *key);
extern char *key_as_condition(const CounterTable *table, const NullableDatum *key);
extern char *key_for_reader(const CounterTable *table, const NullableDatum *key);
extern NullableDatum value_copy(const Column *column, NullableDatum value);
extern NullableDatum *row_alloc(const CounterTable *table);
extern void row_copy(const CounterTable *table, NullableDatum *to,
					 const NullableDatum *from, int ncolumns);

static inline int
key_compare(const CounterTable *table, const NullableDatum *a, const NullableDatum *b)
{
	for (int i = 0; i < table->nkeys; i++)
	{
		int order = ApplySortComparator(a[i].value, a[i].isnull, b[i].value,
										b[i].isnull, &table->keys[i].sort);

		if (order != 0)
			return order;
	}
	return 0;
}

#endif /* SC_TABLE_H */
