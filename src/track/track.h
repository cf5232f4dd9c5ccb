/*
 * track.h
 *		Tracked counts: a GROUP BY over one table, kept by the write path.
 *
 * The rooms, each of which uses only those above it here:
 *
 *	query			takes a query apart, or refuses it
 *	catalog			finds and changes what a count is stored as
 *	capture			turns the source's rows into deltas
 *	trust			a count equals its query or its reads fail, and a recount cures it
 *	life			creates, changes and removes a count, and follows DDL
 *	inserts_only	a second kind, whose totals are a history that nothing can recount
 */
#ifndef SC_TRACK_H
#define SC_TRACK_H

extern void register_tracked_kinds(void);
extern void track_init(void);
extern bool track_before_commit(void);
extern void track_at_xact_end(void);
extern void track_at_subxact_end(bool committed, SubTransactionId subxact,
								 SubTransactionId parent);

#endif /* SC_TRACK_H */
