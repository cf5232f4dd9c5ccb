/*
 * rules.c
 *		What a bucket table can and cannot honour.
 *
 * Its rows are fragments of a key's value, written after deferred triggers
 * have fired.  Anything that looks at whole values, or reacts to a write,
 * would be skipped or misled, so it is refused: by sc_shard, by the command
 * that adds it later, and failing that by the first write.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/tableam.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/typcache.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/kind.h"
#include "table/policy.h"
#include "table/storage.h"
#include "table/table.h"
#include "table/totals_index.h"

/* A table being looked over */
typedef struct Inspection
{
	Relation rel;
	const char *name; /* quoted and qualified */
	bool defining;	  /* for DDL, not for a write */
	bool just_added; /* the error undoes its own cause, so there is nothing to remove */
	const char *instead; /* advice for that case, if there is better than sc_unshard */
} Inspection;

static void
refuse(const Inspection *of, const char *problem, const char *remedy)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("table \"%s\" cannot hold counters: %s",
				   RelationGetRelationName(of->rel), problem),
			of->just_added
				? errhint("%s", of->instead != NULL
									? of->instead
									: advice_on_addition(RelationGetRelid(of->rel)))
				: errhint("To do without it, run: %s;", remedy));
}

static void
refuse_constraint(const Inspection *of, const char *problem, Oid on_table,
				  const char *name)
{
	refuse(of, psprintf("constraint \"%s\" %s", name, problem),
		   psprintf("ALTER TABLE %s DROP CONSTRAINT %s", qualified_name(on_table),
					quote_identifier(name)));
}

static void
refuse_inheritance(const Inspection *of)
{
	Oid relid = RelationGetRelid(of->rel);
	bool is_child = !of->rel->rd_rel->relispartition && has_superclass(relid);
	bool is_parent = of->rel->rd_rel->relkind == RELKIND_RELATION &&
					 find_inheritance_children(relid, NoLock) != NIL;

	if (!is_child && !is_parent)
		return;
	spi_connect();
	spi_read_latest(psprintf("SELECT inhrelid, inhparent FROM pg_catalog.pg_inherits "
							 "WHERE %s OPERATOR(pg_catalog.=) '%u' ORDER BY 1, 2",
							 is_child ? "inhrelid" : "inhparent", relid));
	if (SPI_processed > 0)
		refuse(of, "it takes part in inheritance",
			   psprintf("ALTER TABLE %s NO INHERIT %s", qualified_name(spi_oid(0, 1)),
						qualified_name(spi_oid(0, 2))));
	spi_finish();
}

static void
refuse_table_properties(const Inspection *of)
{
	Relation rel = of->rel;
	const char *name = of->name;
	Form_pg_class form = rel->rd_rel;
	Oid relid = RelationGetRelid(rel);
	Oid view = linked_view(relid, NULL);

	/* sc_compact() would fail on it in every other session. */
	if (form->relpersistence == RELPERSISTENCE_TEMP)
		refuse(of, "it is temporary", psprintf("DROP TABLE %s CASCADE", name));
	if (form->relkind == RELKIND_RELATION &&
		rel->rd_tableam != GetHeapamTableAmRoutine())
		refuse(of, "its access method is not heap",
			   psprintf("ALTER TABLE %s SET ACCESS METHOD heap", name));
	if (OidIsValid(form->reloftype))
		refuse(of, "it is a typed table", psprintf("ALTER TABLE %s NOT OF", name));
	/* In DDL the error undoes the ATTACH, so there would be nothing to detach. */
	if (form->relispartition && OidIsValid(view) && bucket_table_of(view) == relid)
		refuse(&(Inspection){rel, name, .just_added = of->defining},
			   "it is a partition of a table that is no counter",
			   psprintf("ALTER TABLE %s DETACH PARTITION %s",
						qualified_name(get_partition_parent(relid, true)), name));
	if (rel->rd_rules != NULL)
	{
		spi_connect();
		spi_read_latest(psprintf("SELECT rulename FROM pg_catalog.pg_rewrite "
								 "WHERE ev_class OPERATOR(pg_catalog.=) '%u'",
								 relid));
		refuse(of, "it has a rule",
			   psprintf("DROP RULE %s ON %s",
						SPI_processed > 0 ? quote_identifier(spi_text(0, 1)) : "name",
						name));
	}
}

