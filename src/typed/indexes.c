/*
 * indexes.c
 *		Keeping an index on merged columns through sc_shard and sc_unshard.
 *
 * What is a plain B-tree on a plain table is an index on totals on a counter.  Each is
 * dropped before the change, and made again as the other after it.
 *
 * Callers have locked the table exclusively, and called begin_ddl.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_class.h"
#include "commands/comment.h"
#include "commands/defrem.h"
#include "commands/tablespace.h"
#include "parser/parse_utilcmd.h"
#include "parser/parser.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/totals_index.h"
#include "typed/typed.h"

/* Those that reach past the primary key and that sc_create_index could make, with their columns */
#define PLAIN_INDEXES_SQL \
	"SELECT i.indexrelid, string_agg(pg_get_indexdef(i.indexrelid, n::int, false)" \
	"  || CASE WHEN option & 1 = 1 THEN ' DESC' ELSE '' END" \
	"  || CASE WHEN option & 2 = 2 THEN ' NULLS FIRST' ELSE ' NULLS LAST' END, ', ' ORDER BY n)" \
	" FROM pg_index i JOIN pg_index key ON key.indrelid = i.indrelid AND key.indisprimary" \
	" CROSS JOIN unnest(i.indkey::int2[], i.indoption::int2[], i.indclass::oid[]," \
	"  i.indcollation::oid[]) WITH ORDINALITY c (number, option, class, collation_id, n)" \
	" LEFT JOIN pg_attribute ON (attrelid, attnum) = (i.indrelid, number)" \
	" LEFT JOIN pg_opclass o ON o.oid = class LEFT JOIN pg_am m ON m.oid = opcmethod" \
	" WHERE i.indrelid = '%u' AND i.indisvalid AND i.indpred IS NULL" \
	" AND NOT (i.indisunique OR i.indisexclusion) AND EXISTS (SELECT FROM pg_depend" \
	"  WHERE (classid, objid) = ('pg_class'::regclass, i.indexrelid) AND refobjid = i.indrelid" \
	"  AND refobjsubid <> ALL (key.indkey::int2[] || 0::int2))" \
	" GROUP BY 1 HAVING count(DISTINCT attnum) = count(attnum)" \
	" AND every((amname = 'btree' AND opcdefault AND coalesce(collation_id = attcollation," \
	"  pg_get_indexdef(i.indexrelid) !~ ' COLLATE ')) IS TRUE)" \
	" ORDER BY 1"

typedef struct DroppedIndex
{
	char *name;
	char *columns; /* as CREATE INDEX and sc_create_index both take them */
	char *comment;
	char *options_clause;
	Oid tablespace;
} DroppedIndex;

static DroppedIndex *
take_index(Oid index, char *columns)
{
	DroppedIndex *dropped = palloc(sizeof(DroppedIndex));

	*dropped = (DroppedIndex){get_rel_name(index), columns,
							  GetComment(index, RelationRelationId, 0),
							  options_clause(index, "SET"), get_rel_tablespace(index)};
	spi_run("DROP INDEX %s", qualified_name(index));
	return dropped;
}

/* PostgreSQL can alter the options of a partitioned index only in its partitions. */
static void
restore_properties(const DroppedIndex *dropped, Oid table)
{
	Oid index = get_relname_relid(dropped->name, get_rel_namespace(table));

	CreateComments(index, RelationRelationId, 0, dropped->comment);
	if (dropped->options_clause[0] != '\0' && get_rel_relkind(index) == RELKIND_INDEX)
		spi_run("ALTER INDEX %s%s", qualified_name(index), dropped->options_clause);
	if (OidIsValid(dropped->tablespace))
		spi_run("ALTER INDEX %s SET TABLESPACE %s", qualified_name(index),
				quote_identifier(get_tablespace_name(dropped->tablespace)));
}

/* Drops those of a plain table's indexes that can become indexes on totals. */
List *
take_plain_indexes(Oid table)
{
	List *columns = NIL;
	List *dropped = NIL;
	ListCell *cell;

	if (get_rel_relispartition(table))
		return NIL;
	spi_read_latest(psprintf(PLAIN_INDEXES_SQL, table));
	for (uint64 i = 0; i < SPI_processed; i++)
		columns = lappend(columns, spi_text(i, 2));
	foreach(cell, spi_oids())
		dropped = lappend(dropped, take_index(lfirst_oid(cell),
											  list_nth(columns, list_length(dropped))));
	return dropped;
}

void
give_totals_indexes(List *indexes, Oid view)
{
	ListCell *cell;

	foreach(cell, indexes)
	{
		const DroppedIndex *dropped = lfirst(cell);

		build_index_now(view, dropped->columns,
						cstring_to_text(quote_identifier(dropped->name)));
		restore_properties(dropped, bucket_table_of(view));
	}
}

/* Drops a counter's indexes on totals.  Their columns are given the view's names. */
List *
take_totals_indexes(const CounterTable *root)
{
	List *dropped = NIL;
	ListCell *cell;

	foreach(cell, totals_indexes_of(root))
		if (strncmp(get_rel_name(lfirst_oid(cell)), UNFINISHED, strlen(UNFINISHED)) !=
			0)
			dropped =
				lappend(dropped, take_index(lfirst_oid(cell),
											index_column_list(root, lfirst_oid(cell))));
	return dropped;
}

/* Parsing a constant runs the owner's checks, but the right to create is the caller's. */
static void
create_index(Oid table, const char *sql)
{
	Node *parsed = linitial_node(RawStmt, raw_parser(sql, RAW_PARSE_DEFAULT))->stmt;
	IndexStmt *statement;
	SavedRole saved;

	become_owner(owner_of(table), true, &saved);
	statement = transformIndexStmt(table, castNode(IndexStmt, parsed), sql);
	restore_role(&saved);
	(void) define_checked_index(table, statement);
	CommandCounterIncrement();
}

void
give_plain_indexes(List *indexes, Oid table)
{
	ListCell *cell;

	foreach(cell, indexes)
	{
		const DroppedIndex *dropped = lfirst(cell);

		create_index(table, psprintf("CREATE INDEX %s ON %s (%s)",
									 quote_identifier(dropped->name),
									 qualified_name(table), dropped->columns));
		restore_properties(dropped, table);
	}
}
