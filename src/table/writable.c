/*
 * writable.c
 *		Finding out ahead of the commit whether a key can be written.
 *
 * The table itself is vetted once for each description of it.  Its CHECK
 * constraints, which read only key columns (rules.c), are run on each key, as
 * the table's owner.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/rel.h"

#include "support/evaluator.h"
#include "support/role.h"
#include "support/subtransaction.h"
#include "table/storage.h"
#include "table/totals_index.h"

typedef struct KeyChecks
{
	List *names;
	Evaluator *conditions;
} KeyChecks;

/* The owner can revoke its own privileges, and the upsert runs with them. */
void
check_owner_can_write(const CounterTable *table)
{
	AclMode needed = ACL_SELECT | ACL_INSERT | ACL_UPDATE;

	if (pg_class_aclmask(table->relid, table->owner, needed, ACLMASK_ALL) != needed)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for table %s", get_rel_name(table->relid)),
				errdetail("A counter is written with the privileges of its owner."),
				errhint("Run: GRANT ALL ON %s TO %s;", table->name,
						quote_identifier(GetUserNameFromId(table->owner, false))));
}

/* NULL if the table has no CHECK constraints */
static KeyChecks *
prepare_checks(CounterTable *table, Relation rel)
{
	List *conditions = NIL;
	MemoryContext context;
	MemoryContext caller;
	TupleDesc tupdesc;
	KeyChecks *checks;
	SavedRole saved;

	if (RelationGetDescr(rel)->constr == NULL ||
		RelationGetDescr(rel)->constr->num_check == 0)
		return NULL;

	context = AllocSetContextCreate(CurrentMemoryContext, "sharded_counter checks",
									ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);
	/* Any catalog lookup may rebuild the relcache entry, and free its descriptor. */
	tupdesc = CreateTupleDescCopyConstr(RelationGetDescr(rel));
	checks = palloc0(sizeof(KeyChecks));

	/* Planning runs functions on constants. */
	become_owner(table->owner, true, &saved);
	for (int i = 0; i < tupdesc->constr->num_check; i++)
	{
		ConstrCheck *check = &tupdesc->constr->check[i];
		Expr *condition;

		if (!check_is_enforced(check))
			continue;
		condition = stringToNode(check->ccbin);
		table_watch_row_types(table, (Node *) condition);
		checks->names = lappend(checks->names, check->ccname);
		conditions = lappend(conditions, expression_planner(condition));
	}
	restore_role(&saved);
	checks->conditions = evaluator_create(conditions, tupdesc, table->owner);

	MemoryContextSwitchTo(caller);
	MemoryContextSetParent(context, table->context);
	return checks;
}

/* Are its entries no longer than those of the key's own index, which always fit? */
static bool
is_index_of_key_columns(const CounterTable *table, Relation index)
{
	Bitmapset *unused = bms_make_singleton(table->bucket.attnum);

	if (index->rd_rel->relam != BTREE_AM_OID ||
		!heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL))
		return false;
	for (int i = 0; i < table->nkeys; i++)
		unused = bms_add_member(unused, table->columns[i].attnum);
	for (int i = 0; i < index->rd_index->indnatts; i++)
	{
		if (!bms_is_member(index->rd_index->indkey.values[i], unused))
			return false;
		unused = bms_del_member(unused, index->rd_index->indkey.values[i]);
	}
	return true;
}

/* Call when pin_settings and has_plain_writes allow for all else. */
static void
allow_for_index(CounterTable *table, Relation rel, Oid index_oid)
{
	Relation index = index_open(index_oid, AccessShareLock);
	int32 settled_bucket;

	if (is_totals_index(index, table->bucket.attnum))
	{
		table->indexes_values = true;
		watch_totals_index(table, rel, index);
		if (calls_users_code((Node *) totals_index_columns(index), NULL))
		{
			table->pin_settings = true;
			table->has_plain_writes = false;
		}
	}
	else if (!is_unsettled_index(index, table, &settled_bucket))
	{
		table->pin_settings = true;
		table->has_plain_writes &= is_index_of_key_columns(table, index);
	}
	index_close(index, AccessShareLock);
}

