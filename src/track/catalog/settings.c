/*
 * settings.c
 *		The settings that a count's expressions run under, whoever writes.
 *
 * A row must leave the group that it joined, yet some immutable expressions read
 * a setting: AT TIME ZONE 'CST' reads timezone_abbreviations.  So sc_track
 * records its session's values (record.c).  A count
 * that has none recorded runs under the database's defaults.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/guc_tables.h"

#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "track/catalog/catalog.h"

/* Whatever is recorded, pin_session_settings then makes some the same for every count. */
static const char *const names[] = {"TimeZone",
									"timezone_abbreviations",
									"DateStyle",
									"IntervalStyle",
									"array_nulls",
									"default_text_search_config",
									"lc_monetary",
									"lc_numeric",
									"lc_time",
									"standard_conforming_strings",
									"transform_null_equals",
									"xmlbinary",
									"xmloption"};

/* The first so many are all that PostgreSQL's own immutable functions read. */
#define NUM_ZONE_SETTINGS 2

/* The value that a session gets if neither its role nor its client asks for another */
#define DEFAULT_SQL \
	"SELECT value FROM (SELECT 0, 0, name, coalesce(boot_val, 'Default') FROM pg_settings" \
	" UNION ALL SELECT 1, seqno, name, setting FROM pg_file_settings WHERE applied" \
	" UNION ALL SELECT 2, setdatabase::bigint, option_name, option_value" \
	"  FROM pg_db_role_setting, pg_options_to_table(setconfig)" \
	"  WHERE setrole = 0 AND setdatabase IN (0, '%u')) s (origin, place, name, value)" \
	" WHERE lower(name COLLATE \"C\") = lower('%s' COLLATE \"C\")" \
	" ORDER BY origin DESC, place DESC"

struct CountSettings
{
	char *values[lengthof(names)];
};

/* Looking a setting up by name is too slow for each row. */
static struct config_generic *
setting_at(int position)
{
	static struct config_generic *settings[lengthof(names)];

	if (unlikely(settings[position] == NULL))
		settings[position] = find_setting(names[position]);
	return settings[position];
}

static const char *
current_value(int position)
{
	struct config_generic *setting = setting_at(position);

	if (setting->vartype == PGC_STRING)
		return *((struct config_string *) setting)->variable;
	if (setting->vartype == PGC_BOOL)
		return *((struct config_bool *) setting)->variable ? "on" : "off";
	Assert(setting->vartype == PGC_ENUM);
	return config_enum_lookup_by_value((struct config_enum *) setting,
									   *((struct config_enum *) setting)->variable);
}

/* The session's settings, for a count's record */
List *
settings_to_record(void)
{
	List *record = NIL;

	for (int i = 0; i < (int) lengthof(names); i++)
		record = lappend(record, psprintf("%s=%s", names[i], current_value(i)));
	return record;
}

/* What a session gets if neither its role nor its client asks for another value */
static char *
database_default(int position)
{
	MemoryContext caller = CurrentMemoryContext;
	SavedRole saved;
	char *value;

	if (setting_at(position)->reset_source <= PGC_S_DATABASE)
		return pstrdup(GetConfigOptionResetString(names[position]));

	/* PostgreSQL has forgotten it, and only a superuser may read the server's files. */
	become_owner(BOOTSTRAP_SUPERUSERID, true, &saved);
	spi_connect();
	spi_read_latest(psprintf(DEFAULT_SQL, MyDatabaseId, names[position]));
	value = MemoryContextStrdup(caller, spi_text(0, 1));
	spi_finish();
	restore_role(&saved);
	return value;
}

/* False if the value is not valid here, as a locale from another server may not be. */
static bool
try_value(int position, const char *value)
{
	return strcmp(current_value(position), value) == 0 ||
		   set_config_option(names[position], value, PGC_USERSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, DEBUG1, false) != 0;
}

/* Sets each value and reads it back, so as to have it in the spelling that a session would. */
CountSettings *
resolve_settings(List *recorded)
{
	CountSettings *settings = palloc(sizeof(CountSettings));
	int guc_level = NewGUCNestLevel();

	for (int i = 0; i < (int) lengthof(names); i++)
	{
		const char *value = recorded_value(recorded, names[i]);

		if (value == NULL || !try_value(i, value))
			(void) try_value(i, database_default(i));
	}
	(void) pin_session_settings();
	for (int i = 0; i < (int) lengthof(names); i++)
		settings->values[i] = pstrdup(current_value(i));
	AtEOXact_GUC(false, guc_level);
	return settings;
}

/* For a count that has run under the database's defaults, which could change */
List *
default_settings_to_record(void)
{
	const CountSettings *defaults = resolve_settings(NIL);
	List *record = NIL;

	for (int i = 0; i < (int) lengthof(names); i++)
		record = lappend(record, psprintf("%s=%s", names[i], defaults->values[i]));
	return record;
}

/* Does the session have the first so many?  NULL asks for none. */
static bool
has_first(const CountSettings *settings, int count)
{
	for (int i = 0; settings != NULL && i < count; i++)
		if (strcmp(current_value(i), settings->values[i]) != 0)
			return false;
	return true;
}

bool
session_has_settings(const CountSettings *settings)
{
	return has_first(settings, lengthof(names));
}

/* Sets those of the first so many that differ. */
static void
pin_first(const CountSettings *settings, int count)
{
	for (int i = 0; i < count; i++)
		if (strcmp(current_value(i), settings->values[i]) != 0)
			pin_setting(names[i], settings->values[i]);
}

/* Until AtEOXact_GUC ends the present nesting level */
void
pin_count_settings(const CountSettings *settings)
{
	if (settings != NULL)
		pin_first(settings, lengthof(names));
}

/* The same for the time zone alone, at a level of its own.  Returns that, or 0 if not needed. */
int
pin_count_time_zone(const CountSettings *settings)
{
	int guc_level;

	if (has_first(settings, NUM_ZONE_SETTINGS))
		return 0;
	guc_level = NewGUCNestLevel();
	pin_first(settings, NUM_ZONE_SETTINGS);
	return guc_level;
}
