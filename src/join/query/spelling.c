/*
 * spelling.c
 *		Telling equal values apart.
 *
 * Equal values fall in one group, though '1 mon' and '30 days' add differently to a date.
 * Grouping by their spelling as well keeps them apart.  That is a hash of their bytes, and is
 * stored.  So it leaves out those that a dump does not keep: OIDs, and the bits of a NaN.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/nbtree.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_coerce.h"
#include "parser/parse_func.h"
#include "utils/array.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/multirangetypes.h"
#include "utils/typcache.h"

#include "join/query/query.h"
#include "support/catalog.h"

PG_FUNCTION_INFO_V1(sc_spelling);

static bool
equal_values_are_alike(Oid type, Oid collation)
{
	Oid element = get_base_element_type(type);
	const TypeCacheEntry *entry = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY);
	Oid input = entry->btree_opintype;
	Oid function = get_opfamily_proc(entry->btree_opf, input, input, BTEQUALIMAGE_PROC);

	if (OidIsValid(element))
		return equal_values_are_alike(getBaseType(element), collation);

	/* bpchar's operator class overlooks trailing blanks. */
	return OidIsValid(function) && input != BPCHAROID &&
		   DatumGetBool(
			   OidFunctionCall1Coll(function, collation, ObjectIdGetDatum(input)));
}

/* NULL if the type has only one for each value */
Expr *
spelling_of(Expr *value)
{
	Oid collation = exprCollation((Node *) value);
	Oid argument = ANYELEMENTOID;
	List *name = list_make2(makeString(get_namespace_name(extension_schema())),
							makeString("_sc_spelling"));

	if (equal_values_are_alike(getBaseType(exprType((Node *) value)), collation))
		return NULL;
	return (Expr *) makeFuncExpr(LookupFuncName(name, 1, &argument, false), INT4OID,
								 list_make1(value), InvalidOid, collation,
								 COERCE_EXPLICIT_CALL);
}

static uint32 add_value(uint32 hash, Datum value, Oid type);

static uint32
add_elements(uint32 hash, ArrayType *array)
{
	ArrayIterator elements = array_create_iterator(array, 0, NULL);
	Datum value;
	bool isnull;

	while (array_iterate(elements, &value, &isnull))
		if (!isnull)
			hash = add_value(hash, value, ARR_ELEMTYPE(array));
	return hash;
}

static uint32
add_fields(uint32 hash, HeapTupleHeader row)
{
	TupleDesc tupdesc = lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(row),
											   HeapTupleHeaderGetTypMod(row));
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(row), .t_data = row};

	for (int i = 0; i < tupdesc->natts; i++)
	{
		bool isnull;
		Datum value = heap_getattr(&tuple, i + 1, tupdesc, &isnull);

		if (!isnull && !TupleDescAttr(tupdesc, i)->attisdropped)
			hash = add_value(hash, value, TupleDescAttr(tupdesc, i)->atttypid);
	}
	ReleaseTupleDesc(tupdesc);
	return hash;
}

static uint32
add_bounds(uint32 hash, RangeType *range)
{
	TypeCacheEntry *entry =
		lookup_type_cache(RangeTypeGetOid(range), TYPECACHE_RANGE_INFO);
	RangeBound bounds[2];
	bool is_empty;

	range_deserialize(entry, range, &bounds[0], &bounds[1], &is_empty);
	for (int i = 0; i < 2 && !is_empty; i++)
		if (!bounds[i].infinite)
			hash = add_value(hash, bounds[i].val, entry->rngelemtype->type_id);
	return hash;
}

static uint32
add_ranges(uint32 hash, MultirangeType *ranges)
{
	const TypeCacheEntry *entry =
		lookup_type_cache(MultirangeTypeGetOid(ranges), TYPECACHE_MULTIRANGE_INFO);

	for (int i = 0; i < (int) ranges->rangeCount; i++)
		hash = add_bounds(hash, multirange_get_range(entry->rngtype, ranges, i));
	return hash;
}

/* Equal values have their nulls in the same places, so those add nothing. */
static uint32
add_value(uint32 hash, Datum value, Oid type)
{
	const TypeCacheEntry *entry = lookup_type_cache(type, 0);

	check_stack_depth();
	switch (entry->typtype)
	{
		case TYPTYPE_DOMAIN:
			return add_value(hash, value, getBaseType(type));
		case TYPTYPE_COMPOSITE:
			return add_fields(hash, DatumGetHeapTupleHeader(value));
		case TYPTYPE_RANGE:
			return add_bounds(hash, DatumGetRangeTypeP(value));
		case TYPTYPE_MULTIRANGE:
			return add_ranges(hash, DatumGetMultirangeTypeP(value));
		case TYPTYPE_ENUM:
			return hash;
		default:
			break;
	}
	if (IsTrueArrayType(entry))
		return add_elements(hash, DatumGetArrayTypeP(value));
	if ((type == FLOAT4OID && isnan(DatumGetFloat4(value))) ||
		(type == FLOAT8OID && isnan(DatumGetFloat8(value))) ||
		(entry->typbyval && IsBinaryCoercible(type, OIDOID)))
		return hash;
	return hash_combine(hash, datum_image_hash(value, entry->typbyval, entry->typlen));
}

/* _sc_spelling(anyelement) returns integer */
Datum
sc_spelling(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT32((int32) add_value(0, PG_GETARG_DATUM(0),
									  get_fn_expr_argtype(fcinfo->flinfo, 0)));
}
