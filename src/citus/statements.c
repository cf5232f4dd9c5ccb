/*
 * statements.c
 *		The SPI statements for a distributed bucket table.
 *
 * They run as the caller, not as the owner: Citus logs in to workers as the
 * current role, and one transaction cannot use a shard as two roles.  They are
 * planned each time, since Citus routes by the values of their parameters.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "access/xact.h"
#include "catalog/pg_operator.h"
#include "executor/tstoreReceiver.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "citus/citus.h"
#include "support/pinning.h"
#include "support/sql.h"

typedef struct Statement
{
	StringInfoData sql;
	ParamListInfo params;
	bool read_only;
	DestReceiver *dest;
} Statement;

static bool running;

bool
remote_statement_is_running(void)
{
	return running;
}

static void
begin_statement(Statement *statement, int most_params)
{
	*statement = (Statement){.params = makeParamList(most_params)};
	statement->params->numParams = 0;
	initStringInfo(&statement->sql);
}

static void
append_param(Statement *statement, Oid type, NullableDatum value)
{
	statement->params->params[statement->params->numParams++] =
		(ParamExternData){value.value, value.isnull, PARAM_FLAG_CONST, type};
	appendStringInfo(&statement->sql, "$%d", statement->params->numParams);
}

static char *
column_list(const CounterTable *table, int count)
{
	StringInfoData list;

	initStringInfo(&list);
	for (int i = 0; i < count; i++)
		appendStringInfo(&list, "%s%s", i > 0 ? ", " : "",
						 quote_identifier(table->columns[i].name));
	return list.data;
}

static char *
equality_operator(const KeyOps *ops)
{
	Oid equal = get_opfamily_member(ops->opfamily, ops->opcintype, ops->opcintype,
									BTEqualStrategyNumber);
	Oid schema = GetSysCacheOid1(OPEROID, Anum_pg_operator_oprnamespace,
								 ObjectIdGetDatum(equal));

	return psprintf("OPERATOR(%s.%s)", quote_identifier(get_namespace_name(schema)),
					get_opname(equal));
}

static void
append_key_condition(Statement *statement, const CounterTable *table,
					 const NullableDatum *key)
{
	for (int i = 0; i < table->nkeys; i++)
	{
		appendStringInfo(&statement->sql, " %s %s %s ", i > 0 ? "AND" : "WHERE",
						 quote_identifier(table->columns[i].name),
						 equality_operator(&table->keys[i]));
		append_param(statement, table->columns[i].type, key[i]);
	}
}

/* The caller is connected. */
static void
execute(const Statement *statement)
{
	/* Citus crashes on an empty list. */
	SPIExecuteOptions options = {
		.params = statement->params->numParams > 0 ? statement->params : NULL,
		.read_only = statement->read_only,
		.dest = statement->dest};
	int guc_level = pin_session_settings();
	bool was_running = running;

	running = true;
	PG_TRY();
	{
		if (SPI_execute_extended(statement->sql.data, &options) < 0)
			elog(ERROR, "could not run %s", statement->sql.data);
	}
	PG_FINALLY();
	{
		running = was_running;
	}
	PG_END_TRY();
	AtEOXact_GUC(false, guc_level);
}

static void
execute_into_fold(const Statement *statement, Fold *fold)
{
	MemoryContext caller = CurrentMemoryContext;
	NullableDatum *row = row_alloc(fold->table);
	SPITupleTable *result;

	spi_connect();
	execute(statement);
	result = SPI_tuptable;
	MemoryContextSwitchTo(caller);
	for (uint64 n = 0; n < result->numvals; n++)
	{
		for (int i = 0; i < fold->table->ncolumns; i++)
			row[i].value =
				SPI_getbinval(result->vals[n], result->tupdesc, i + 1, &row[i].isnull);
		fold_add(fold, row);
	}
	spi_finish();
}

