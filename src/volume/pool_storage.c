#include "volume/pool_storage.h"

#include <stdio.h>
#include <sys/stat.h>

#include "base/sys.h"
#include "base/text.h"
#include "volume/source.h"

#define RANDOM_BYTES 6
#define LOCATION_BYTES_MAX 2048

const struct pool_storage_ops *pool_storage_of(const char *text)
{
	return volume_source_kind(text)->pools;
}

/* The length without options, which only a source with a scheme has. */
static size_t place_length(const char *text)
{
	size_t scheme = strlen(volume_source_kind(text)->scheme);

	return scheme ? scheme + strcspn(text + scheme, ":") : strlen(text);
}

int pool_storage_parse(char location[PATH_MAX], const char *text, struct error *err)
{
	size_t scheme = strlen(volume_source_kind(text)->scheme), length = place_length(text);

	while (length > scheme && text[length - 1] == '/')
		length--;
	if (!pool_storage_of(text) || length == scheme || strlen(text) > LOCATION_BYTES_MAX ||
	    !text_is_clean(text))
		return error_set(
			err, -EINVAL,
			"'%.200s' is neither a folder below / whose path is UTF-8, nor rbd:POOL%s",
			text,
			scheme && length > scheme ? " for a ferry that is built with librbd" : "");
	snprintf(location, PATH_MAX, "%.*s%s", (int)length, text, text + place_length(text));
	return 0;
}

void pool_storage_name(char source[PATH_MAX], const char *location, const char *volume_name)
{
	size_t length = place_length(location);
	char digits[2 * RANDOM_BYTES + 1];
	uint8_t bytes[RANDOM_BYTES];

	sys->random(bytes, sizeof(bytes));
	text_hex(digits, bytes, sizeof(bytes));
	snprintf(source, PATH_MAX, "%.*s/%s.%s%s%s", (int)length, location, volume_name, digits,
		 pool_storage_of(location)->ending, location + length);
}

bool pool_storage_contains(const char *location, const char *source)
{
	size_t length = place_length(location), whole = place_length(source);

	return whole > length + 1 && strncmp(location, source, length) == 0 &&
	       source[length] == '/' && !memchr(source + length + 1, '/', whole - length - 1);
}

int pool_storage_check_member(const char *source, const struct volume *opened, struct error *err)
{
	uint64_t device_number, inode;
	struct stat about;

	if (volume_source_has_scheme(source) || (lstat(source, &about) && !opened))
		return 0;
	if (lstat(source, &about) == 0 && S_ISREG(about.st_mode) &&
	    (!opened ||
	     (volume_file_numbers(opened, &device_number, &inode) && inode == about.st_ino)))
		return 0;
	return error_set(
		err, -ELOOP,
		"%s is a link or a device, and a pool serves only its own files; put the file back",
		source);
}
