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
} SavedRole;

extern bool counter_has_privilege(Oid view, AclMode privilege);
extern void counter_check_privilege(Oid view, AclMode privilege);
extern void check_owner(Oid relid);
extern void check_can_write(const char *command);

extern void become_owner(Oid owner, bool pin_settings, SavedRole *saved);
extern void restore_role(const SavedRole *saved);
extern int pin_session_settings(void);
extern bool output_settings_are_unusual(void);

extern void spi_connect(void);
extern void spi_finish(void);
extern void spi_run(const char *format, ...) pg_attribute_printf(1, 2);
extern void spi_read_latest(const char *sql);
extern char *spi_text(uint64 row, int column);
extern Oid spi_oid(uint64 row, int column);
extern List *spi_query_oids(SPIPlanPtr *plan, const char *sql);
extern bool kept_plan_is_usable(SPIPlanPtr plan);
extern void keep_plan(SPIPlanPtr *plan, const char *sql, int nargs, Oid *types);

#endif /* SC_OWNER_H */
