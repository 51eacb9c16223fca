#include "base/image_format.h"

#include "base/sys.h"
#include "base/util.h"

/* O_DIRECT needs whole, aligned logical blocks, and Linux has none larger than this. */
#define HEAD_BYTES 65536

static bool begins_with(const char *head, size_t length, const char *magic)
{
	return length >= strlen(magic) && memcmp(head, magic, strlen(magic)) == 0;
}

/* A descriptor usually has a title. Without it, only comments and blank lines precede "version". */
static bool is_vmdk_descriptor(const char *head, size_t length)
{
	const char *end = head + length;

	if (begins_with(head, length, "# Disk DescriptorFile"))
		return true;
	while (head < end && *head && strchr("# \r\n", *head)) {
		const char *newline = memchr(head, '\n', (size_t)(end - head));

		if (!newline)
			return false;
		head = newline + 1;
	}
	length = (size_t)(end - head);
	return begins_with(head, length, "version=") &&
	       memmem(head, length, "\ncreateType", strlen("\ncreateType"));
}

static const char *format_of(const char *head, size_t length)
{
	static const struct {
		const char *magic, *format;
	} magics[] = {
		{ "QFI\xfb", "qcow2" },
		{ "KDMV", "VMDK" }, /* A hosted sparse extent. */
		{ "COWD", "VMDK" }, /* An ESX sparse extent. */
		{ "vhdxfile", "VHDX" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(magics); i++)
		if (begins_with(head, length, magics[i].magic))
			return magics[i].format;
	return is_vmdk_descriptor(head, length) ? "VMDK" : NULL;
}

const char *image_format_of(int fd)
{
	char *head = must(aligned_alloc(HEAD_BYTES, HEAD_BYTES));
	ssize_t length;

	do
		length = sys->file_read(fd, head, HEAD_BYTES, 0, 0);
	while (length == -EINTR);

	const char *format = length > 0 ? format_of(head, (size_t)length) : NULL;

	free(head);
	return format;
}
