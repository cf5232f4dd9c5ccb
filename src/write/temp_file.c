/*
 * temp_file.c
 *		Putting values into a buffer, and a buffer into a temporary file.
 *
 * A BufFile would not do: after a failed write it cannot even be closed, and the
 * transaction may carry on from a savepoint.
 */
#include "postgres.h"

#include "utils/datum.h"
#include "utils/wait_event.h"

#include "write/temp_file.h"

/* The values must be plain memory, as row_copy leaves them. */
void
put_values(StringInfo out, const Column *columns, const NullableDatum *values,
		   int count)
{
	for (int i = 0; i < count; i++)
	{
		char *end;

		enlargeStringInfo(out,
						  (int) datumEstimateSpace(values[i].value, values[i].isnull,
												   columns[i].byval, columns[i].len));
		end = out->data + out->len;
		datumSerialize(values[i].value, values[i].isnull, columns[i].byval,
					   columns[i].len, &end);
		out->len = (int) (end - out->data);
	}
}

/* They are copied into the current memory context. */
void
get_values(StringInfo in, NullableDatum *values, int count)
{
	char *position = in->data + in->cursor;

	for (int i = 0; i < count; i++)
		values[i].value = datumRestore(&position, &values[i].isnull);
	in->cursor = (int) (position - in->data);
}

void
temp_file_write(File file, const StringInfoData *bytes, off_t offset)
{
	errno = 0;
	if (FileWrite(file, bytes->data, bytes->len, offset, WAIT_EVENT_BUFFILE_WRITE) ==
		bytes->len)
		return;
	if (errno == 0)
		errno = ENOSPC;
	ereport(ERROR, errcode_for_file_access(),
			errmsg("could not write to file \"%s\": %m", FilePathName(file)));
}

/* Replaces what the buffer holds. */
void
temp_file_read(File file, StringInfo bytes, int size, off_t offset)
{
	int nread;

	resetStringInfo(bytes);
	enlargeStringInfo(bytes, size);
	nread = FileRead(file, bytes->data, size, offset, WAIT_EVENT_BUFFILE_READ);
	if (nread < 0)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", FilePathName(file)));
	if (nread != size)
		ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("could not read file \"%s\": read %d of %d", FilePathName(file),
					   nread, size));
	bytes->len = size;
}
