#include "base/files.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/rights.h"
#include "base/sys.h"
#include "base/text.h"

/* QEMU marks an image with shared locks on these bytes: what it does, and what it forbids. */
#define QEMU_WRITES 101
#define QEMU_FORBIDS_WRITES 201
/* A killed server's lock lasts until the kernel has finished that server's I/O. */
#define LOCK_TRIES 25
#define LOCK_PAUSE_US 10000
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define ZEROS_BYTES (256 * KIB)

bool file_clean_path(char *out, size_t size, const char *text)
{
	if (access(text, F_OK))
		return text_trim(out, size, text) && *out;
	text_copy(out, size, text);
	return strlen(text) < size;
}

bool file_read_line(const char *path, char *out, size_t size)
{
	char line[PATH_MAX];
	FILE *file = fopen(path, "re");
	bool found =
		file && fgets(line, sizeof(line), file) && !strpbrk(line, "\xfe\xff") &&
		text_trim(out, size, line + (strncmp(line, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0)) &&
		*out;

	if (file)
		fclose(file);
	return found;
}

int file_sync_entry(const char *path)
{
	char copy[PATH_MAX];

	text_copy(copy, sizeof(copy), path);
	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	/* EINVAL: this file system has nothing to sync in a folder. */
	int code = fsync(fd) && errno != EINVAL ? -errno : 0;
	close(fd);
	return code;
}

int file_check_creation(const char *path, bool with_folders)
{
	char copy[PATH_MAX], inside[PATH_MAX + 2];
	char *folder = copy;
	int code;

	text_copy(copy, sizeof(copy), path);
	do {
		folder = dirname(folder);
		snprintf(inside, sizeof(inside), "%s/.", folder);
		code = access(inside, W_OK | X_OK) ? -errno : 0;
	} while (code == -ENOENT && with_folders && strlen(folder) > 1);
	return code;
}

/* With the lock, no thread finds a folder that another has made but not yet synced. */
static int make_folder(const char *path)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&lock);

	int code = mkdir(path, 0700) ? -errno : 0;

	if (!code && (code = file_sync_entry(path)))
		rmdir(path);
	pthread_mutex_unlock(&lock);
	return code;
}

int file_make_folders(const char *path, struct error *err)
{
	char partial[PATH_MAX];
	size_t length = strlen(path);

	for (size_t end = 1; end <= length; end++) {
		if (path[end] && path[end] != '/')
			continue;
		text_copy(partial, MIN(end + 1, sizeof(partial)), path);
		int code = make_folder(partial);
		if (code && code != -EEXIST)
			return error_set(err, code, "cannot make the folder %s: %s", partial,
					 strerror(-code));
	}
	return 0;
}

int file_replace_with(const char *path, char *(*compose)(int fd, const void *context),
		      const void *context, struct error *err)
{
	char draft[PATH_MAX + 16];

	snprintf(draft, sizeof(draft), "%s.new-XXXXXX", path);
	int fd = mkostemp(draft, O_CLOEXEC);
	char *text = fd < 0 ? NULL : compose(fd, context);
	int code = text ? file_write_all(fd, text, strlen(text), 0) : -errno;
	free(text);
	if (!code)
		code = sys->file_sync(fd);
	if (fd >= 0)
		close(fd);
	if (!code)
		code = rename(draft, path) ? -errno : file_sync_entry(path);
	if (!code)
		return 0;
	unlink(draft);
	return error_set(err, code, "cannot write %s: %s", path, strerror(-code));
}

static char *copy_text(int fd, const void *text)
{
	return must(strdup(text));
}

int file_replace(const char *path, const char *text, struct error *err)
{
	return file_replace_with(path, copy_text, text, err);
}

static int try_lock(int fd, bool writer)
{
	struct flock all = { .l_type = F_WRLCK };
	struct flock forbid = { .l_type = F_RDLCK, .l_start = QEMU_FORBIDS_WRITES, .l_len = 1 };
	struct flock other = { .l_type = F_WRLCK, .l_start = QEMU_WRITES, .l_len = 1 };

	if (fcntl(fd, F_OFD_SETLK, writer ? &all : &forbid) || fcntl(fd, F_OFD_GETLK, &other))
		return errno == EACCES ? -EAGAIN : -errno;
	return other.l_type == F_UNLCK ? 0 : -EAGAIN;
}

