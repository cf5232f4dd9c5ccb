/*
 * life.h
 *		Creating, changing and removing a tracked count, and the DDL around it.
 */
#ifndef SC_TRACK_LIFE_H
#define SC_TRACK_LIFE_H

#include "track/trust/trust.h"

/* A relation that is about to be created */
typedef struct NewRelation
{
	Oid schema;
	char *name;
	char *qualified;
} NewRelation;

/* All that it takes to create a count */
typedef struct NewCount
{
	NewRelation view;
	NewRelation definition;
	NewRelation buckets;
	NewRelation state;
	Query *parsed;
	TrackedQuery query;
	bool inserts_only;
	bool is_part;	  /* of a compound count */
	bool is_unlogged; /* see replication.c */
	List *settings;	  /* to record */
} NewCount;

/* A count's relations, which need not agree with each other */
typedef struct Count
{
	Oid view;
	Oid buckets;
	TrackedParts parts; /* of a compound count, only the query */
	bool is_compound;
	List *hidden; /* the rest of a compound count's relations */
} Count;

/* adopt.c */
extern void adopt_new_triggers(const struct DdlCommand *command);

/* events.c */
extern void track_before_ddl(Node *statement);
extern void track_before_table_drop(Oid relid);
extern void track_after_ddl(const struct DdlCommand *command);

/* hand_made.c */
extern void copy_hand_made_indexes(const CounterTable *from, Oid to);
extern void pair_hand_made_indexes(const CounterTable *old, const CounterTable *new,
								   List **originals, List **copies);

/* kind.c */
extern const TrackedKind tracked_kind;
extern bool has_tracked_form(const CounterTable *table);
extern bool group_has_no_rows(const CounterTable *table, const NullableDatum *row);
extern bool warn_of_negative_group(const CounterTable *table, const NullableDatum *row);

/* parts.c */
extern void require_read_committed(const char *procedure);
extern NewRelation new_relation(Oid schema, char *name);
extern Oid oid_of(const NewRelation *relation);
extern NewRelation named_after(const NewRelation *view, Oid schema, const char *suffix);
extern char *view_sql(const TrackedQuery *query, const TrackedParts *parts, Oid buckets,
					  List *names);
extern void replace_view(Oid view, const char *select);
extern void create_view_triggers(Oid view);
extern void link_parts(Oid view, const TrackedParts *parts, Oid buckets, List *record);
extern Oid create_count(const NewCount *count);
extern void start_counting(Oid view);
extern void drop_triggers_of(Oid view);
extern void drop_count(Oid view);
extern void refuse_dependents_of_count(Oid view);

/* retrack.c */
extern Oid retrack_with_bounds(Oid view, bool can_commit);

/* suspend.c */
extern char *nulls_like(Oid view);
extern void refuse_type_change(Node *statement);

/* switch.c */
extern Count count_of(Oid view);
extern void rename_relation(Oid relid, const char *name);
extern void lock_for_switch(Oid view, bool patient);
extern void check_switchable(Oid view, Oid replacement);
extern void switch_to_replacement(Oid view);

/* track.c */
extern void drop_any_count(Oid view);
extern void start_counting_all(Oid view, bool can_commit);

/* tenants.c */
extern void warn_of_row_security(Oid view);

#endif /* SC_TRACK_LIFE_H */
