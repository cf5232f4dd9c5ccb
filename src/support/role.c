/*
 * role.c
 *		Acting as a counter's owner.
 *
 * A bucket table is written as its owner, in a security-restricted operation,
 * so that whatever code the owner attached to it never runs as the caller.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "support/pinning.h"
#include "support/role.h"

/*
 * Our own bit in the security context, which PostgreSQL restores on error.
 * It marks code that a counter calls, such as a merge function.  Its caller is
 * in the middle of the pending deltas or of a table's rows, so that code may
 * neither change a counter nor run DDL.
 */
#define SECURITY_INSIDE_COUNTER 0x10000

bool
inside_counter(void)
{
	Oid role;
	int security_context;

	GetUserIdAndSecContext(&role, &security_context);
	return (security_context & SECURITY_INSIDE_COUNTER) != 0;
}

/*
 * For a user's function that runs as the caller, as a comparison does on any table.
 * It gets what become_owner gives, but for the role and the settings.
 */
void
enter_counter(SavedRole *saved)
{
	/* A function needs a snapshot, and there is none in COMMIT or just after one. */
	saved->pushed_snapshot = !ActiveSnapshotSet();
	if (saved->pushed_snapshot)
		PushActiveSnapshot(GetTransactionSnapshot());
	GetUserIdAndSecContext(&saved->role, &saved->security_context);
	SetUserIdAndSecContext(saved->role, saved->security_context |
											SECURITY_LOCAL_USERID_CHANGE |
											SECURITY_INSIDE_COUNTER);
}

void
leave_counter(const SavedRole *saved)
{
	Assert(InLocalUserIdChange());
	SetUserIdAndSecContext(saved->role, saved->security_context);
	if (saved->pushed_snapshot)
		PopActiveSnapshot();
}

static void
switch_role(Oid role, int security_bits, bool pin_settings, SavedRole *saved)
{
	enter_counter(saved);
	SetUserIdAndSecContext(role, saved->security_context |
									 SECURITY_LOCAL_USERID_CHANGE |
									 SECURITY_RESTRICTED_OPERATION | security_bits);
	saved->guc_level = pin_settings ? pin_session_settings() : NewGUCNestLevel();
}

/*
 * pin_settings is slow, and needed unless only qualified names will resolve.
 * Either way, restore_role undoes any SET.
 */
void
become_owner(Oid owner, bool pin_settings, SavedRole *saved)
{
	switch_role(owner, SECURITY_INSIDE_COUNTER, pin_settings, saved);
}

/* For a statement on every row of a bucket table, even under FORCE ROW LEVEL SECURITY */
void
become_owner_of_rows(Oid owner, SavedRole *saved)
{
	switch_role(owner, SECURITY_INSIDE_COUNTER | SECURITY_NOFORCE_RLS, true, saved);
}

/* For our own DDL, whose triggers may do anything.  The caller must hold no rows. */
void
become_owner_for_ddl(Oid owner, SavedRole *saved)
{
	switch_role(owner, 0, true, saved);
}

void
restore_role(const SavedRole *saved)
{
	Assert(InSecurityRestrictedOperation());
	AtEOXact_GUC(false, saved->guc_level);
	leave_counter(saved);
}
