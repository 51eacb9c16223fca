#include "server/state.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#define PORTS_FILE "ports.json"
#define APPLIED_FILE "applied.json"
#define LOADED_FILE "loaded.json"

struct place {
	char path[PATH_MAX + NAME_MAX + sizeof(EXPORTS_FOLDER "/")];
};

struct number_key {
	char text[SERVICE_NAME_BYTES + 16];
};

static struct place place_of(const char *state_dir, const char *file)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), "%s/%s", state_dir, file);
	return place;
}

static struct number_key number_key(const char *group, int number)
{
	struct number_key key;

	snprintf(key.text, sizeof(key.text), "%d %s", number, group);
	return key;
}

struct export_file export_file_of(const char *name, const char *ending)
{
	struct export_file file;

	snprintf(file.name, sizeof(file.name), EXPORTS_FOLDER "/%s%s", name, ending);
	return file;
}

bool export_file_ends(const struct saved_export *saved, const char *ending)
{
	return strcmp(strrchr(saved->file, '.'), ending) == 0;
}

void export_file_name(const struct saved_export *saved, char name[VOLUME_NAME_BYTES])
{
	const char *stem = strchr(saved->file, '/') + 1;

	text_copy(name, MIN((size_t)(strrchr(stem, '.') - stem) + 1, VOLUME_NAME_BYTES), stem);
}

const struct saved_export *state_find(const struct state *state, const char *name)
{
	const struct saved_export *live =
		dictionary_get(&state->exports, export_file_of(name, ENDING_LIVE).name);

	return live ? live
		    : dictionary_get(&state->exports, export_file_of(name, ENDING_REMOVED).name);
}

const struct saved_export *state_numbered(const struct state *state, const char *group, int number)
{
	return dictionary_get(&state->numbered, number_key(group, number).text);
}

static void remember(struct state *state, struct saved_export *saved)
{
	dictionary_set(&state->exports, saved->file, saved);
	for (size_t i = 0; i < saved->number_count; i++)
		dictionary_set(&state->numbered,
			       number_key(saved->numbers[i].group, saved->numbers[i].number).text,
			       saved);
	if (saved->problem)
		state->damaged = saved;
}

static void forget(struct state *state, const char *file)
{
	struct saved_export *saved = dictionary_get(&state->exports, file);

	if (!saved)
		return;
	for (size_t i = 0; i < saved->number_count; i++) {
		struct number_key key =
			number_key(saved->numbers[i].group, saved->numbers[i].number);

		if (dictionary_get(&state->numbered, key.text) == saved)
			dictionary_set(&state->numbered, key.text, NULL);
	}
	dictionary_set(&state->exports, file, NULL);
	if (saved == state->damaged) {
		state->damaged = NULL;
		dictionary_for_each (item, &state->exports)
			if (((const struct saved_export *)item->value)->problem)
				state->damaged = item->value;
	}
	saved_export_free(saved);
}

static int refuse_damaged(const char *path, bool newer, struct error *err)
{
	return error_set(err, -EBADMSG, "cannot use %s: %s", path,
			 newer ? "it is from a newer ferry; run that one"
			       : "it is damaged; restore it, or remove it");
}

/* Leaves `*document` NULL if there is no such file. */
static int load(const char *path, json_t **document, struct error *err)
{
	FILE *file = fopen(path, "re");

	*document = NULL;
	if (!file)
		return errno == ENOENT || errno == ENOTDIR
			       ? 0
			       : error_set(err, -EIO, "cannot read %s: %s", path, strerror(errno));

	json_t *stored = json_loadf(file, JSON_REJECT_DUPLICATES, NULL);
	json_int_t version = json_integer_value(json_object_get(stored, "version"));

	fclose(file);
	if (version == STATE_VERSION) {
		*document = stored;
		return 0;
	}
	json_decref(stored);
	return refuse_damaged(path, version > STATE_VERSION, err);
}

/* It is read before a start has completed an interrupted change, and while a later one is made. */
static int load_latest(const char *state_dir, const char *file, json_t **document,
		       struct error *err)
{
	struct place committed;

	snprintf(committed.path, sizeof(committed.path), "%s/" COMMITTED_FOLDER "/%s", state_dir,
		 file);

	int code = load(committed.path, document, err);

	return code || *document ? code : load(place_of(state_dir, file).path, document, err);
}

static int load_export(struct state *state, const char *state_dir, const char *entry, bool owned,
		       struct error *err)
{
	struct export_file file = { EXPORTS_FOLDER "/" };

	text_copy(file.name + strlen(file.name), sizeof(file.name) - strlen(file.name), entry);

	struct place place = place_of(state_dir, file.name);
	struct stat about = { 0 };
	json_t *document;
	int code = load(place.path, &document, err);
	struct saved_export *saved = saved_export_parse(document);