void
remote_read(CounterTable *table, const NullableDatum *key, Fold *fold)
{
	Statement statement;

	begin_statement(&statement, table->nkeys);
	appendStringInfo(&statement.sql, "SELECT %s FROM %s",
					 column_list(table, table->ncolumns), table->root->name);
	append_key_condition(&statement, table, key);
	statement.read_only = true;
	/* Deltas may have been written to a local shard since the calling statement began. */
	PushCopiedSnapshot(GetActiveSnapshot());
	GetActiveSnapshot()->curcid = GetCurrentCommandId(false);
	execute_into_fold(&statement, fold);
	PopActiveSnapshot();
}

/* Deletes a key's rows, or just that of one bucket, and folds what they held. */
void
remote_delete(const CounterTable *table, const NullableDatum *key, const int32 *bucket,
			  Fold *fold)
{
	Statement statement;

	begin_statement(&statement, table->nkeys);
	appendStringInfo(&statement.sql, "DELETE FROM %s",
					 qualified_name(table->root->relid));
	append_key_condition(&statement, table, key);
	if (bucket != NULL)
		appendStringInfo(&statement.sql, " AND %s = %d",
						 quote_identifier(table->bucket.name), *bucket);
	appendStringInfo(&statement.sql, " RETURNING %s",
					 column_list(table, table->ncolumns));
	execute_into_fold(&statement, fold);
}

static void
append_merges(StringInfo sql, const CounterTable *table)
{
	appendStringInfo(sql, " ON CONFLICT (%s, %s) DO UPDATE SET",
					 column_list(table, table->nkeys),
					 quote_identifier(table->bucket.name));
	for (int i = 0; i < table->nvalues; i++)
	{
		const char *column = quote_identifier(table->columns[table->nkeys + i].name);

		/* The function is strict, and NULL changes nothing. */
		appendStringInfo(
			sql, "%s %s = coalesce(%s(stored.%s, excluded.%s), stored.%s, excluded.%s)",
			i > 0 ? "," : "", column,
			qualified_function_name(table->merges[i].function.fn_oid), column, column,
			column, column);
	}
}

/*
 * Merges each row into its bucket.  That must be empty if a user's aggregate
 * merges: it would take a subquery, which Citus refuses in ON CONFLICT.
 */
void
remote_upsert(const CounterTable *table, NullableDatum **rows, const int32 *buckets,
			  int count)
{
	Statement statement;

	begin_statement(&statement, count * table->ncolumns);
	appendStringInfo(&statement.sql, "INSERT INTO %s AS stored (%s, %s) VALUES",
					 qualified_name(table->root->relid),
					 quote_identifier(table->bucket.name),
					 column_list(table, table->ncolumns));
	for (int n = 0; n < count; n++)
	{
		appendStringInfo(&statement.sql, "%s (%d", n > 0 ? "," : "", buckets[n]);
		for (int i = 0; i < table->ncolumns; i++)
		{
			appendStringInfoString(&statement.sql, ", ");
			append_param(&statement, table->columns[i].type, rows[n][i]);
		}
		appendStringInfoChar(&statement.sql, ')');
	}
	if (merges_without_user_code(table))
		append_merges(&statement.sql, table);
	spi_connect();
	execute(&statement);
	spi_finish();
}

int64
remote_count(const CounterTable *table)
{
	Statement statement;
	int64 rows;

	begin_statement(&statement, 0);
	appendStringInfo(&statement.sql, "SELECT count(*) FROM %s",
					 qualified_name(table->relid));
	statement.read_only = true;
	spi_connect();
	execute(&statement);
	rows = pg_strtoint64(spi_text(0, 1));
	spi_finish();
	return rows;
}

/* Stores the keys that have more than one row. */
void
remote_find_wide_keys(const CounterTable *table, Tuplestorestate *keys)
{
	char *columns = column_list(table, table->nkeys);
	Statement statement;

	begin_statement(&statement, 0);
	appendStringInfo(&statement.sql,
					 "SELECT %s FROM %s GROUP BY %s HAVING count(*) > 1", columns,
					 table->name, columns);
	statement.dest = CreateDestReceiver(DestTuplestore);
	SetTuplestoreDestReceiverParams(statement.dest, keys, CurrentMemoryContext, false,
									NULL, NULL);
	spi_connect();
	execute(&statement);
	spi_finish();
}
