/*
 * keys.c
 *		How keys compare and hash, which may be by a user's functions.
 *
 * An operator class can be written in SQL, and we call it in COMMIT, in workers, and
 * in the middle of the pending deltas.  So whatever may compare or hash a key does
 * so between guard_keys and unguard_keys.  The function then has a snapshot, and is
 * refused what would pull the deltas from under its caller (role.c).
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/nbtree.h"
#include "catalog/pg_amproc.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "utils/catcache.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "table/keys.h"

/* Its comparisons with other types count too: a search of the deltas may use them. */
static bool
family_is_written_in_c(Oid family)
{
	CatCList *functions;
	bool in_c = true;

	if (family < FirstNormalObjectId)
		return true;
	functions = SearchSysCacheList1(AMPROCNUM, ObjectIdGetDatum(family));
	for (int i = 0; in_c && i < functions->n_members; i++)
		in_c = is_written_in_c(
			((Form_pg_amproc) GETSTRUCT(&functions->members[i]->tuple))->amproc);
	ReleaseSysCacheList(functions);
	return in_c;
}

/*
 * An array or a range compares by its parts' functions.  So does a composite, whose
 * attributes can change, and can even lack a comparison that only some values reach.
 */
static bool
parts_run_user_code(Oid type)
{
	const TypeCacheEntry *entry;
	Oid part;

	type = getBaseType(type);
	if (type_is_rowtype(type))
		return true;
	if (type_is_multirange(type))
		return parts_run_user_code(get_multirange_range(type));
	if (type_is_range(type) &&
		!is_written_in_c(
			lookup_type_cache(type, TYPECACHE_RANGE_INFO)->rng_cmp_proc_finfo.fn_oid))
		return true;

	part = type_is_range(type) ? get_range_subtype(type) : get_element_type(type);
	if (!OidIsValid(part))
		return false;
	entry = lookup_type_cache(part, TYPECACHE_EQ_OPR | TYPECACHE_CMP_PROC |
										TYPECACHE_HASH_PROC);
	return !is_written_in_c(get_opcode(entry->eq_opr)) ||
		   !is_written_in_c(entry->cmp_proc) || !is_written_in_c(entry->hash_proc) ||
		   parts_run_user_code(part);
}

/* For one key column of the table's unique index */
void
describe_key(KeyOps *ops, Relation index, int position, const Column *column)
{
	Oid family = index->rd_opfamily[position];
	Oid input = index->rd_opcintype[position];
	Oid equal = get_opfamily_member(family, input, input, BTEqualStrategyNumber);
	Oid equal_image = get_opfamily_proc(family, input, input, BTEQUALIMAGE_PROC);
	TypeCacheEntry *defaults =
		lookup_type_cache(column->type, TYPECACHE_EQ_OPR | TYPECACHE_HASH_PROC);
	SavedRole saved;

	ops->opfamily = family;
	ops->opcintype = input;
	ops->collation = index->rd_indcollation[position];
	ops->less = get_opfamily_member(family, input, input, BTLessStrategyNumber);
	fmgr_info(get_opcode(equal), &ops->equal);
	if (defaults->eq_opr == equal && OidIsValid(defaults->hash_proc))
		fmgr_info(defaults->hash_proc, &ops->hash);
	enter_counter(&saved);
	ops->equal_is_image = OidIsValid(equal_image) &&
						  DatumGetBool(OidFunctionCall1Coll(equal_image, ops->collation,
															ObjectIdGetDatum(input)));
	leave_counter(&saved);
	/* Its operator class overlooks that a bpchar of no fixed length keeps trailing blanks. */
	if (input == BPCHAROID && column->typmod < 0)
		ops->equal_is_image = false;

	ops->sort.ssup_cxt = CurrentMemoryContext;
	ops->sort.ssup_collation = ops->collation;
	PrepareSortSupportFromOrderingOp(ops->less, &ops->sort);

	ops->runs_user_code =
		!is_written_in_c(ops->equal.fn_oid) || !is_written_in_c(ops->hash.fn_oid) ||
		!family_is_written_in_c(family) || parts_run_user_code(column->type);
}

/* An error leaves a SQL function in the middle of its statement, so it is looked up anew. */
static void
renew_functions(KeyOps *ops)
{
	SortSupportData sort = {.ssup_cxt = ops->sort.ssup_cxt,
							.ssup_collation = ops->collation};

	if (OidIsValid(ops->hash.fn_oid))
		fmgr_info_cxt(ops->hash.fn_oid, &ops->hash, sort.ssup_cxt);
	PrepareSortSupportFromOrderingOp(ops->less, &sort);
	ops->sort = sort;
}

KeyGuard
guard_user_code(const CounterTable *table)
{
	KeyGuard guard = {table->keys};

	for (int i = 0; table->keys->are_running && i < table->nkeys; i++)
		renew_functions(&table->keys[i]);
	table->keys->are_running = true;
	enter_counter(&guard.saved);
	return guard;
}

/* key_compare's way for a table whose keys run a user's code */
int
guarded_key_compare(const CounterTable *table, const NullableDatum *a,
					const NullableDatum *b)
{
	KeyGuard guard = guard_keys(table);
	int order = unguarded_key_compare(table, a, b);

	unguard_keys(guard);
	return order;
}

/* The same for equal keys, in every backend. */
uint32
key_hash(const CounterTable *table, const NullableDatum *key)
{
	KeyGuard guard = guard_keys(table);
	uint32 hash = 0;

	for (int i = 0; i < table->nkeys; i++)
	{
		KeyOps *ops = &table->keys[i];
		const Column *column = &table->columns[i];
		uint32 part = 0;

		if (key[i].isnull)
			continue;
		if (OidIsValid(ops->hash.fn_oid))
			part = DatumGetUInt32(
				FunctionCall1Coll(&ops->hash, ops->collation, key[i].value));
		else if (ops->equal_is_image)
			part = datum_image_hash(key[i].value, column->byval, column->len);
		hash = hash_combine(hash, part);
	}
	unguard_keys(guard);
	return hash;
}
