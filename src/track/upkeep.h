/*
 * upkeep.h
 *		What the upkeep worker does for a tracked count.
 */
#ifndef SC_TRACK_UPKEEP_H
#define SC_TRACK_UPKEEP_H

extern bool needs_recount(Oid view);
extern void recount_as_owner(Oid view);
extern const char *with_recount_failure(Oid view, const char *problem);

#endif /* SC_TRACK_UPKEEP_H */
