/*
 * A record is volumes/PLACE/UUID.json, where PLACE is a hash of its source's place. So a damaged
 * record is known to concern one place, and the records of a place's earlier files stay beside it.
 * A link named after a file's inode leads to its record, so that no lookup has to read them all.
 */
#include "volume/store.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#define PLACE_DIGITS 16
#define FOLDER_TRIES 8
#define PATH_BYTES (PATH_MAX + 128)

static const uuid_t no_uuid;

struct found {
	char path[PATH_BYTES]; /* Empty if no record was found. */
	struct record record;
	struct inode_mark mark; /* Of the file that it lies in. */
	struct timespec modified;
};

struct store_search {
	const char *state_dir;
	char folder[PATH_MAX];
	char place[PLACE_DIGITS + 1], inode_link[PATH_BYTES];
	const struct fingerprint *wanted;
	const uint8_t *adopt;
	struct found same, adopted;
	struct found earlier;  /* The latest record of another file at the place. */
	char path[PATH_BYTES]; /* Where the record lies once the search is over. */
};

static void hash_of(char digits[PLACE_DIGITS + 1], const char *text)
{
	uuid_t hash;

	identity_name_uuid(hash, text);
	text_hex(digits, hash, PLACE_DIGITS / 2);
}

static void name_inode_link(char path[PATH_BYTES], const char *folder,
			    const struct fingerprint *source)
{
	char inode[2 * FINGERPRINT_FIELD], digits[PLACE_DIGITS + 1];

	snprintf(inode, sizeof(inode), "%s %s", source->file_system, source->mark.inode);
	hash_of(digits, inode);
	snprintf(path, PATH_BYTES, "%.4095s/%s.inode", folder, digits);
}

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
	found->modified = about.st_mtim;
	inode_mark_take(&found->mark, fd);
	free(text);
	close(fd);
	return code;
}

static int load_or_explain(struct found *found, struct error *err)
{
	struct error cause;

	return load(found, &cause) ? error_set(err, -EBADMSG,
					       "cannot use its record %s: %s; restore the record, "
					       "or remove it to give the disk a new identity",
					       found->path, cause.text)
				   : 0;
}

int store_load(const char *path, struct record *record, struct error *err)
{
	struct found found;

	text_copy(found.path, sizeof(found.path), path);
	if (load_or_explain(&found, err))
		return err->code;
	*record = found.record;
	return 0;
}

static bool says_its_file(const struct found *found)
{
	return *found->record.written_to.inode;
}

/* A copy keeps at best the seconds of a file's time, and a record that does not say is older. */
static bool later(const struct found *a, const struct found *b)
{
	double a_s = inode_mark_birth(&a->record.written_to);
	double b_s = inode_mark_birth(&b->record.written_to);

	if (a_s != b_s)
		return a_s > b_s;
	if (a->modified.tv_sec != b->modified.tv_sec)
		return a->modified.tv_sec > b->modified.tv_sec;
	return inode_mark_birth(&a->record.source.mark) > inode_mark_birth(&b->record.source.mark);
}

/*
 * Whether the record lies in another file than ferry wrote it to. If it does not say, two things
 * give a copy away. It was born after it was modified, as with tar, cp -a and rsync -a. Or it was
 * born after `successor`, the file that has taken the place of the one that it describes.
 */
static bool is_copy(const struct found *found, const struct fingerprint *successor)
{
	double born_s = inode_mark_birth(&found->mark);
	double successor_s = inode_mark_birth(&successor->mark);
	char modified[FINGERPRINT_FIELD];

	if (says_its_file(found))
		return !inode_mark_same(&found->record.written_to, &found->mark);
	/* It goes the way of a birth time, so that equal times round alike. */
	snprintf(modified, sizeof(modified), "%lld.%09ld", (long long)found->modified.tv_sec,
		 found->modified.tv_nsec);
	return born_s > strtod(modified, NULL) ||
	       (born_s >= successor_s &&
		successor_s > inode_mark_birth(&found->record.source.mark));
}

