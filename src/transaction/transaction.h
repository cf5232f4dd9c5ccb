/*
 * transaction.h
 *		What happens when a transaction or a savepoint ends.
 */
#ifndef SC_TRANSACTION_H
#define SC_TRANSACTION_H

/* callbacks.c */
extern void transaction_init(void);
extern bool commit_has_begun(void);
extern void commit_before_other_callbacks(void);

/* foreign.c */
extern void foreign_init(void);

#endif /* SC_TRANSACTION_H */