	json_decref(document);
	if (code == -EIO)
		return code;
	if (!saved) {
		if (!code)
			refuse_damaged(place.path, false, err);
		log_line("%s", err->text);
		saved = NEW(struct saved_export);
		saved_export_set_text(&saved->problem, err->text);
	}
	if (saved->number_count)
		stat(place.path, &about);
	saved->changed_ns =
		(uint64_t)about.st_ctim.tv_sec * NS_PER_S + (uint64_t)about.st_ctim.tv_nsec;
	saved_export_set_text(&saved->file, file.name);
	if (saved->added && !owned)
		saved_export_free(saved);
	else
		remember(state, saved);
	return 0;
}

static int is_export(const struct dirent *entry)
{
	static const char *const endings[] = { ENDING_LIVE, ENDING_REMOVED, ENDING_RETIRED };
	const char *ending = strrchr(entry->d_name, '.');

	for (size_t i = 0; ending && i < ARRAY_SIZE(endings); i++)
		if (strcmp(ending, endings[i]) == 0)
			return ending > entry->d_name && ending - entry->d_name < VOLUME_NAME_BYTES;
	return false;
}

static int load_exports(struct state *state, const char *state_dir, bool owned, struct error *err)
{
	struct place folder = place_of(state_dir, EXPORTS_FOLDER);
	struct dirent **entries;
	int count = scandir(folder.path, &entries, is_export, alphasort), code = 0;

	if (count < 0)
		return errno == ENOENT || errno == ENOTDIR
			       ? 0
			       : error_set(err, -EIO, "cannot read %s: %s", folder.path,
					   strerror(errno));
	for (int i = 0; i < count; i++) {
		if (!code)
			code = load_export(state, state_dir, entries[i]->d_name, owned, err);
		free(entries[i]);
	}
	free(entries);
	state->is_new &= !count;
	return code;
}

static int load_ports(struct state *state, const char *state_dir, struct error *err)
{
	struct place place = place_of(state_dir, PORTS_FILE);
	json_t *document, *port;
	const char *address;
	int code = load(place.path, &document, err);

	json_object_foreach (json_object_get(document, "ports"), address, port) {
		uint64_t number = (uint64_t)json_integer_value(port) - 1;

		if (number < LISTENERS_MAX)
			text_copy(state->ports.addresses[number].text, sizeof(struct address_text),
				  address);
		else
			code = refuse_damaged(place.path, false, err);
	}
	state->is_new &= !document;
	json_decref(document);
	return code;
}

static char *dump(json_t *document)
{
	char *text = must(json_dumps(must(document), JSON_INDENT(2)));

	json_decref(document);
	return text;
}

static char *format_ports(const struct port_numbers *ports)
{
	json_t *by_address = json_object();

	for (int i = 0; i < LISTENERS_MAX; i++)
		if (*ports->addresses[i].text)
			json_object_set_new(by_address, ports->addresses[i].text,
					    json_integer(i + 1));
	return dump(json_pack("{s:i, s:o}", "version", STATE_VERSION, "ports", by_address));
}

int state_open(struct state *state, const char *state_dir, enum state_access mode,
	       struct error *err)
{
	bool owned = mode != STATE_BORROWED;

	*state = (struct state){ .is_new = true,
				 .deferred = mode == STATE_STANDBY ? json_object() : NULL };
	if (!*state_dir)
		return 0;
	state->is_new = access(place_of(state_dir, APPLIED_FILE).path, F_OK) != 0;
	return (owned && state_files_open(&state->files, state_dir, state->deferred, err)) ||
			       load_exports(state, state_dir, owned, err) ||
			       (owned && load_ports(state, state_dir, err))
		       ? err->code
		       : 0;
}

void state_close(struct state *state)
{
	state_files_close(&state->files);
	dictionary_clear(&state->numbered, NULL);
	dictionary_clear(&state->exports, saved_export_free);
}

/* JSON holds only UTF-8, so other bytes go in as {"hex": "..."}. */
static json_t *bytes_to_json(const char *bytes, size_t length)
{
	json_t *value = memchr(bytes, 0, length) ? NULL : json_stringn(bytes, length);

	if (value)
		return value;

	char *digits = must(malloc(2 * length + 1));

	text_hex(digits, (const uint8_t *)bytes, length);
	value = json_pack("{s:s}", "hex", digits);
	free(digits);
	return value;
}

/* NULL if `value` is neither form. */
static char *bytes_from_json(const json_t *value, size_t *length)
{
	const json_t *digits = json_object_get(value, "hex");

	*length = digits ? json_string_length(digits) / 2 : json_string_length(value);
	if (!json_is_string(digits))
		return json_is_string(value) ? must(strdup(json_string_value(value))) : NULL;

	char *bytes = must(calloc(1, *length + 1));

	if (text_parse_hex((uint8_t *)bytes, *length, json_string_value(digits)))
		return bytes;
	free(bytes);
	return NULL;
}

