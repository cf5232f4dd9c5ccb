/*
 * pinning.h
 *		Overriding the session's settings for the length of some work of ours.
 */
#ifndef SC_PINNING_H
#define SC_PINNING_H

#include "compat.h"

#define PINNED_SEARCH_PATH "pg_catalog, pg_temp"

extern struct config_generic *find_setting(const char *name);
extern void pin_setting(const char *setting, const char *value);
extern int pin_session_settings(void);
extern bool output_settings_are_unusual(void);

#endif /* SC_PINNING_H */
