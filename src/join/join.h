/*
 * join.h
 *		Tracked counts through joins, subqueries and DISTINCT.
 *
 * Each table has a base, which is an ordinary tracked count, so a writer touches no other
 * table.  Stages above the bases join and group them, and the last stage is the count.
 * Stages are brought up to date later, by filing.  A reader adds what is not yet filed.
 *
 * The rooms, each of which uses only those above it here:
 *
 *	query	takes a query apart, or refuses it
 *	build	creates the bases and the stages
 *	keep	works out what is not yet filed, and files it
 *	life	creates, repairs, changes and removes a count, and follows DDL
 */
#ifndef SC_JOIN_H
#define SC_JOIN_H

extern void register_joined_kind(void);

#endif /* SC_JOIN_H */
