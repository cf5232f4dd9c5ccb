/*
 * sql.h
 *		Running statements through SPI.
 */
#ifndef SC_SQL_H
#define SC_SQL_H

#include "executor/spi.h"

/* sql.c */
extern void spi_connect(void);
extern void spi_finish(void);
extern void spi_run(const char *format, ...) pg_attribute_printf(1, 2);
extern void spi_read_latest(const char *sql);
extern void spi_read_into(const char *sql, int cursor_options, DestReceiver *dest);
extern char *spi_text(uint64 row, int column);
extern Oid spi_oid(uint64 row, int column);
extern List *spi_oids(void);

/* kept_plan.c */
extern bool kept_plan_is_usable(SPIPlanPtr plan);
extern void keep_plan(SPIPlanPtr *plan, const char *sql, int nargs, Oid *types);
extern void spi_read_kept(SPIPlanPtr *plan, const char *sql);

#endif /* SC_SQL_H */
