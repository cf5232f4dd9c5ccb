/*
 * subtransaction.h
 *		Work that may fail without failing its caller.
 */
#ifndef SC_SUBTRANSACTION_H
#define SC_SUBTRANSACTION_H

extern bool error_is_lasting(const ErrorData *error);
extern ErrorData *try_in_subtransaction(void (*action)(void *arg), void *arg,
										bool keep);
extern ErrorData *try_on_relation(void (*action)(Oid relid), Oid relid);

#endif /* SC_SUBTRANSACTION_H */
