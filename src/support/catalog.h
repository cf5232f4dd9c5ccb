/*
 * catalog.h
 *		Looking things up in the system catalogs.
 */
#ifndef SC_CATALOG_H
#define SC_CATALOG_H

#include "nodes/parsenodes.h"
#include "storage/lockdefs.h"
#include "utils/snapshot.h"

/* catalog.c */
extern Oid extension_schema(void);
extern const char *extension_prefix(void);
extern bool is_extension_function(Oid function, const char *name);
extern bool is_written_in_c(Oid function);
extern bool is_call_of(const Node *node, const char *function);
extern char *qualified_name(Oid relid);
extern char *qualified_function_name(Oid function);
extern Oid owner_of(Oid relid);
extern bool is_or_is_under(Oid relid, Oid ancestor);
extern List *leaf_tables(Oid relid, LOCKMODE lockmode);
extern Query *query_of_view(Oid view);
extern List *views_on_table(Oid table, Oid owner);
extern List *catalog_oids(Oid catalog, Oid index, AttrNumber by, Oid value,
						  AttrNumber wanted, Snapshot snapshot);
extern List *distinct_oids(List *oids);
extern List *dependents_of(Oid class, Oid object, Oid dependent_class,
						   Snapshot snapshot);
extern List *triggers_tied_to(Oid relid);

/* row_types.c */
extern List *add_row_types(List *relids, Oid type);
extern List *row_types_in(Node *expression);

#endif /* SC_CATALOG_H */