static bool is_restored(const struct store_search *search)
{
	return !*search->same.path && *search->earlier.path &&
	       is_copy(&search->earlier, search->wanted);
}

static void consider(struct store_search *search, const struct found *found, bool at_place)
{
	const struct fingerprint *source = search->wanted;
	bool is_same = at_place ? fingerprint_same(&found->record.source, source)
				: !*search->same.path &&
					  fingerprint_renamed(&found->record.source, source);
	/* What a move has left behind speaks only of its own file. */
	bool in_use = found->record.move.role == RECORD_IN_USE;

	if (uuid_compare(found->record.identity.uuid, search->adopt) == 0 && (in_use || is_same))
		search->adopted = *found;
	else if (is_same)
		search->same = *found;
	else if (at_place && in_use && (!*search->earlier.path || later(found, &search->earlier)))
		search->earlier = *found;
}

static int scan_place(struct store_search *search, struct error *err)
{
	char path[PATH_BYTES];
	struct dirent *entry;
	struct found found;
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
		code = load_or_explain(&found, err);
		if (!code)
			consider(search, &found, true);
	}
	closedir(folder);
	return code;
}

static void look_elsewhere(struct store_search *search, const char *place, const char *name)
{
	struct found found;
	struct error ignored;

	snprintf(found.path, sizeof(found.path), "%s/%.20s/%.64s", search->folder, place, name);
	if (strcmp(place, search->place) != 0 && load(&found, &ignored) == 0)
		consider(search, &found, false);
}

static void follow_inode(struct store_search *search)
{
	char target[PLACE_DIGITS + UUID_STR_LEN + 8] = "";

	if (readlink(search->inode_link, target, sizeof(target) - 1) > PLACE_DIGITS) {
		target[PLACE_DIGITS] = '\0';
		look_elsewhere(search, target, target + PLACE_DIGITS + 1);
	}
}

static int find_same(struct store_search *search, struct error *err)
{
	if (scan_place(search, err))
		return err->code;
	if (!*search->same.path)
		follow_inode(search);
	return 0;
}

static void find_adopted(struct store_search *search)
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

static char *format_for(int fd, const void *context)
{
	struct record record = *(const struct record *)context;

	inode_mark_take(&record.written_to, fd);
	return record_format(&record);
}

int store_save(const char *path, const struct record *record, struct error *err)
{
	return file_replace_with(path, format_for, record, err);
}

static int refuse_restored(const struct store_search *search, struct error *err)
{
	char real[PATH_MAX], word[PATH_MAX];
	const char *state_dir = realpath(search->state_dir, real) ? real : search->state_dir;

	text_shell_word(word, sizeof(word), state_dir);
	return error_set(err, -EBADMSG,
			 "it and its record are restored copies; for hosts to see the disks that "
			 "they knew, run: ferry adopt --state-dir %s (or, to make this one a new "
			 "disk, remove the folder volumes/%s there)",
			 word, search->place);
}

static void log_replaced(const struct found *earlier, const char *label)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(earlier->record.identity.uuid, uuid);
	log_line("%s is not the file that was served under this name before, so hosts will see a "
		 "new disk; if it is a restored copy, add --adopt-identity %s",
		 label, uuid);
}

/* The record that the source has, or takes over. */
static const struct found *known_of(const struct store_search *search)
{
	return uuid_is_null(search->adopt) ? &search->same : &search->adopted;
}

/* Hosts count on a disk's geometry, and not all of them look at it again when they reconnect. */
static int check_geometry(const struct record *known, const struct record *record, bool adopting,
			  struct error *err)
{
	char uuid[UUID_STR_LEN];

