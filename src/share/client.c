/*
 * client.c
 *		Keeping a leader's client out of its group's affairs.
 *
 * A client that stops reading blocks its backend at the next message that does not
 * fit the socket, even at an error, which is sent before the transaction aborts.  So
 * a leader only buffers what cannot be sent at once.  And a notice, such as a plan
 * from auto_explain, can show the members' keys, so none is sent during their write.
 */
#include "postgres.h"

/* We use nothing that these add to libpq.h, and would need their libraries' headers. */
#undef ENABLE_GSS
#undef USE_OPENSSL

#include "libpq/libpq.h"

#include "share/share.h"

#define NOTICE_RESPONSE 'N'

static const PQcommMethods *session_methods; /* NULL unless they are replaced */
static PQcommMethods leader_methods;
static bool withholds_notices;

static int
put_without_blocking(char type, const char *bytes, size_t length)
{
	if (withholds_notices && type == NOTICE_RESPONSE)
		return 0;

	/* It makes room, and then goes through PqCommMethods itself. */
	PqCommMethods = session_methods;
	pq_putmessage_noblock(type, bytes, length);
	PqCommMethods = &leader_methods;
	return 0;
}

/* Until release_client */
void
never_wait_for_client(void)
{
	Assert(session_methods == NULL);
	session_methods = PqCommMethods;
	leader_methods = *session_methods;
	leader_methods.putmessage = put_without_blocking;
	leader_methods.flush = session_methods->flush_if_writable;
	PqCommMethods = &leader_methods;
}

void
withhold_notices(bool withhold)
{
	withholds_notices = withhold;
}

/* What is still buffered goes out with the end of the command. */
void
release_client(void)
{
	if (session_methods != NULL)
		PqCommMethods = session_methods;
	session_methods = NULL;
	withholds_notices = false;
}
