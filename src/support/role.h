/*
 * role.h
 *		Acting as a counter's owner.
 */
#ifndef SC_ROLE_H
#define SC_ROLE_H

typedef struct SavedRole
{
	Oid role;
	int security_context;
	int guc_level;
	bool pushed_snapshot;
} SavedRole;

extern bool inside_counter(void);
extern void enter_counter(SavedRole *saved);
extern void leave_counter(const SavedRole *saved);
extern void become_owner(Oid owner, bool pin_settings, SavedRole *saved);
extern void become_owner_of_rows(Oid owner, SavedRole *saved);
extern void become_owner_for_ddl(Oid owner, SavedRole *saved);
extern void restore_role(const SavedRole *saved);

#endif /* SC_ROLE_H */
