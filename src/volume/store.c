/*
 * A record is volumes/PLACE.UUID.json, where PLACE is a hash of its source's place. So a damaged
 * record is known to concern one place, and the records of a place's earlier files stay beside it.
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
#define PATH_BYTES (PATH_MAX + NAME_MAX + 2)

struct found {
	char path[PATH_BYTES]; /* Empty: nothing. */
	struct record record;
	struct timespec written;
};

struct search {
	char folder[PATH_MAX];
	char place[PLACE_DIGITS + 1];
	const struct record *wanted;
	const uint8_t *adopt;
	struct found same, adopted, earlier;
	char path[PATH_BYTES]; /* Of the record in the end. */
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
	const struct fingerprint *source = &search->wanted->source;

	if (uuid_compare(found->record.identity.uuid, search->adopt) == 0)
		search->adopted = *found;
	else if (at_place ? fingerprint_same(&found->record.source, source)
			  : !*search->same.path &&
				    fingerprint_renamed(&found->record.source, source))
		search->same = *found;
	else if (at_place && later(found->written, search->earlier.written))
		search->earlier = *found;
}

/* Reads either the records of the wanted place, or all the others. */
static int scan(struct search *search, bool at_place, struct error *err)
{
	DIR *folder = opendir(search->folder);
	struct dirent *entry;
	struct found found;
	int code = 0;

	if (!folder)
		return error_set(err, -EIO, "cannot read %s: %s; choose another --state-dir",
				 search->folder, strerror(errno));
	while (!code && (entry = readdir(folder))) {
		const char *ending = strrchr(entry->d_name, '.');
		struct error cause;

		if (!ending || strcmp(ending, ".json") != 0 ||
		    at_place != (strncmp(entry->d_name, search->place, PLACE_DIGITS) == 0))
			continue;
		snprintf(found.path, sizeof(found.path), "%s/%s", search->folder, entry->d_name);
		if (load(&found, &cause) == 0)
			consider(search, &found, at_place);
		else if (at_place)
			code = error_set(
				err, -EBADMSG,
				"cannot use its record %s: %s; restore the record, or remove "
				"it to give the disk a new identity",
				found.path, cause.text);
	}
	closedir(folder);
	return code;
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
	snprintf(search->path, sizeof(search->path), "%s/%s.%s.json", search->folder, search->place,
		 uuid);
	int code = store_save(search->path, record, err);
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
	int code = scan(search, true, err);

	if (!code && (adopting || !*search->same.path))
		code = scan(search, false, err);
	if (code)
		return code;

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

int store_identify(const char *state_dir, struct record *record, const uuid_t adopt,
		   const char *label, char **path, struct error *err)
{
	struct search *search = NEW(struct search);
	uuid_t place;

	search->wanted = record;
	search->adopt = adopt;
	identity_name_uuid(place, record->source.place);
	text_hex(search->place, place, PLACE_DIGITS / 2);
	snprintf(search->folder, sizeof(search->folder), "%s/volumes", state_dir);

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
