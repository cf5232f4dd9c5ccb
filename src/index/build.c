/*
 * build.c
 *		Building an index on totals, and with the first one the index of unsettled keys.
 *
 * Beside writers, each leaf's index is built as by CREATE INDEX CONCURRENTLY, under
 * a name that marks it as unfinished.  A last, short transaction gives them their
 * names, and on a partitioned table their parent.  So whatever a failure or a crash
 * leaves behind can be told from a finished index, and is dropped then or by the
 * next build.
 *
 * Locking rules: ShareUpdateExclusiveLock on the view, held for the session, keeps
 * out another build and any change of the counter's columns.  Partitions may still
 * come and go.  The last transaction holds writers off only on a partitioned table.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_opclass.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/portal.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "support/pinning.h"
#include "support/subtransaction.h"
#include "table/kind.h"
#include "table/node.h"
#include "table/totals_index.h"
#include "write/changes.h"

#define UNSETTLED_LABEL "unsettled"

/* After a cancel, the user is waiting. */
#define CLEANUP_LOCK_TIMEOUT "500ms"

/* An index that this build has made, and its name to be */
typedef struct Unfinished
{
	Oid index;
	Oid leaf;
	const char *label;
} Unfinished;

/* A statement for the root bucket table, with its expressions already analysed */
static IndexStmt *
new_statement(List *columns, List *conditions)
{
	IndexStmt *statement = makeNode(IndexStmt);

	statement->accessMethod = "btree";
	statement->indexParams = copyObject(columns);
	statement->whereClause = (Node *) make_ands_explicit(copyObject(conditions));
	statement->transformed = true;
	return statement;
}

static IndexStmt *
totals_statement(const CounterTable *root, const IndexRequest *request)
{
	int32 bucket =
		OidIsValid(root->unsettled_index) ? root->settled_bucket : first_own_bucket();

	if (request->needs_bounds)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot index a min or max that the counter does not store"));
	return new_statement(request->columns,
						 lcons(make_bucket_test(root->bucket.attnum, true, bucket),
							   list_copy(request->shown)));
}

static List *
opclass_name(Oid opclass)
{
	HeapTuple tuple = SearchSysCache1(CLAOID, ObjectIdGetDatum(opclass));
	Form_pg_opclass form;
	List *name;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for operator class %u", opclass);
	form = (Form_pg_opclass) GETSTRUCT(tuple);
	name = list_make2(makeString(get_namespace_name(form->opcnamespace)),
					  makeString(pstrdup(NameStr(form->opcname))));
	ReleaseSysCache(tuple);
	return name;
}

/* Ordered as in the key's index.  Naming what is the default would take USAGE on its schema. */
static IndexElem *
key_column(const CounterTable *root, int position)
{
	const Column *key = &root->columns[position];
	Oid collation = root->keys[position].collation;
	Oid opclass = get_index_column_opclass(root->index, position + 1);
	IndexElem *column = makeNode(IndexElem);

	column->name = key->name;
	if (opclass != GetDefaultOpClass(key->type, BTREE_AM_OID))
		column->opclass = opclass_name(opclass);
	if (collation != key->collation)
		column->collation = list_make2(makeString(get_namespace_name(GetSysCacheOid1(
										   COLLOID, Anum_pg_collation_collnamespace,
										   ObjectIdGetDatum(collation)))),
									   makeString(get_collation_name(collation)));
	return column;
}

/* NULL if the table has that index already */
static IndexStmt *
unsettled_statement(const CounterTable *root)
{
	List *columns = NIL;

	if (OidIsValid(root->unsettled_index))
		return NULL;
	for (int i = 0; i < root->nkeys; i++)
		columns = lappend(columns, key_column(root, i));
	return new_statement(columns, list_make1(make_bucket_test(
									  root->bucket.attnum, false, first_own_bucket())));
}

static char *
choose_name(Oid after, const char *label, Oid table)
{
	return ChooseRelationName(get_rel_name(after), label, "idx",
							  get_rel_namespace(table), false);
}

/* The caller has pushed a snapshot, which a concurrent build pops. */
static Oid
define_index(Oid relid, IndexStmt *statement, char *name)
{
	ObjectAddress index;

	statement->idxname = name;
	index = define_checked_index(relid, statement);
	CommandCounterIncrement();
	return index.objectId;
}

void
announce_index(Oid view)
{
	const CounterTable *root = counter_open(view, AccessShareLock);

	if (root->kind->after_new_index != NULL)
		root->kind->after_new_index(root);
}

