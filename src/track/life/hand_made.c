/*
 * hand_made.c
 *		Keeping, through sc_retrack, the indexes that a user has made on a bucket table.
 *
 * Each is tried on the replacement's empty table, under a name that has the original's OID.
 * The switch pairs them by that, and warns of each original that has no copy.  One that enforces
 * something gets none, since it could fail the writers of a count with other groups.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "track/life/life.h"

static List *
hand_made_indexes(const CounterTable *table)
{
	Relation rel = table_open(table->relid, NoLock);
	List *indexes = RelationGetIndexList(rel);

	table_close(rel, NoLock);
	return list_difference_oid(
		indexes, list_concat(list_make2_oid(table->index, table->unsettled_index),
							 totals_indexes_of(table)));
}

static void
run_statement(void *sql)
{
	spi_run("%s", (char *) sql);
}

/* A copy fails if the new table lacks one of its columns. */
void
copy_hand_made_indexes(const CounterTable *from, Oid to)
{
	ListCell *cell;

	foreach(cell, hand_made_indexes(from))
	{
		Oid index = lfirst_oid(cell);
		char *definition;
		char *start;
		ErrorData *failure;

		if (!get_index_isvalid(index))
			continue;
		definition = pg_get_indexdef_string(index);
		start =
			psprintf("CREATE INDEX %s ON %s ", quote_identifier(get_rel_name(index)),
					 qualified_name(from->relid));
		if (strncmp(definition, start, strlen(start)) != 0)
			continue;
		failure = try_in_subtransaction(
			run_statement,
			psprintf("CREATE INDEX %s ON %s %s", replacement_name(index),
					 qualified_name(to), definition + strlen(start)),
			true);
		if (failure != NULL && !error_is_lasting(failure))
			ReThrowError(failure);
	}
}

/* Appends each index and its copy to the lists.  Drops a copy whose original has been dropped. */
void
pair_hand_made_indexes(const CounterTable *old, const CounterTable *new,
					   List **originals, List **copies)
{
	List *unpaired = hand_made_indexes(new);
	ListCell *cell;

	foreach(cell, hand_made_indexes(old))
	{
		Oid index = lfirst_oid(cell);
		Oid copy =
			get_relname_relid(replacement_name(index), get_rel_namespace(new->relid));

		if (!list_member_oid(unpaired, copy))
		{
			ereport(WARNING, errmsg("could not keep index \"%s\"", get_rel_name(index)),
					errdetail("It was: %s.", pg_get_indexdef_string(index)));
			continue;
		}
		*originals = lappend_oid(*originals, index);
		*copies = lappend_oid(*copies, copy);
		unpaired = list_delete_oid(unpaired, copy);
	}
	foreach(cell, unpaired)
		drop_relation(lfirst_oid(cell), DROP_RESTRICT);
}
