/*
 * pinning.c
 *		Overriding the session's settings for the length of some work of ours.
 *
 * A counter is shared by sessions with any settings, and all of them must
 * resolve its names, and print and parse its values, in the same way.
 */
#include "postgres.h"

#include "jit/jit.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/bytea.h"
#include "utils/float.h"
#include "utils/guc_tables.h"

#include "support/pinning.h"

/* Could a function that PostgreSQL calls immutable give an unusual result? */
bool
output_settings_are_unusual(void)
{
	return extra_float_digits <= 0 || bytea_output != BYTEA_OUTPUT_HEX ||
		   quote_all_identifiers;
}

/* NULL if there is no such setting, nor a placeholder for it */
struct config_generic *
find_setting(const char *name)
{
	int count;
	struct config_generic **settings = all_settings(&count);

	for (int i = 0; i < count; i++)
		if (pg_strcasecmp(settings[i]->name, name) == 0)
			return settings[i];
	return NULL;
}

/* Until AtEOXact_GUC ends the present nesting level */
void
pin_setting(const char *setting, const char *value)
{
	(void) set_config_option(setting, value, PGC_USERSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, 0, false);
}

/*
 * Makes names resolve, and values print and read back, alike in every session.
 * Returns the level to give AtEOXact_GUC.
 */
int
pin_session_settings(void)
{
	int level = NewGUCNestLevel();

	pin_setting("search_path", PINNED_SEARCH_PATH);
	if (DateStyle != USE_ISO_DATES)
		pin_setting("datestyle", "ISO");
	if (IntervalStyle != INTSTYLE_POSTGRES)
		pin_setting("intervalstyle", "postgres");
	if (output_settings_are_unusual())
	{
		pin_setting("extra_float_digits", "1");
		pin_setting("bytea_output", "hex");
		pin_setting("quote_all_identifiers", "off");
	}
	if (!Array_nulls)
		pin_setting("array_nulls", "on");
	/* One enable_* that is off makes the smallest query look worth compiling. */
	if (jit_enabled)
		pin_setting("jit", "off");
	return level;
}