	if (known->block_size != record->block_size)
		return known->protection
			       ? error_set(err, -EINVAL, "its tags are for --block-size %u",
					   known->block_size)
			       : error_set(err, -EINVAL,
					   "hosts know it with --block-size %u; give that, or make "
					   "it a new disk with --adopt-identity and a UUID from "
					   "uuidgen",
					   known->block_size);
	if (adopting || !record->size_bytes || record->size_bytes >= known->size_bytes)
		return 0;
	uuid_unparse_lower(known->identity.uuid, uuid);
	return error_set(err, -EINVAL,
			 "it is shorter than the %s that it had, as a copy under way would be; if "
			 "it has been shrunk on purpose, give --adopt-identity %s once",
			 text_size(known->size_bytes).text, uuid);
}

static int identify(struct store_search *search, struct record *record, bool is_blank,
		    struct error *err)
{
	const struct found *known = known_of(search);
	bool adopting = !uuid_is_null(search->adopt);
	char uuid[UUID_STR_LEN];

	if (find_same(search, err))
		return err->code;
	if (adopting)
		find_adopted(search);
	else if (!is_blank && is_restored(search))
		return refuse_restored(search, err);
	record->reservations = known->record.reservations;
	record->protection = known->record.protection;
	if (!record->block_size)
		record->block_size = known->record.block_size;
	record->was_uncached |= known->record.was_uncached;
	record->zeroes_discards = known->record.zeroes_discards;
	record->limit_bytes = known->record.limit_bytes;
	record->move = known->record.move;
	if (*known->path && check_geometry(&known->record, record, adopting, err))
		return err->code;
	if (*known->path)
		record->identity = known->record.identity;
	else if (adopting)
		identity_from_uuid(&record->identity, search->adopt);
	else
		identity_generate(&record->identity);
	uuid_unparse_lower(record->identity.uuid, uuid);
	if (*known->path && fingerprint_same(&known->record.source, &record->source))
		text_copy(search->path, sizeof(search->path), known->path);
	else
		snprintf(search->path, sizeof(search->path), "%s/%s/%s.json", search->folder,
			 search->place, uuid);
	return 0;
}

static bool is_current(const struct store_search *search, const struct record *record)
{
	const struct found *known = known_of(search);

	return *known->path && known->record.move.role == record->move.role &&
	       !known->record.was_put_back && known->record.was_uncached == record->was_uncached &&
	       known->record.size_bytes <= record->size_bytes &&
	       known->record.protection == record->protection &&
	       fingerprint_same(&known->record.source, &record->source) &&
	       strcmp(known->record.source.file_system, record->source.file_system) == 0 &&
	       !(known == &search->adopted && *search->same.path);
}

static int choose_another(struct error *err)
{
	struct error cause = *err;

	return error_set(err, cause.code, "%s; choose another --state-dir", cause.text);
}

int store_check(const struct store_search *search, const struct record *record, struct error *err)
{
	int code = is_current(search, record) ? 0 : file_check_creation(search->path, true);

	return code ? error_set(err, code, "cannot write %s: %s; choose another --state-dir",
				search->path, strerror(-code))
		    : 0;
}

static int make_folders(const struct store_search *search, struct undo *undo, struct error *err)
{
	char place[PATH_BYTES];
	int code = -ENOENT;

	if (file_make_folders(search->state_dir, err))
		return choose_another(err);
	snprintf(place, sizeof(place), "%s/%s", search->folder, search->place);
	/* Whoever made the outer folder removes it again on undoing, as long as it is empty. */
	for (int tries = 0; code == -ENOENT && tries < FOLDER_TRIES; tries++)
		if (!(code = undo_make_folder(undo, search->folder)))
			code = undo_make_folder(undo, place);
	return code ? error_set(err, code,
				"cannot make the folder %s: %s; choose another --state-dir", place,
				strerror(-code))
		    : 0;
}

int store_make_room(const struct store_search *search, const struct record *record,
		    struct undo *undo, struct error *err)
{
	return is_current(search, record) ? 0 : make_folders(search, undo, err);
}