/* Is this the link as create_link makes it, which never runs anything? */
static bool
is_inert_link(const Trigger *trigger)
{
	return (strcmp(trigger->tgname, LINK_TRIGGER) == 0 ||
			strcmp(trigger->tgname, PART_TRIGGER) == 0) &&
		   trigger->tgnargs == 1 && OidIsValid(trigger->tgconstrrelid) &&
		   trigger->tgtype == (TRIGGER_TYPE_ROW | TRIGGER_TYPE_DELETE) &&
		   trigger->tgqual != NULL && IsA(stringToNode(trigger->tgqual), Const) &&
		   is_extension_function(trigger->tgfoid, "_sc_link");
}

/* A tracked count's, which does nothing for a write of ours */
static bool
is_guard(const Trigger *trigger)
{
	return TRIGGER_FOR_BEFORE(trigger->tgtype) && !TRIGGER_FOR_ROW(trigger->tgtype) &&
		   trigger->tgqual == NULL &&
		   is_extension_function(trigger->tgfoid, "_sc_track_guard");
}

/* A tracked count's on its source, with a WHEN that only passes on the row's columns */
static bool
is_capture(const Trigger *trigger)
{
	const Node *when = trigger->tgqual != NULL ? stringToNode(trigger->tgqual) : NULL;
	ListCell *cell;

	if (is_extension_function(trigger->tgfoid, "_sc_track_truncate"))
		return trigger->tgtype & TRIGGER_TYPE_TRUNCATE;
	if (when == NULL || !is_extension_function(trigger->tgfoid, "_sc_link") ||
		!is_call_of(when, "_sc_track_row") || !TRIGGER_FOR_AFTER(trigger->tgtype))
		return false;
	foreach(cell, ((const FuncExpr *) when)->args)
		if (!IsA(lfirst(cell), Var) && !IsA(lfirst(cell), Const))
			return false;
	return true;
}

/* pg_repack's trigger only logs each row as it is stored, which it has to be fired for. */
static bool
is_repack_trigger(const Trigger *trigger)
{
	return TRIGGER_FOR_AFTER(trigger->tgtype) && !trigger->tgdeferrable &&
		   is_extension_function(trigger->tgfoid, "repack_trigger");
}

/* A foreign key has triggers at both of its ends. */
static void
refuse_triggers(const Inspection *of)
{
	Relation rel = of->rel;
	/* Any catalog lookup may rebuild the relcache entry, and free its triggers. */
	TriggerDesc *triggers = CopyTriggerDesc(rel->trigdesc);

	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
	{
		Trigger *trigger = &triggers->triggers[i];

		if (trigger->tgisinternal &&
			RI_FKey_trigger_type(trigger->tgfoid) != RI_TRIGGER_NONE)
			refuse_constraint(of, "is a foreign key",
							  RI_FKey_trigger_type(trigger->tgfoid) == RI_TRIGGER_FK
								  ? RelationGetRelid(rel)
								  : trigger->tgconstrrelid,
							  get_constraint_name(trigger->tgconstraint));
		if (!trigger->tgisinternal && !is_inert_link(trigger) && !is_guard(trigger) &&
			!is_capture(trigger) && !is_repack_trigger(trigger))
			refuse(of, psprintf("it has trigger \"%s\"", trigger->tgname),
				   psprintf("DROP TRIGGER %s ON %s", quote_identifier(trigger->tgname),
							of->name));
	}
	FreeTriggerDesc(triggers);
}

static Bitmapset *
add_column(Bitmapset *columns, AttrNumber attnum)
{
	return bms_add_member(columns, attnum - FirstLowInvalidHeapAttributeNumber);
}

/* Every column that an index stores or tests, numbered as by pull_varattnos */
static Bitmapset *
indexed_columns(Relation index)
{
	Bitmapset *columns = NULL;

	for (int i = 0; i < index->rd_index->indnatts; i++)
		if (index->rd_index->indkey.values[i] != 0)
			columns = add_column(columns, index->rd_index->indkey.values[i]);
	pull_varattnos((Node *) RelationGetIndexExpressions(index), 1, &columns);
	pull_varattnos((Node *) RelationGetIndexPredicate(index), 1, &columns);
	return columns;
}

