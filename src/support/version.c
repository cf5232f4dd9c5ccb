/*
 * version.c
 *		Whether the database's catalog is the one that this library was built for.
 *
 * Installing new files changes the library of every database at once, and each
 * catalog follows at its ALTER EXTENSION UPDATE.  In between, counters are read
 * and written as ever.  Whatever needs an object, a column or an event that the
 * older catalog lacks asks here first.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "support/version.h"

/*
 * True also while the extension's own scripts run, and where it is not installed.
 * This reads pg_extension, so it is not for each row or call.
 */
bool
catalog_is_current(void)
{
	Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
	bool is_current = true;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum("sharded_counter"));
	scan = systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1, &key);
	if (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Oid extension = ((Form_pg_extension) GETSTRUCT(tuple))->oid;
		bool isnull;
		Datum version = heap_getattr(tuple, Anum_pg_extension_extversion,
									 RelationGetDescr(catalog), &isnull);

		is_current = (creating_extension && CurrentExtensionObject == extension) ||
					 strcmp(TextDatumGetCString(version), SC_VERSION) == 0;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return is_current;
}

void
report_outdated_catalog(void)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("extension \"%s\" has not been updated to version %s in this database",
			   "sharded_counter", SC_VERSION),
		errhint("Run: ALTER EXTENSION sharded_counter UPDATE;"));
}

void
require_current_catalog(void)
{
	if (!catalog_is_current())
		report_outdated_catalog();
}
