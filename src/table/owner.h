/*
 * owner.h
 *		Who may do what, and running SQL with a counter's owner's rights.
 */
#ifndef SC_OWNER_H
#define SC_OWNER_H

#include "table/table.h"

typedef struct SavedRole
{
	Oid role;
	int security_context;
	int guc_level;
	bool pushed_snapshot;
} SavedRole;

extern bool counter_has_privilege(Oid view, AclMode privilege);
extern void counter_check_privilege(Oid view, AclMode privilege);
extern void check_owner(Oid relid);
extern void check_can_write(const char *command);

extern bool inside_counter(void);
extern void become_owner(Oid owner, bool pin_settings, SavedRole *saved);
extern void become_owner_for_ddl(Oid owner, SavedRole *saved);
extern void restore_role(const SavedRole *saved);
extern struct config_generic *find_setting(const char *name);
extern void pin_setting(const char *setting, const char *value);
extern int pin_session_settings(void);
extern bool output_settings_are_unusual(void);

extern void spi_connect(void);
extern void spi_finish(void);
extern void spi_run(const char *format, ...) pg_attribute_printf(1, 2);
extern void spi_read_latest(const char *sql);
extern char *spi_text(uint64 row, int column);
extern Oid spi_oid(uint64 row, int column);
extern void spi_read_kept(SPIPlanPtr *plan, const char *sql);
extern void spi_read_into(const char *sql, int cursor_options, DestReceiver *dest);
extern List *spi_oids(void);
extern bool kept_plan_is_usable(SPIPlanPtr plan);
extern void keep_plan(SPIPlanPtr *plan, const char *sql, int nargs, Oid *types);

#endif /* SC_OWNER_H */