int file_lock(int fd, bool writer, struct error *err)
{
	int code = try_lock(fd, writer);

	for (int i = 0; code == -EAGAIN && i < LOCK_TRIES; i++) {
		usleep(LOCK_PAUSE_US);
		code = try_lock(fd, writer);
	}
	if (code == -EAGAIN)
		return error_set(err, -EBUSY,
				 "it is locked: another ferry or QEMU is using it, or it is named "
				 "twice; stop the other user (fuser -v shows it)");
	if (code)
		return error_set(err, code, "cannot lock it: %s; use a file system with locks",
				 strerror(-code));
	return 0;
}

int file_read_all(int fd, void *data, size_t length, uint64_t offset)
{
	for (size_t done = 0; done < length;) {
		ssize_t count =
			sys->file_read(fd, (uint8_t *)data + done, length - done, offset + done, 0);

		if (count <= 0)
			return count ? (int)count : -ENODATA;
		if ((size_t)count > length - done) /* Only a broken file system says so. */
			return -EIO;
		done += (size_t)count;
	}
	return 0;
}

int file_write_all(int fd, const void *data, size_t length, uint64_t offset)
{
	for (size_t done = 0; done < length;) {
		ssize_t count = sys->file_write(fd, (const uint8_t *)data + done, length - done,
						offset + done);

		if (count <= 0)
			return count ? (int)count : -ENOSPC;
		if ((size_t)count > length - done) /* Only a broken file system says so. */
			return -EIO;
		done += (size_t)count;
	}
	return 0;
}

/* EINVAL: a device that cannot do it for a range that is not in whole sectors. */
static bool unsupported(int code)
{
	return code == -EOPNOTSUPP || code == -EINVAL;
}

int file_zero(int fd, uint64_t offset, uint64_t length, bool may_deallocate)
{
	static uint8_t zeros[ZEROS_BYTES] __attribute__((aligned(4096)));
	int code = -EOPNOTSUPP;

	if (may_deallocate)
		code = sys->file_allocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
					  length);
	if (unsupported(code))
		code = sys->file_allocate(fd, FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE, offset,
					  length);
	if (!unsupported(code))
		return code;
	code = 0;
	for (uint64_t done = 0; done < length && !code; done += sizeof(zeros))
		code = file_write_all(fd, zeros, MIN(length - done, sizeof(zeros)), offset + done);
	return code;
}

int file_read_whole(const char *path, size_t limit, char **text, size_t *length, struct error *err)
{
	FILE *file = fopen(path, "re");

	*text = must(malloc(limit + 2)); /* Only what is read is ever touched. */
	*length = file ? fread(*text, 1, limit + 1, file) : 0;
	(*text)[*length] = '\0';

	int code = !file || ferror(file) ? -errno : *length > limit ? -EFBIG : 0;

	if (file)
		fclose(file);
	if (!code)
		return 0;
	free(*text);
	*text = NULL;
	if (code == -EFBIG)
		return error_set(err, code, "%s: it has more than %s, which is the limit", path,
				 text_size(limit).text);
	if (rights_explain(err, code, path, RIGHT_READ))
		return error_prefix(err, path);
	return error_set(err, code, "cannot read %s: %s", path, strerror(-code));
}

bool file_path_within(char *out, size_t size, const char *folder, const char *text)
{
	char clean[PATH_MAX];

	if (!file_clean_path(clean, sizeof(clean), text))
		return false;
	return (size_t)snprintf(out, size, "%s%s%s", *clean == '/' ? "" : folder,
				*clean == '/' ? "" : "/", clean) < size;
}

char *file_whole_path(const char *path)
{
	char here[PATH_MAX], whole[PATH_MAX];

	return must(strdup(getcwd(here, sizeof(here)) &&
					   file_path_within(whole, sizeof(whole), here, path)
				   ? whole
				   : path));
}