/* On a partitioned table, a leaf's matching index is attached and not built again. */
static void
define_on_root(const IndexRequest *request, IndexStmt *totals, IndexStmt *unsettled)
{
	Oid root = counter_open(request->view, AccessShareLock)->relid;

	LockRelationOid(root, ShareLock);
	(void) leaf_tables(root, ShareLock);
	(void) define_index(root, totals, request->name);
	if (unsettled != NULL)
		(void) define_index(root, unsettled, choose_name(root, UNSETTLED_LABEL, root));
}

static void
drop_unfinished_indexes(Oid view)
{
	const CounterTable *root = counter_open(view, AccessShareLock);
	ListCell *leaf;
	ListCell *cell;

	foreach(leaf, leaf_tables(root->relid, AccessShareLock))
		foreach(cell, catalog_oids(IndexRelationId, IndexIndrelidIndexId,
								   Anum_pg_index_indrelid, lfirst_oid(leaf),
								   Anum_pg_index_indexrelid, NULL))
		{
			const char *name = get_rel_name(lfirst_oid(cell));

			if (name == NULL || strncmp(name, UNFINISHED, strlen(UNFINISHED)) != 0 ||
				get_rel_relispartition(lfirst_oid(cell)))
				continue;
			LockRelationOid(lfirst_oid(leaf), AccessExclusiveLock);
			drop_relation(lfirst_oid(cell), DROP_RESTRICT);
			CommandCounterIncrement();
		}
}

/* Holds writers off until the transaction ends, as CREATE INDEX does. */
void
build_index_now(Oid view, const char *columns, text *name)
{
	const CounterTable *root = open_to_index(view, ShareUpdateExclusiveLock);
	const IndexRequest *request = make_index_request(root, columns, name);

	drop_unfinished_indexes(view);
	root = counter_open(view, AccessShareLock);
	define_on_root(request, totals_statement(root, request), unsettled_statement(root));
	note_unsettled_key();
}

/* Also leaves us without a snapshot, which another concurrent build would wait for. */
static void
next_transaction(void)
{
	MemoryContext context = CurrentMemoryContext;

	ForgetPortalSnapshots();
	CommitTransactionCommand();
	StartTransactionCommand();
	MemoryContextSwitchTo(context);
}

/*
 * The build will wait for these transactions.  If it is cancelled for that, it had
 * best not have made anything yet: they would keep that from being dropped.
 */
static void
wait_for_open_transactions(Oid root)
{
	TransactionId xmin = GetTransactionSnapshot()->xmin;
	LOCKTAG tag;

	next_transaction();
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, root);
	WaitForLockers(tag, ShareLock, false);
	WaitForOlderSnapshots(xmin, false);
}

/* A partition may have its columns in another order. */
static IndexStmt *
for_leaf(const IndexStmt *of_root, Oid root_oid, Oid leaf_oid)
{
	IndexStmt *statement = copyObject(unconstify(IndexStmt *, of_root));
	Relation root = table_open(root_oid, NoLock);
	Relation leaf = table_open(leaf_oid, NoLock);
	ListCell *cell;

	foreach(cell, statement->indexParams)
	{
		IndexElem *column = lfirst(cell);

		column->expr =
			linitial(map_partition_varattnos(list_make1(column->expr), 1, leaf, root));
	}
	statement->whereClause = linitial(
		map_partition_varattnos(list_make1(statement->whereClause), 1, leaf, root));
	statement->concurrent = true;
	table_close(leaf, NoLock);
	table_close(root, NoLock);
	return statement;
}

/* Appends an Unfinished, unless the leaf has left the counter. */
static List *
build_on_leaf(List *built, Oid root, Oid leaf, const IndexStmt *statement,
			  const char *label)
{
	MemoryContext context = CurrentMemoryContext;
	Unfinished *unfinished = palloc(sizeof(Unfinished));

	next_transaction();
	LockRelationOid(root, AccessShareLock);
	LockRelationOid(leaf, ShareUpdateExclusiveLock);
	if (!is_or_is_under(leaf, root))
		return built;

	PushActiveSnapshot(GetTransactionSnapshot());
	*unfinished = (Unfinished){.leaf = leaf, .label = label};
	unfinished->index =
		define_index(leaf, for_leaf(statement, root, leaf),
					 ChooseRelationName(UNFINISHED, psprintf("%u", leaf), "idx",
										get_rel_namespace(leaf), false));
	MemoryContextSwitchTo(context);
	return lappend(built, unfinished);
}

