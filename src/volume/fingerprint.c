#include "volume/fingerprint.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

#define NAME_BYTES 1024
#define LOOP_PLACE "device loop "

void inode_mark_take(struct inode_mark *mark, int fd)
{
	struct statx about;
	long generation = 0;

	*mark = (struct inode_mark){ 0 };
	if (statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &about))
		return;
	snprintf(mark->inode, FINGERPRINT_FIELD, "%llu", about.stx_ino);
	if (about.stx_mask & STATX_BTIME)
		snprintf(mark->birth, FINGERPRINT_FIELD, "%lld.%09u", about.stx_btime.tv_sec,
			 about.stx_btime.tv_nsec);
	if (ioctl(fd, FS_IOC_GETVERSION, &generation) == 0)
		snprintf(mark->generation, FINGERPRINT_FIELD, "%lu", generation);
}

static void describe_file(struct fingerprint *fingerprint, int fd)
{
	struct statvfs file_system;

	inode_mark_take(&fingerprint->mark, fd);
	if (fstatvfs(fd, &file_system) == 0 && file_system.f_fsid)
		snprintf(fingerprint->file_system, FINGERPRINT_FIELD, "%lx", file_system.f_fsid);
}

static bool attribute(dev_t device, const char *parent, const char *name, char *out)
{
	char path[128];

	snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/%s%s", major(device), minor(device),
		 parent, name);
	return file_read_line(path, out, NAME_BYTES);
}

/* ZFS tells sysfs nothing, but its udev rule links each volume under its own name. */
static bool zvol_name(dev_t device, char *out)
{
	glob_t links;
	struct stat about;
	bool found = false;

	if (glob("/dev/zvol/*/{*,*/*,*/*/*,*/*/*/*,*/*/*/*/*}", GLOB_BRACE, NULL, &links))
		return false;
	for (size_t i = 0; i < links.gl_pathc && !found; i++) {
		found = stat(links.gl_pathv[i], &about) == 0 && S_ISBLK(about.st_mode) &&
			about.st_rdev == device;
		if (found)
			text_copy(out, NAME_BYTES, links.gl_pathv[i]);
	}
	globfree(&links);
	return found;
}

/* A loop device is as lasting as the file behind it. */
static bool loop_name(struct fingerprint *fingerprint, dev_t device, const char *parent, char *out)
{
	char path[NAME_BYTES], offset[NAME_BYTES];

	if (!attribute(device, parent, "loop/backing_file", path) ||
	    !attribute(device, parent, "loop/offset", offset))
		return false;
	snprintf(out, NAME_BYTES, "loop %.900s at %.24s", path, offset);
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (fd >= 0) {
		/* With no file system, it is never taken for that file. */
		inode_mark_take(&fingerprint->mark, fd);
		close(fd);
	}
	return true;
}

static bool device_name(struct fingerprint *fingerprint, dev_t device, char *out, size_t size)
{
	static const char *const sources[] = { "dm/uuid", "dm/name",	 "md/uuid",
					       "wwid",	  "device/wwid", "serial" };
	char name[NAME_BYTES], start[NAME_BYTES] = "0";
	const char *parent = attribute(device, "", "start", start) ? "../" : "";
	bool found = loop_name(fingerprint, device, parent, name);

	for (size_t i = 0; i < ARRAY_SIZE(sources) && !found; i++)
		found = attribute(device, parent, sources[i], name);
	if (!found && !zvol_name(device, name))
		return false;
	snprintf(out, size, "device %s from sector %s", name, start);
	return true;
}

bool fingerprint_take(struct fingerprint *fingerprint, int fd, const char *path)
{
	char place[PATH_MAX];
	struct stat about;
	bool is_device = fstat(fd, &about) == 0 && S_ISBLK(about.st_mode), lasting = true;

	memset(fingerprint, 0, sizeof(*fingerprint));
	if (is_device)
		lasting = device_name(fingerprint, about.st_rdev, place, sizeof(place));
	else
		describe_file(fingerprint, fd);
	if (is_device ? !lasting : !realpath(path, place))
		text_copy(place, sizeof(place), path);
	text_escape(fingerprint->place, sizeof(fingerprint->place), place);
	return lasting;
}

/* Undoes text_escape(). That leaves a backslash alone, so the result may be a wrong guess. */
static void unescape(char *text)
{
	for (char *at = text; (at = strstr(at, "\\x")); at++) {
		char digits[3];
		uint8_t byte;

		text_copy(digits, sizeof(digits), at + 2);
		if (text_parse_hex(&byte, 1, digits) && byte) {
			*at = (char)byte;
			memmove(at + 1, at + 4, strlen(at + 4) + 1);
		}
	}
}

int fingerprint_of_place(struct fingerprint *fingerprint, const char *place)
{
	bool is_loop = strncmp(place, LOOP_PLACE, strlen(LOOP_PLACE)) == 0;
	char path[PATH_MAX], *end = NULL;
	struct stat about;

	text_copy(path, sizeof(path), place + (is_loop ? strlen(LOOP_PLACE) : 0));
	for (char *at = path; is_loop && (at = strstr(at, " at ")); at++)
		end = at;
	if (end)
		*end = '\0';
	if (access(path, F_OK))
		unescape(path);
	if (*path != '/')
		return -ENOENT;
	if (stat(path, &about))
		return errno == ENOTDIR ? -ENOENT : -errno;
	if (!S_ISREG(about.st_mode))
		return -ENOENT;

	int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

	if (fd < 0)
		return -errno;
	fingerprint_take(fingerprint, fd, path);
	close(fd);
	if (is_loop) {
		*fingerprint->file_system = '\0';
		text_copy(fingerprint->place, sizeof(fingerprint->place), place);
	}
	return strcmp(fingerprint->place, place) == 0 ? 0 : -ENOENT;
}

/* A newer kernel may say more than the one that the record was made under. */
static bool agree(const char *a, const char *b)
{
	return !*a || !*b || strcmp(a, b) == 0;
}

bool inode_mark_same(const struct inode_mark *a, const struct inode_mark *b)
{
	return agree(a->inode, b->inode) && agree(a->birth, b->birth) &&
	       agree(a->generation, b->generation);
}

bool fingerprint_same(const struct fingerprint *a, const struct fingerprint *b)
{
	return strcmp(a->place, b->place) == 0 && inode_mark_same(&a->mark, &b->mark);
}

bool fingerprint_renamed(const struct fingerprint *a, const struct fingerprint *b)
{
	bool told_apart =
		(*a->mark.birth && *b->mark.birth) || (*a->mark.generation && *b->mark.generation);

	return *a->file_system && strcmp(a->file_system, b->file_system) == 0 && told_apart &&
	       inode_mark_same(&a->mark, &b->mark);
}