static bool leads_to(const struct store_search *search, const char *link, const char *record)
{
	char target[PATH_BYTES] = "";

	return readlink(link, target, sizeof(target) - 1) > 0 &&
	       strcmp(target, record + strlen(search->folder) + 1) == 0;
}

/* A file system without links costs only the recognition of a renamed file. */
static int link_inode(const struct store_search *search, struct undo *undo, struct error *err)
{
	if (!*search->wanted->file_system || leads_to(search, search->inode_link, search->path))
		return 0;
	if (undo_remove(undo, search->inode_link, err))
		return err->code;
	if (symlink(search->path + strlen(search->folder) + 1, search->inode_link) == 0) {
		undo_note_file(undo, search->inode_link, 0);
		file_sync_entry(search->inode_link);
	}
	return 0;
}

static int forget(const struct found *found, const char *kept, struct undo *undo, struct error *err)
{
	return *found->path && strcmp(found->path, kept) != 0 ? undo_remove(undo, found->path, err)
							      : 0;
}

static int unlink_former_inode(const struct store_search *search, struct undo *undo,
			       struct error *err)
{
	const struct found *known = known_of(search);
	char link[PATH_BYTES];

	name_inode_link(link, search->folder, &known->record.source);
	/* Another file may have that inode by now. */
	if (!*known->path || strcmp(link, search->inode_link) == 0 ||
	    !leads_to(search, link, known->path))
		return 0;
	return undo_remove(undo, link, err);
}

/*
 * Has a served file's record count as no copy, be the latest at its place and say its size. Serving
 * does not depend on that, so a state directory that is full or read-only is no failure.
 */
static void refresh(const struct store_search *search, const struct record *record,
		    struct undo *undo)
{
	const struct found *known = known_of(search);
	struct error ignored;

	if ((!says_its_file(known) || is_copy(known, search->wanted) ||
	     known->record.size_bytes != record->size_bytes ||
	     (*search->earlier.path && later(&search->earlier, known))) &&
	    undo_save(undo, search->path, &ignored) == 0)
		store_save(search->path, record, &ignored);
}

static int write_in_place(const struct store_search *search, const struct record *record,
			  struct undo *undo, struct error *err)
{
	/* Until the record is at its new place, the link has to lead to the old one. */
	if (undo_save(undo, search->path, err) || store_save(search->path, record, err) ||
	    link_inode(search, undo, err) || unlink_former_inode(search, undo, err) ||
	    forget(&search->same, search->path, undo, err) ||
	    forget(&search->adopted, search->path, undo, err))
		return err->code;
	return 0;
}

int store_settle(const struct store_search *search, const struct record *record, const char *label,
		 struct undo *undo, struct error *err)
{
	const struct found *known = known_of(search);

	if (is_current(search, record)) {
		refresh(search, record, undo);
		return 0;
	}
	if (write_in_place(search, record, undo, err))
		return err->code;
	if (!*known->path && uuid_is_null(search->adopt) && *search->earlier.path)
		log_replaced(&search->earlier, label);
	return 0;
}

/* The caller frees it. */
static struct store_search *search_create(const char *state_dir, const struct fingerprint *source,
					  const uuid_t adopt)
{
	struct store_search *search = NEW(struct store_search);

	search->state_dir = state_dir;
	search->wanted = source;
	search->adopt = adopt;
	hash_of(search->place, source->place);
	snprintf(search->folder, sizeof(search->folder), "%s/volumes", state_dir);
	name_inode_link(search->inode_link, search->folder, source);
	return search;
}

int store_peek(struct store_search **out, const char *state_dir, const struct fingerprint *source,
	       struct record *found, struct error *err)
{
	struct store_search *search = search_create(state_dir, source, no_uuid);

	if (find_same(search, err)) {
		free(search);
		return err->code;
	}
	*found = search->same.record;
	*out = search;
	return 0;
}

