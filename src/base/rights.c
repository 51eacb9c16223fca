#include "base/rights.h"

#include <libgen.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"

#define SYMLINKS_MAX 40

struct need {
	int mode;
	const char *letters, *verb;
};

/* A new file's folder is read too, because it is opened to be synced. */
static const struct need to_enter = { X_OK, "x", "enter" }, needs[] = {
	[RIGHT_READ] = { R_OK, "r", "read" },
	[RIGHT_WRITE] = { R_OK | W_OK, "rw", "read and write" },
	[RIGHT_CREATE] = { R_OK | W_OK | X_OK, "rwx", "create files in" },
};

/* The file or folder that is in the way. */
struct obstacle {
	char path[PATH_MAX], user[64];
	struct stat about;
	const struct need *need;
};

/* Finds the last thing on the way to `path` that can be reached, and whether it is `path`. */
static bool reach(char reached[PATH_MAX], const char *path, bool *whole)
{
	char at[2 * PATH_MAX], copy[PATH_MAX], target[PATH_MAX];
	int links = 0;

	*whole = true;
	text_copy(at, sizeof(at), path);
	while (!realpath(at, reached)) {
		ssize_t length = readlink(at, target, sizeof(target) - 1);

		text_copy(copy, sizeof(copy), at);

		const char *folder = dirname(copy);

		if (strcmp(folder, at) == 0 || (length > 0 && ++links > SYMLINKS_MAX))
			return false;
		if (length > 0) {
			target[length] = '\0';
			snprintf(at, sizeof(at), "%s/%s", *target == '/' ? "" : folder, target);
		} else {
			text_copy(at, sizeof(at), folder);
			*whole = false;
		}
	}
	return true;
}

static void name_user(char *out, size_t size)
{
	struct passwd entry, *found = NULL;
	char strings[4096];

	getpwuid_r(getuid(), &entry, strings, sizeof(strings), &found);
	if (found)
		text_copy(out, size, found->pw_name);
	else
		snprintf(out, size, "%u", getuid());
}

/* Other variables of systemd's are also inherited by whatever a desktop session starts. */
bool rights_is_service(void)
{
	const char *pid = getenv("SYSTEMD_EXEC_PID");

	return pid && strtol(pid, NULL, 10) == getpid();
}

static bool is_under(const char *path, const char *const *folders)
{
	for (; *folders; folders++) {
		size_t length = strlen(*folders);

		if (strncmp(path, *folders, length) == 0 && (!path[length] || path[length] == '/'))
			return true;
	}
	return false;
}

/* systemd.exec(5): a path is hidden by mounting one with no permissions over it, read-only. */
static bool blame_sandbox(struct error *err, int code, const struct obstacle *obstacle)
{
	static const char *const temporary[] = { "/tmp", "/var/tmp", NULL },
				 *const homes[] = { "/home", "/root", "/run/user", NULL },
				 *const system[] = { "/usr", "/boot", "/efi", "/etc", NULL };
	const char *path = obstacle->path;
	bool hidden = !(obstacle->about.st_mode & ACCESSPERMS);
	struct statvfs mount;

	if (!rights_is_service() || statvfs(path, &mount) || !(mount.f_flag & ST_RDONLY))
		return false;
	if (hidden)
		error_format(err, code,
			     "%s is hidden from the service (%s)%s; keep the file in another "
			     "folder, such as /srv/%s",
			     path, is_under(path, homes) ? "ProtectHome=" : "InaccessiblePaths=",
			     is_under(path, temporary) ? ", since the system deletes files there"
						       : "",
			     obstacle->user);
	else if ((obstacle->need->mode & W_OK) && is_under(path, system))
		error_format(err, code,
			     "%s is read-only for the service (ProtectSystem=); keep the file in "
			     "another folder, such as /srv/%s, or add ReadWritePaths= with "
			     "'systemctl edit'",
			     path, obstacle->user);
	else
		return false;
	return true;
}

static bool blame_permissions(struct error *err, int code, const struct obstacle *obstacle)
{
	const struct need *need = obstacle->need;
	const char *user = obstacle->user;
	char word[PATH_MAX], remedy[PATH_MAX + 256], lasting[128] = "";
	bool is_device = S_ISBLK(obstacle->about.st_mode) || S_ISCHR(obstacle->about.st_mode);

	if (access(obstacle->path, need->mode) == 0 || (errno != EACCES && errno != EPERM))
		return false;

	bool beyond_permissions = errno == EPERM;

	text_shell_word(word, sizeof(word), obstacle->path);
	if (beyond_permissions)
		text_copy(remedy, sizeof(remedy),
			  is_device ? "allow the device to its service (DeviceAllow=) or container"
				    : "see whether lsattr shows it as immutable");
	else if (obstacle->about.st_uid == getuid())
		snprintf(remedy, sizeof(remedy), "run: chmod u+%s %s", need->letters, word);
	else if (need == &needs[RIGHT_CREATE])
		snprintf(remedy, sizeof(remedy),
			 "use a folder of that user's own, which root makes with: install -d -m "
			 "700 -o %s %s/%s",
			 user, word, user);
	else
		snprintf(remedy, sizeof(remedy), "as root, run: setfacl -m u:%s:%s %s", user,
			 need->letters, word);
	if (is_device && !beyond_permissions)
		snprintf(lasting, sizeof(lasting),
			 "a udev rule with OWNER=\"%s\" grants that at every boot; for now, ",
			 user);
	error_format(err, code, "%s: the user %s may not %s %s; %s%s", strerror(-code), user,
		     need->verb, obstacle->path, lasting, remedy);
	return true;
}

bool rights_explain(struct error *err, int code, const char *path, enum right right)
{
	struct obstacle obstacle = { .need = &needs[right] };
	bool whole;

	if ((code != -EACCES && code != -EPERM && code != -EROFS) ||
	    !reach(obstacle.path, path, &whole) || stat(obstacle.path, &obstacle.about))
		return false;
	if (whole && right == RIGHT_CREATE) /* It is there already, and was to be written over. */
		obstacle.need = &needs[RIGHT_WRITE];
	if (!whole && (right != RIGHT_CREATE || access(obstacle.path, X_OK)))
		obstacle.need = &to_enter;
	name_user(obstacle.user, sizeof(obstacle.user));
	return blame_sandbox(err, code, &obstacle) || blame_permissions(err, code, &obstacle);
}