/* REINDEX CONCURRENTLY gives the key's index a twin for a while. */
static bool
is_twin(Relation index, Relation key_index)
{
	int ncolumns = key_index->rd_index->indnkeyatts;

	return index->rd_index->indnkeyatts == ncolumns && index->rd_index->indimmediate &&
		   memcmp(index->rd_index->indkey.values, key_index->rd_index->indkey.values,
				  ncolumns * sizeof(int16)) == 0 &&
		   memcmp(index->rd_indcollation, key_index->rd_indcollation,
				  ncolumns * sizeof(Oid)) == 0 &&
		   memcmp(index->rd_opfamily, key_index->rd_opfamily, ncolumns * sizeof(Oid)) ==
			   0;
}

static AttrNumber
last_column_of(Relation index)
{
	return index->rd_index->indkey.values[index->rd_index->indnkeyatts - 1];
}

static void
refuse_index(const Inspection *of, Relation index, Relation key_index,
			 const Bitmapset *key_columns)
{
	Relation rel = of->rel;
	bool has_bucket = OidIsValid(linked_view(RelationGetRelid(rel), NULL));
	Inspection index_of = *of;
	Oid constraint = get_index_constraint(RelationGetRelid(index));
	const char *problem;

	if (index->rd_index->indisexclusion)
		problem = "is an exclusion constraint";
	else if (!index->rd_index->indimmediate)
		problem = "is deferrable";
	else if (index->rd_index->indisunique && index != key_index &&
			 !(has_bucket && is_twin(index, key_index)))
		problem = "is a second unique key";
	else if (!of->defining || bms_is_subset(indexed_columns(index), key_columns) ||
			 (has_bucket && is_totals_index(index, last_column_of(key_index))))
		return;
	else
	{
		problem = "covers a merged column";
		index_of.instead = advice_on_index(RelationGetRelid(rel));
	}

	/* An invalid index is what an earlier CREATE INDEX CONCURRENTLY left behind. */
	index_of.just_added &= index->rd_index->indisvalid;
	if (OidIsValid(constraint))
		refuse_constraint(of, problem, RelationGetRelid(rel),
						  get_constraint_name(constraint));
	refuse(&index_of,
		   psprintf("index \"%s\" %s", RelationGetRelationName(index), problem),
		   psprintf("DROP INDEX %s", qualified_name(RelationGetRelid(index))));
}

static void
refuse_columns(const Inspection *of, const Bitmapset *key_columns)
{
	TupleDesc tupdesc = CreateTupleDescCopyConstr(RelationGetDescr(of->rel));
	const char *name = of->name;

	for (int i = 0; i < tupdesc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(tupdesc, i);
		const char *column = NameStr(attribute->attname);

		if (attribute->attisdropped)
			continue;
		if (attribute->attgenerated &&
			attribute->attgenerated != ATTRIBUTE_GENERATED_STORED)
			refuse(of, psprintf("column \"%s\" is virtual", column),
				   psprintf("ALTER TABLE %s DROP COLUMN %s", name,
							quote_identifier(column)));
		if (attribute->attidentity || attribute->attgenerated)
			refuse(of, psprintf("column \"%s\" is generated", column),
				   psprintf("ALTER TABLE %s ALTER COLUMN %s DROP %s", name,
							quote_identifier(column),
							attribute->attidentity ? "IDENTITY" : "EXPRESSION"));
		if (!bms_is_member(attribute->attnum - FirstLowInvalidHeapAttributeNumber,
						   key_columns) &&
			DomainHasConstraints(attribute->atttypid))
			refuse(of,
				   psprintf("the type of merged column \"%s\" has constraints", column),
				   psprintf("ALTER TABLE %s ALTER COLUMN %s TYPE %s", name,
							quote_identifier(column),
							format_type_be(getBaseType(attribute->atttypid))));
	}
}

static void
refuse_checks(const Inspection *of, const Bitmapset *key_columns)
{
	Relation rel = of->rel;
	TupleConstr *constraints = RelationGetDescr(rel)->constr;

	for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
	{
		Bitmapset *columns = NULL;

		pull_varattnos(stringToNode(constraints->check[i].ccbin), 1, &columns);
		if (check_is_enforced(&constraints->check[i]) &&
			!bms_is_subset(columns, key_columns))
			refuse_constraint(of, "checks more than the key", RelationGetRelid(rel),
							  constraints->check[i].ccname);
	}
}

/* NULL if the table may have policies */
static const char *
reason_against_policies(Oid relid, const char **instead)
{
	char *link = NULL;
	const CounterKind *kind =
		OidIsValid(linked_view(relid, &link)) ? find_kind(link) : NULL;

	if (kind != NULL && !kind->takes_policies)
	{
		*instead = "To keep tenants apart, use a table of your own with sc_shard().";
		return "a dump would lose row security on a table of the extension";
	}
	*instead = "Give tenants a view whose WHERE has the condition.";
	return is_distributed(relid)
			   ? "row security cannot bind readers of a distributed counter"
			   : NULL;
}

