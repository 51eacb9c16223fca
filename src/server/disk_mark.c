#include "server/disk_mark.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/files.h"
#include "volume/store.h"

#define ATTRIBUTE "user.ferry"
#define MARK_BYTES_MAX (8 * KIB)
#define SAMPLE_BYTES (128 * KIB) /* Partition tables and superblocks begin within this. */

struct inode_text {
	char text[3 * FINGERPRINT_FIELD];
};

static struct inode_text inode_of(const struct fingerprint *source)
{
	struct inode_text inode;

	snprintf(inode.text, sizeof(inode.text), "%s %s %s", source->mark.inode, source->mark.birth,
		 source->mark.generation);
	return inode;
}

/* Returns -1 for whatever is not a disk, since opening other devices can have effects. */
static int open_disk(const char *source, struct stat *about)
{
	if (volume_source_has_scheme(source) || stat(source, about) ||
	    !(S_ISREG(about->st_mode) || S_ISBLK(about->st_mode)))
		return -1;
	return open(source, O_RDONLY | O_CLOEXEC);
}

static bool holds_data(int fd)
{
	uint8_t *sample = must(calloc(1, SAMPLE_BYTES));

	file_read_all(fd, sample, SAMPLE_BYTES, 0);

	bool found = !all_zero(sample, SAMPLE_BYTES);

	free(sample);
	return found;
}

/* NULL, with errno set, if it has no mark that can be used. */
static struct saved_export *load(int fd)
{
	char text[MARK_BYTES_MAX];
	ssize_t length = fgetxattr(fd, ATTRIBUTE, text, sizeof(text));

	if (length < 0)
		return NULL;

	json_t *document = json_loadb(text, (size_t)length, 0, NULL);
	struct saved_export *saved =
		json_integer_value(json_object_get(document, "version")) == STATE_VERSION
			? saved_export_parse(document)
			: NULL;

	json_decref(document);
	errno = EBADMSG;
	return saved;
}

void disk_mark_read(struct disk_mark *mark, const char *source, const char *state_dir)
{
	struct fingerprint fingerprint;
	struct stat about;
	int fd = open_disk(source, &about);

	if (fd < 0)
		return;
	mark->saved = load(fd);

	bool can_have_mark = S_ISREG(about.st_mode) && (mark->saved || errno != ENOTSUP);

	fingerprint_take(&fingerprint, fd, source);
	mark->is_unknown = state_dir && !store_knows_place(state_dir, fingerprint.place);
	mark->is_original = mark->saved && mark->saved->inode &&
			    strcmp(mark->saved->source, fingerprint.place) == 0 &&
			    strcmp(mark->saved->inode, inode_of(&fingerprint).text) == 0;
	mark->cannot_tell = !can_have_mark && mark->is_unknown && holds_data(fd);
	close(fd);
}

void disk_mark_write(const char *source, const struct saved_export *saved)
{
	struct fingerprint fingerprint;
	struct stat about;
	int fd = open_disk(source, &about);

	if (fd < 0)
		return;
	fingerprint_take(&fingerprint, fd, source);

	struct inode_text inode = inode_of(&fingerprint);
	struct saved_export *old = load(fd),
			    mark = { fingerprint.place, .label = saved->label, .inode = inode.text,
				     saved->numbers, saved->number_count };

	uuid_copy(mark.uuid, saved->uuid);
	if (S_ISREG(about.st_mode) && !(old && saved_export_equal(old, &mark))) {
		char *text = saved_export_format(&mark);

		/* The mark is only a second copy, so a failure costs nothing now. */
		fsetxattr(fd, ATTRIBUTE, text, strlen(text), 0);
		free(text);
	}
	saved_export_free(old);
	close(fd);
}