static void
name_indexes(const IndexRequest *request, Oid root, List *built)
{
	ListCell *cell;

	foreach(cell, built)
	{
		const Unfinished *unfinished = lfirst(cell);
		bool is_requested =
			unfinished->leaf == root && unfinished->label == request->label;

		LockRelationOid(unfinished->leaf, ShareUpdateExclusiveLock);
		if (unfinished->leaf != root && get_rel_name(unfinished->index) == NULL)
			continue;
		RenameRelationInternal(
			unfinished->index,
			is_requested
				? request->name
				: choose_name(unfinished->leaf, unfinished->label, unfinished->leaf),
			false, true);
		CommandCounterIncrement();
	}
}

static void
build_and_finish(const IndexRequest *request, Progress *progress)
{
	const CounterTable *root = counter_open(request->view, AccessShareLock);
	IndexStmt *totals = totals_statement(root, request);
	IndexStmt *unsettled = unsettled_statement(root);
	List *leaves = leaf_tables(root->relid, NoLock);
	bool partitioned = root->partitioned;
	Oid root_oid = root->relid;
	List *built = NIL;
	ListCell *cell;

	foreach(cell, leaves)
	{
		built =
			build_on_leaf(built, root_oid, lfirst_oid(cell), totals, request->label);
		if (unsettled != NULL)
			built = build_on_leaf(built, root_oid, lfirst_oid(cell), unsettled,
								  UNSETTLED_LABEL);
		if (progress_is_due(progress))
			ereport(NOTICE,
					errmsg("building index \"%s\": %d of %d tables done", request->name,
						   foreach_current_index(cell) + 1, list_length(leaves)));
	}

	next_transaction();
	PushActiveSnapshot(GetTransactionSnapshot());
	LockRelationOid(root_oid, partitioned ? ShareLock : ShareUpdateExclusiveLock);
	name_indexes(request, root_oid, built);
	if (partitioned)
		define_on_root(request, totals, unsettled);
	announce_index(request->view);
	note_unsettled_key();
	PopActiveSnapshot();
	next_transaction();
}

static void
drop_unfinished_indexes_soon(Oid view)
{
	pin_setting("lock_timeout", CLEANUP_LOCK_TIMEOUT);

	/* If another build has begun, they are its to drop. */
	if (ConditionalLockRelationOid(view, ShareUpdateExclusiveLock) &&
		get_rel_name(view) != NULL)
		drop_unfinished_indexes(view);
}

/* Ends the failed transaction, as SPI_rollback would, and removes what was built. */
static void
clean_up(Oid view)
{
	MemoryContext context = CurrentMemoryContext;
	int guc_level;

	AbortCurrentTransaction();
	StartTransactionCommand();
	MemoryContextSwitchTo(context);

	PushActiveSnapshot(GetTransactionSnapshot());
	guc_level = NewGUCNestLevel();
	if (try_on_relation(drop_unfinished_indexes_soon, view) != NULL)
		ereport(
			WARNING, errcode(ERRCODE_OBJECT_IN_USE),
			errmsg("could not drop the unfinished index on counter \"%s\"",
				   get_rel_name(view)),
			errhint("The next sc_create_index() on it will. Or drop the indexes whose "
					"names begin with \"%s\".",
					UNFINISHED));
	AtEOXact_GUC(false, guc_level);
	PopActiveSnapshot();
	next_transaction();
}

/*
 * For a procedure that the client itself has called, outside a transaction block.
 * It must not be connected to SPI, and its memory context must outlast transactions.
 */
void
build_index_beside_writers(Oid view, const char *columns, text *name,
						   Progress *progress)
{
	LockRelId lock = {.relId = view, .dbId = MyDatabaseId};
	MemoryContext context = CurrentMemoryContext;
	const CounterTable *root;
	const IndexRequest *request;

	next_transaction();
	LockRelationIdForSession(&lock, ShareUpdateExclusiveLock);
	AcceptInvalidationMessages();
	root = open_to_index(view, AccessShareLock);
	request = make_index_request(root, columns, name);
	wait_for_open_transactions(root->relid);

	PushActiveSnapshot(GetTransactionSnapshot());
	drop_unfinished_indexes(request->view);
	PopActiveSnapshot();
	next_transaction();

	PG_TRY();
	{
		build_and_finish(request, progress);
	}
	PG_CATCH();
	{
		ErrorData *failure;

		MemoryContextSwitchTo(context);
		failure = CopyErrorData();
		FlushErrorState();
		clean_up(request->view);
		ReThrowError(failure);
	}
	PG_END_TRY();
	UnlockRelationIdForSession(&lock, ShareUpdateExclusiveLock);
}
