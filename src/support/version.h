/*
 * version.h
 *		Whether the database's catalog is the one that this library was built for.
 */
#ifndef SC_VERSION_H
#define SC_VERSION_H

extern bool catalog_is_current(void);
extern void require_current_catalog(void);
extern void report_outdated_catalog(void);

#endif /* SC_VERSION_H */
