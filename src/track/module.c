/*
 * module.c
 *		What the rest of the library calls.
 */
#include "postgres.h"

#include "track/inserts_only/inserts_only.h"
#include "track/track.h"

void
register_tracked_kinds(void)
{
	register_tracked_kind(&tracked_kind, false);
	register_tracked_kind(&inserts_only_kind, true);
}

void
track_init(void)
{
	conditions_init();
}

/* Returns whether a user's function may have run. */
bool
track_before_commit(void)
{
	bool wrote_states = staleness_before_commit();

	unbroken_before_commit();
	restore_before_commit();
	return wrote_states;
}

void
track_at_xact_end(void)
{
	staleness_at_xact_end();
	unbroken_at_xact_end();
	restore_at_xact_end();
}

void
track_at_subxact_end(bool committed, SubTransactionId subxact, SubTransactionId parent)
{
	restore_at_subxact_end(committed, subxact, parent);
	if (!committed)
		staleness_at_subxact_abort(subxact);
}
