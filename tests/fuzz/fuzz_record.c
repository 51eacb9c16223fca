/* A header of tags, and a stored record: whatever is accepted comes back the same when it is
 * written again. */
#include "fuzz.h"
#include "volume/protection.h"
#include "volume/record.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct record record, again;
	struct error err;

	tags_check_header(data, size, 1, 512, &err);
	if (record_parse(&record, (const char *)data, size, &err))
		return 0;
	char *text = record_format(&record);
	assert(record_parse(&again, text, strlen(text), &err) == 0);
	char *text_again = record_format(&again);
	assert(strcmp(text, text_again) == 0);
	free(text);
	free(text_again);
	return 0;
}