/*
 * A policy may be older than these rules.  So a restore lets one pass that is not in force,
 * or that will fail whomever it binds (spelling.c).
 */
static void
refuse_policies(const Inspection *of, const Bitmapset *key_columns)
{
	Oid relid = RelationGetRelid(of->rel);
	bool enabled = of->rel->rd_rel->relrowsecurity;
	Inspection policy_of = *of;
	const char *reason;
	ListCell *cell;

	if (!enabled && !(of->defining && check_function_bodies))
		return;
	reason = reason_against_policies(relid, &policy_of.instead);
	if (reason != NULL && enabled)
		refuse(&policy_of, reason,
			   psprintf("ALTER TABLE %s DISABLE ROW LEVEL SECURITY", of->name));
	foreach(cell, policies_of(relid))
	{
		const Policy *policy = lfirst(cell);
		char *remedy =
			psprintf("DROP POLICY %s ON %s", quote_identifier(policy->name), of->name);

		if (reason != NULL)
			refuse(&policy_of, reason, remedy);
		policy_of.instead =
			"A row holds only part of a total. To hide keys by their totals, create a "
			"security_barrier view on the counter.";
		if (!bms_is_subset(policy->columns, key_columns))
			refuse(&policy_of,
				   psprintf("policy \"%s\" reads more than the key", policy->name),
				   remedy);
		policy_of.instead = COMPARE_AS_OWN_TYPE;
		if (of->defining && check_function_bodies &&
			spelling_fault(policy, relid) != NULL)
			refuse(&policy_of, spelling_fault(policy, relid), remedy);
	}
}

/* A key's rows are merged within one partition. */
static void
refuse_partitioning(const Inspection *of, const Bitmapset *key_columns)
{
	PartitionKey by = RelationGetPartitionKey(of->rel);

	for (int i = 0; by != NULL && i < by->partnatts; i++)
		if (!bms_is_member(by->partattrs[i] - FirstLowInvalidHeapAttributeNumber,
						   key_columns))
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("bucket table %s must be partitioned by its key columns only",
					   of->name));
}

static void
inspect(const Inspection *of, Oid key_index_oid)
{
	Relation rel = of->rel;
	Relation key_index = index_open(key_index_oid, AccessShareLock);
	int nkeys = key_index->rd_index->indnkeyatts;
	Bitmapset *key_columns = NULL;
	Bitmapset *checkable = NULL;
	SavedRole saved;
	ListCell *cell;

	/* Once there is a bucket column it comes last, and no constraint may judge it. */
	for (int i = 0; i < nkeys; i++)
	{
		key_columns = add_column(key_columns, key_index->rd_index->indkey.values[i]);
		if (i < nkeys - 1 || !OidIsValid(linked_view(RelationGetRelid(rel), NULL)))
			checkable = add_column(checkable, key_index->rd_index->indkey.values[i]);
	}

	/* Loading an index's or a domain's expressions runs their immutable functions. */
	become_owner(rel->rd_rel->relowner, true, &saved);
	refuse_table_properties(of);
	refuse_inheritance(of);
	refuse_triggers(of);
	foreach(cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		refuse_index(of, index, key_index, key_columns);
		index_close(index, AccessShareLock);
	}
	refuse_columns(of, key_columns);
	refuse_checks(of, checkable);
	refuse_policies(of, checkable);
	refuse_partitioning(of, checkable);
	restore_role(&saved);
	index_close(key_index, AccessShareLock);
}

/*
 * Raises an error unless the table, keyed by this index, could be a bucket
 * table.  A plain index on a merged column is useless but harmless, and may be left
 * behind by CREATE INDEX CONCURRENTLY, so only DDL is stopped by one.
 */
void
refuse_unsupported(Relation rel, Oid key_index, bool defining)
{
	Inspection of = {rel, qualified_name(RelationGetRelid(rel)), defining, false};

	inspect(&of, key_index);
}

/* The same, for a bucket table that was sound before the current command */
void
refuse_addition(Relation rel, Oid key_index)
{
	Inspection of = {rel, qualified_name(RelationGetRelid(rel)), true, true};

	inspect(&of, key_index);
}
