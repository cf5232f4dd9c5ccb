/*
 * row.c
 *		Copying and printing rows and keys.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"

#include "table/policy.h"
#include "table/privileges.h"
#include "table/table.h"

/* A WHERE condition that selects the key, for messages. */
char *
key_as_condition(const CounterTable *table, const NullableDatum *key)
{
	StringInfoData condition;

	initStringInfo(&condition);
	for (int i = 0; i < table->nkeys; i++)
	{
		Oid output;
		bool is_varlena;

		appendStringInfo(&condition, "%s%s", i > 0 ? " AND " : "",
						 quote_identifier(table->columns[i].name));
		getTypeOutputInfo(table->columns[i].type, &output, &is_varlena);
		if (key[i].isnull)
			appendStringInfoString(&condition, " IS NULL");
		else
			appendStringInfo(
				&condition, " = %s",
				quote_literal_cstr(OidOutputFunctionCall(output, key[i].value)));
		/* A bare literal would be taken for an anonymous record. */
		if (!key[i].isnull && type_is_rowtype(table->columns[i].type))
			appendStringInfo(&condition, "::%s",
							 format_type_be_qualified(table->columns[i].type));
	}
	return condition.data;
}

/* The same for a stored key, which a message shows only to those who could read it. */
char *
key_for_reader(const CounterTable *table, const NullableDatum *key)
{
	return counter_has_privilege(table->view, ACL_SELECT) &&
				   !policies_bind_caller(table)
			   ? key_as_condition(table, key)
			   : "...";
}

/* The copy is plain memory: it outlives the TOAST table of its source. */
NullableDatum
value_copy(const Column *column, NullableDatum value)
{
	Pointer stored = DatumGetPointer(value.value);

	if (value.isnull || column->byval)
		return value;
	if (column->len == -1 &&
		(VARATT_IS_EXTERNAL(stored) || VARATT_IS_COMPRESSED(stored)))
		value.value = PointerGetDatum(PG_DETOAST_DATUM_COPY(value.value));
	else
		value.value = datumCopy(value.value, false, column->len);
	return value;
}

/* For a slot that holds a key alone */
TupleDesc
key_descriptor(const CounterTable *table)
{
	TupleDesc tupdesc = CreateTemplateTupleDesc(table->nkeys);

	for (int i = 0; i < table->nkeys; i++)
		TupleDescInitEntry(tupdesc, (AttrNumber) (i + 1), NULL, table->columns[i].type,
						   -1, 0);
	return tupdesc;
}

NullableDatum *
row_alloc(const CounterTable *table)
{
	return palloc(table->ncolumns * sizeof(NullableDatum));
}

/* Points a row at a slot's first columns. */
void
row_from_slot(TupleTableSlot *slot, NullableDatum *row, int ncolumns)
{
	slot_getsomeattrs(slot, ncolumns);
	for (int i = 0; i < ncolumns; i++)
		row[i] = (NullableDatum){slot->tts_values[i], slot->tts_isnull[i]};
}

/* Copies a row's first columns into the current memory context. */
void
row_copy(const CounterTable *table, NullableDatum *to, const NullableDatum *from,
		 int ncolumns)
{
	for (int i = 0; i < ncolumns; i++)
		to[i] = value_copy(&table->columns[i], from[i]);
}

/* A column goes by the view's name for it.  Renaming one there leaves the table's alone. */
const char *
name_in_view(const CounterTable *table, const Column *column)
{
	return column->view_attnum != InvalidAttrNumber
			   ? get_attname(table->view, column->view_attnum, false)
			   : column->name;
}
