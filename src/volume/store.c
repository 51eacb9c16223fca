/*
 * A record is volumes/PLACE/UUID.json, where PLACE is a hash of its source's place. So a damaged
 * record is known to concern one place, and the records of a place's earlier files stay beside it.
 * A link named after a file's inode leads to its record, so that no lookup has to read them all.
 */
#include "volume/store.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#define PLACE_DIGITS 16
#define PATH_BYTES (PATH_MAX + 128)

struct found {
	char path[PATH_BYTES]; /* Empty if no record was found. */
	struct record record;
	struct timespec written;
};

struct search {
	char folder[PATH_MAX];
	char place[PLACE_DIGITS + 1], inode_link[PATH_BYTES];
	const struct fingerprint *wanted;
	const uint8_t *adopt;
	struct found same, adopted, earlier;
	char path[PATH_BYTES]; /* Where the record lies once the search is over. */
};

static int load(struct found *found, struct error *err)
{
	int fd = open(found->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	struct stat about;

	if (fd < 0 || fstat(fd, &about)) {
		error_format(err, -errno, "%s", strerror(errno));
		if (fd >= 0)
			close(fd);
		return -EIO;
	}
	size_t length = MIN((size_t)about.st_size, RECORD_BYTES_MAX);
	char *text = must(malloc(length + 1));
	int code = file_read_all(fd, text, length, 0);
	if (code)
		error_format(err, code, "%s", strerror(-code));
	else
		code = record_parse(&found->record, text, length, err);
	found->written = about.st_mtim;
	free(text);
	close(fd);
	return code;
}

static bool later(struct timespec a, struct timespec b)
{
	return a.tv_sec != b.tv_sec ? a.tv_sec > b.tv_sec : a.tv_nsec > b.tv_nsec;
}

static void consider(struct search *search, const struct found *found, bool at_place)
{
	const struct fingerprint *source = search->wanted;

	if (uuid_compare(found->record.identity.uuid, search->adopt) == 0)
		search->adopted = *found;
	else if (at_place ? fingerprint_same(&found->record.source, source)
			  : !*search->same.path &&
				    fingerprint_renamed(&found->record.source, source))
		search->same = *found;
	else if (at_place && later(found->written, search->earlier.written))
		search->earlier = *found;
}

static int scan_place(struct search *search, struct error *err)
{
	char path[PATH_BYTES];
	struct dirent *entry;
	struct found found;
	struct error cause;
	int code = 0;

	snprintf(path, sizeof(path), "%s/%s", search->folder, search->place);

	DIR *folder = opendir(path);

	if (!folder)
		return errno == ENOENT ? 0
				       : error_set(err, -EIO,
						   "cannot read %s: %s; choose another --state-dir",
						   path, strerror(errno));
	while (!code && (entry = readdir(folder))) {
		if (strcmp(strchrnul(entry->d_name, '.'), ".json") != 0)
			continue;
		snprintf(found.path, sizeof(found.path), "%s/%s/%.64s", search->folder,
			 search->place, entry->d_name);
		if (load(&found, &cause) == 0)
			consider(search, &found, true);
		else
			code = error_set(err, -EBADMSG,
					 "cannot use its record %s: %s; restore the record, or "
					 "remove it to give the disk a new identity",
					 found.path, cause.text);
	}
	closedir(folder);
	return code;
}

static void look_elsewhere(struct search *search, const char *place, const char *name)
{
	struct found found;
	struct error ignored;

	snprintf(found.path, sizeof(found.path), "%s/%.20s/%.64s", search->folder, place, name);
	if (strcmp(place, search->place) != 0 && load(&found, &ignored) == 0)
		consider(search, &found, false);
}

static void follow_inode(struct search *search)
{
	char target[PLACE_DIGITS + UUID_STR_LEN + 8] = "";

	if (readlink(search->inode_link, target, sizeof(target) - 1) > PLACE_DIGITS) {
		target[PLACE_DIGITS] = '\0';
		look_elsewhere(search, target, target + PLACE_DIGITS + 1);
	}
}

static int find_same(struct search *search, struct error *err)
{
	if (scan_place(search, err))
		return err->code;
	if (!*search->same.path)
		follow_inode(search);
	return 0;
}

static void find_adopted(struct search *search)
{
	DIR *folder = opendir(search->folder);
	char uuid[UUID_STR_LEN], name[UUID_STR_LEN + 8];

	uuid_unparse_lower(search->adopt, uuid);
	snprintf(name, sizeof(name), "%s.json", uuid);
	for (struct dirent *entry; folder && !*search->adopted.path && (entry = readdir(folder));)
		look_elsewhere(search, entry->d_name, name);
	if (folder)
		closedir(folder);
}

static void forget(const struct found *found, const char *kept)
{
	if (*found->path && strcmp(found->path, kept) != 0 && unlink(found->path) == 0)
		file_sync_entry(found->path);
}

int store_save(const char *path, const struct record *record, struct error *err)
{
	char *text = record_format(record);
	int code = file_replace(path, text, err);

	free(text);
	return code;
}

static int save(struct search *search, const struct record *record, struct error *err)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(record->identity.uuid, uuid);
	int used = snprintf(search->path, sizeof(search->path), "%s/%s", search->folder,
			    search->place);
	char target[PLACE_DIGITS + UUID_STR_LEN + 8];

	snprintf(target, sizeof(target), "%s/%s.json", search->place, uuid);
	unlink(search->inode_link);

	/* A file system without links costs only the recognition of a renamed file. */
	bool linked = *record->source.file_system && symlink(target, search->inode_link) == 0;
	int code = file_make_folders(search->path, err);

	if (linked)
		file_sync_entry(search->inode_link);
	snprintf(search->path + used, sizeof(search->path) - (size_t)used, "/%s.json", uuid);
	if (!code)
		code = store_save(search->path, record, err);
	if (!code) {
		forget(&search->same, search->path);
		forget(&search->adopted, search->path);
	}
	return code;
}