/* A merge can outgrow a length or a precision, which only the UPDATE would notice. */
static bool
has_bounded_values(const CounterTable *table)
{
	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (table->columns[i].typmod >= 0)
			return true;
	return false;
}

/* A write to a partition tests its bounds, by operator classes that need not be the key's. */
static bool
bounds_run_user_code(Relation rel)
{
	bool found = false;
	ListCell *cell;

	if (!rel->rd_rel->relispartition)
		return false;
	foreach(cell, get_partition_ancestors(RelationGetRelid(rel)))
	{
		Relation parent = table_open(lfirst_oid(cell), AccessShareLock);
		PartitionKey key = RelationGetPartitionKey(parent);

		for (int i = 0; i < key->partnatts; i++)
			found |= !is_written_in_c(key->partsupfunc[i].fn_oid);
		table_close(parent, NoLock);
	}
	return found;
}

/* Refuses what the table cannot honour, once for each description of it. */
void
table_prepare_for_writes(CounterTable *table)
{
	MemoryContext caller;
	bool runs_user_code;
	Relation rel;
	ListCell *cell;

	if (table->writable)
		return;
	rel = open_bucket_table(table);
	refuse_unsupported(rel, table->index, false);
	table->storage->check_writable(table);
	table->checks = prepare_checks(table, rel);

	caller = MemoryContextSwitchTo(table->context);
	table->indexes = RelationGetIndexList(rel);
	MemoryContextSwitchTo(caller);

	table->has_row_triggers =
		rel->trigdesc != NULL &&
		(rel->trigdesc->trig_insert_after_row || rel->trigdesc->trig_update_after_row);
	table->has_write_triggers =
		table->has_row_triggers ||
		(rel->trigdesc != NULL && (rel->trigdesc->trig_insert_before_statement ||
								   rel->trigdesc->trig_update_before_statement));

	/* What the upsert runs as the owner must not go by the caller's search_path. */
	runs_user_code = table->checks != NULL || RelationGetStatExtList(rel) != NIL ||
					 table->has_row_triggers || table->keys_run_user_code ||
					 bounds_run_user_code(rel);
	table->pin_settings = runs_user_code;
	table->has_plain_writes = !runs_user_code && merges_without_user_code(table) &&
							  !has_bounded_values(table);
	table->index_entries = NIL;
	foreach(cell, table->indexes)
		if (lfirst_oid(cell) != table->index)
			allow_for_index(table, rel, lfirst_oid(cell));

	table->writable = true;
	table_close(rel, NoLock);
}

/* The name of a constraint that the row's key fails, or NULL */
const char *
violated_check(CounterTable *table, const NullableDatum *row)
{
	const KeyChecks *checks = table->checks;
	const char *violated = NULL;
	TupleTableSlot *input;
	MemoryContext caller;
	SavedRole saved;

	Assert(table->writable);
	if (checks == NULL)
		return NULL;

	input = evaluator_begin(checks->conditions);
	for (int i = 0; i < table->nkeys; i++)
	{
		input->tts_values[table->columns[i].attnum - 1] = row[i].value;
		input->tts_isnull[table->columns[i].attnum - 1] = row[i].isnull;
	}

	become_owner(table->owner, true, &saved);
	ResetExprContext(checks->conditions->econtext);
	caller = MemoryContextSwitchTo(checks->conditions->econtext->ecxt_per_tuple_memory);
	for (int i = 0; violated == NULL && i < list_length(checks->names); i++)
	{
		NullableDatum holds = evaluate(checks->conditions, i);

		if (!holds.isnull && !DatumGetBool(holds.value))
			violated = list_nth(checks->names, i);
	}
	MemoryContextSwitchTo(caller);
	restore_role(&saved);
	evaluator_end(checks->conditions);
	return violated;
}

static void
prepare_counter(Oid view)
{
	CounterTable *table = counter_try_open(view, AccessShareLock);

	if (table != NULL)
		table_prepare_for_writes(table);
}

/* Why the counter cannot be used, or NULL if it can or is gone */
const char *
counter_fault(Oid view)
{
	ErrorData *failure = try_on_relation(prepare_counter, view);

	if (failure == NULL)
		return NULL;
	if (!error_is_lasting(failure))
		ReThrowError(failure);
	return failure->message;
}
