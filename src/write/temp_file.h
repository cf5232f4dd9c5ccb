/*
 * temp_file.h
 *		Putting values into a buffer, and a buffer into a temporary file.
 */
#ifndef SC_TEMP_FILE_H
#define SC_TEMP_FILE_H

#include "lib/stringinfo.h"
#include "storage/fd.h"

#include "table/table.h"

extern void put_values(StringInfo out, const Column *columns,
					   const NullableDatum *values, int count);
extern void get_values(StringInfo in, NullableDatum *values, int count);
extern void temp_file_write(File file, const StringInfoData *bytes, off_t offset);
extern void temp_file_read(File file, StringInfo bytes, int size, off_t offset);

#endif /* SC_TEMP_FILE_H */