int store_replace(struct store_search *search, const struct record *record, struct undo *undo,
		  struct error *err)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(record->identity.uuid, uuid);
	snprintf(search->path, sizeof(search->path), "%s/%s/%s.json", search->folder, search->place,
		 uuid);
	return make_folders(search, undo, err) || write_in_place(search, record, undo, err)
		       ? err->code
		       : 0;
}

const char *store_path(const struct store_search *search)
{
	return search->path;
}

static void name_place(char path[PATH_BYTES], const char *state_dir, const char *place)
{
	char digits[PLACE_DIGITS + 1];

	hash_of(digits, place);
	snprintf(path, PATH_BYTES, "%s/volumes/%s", state_dir, digits);
}

bool store_knows_place(const char *state_dir, const char *place)
{
	char path[PATH_BYTES];

	name_place(path, state_dir, place);
	return access(path, F_OK) == 0;
}

int store_forget_place(const char *state_dir, const char *place,
		       int (*release)(const char *state_dir, const uuid_t disk, struct error *err),
		       struct error *err)
{
	struct store_search *search = NEW(struct store_search);
	struct found *found = &search->same;
	struct undo files = { 0 };
	int code = 0;

	snprintf(search->folder, sizeof(search->folder), "%s/volumes", state_dir);
	name_place(search->path, state_dir, place);

	DIR *folder = opendir(search->path);

	if (folder)
		undo_note_folder(&files, search->path);
	for (const struct dirent *entry; !code && folder && (entry = readdir(folder));) {
		if (*entry->d_name == '.')
			continue;
		snprintf(found->path, sizeof(found->path), "%.4095s/%.100s", search->path,
			 entry->d_name);
		undo_note_file(&files, found->path, 0);
		if (load(found, &(struct error){ 0 }))
			continue;
		/* A disk that has been moved away lives on. */
		if (found->record.move.role == RECORD_IN_USE)
			code = release(state_dir, found->record.identity.uuid, err);
		/* Another file may have that inode by now. */
		name_inode_link(search->inode_link, search->folder, &found->record.source);
		if (leads_to(search, search->inode_link, found->path))
			undo_note_file(&files, search->inode_link, 0);
	}
	if (folder)
		closedir(folder);
	free(search);
	if (code)
		undo_forget(&files);
	return code ? code : undo_run(&files, err);
}

int store_list_files(const char *path, const struct fingerprint *source, struct undo *files,
		     struct error *err)
{
	char copy[PATH_BYTES], link[PATH_BYTES];

	text_copy(copy, sizeof(copy), path);

	char *place = dirname(copy);
	int code = file_check_creation(path, true);

	if (code || (code = file_check_creation(place, true)))
		return error_set(err, code, "cannot remove %s: %s", path, strerror(-code));
	/* It stays if it has records of earlier files, which may live on under other names. */
	undo_note_folder(files, place);
	name_inode_link(link, dirname(place), source);
	undo_note_file(files, link, 0);
	undo_note_file(files, path, 0);
	return 0;
}

bool store_knows_source(const char *state_dir, const struct fingerprint *source)
{
	struct store_search *search = search_create(state_dir, source, no_uuid);
	struct error ignored;
	bool known = find_same(search, &ignored) || *search->same.path || is_restored(search);

	free(search);
	return known;
}

bool store_find_restored(const char *state_dir, const struct fingerprint *source, uuid_t uuid)
{
	struct store_search *search = search_create(state_dir, source, no_uuid);
	struct error ignored;
	bool restored = !find_same(search, &ignored) && is_restored(search);

	uuid_copy(uuid, search->earlier.record.identity.uuid);
	free(search);
	return restored;
}

int store_find(struct store_search **out, const char *state_dir, struct record *record,
	       const uuid_t adopt, bool is_blank, struct error *err)
{
	struct store_search *search = search_create(state_dir, &record->source, adopt);
	int code = identify(search, record, is_blank, err);

	if (code)
		free(search);
	else
		*out = search;
	return code;
}