static void log_replaced(const struct found *earlier, const char *label)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(earlier->record.identity.uuid, uuid);
	log_line("%s is not the file that was served under this name before, so hosts will see a "
		 "new disk; if it is a restored copy, add --adopt-identity %s",
		 label, uuid);
}

static int identify(struct search *search, struct record *record, const char *label,
		    struct error *err)
{
	bool adopting = !uuid_is_null(search->adopt);

	if (find_same(search, err))
		return err->code;
	if (adopting)
		find_adopted(search);

	const struct found *known = adopting ? &search->adopted : &search->same;
	text_copy(search->path, sizeof(search->path), known->path);
	record->reservations = known->record.reservations;
	record->protection = known->record.protection;
	if (record->protection && known->record.block_size != record->block_size)
		return error_set(err, -EINVAL, "its tags are for --block-size %u",
				 known->record.block_size);
	if (*known->path)
		record->identity = known->record.identity;
	else if (adopting)
		identity_from_uuid(&record->identity, search->adopt);
	else
		identity_generate(&record->identity);
	if (!*known->path && !adopting && *search->earlier.path)
		log_replaced(&search->earlier, label);
	if (*known->path && known->record.block_size != record->block_size)
		log_line("%s had %u-byte blocks and now has %u; partition tables and file systems "
			 "on "
			 "it may need --block-size %u",
			 label, known->record.block_size, record->block_size,
			 known->record.block_size);

	bool current = *known->path && known->record.block_size == record->block_size &&
		       fingerprint_same(&known->record.source, &record->source) &&
		       strcmp(known->record.source.file_system, record->source.file_system) == 0 &&
		       !(adopting && *search->same.path);
	return current ? 0 : save(search, record, err);
}

static void hash_of(char digits[PLACE_DIGITS + 1], const char *text)
{
	uuid_t hash;

	identity_name_uuid(hash, text);
	text_hex(digits, hash, PLACE_DIGITS / 2);
}

bool store_knows_place(const char *state_dir, const char *place)
{
	char digits[PLACE_DIGITS + 1], path[PATH_BYTES];

	hash_of(digits, place);
	snprintf(path, sizeof(path), "%s/volumes/%s", state_dir, digits);
	return access(path, F_OK) == 0;
}

/* The caller frees it. */
static struct search *search_create(const char *state_dir, const struct fingerprint *source,
				    const uuid_t adopt)
{
	struct search *search = NEW(struct search);
	char inode[2 * FINGERPRINT_FIELD], digits[PLACE_DIGITS + 1];

	search->wanted = source;
	search->adopt = adopt;
	hash_of(search->place, source->place);
	snprintf(inode, sizeof(inode), "%s %s", source->file_system, source->inode);
	hash_of(digits, inode);
	snprintf(search->folder, sizeof(search->folder), "%s/volumes", state_dir);
	snprintf(search->inode_link, sizeof(search->inode_link), "%s/%s.inode", search->folder,
		 digits);
	return search;
}

bool store_knows_source(const char *state_dir, const struct fingerprint *source)
{
	static const uuid_t none;
	struct search *search = search_create(state_dir, source, none);
	struct error ignored;
	bool known = find_same(search, &ignored) || *search->same.path;

	free(search);
	return known;
}

int store_identify(const char *state_dir, struct record *record, const uuid_t adopt,
		   const char *label, char **path, struct error *err)
{
	struct search *search = search_create(state_dir, &record->source, adopt);
	int code = file_make_folders(search->folder, err);
	if (code) {
		struct error cause = *err;

		error_format(err, code, "%s; choose another --state-dir", cause.text);
	} else {
		code = identify(search, record, label, err);
	}
	*path = code ? NULL : must(strdup(search->path));
	free(search);
	return code;
}