static char *format_applied(const struct applied_file *applied)
{
	const char *config = applied->config_path;
	char hash[UUID_STR_LEN];

	uuid_unparse_lower(applied->config_hash, hash);
	return dump(json_pack("{s:i, s:o, s:o*, s:s*, s:o}", "version", STATE_VERSION, "path",
			      bytes_to_json(applied->path, strlen(applied->path)), "config",
			      config ? bytes_to_json(config, strlen(config)) : NULL, "config_hash",
			      config ? hash : NULL, "text",
			      bytes_to_json(applied->text, applied->length)));
}

int applied_file_load(struct applied_file *applied, const char *state_dir, bool has_config,
		      struct error *err)
{
	const char *file = has_config ? LOADED_FILE : APPLIED_FILE;
	json_t *document = NULL;
	int code = *state_dir ? load_latest(state_dir, file, &document, err) : 0;
	const char *hash = json_string_value(json_object_get(document, "config_hash"));
	size_t length;

	*applied = (struct applied_file){ 0 };
	if (!document)
		return code;
	applied->path = bytes_from_json(json_object_get(document, "path"), &length);
	applied->text = bytes_from_json(json_object_get(document, "text"), &applied->length);
	applied->config_path = bytes_from_json(json_object_get(document, "config"), &length);
	if (!applied->path || !applied->text ||
	    (has_config &&
	     (!applied->config_path || !hash || uuid_parse(hash, applied->config_hash)))) {
		applied_file_free(applied);
		code = refuse_damaged(place_of(state_dir, file).path, false, err);
	}
	json_decref(document);
	return code;
}

void applied_file_free(struct applied_file *applied)
{
	free(applied->path);
	free(applied->text);
	free(applied->config_path);
	*applied = (struct applied_file){ 0 };
}

/* Returns false if the file has that text already, so that a full disk refuses no reload. */
static bool edit_applied(const struct state *state, const struct applied_file *applied,
			 struct file_edit *edit)
{
	const char *name = applied->config_path ? LOADED_FILE : APPLIED_FILE;
	char *text = format_applied(applied), *stored;
	size_t length;
	bool same = file_read_whole(place_of(state->files.path, name).path, strlen(text), &stored,
				    &length, &(struct error){ 0 }) == 0 &&
		    strcmp(stored, text) == 0 && !state->files.unfinished;

	free(stored);
	if (same)
		free(text);
	else
		*edit = (struct file_edit){ name, .text = text };
	return !same;
}

int state_store(struct state *state, const struct state_edit *edit, bool rehearsal,
		struct error *err)
{
	if (!state->files.path)
		return 0;

	const struct dictionary_item *removal = dictionary_next(&edit->removed, NULL);
	struct file_edit *edits = NEW_ARRAY(
		struct file_edit, edit->written.table.count + edit->removed.table.count + 2);
	size_t count = 0;

	dictionary_for_each (item, &edit->written)
		edits[count++] = (struct file_edit){
			item->key, saved_export_format(item->value),
			!dictionary_get(&state->exports, item->key),
			removal && saved_export_equal(removal->value, item->value) ? removal->key
										   : NULL
		};
	dictionary_for_each (item, &edit->removed)
		edits[count++] = (struct file_edit){ .name = item->key };
	if (edit->ports)
		edits[count++] =
			(struct file_edit){ PORTS_FILE, .text = format_ports(edit->ports) };
	if (edit->applied)
		count += edit_applied(state, edit->applied, &edits[count]);

	int code =
		state_files_change(&state->files, edits, count, rehearsal || state->deferred, err);

	for (size_t i = 0; state->deferred && !code && i < count; i++)
		json_object_set_new(state->deferred, edits[i].name,
				    edits[i].text ? json_string(edits[i].text) : json_null());
	while (count--)
		free((char *)edits[count].text);
	free(edits);
	return code;
}

int state_take_over(struct state *state, struct error *err)
{
	struct file_edit *edits = NEW_ARRAY(struct file_edit, json_object_size(state->deferred));
	size_t count = 0;
	const char *name;
	json_t *text;

	json_object_foreach (state->deferred, name, text)
		edits[count++] = (struct file_edit){ name, .text = json_string_value(text) };

	int code = state_files_change(&state->files, edits, count, false, err);

	free(edits);
	json_decref(state->deferred);
	state->deferred = NULL;
	return code;
}

void state_adopt(struct state *state, struct state_edit *edit)
{
	struct timespec now;

	timespec_get(&now, TIME_UTC);
	dictionary_for_each (item, &edit->removed)
		forget(state, item->key);
	dictionary_for_each (item, &edit->written)
		forget(state, item->key);
	dictionary_for_each (item, &edit->written) {
		struct saved_export *saved = item->value;

		saved_export_set_text(&saved->file, item->key);
		saved->changed_ns = (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
		remember(state, saved);
	}
	if (edit->ports)
		state->ports = *edit->ports;
	dictionary_clear(&edit->written, NULL);
	state_edit_free(edit);
}

void state_edit_free(struct state_edit *edit)
{
	dictionary_clear(&edit->written, saved_export_free);
	dictionary_clear(&edit->removed, NULL);
	free(edit->ports);
	*edit = (struct state_edit){ 0 };
}
