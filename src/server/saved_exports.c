#include "server/saved_exports.h"

#include <dirent.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#define RETIRED_ENDING ".retired"

struct place {
	char path[PATH_MAX + VOLUME_NAME_BYTES + 32];
};

static struct place place_of(const struct saved_exports *saved_exports, const char *name)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), *name ? "%s/exports/%s.json" : "%s/exports",
		 saved_exports->state_dir, name);
	return place;
}

static struct place place_among_exports(const struct saved_exports *saved_exports, const char *file)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), "%s/exports/%.64s", saved_exports->state_dir,
		 file);
	return place;
}

static struct place applied_place(const struct saved_exports *saved_exports)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), "%s/applied.json", saved_exports->state_dir);
	return place;
}

static json_t *load(const char *path, const char *text_key, struct error *err)
{
	json_t *stored = json_load_file(path, JSON_REJECT_DUPLICATES, NULL);
	json_int_t version = json_integer_value(json_object_get(stored, "version"));

	if (version == SAVED_EXPORTS_VERSION && json_is_string(json_object_get(stored, text_key)))
		return stored;
	json_decref(stored);
	error_format(err, -EBADMSG, "cannot use %s: %s", path,
		     version > SAVED_EXPORTS_VERSION ? "it is from a newer ferry; run that one"
						     : "it is damaged; restore it, or remove it");
	return NULL;
}

static int store(const char *path, const json_t *document, struct error *err)
{
	char *text = must(json_dumps(document, JSON_INDENT(2)));
	int code = file_replace(path, text, err);

	free(text);
	return code;
}

static int is_entry(const struct dirent *entry)
{
	return *entry->d_name != '.';
}

bool saved_exports_exist(const char *state_dir)
{
	struct saved_exports places = { .state_dir = state_dir };
	struct dirent **entries = NULL;
	int count = *state_dir ? scandir(place_of(&places, "").path, &entries, is_entry, NULL) : 0;

	for (int i = 0; i < count; i++)
		free(entries[i]);
	free(entries);
	return count > 0 || (*state_dir && access(applied_place(&places).path, F_OK) == 0);
}

int saved_exports_check_room(const struct saved_exports *saved_exports, struct error *err)
{
	if (!saved_exports->by_name)
		return 0;

	struct place place = place_among_exports(saved_exports, "room.json.new-trying");

	if (file_make_folders(place_of(saved_exports, "").path, err) ||
	    file_replace(place.path, "\n", err))
		return err->code;
	unlink(place.path);
	return 0;
}

static int remove_if_draft(const char *path, const struct stat *about, int type, struct FTW *walk)
{
	const char *name = path + walk->base;

	if (type == FTW_F && fnmatch("*.json.new-*", name, 0) == 0)
		unlink(path);
	/* The state directory may be one that holds other things too. */
	return type == FTW_D && walk->level == 1 && strcmp(name, "exports") != 0 &&
			       strcmp(name, "volumes") != 0
		       ? FTW_SKIP_SUBTREE
		       : FTW_CONTINUE;
}

void saved_exports_load(struct saved_exports *saved_exports, const char *state_dir)
{
	*saved_exports = (struct saved_exports){ state_dir, json_object(), json_object() };

	nftw(state_dir, remove_if_draft, 4, FTW_PHYS | FTW_ACTIONRETVAL);

	struct dirent **entries;
	int count = scandir(place_of(saved_exports, "").path, &entries, NULL, alphasort);

	for (int i = 0; i < count; i++) {
		char *ending = strrchr(entries[i]->d_name, '.'), name[VOLUME_NAME_BYTES];
		struct error err;

		if (ending && strcmp(ending, ".json") == 0) {
			spec_make_name(name, entries[i]->d_name,
				       (size_t)(ending - entries[i]->d_name));

			json_t *saved = load(place_of(saved_exports, name).path, "source", &err);

			if (!saved)
				log_line("%s", err.text);
			json_object_set_new(saved_exports->by_name, name,
					    saved ? saved : json_string_nocheck(err.text));
		} else if (ending && strcmp(ending, RETIRED_ENDING) == 0 &&
			   json_object_set_new_nocheck(
				   saved_exports->retired, entries[i]->d_name,
				   load(place_among_exports(saved_exports, entries[i]->d_name).path,
					"source", &err))) {
			log_line("%s", err.text);
		}
		free(entries[i]);
	}
	if (count >= 0)
		free(entries);
}

void saved_exports_mark_used(const struct saved_exports *saved_exports, json_t *claims)
{
	const char *name;
	json_t *saved;

	json_object_foreach (saved_exports->by_name, name, saved)
		mappings_mark_used(claims, saved, false);
	json_object_foreach (saved_exports->retired, name, saved)
		mappings_mark_used(claims, saved, true);
}

static json_t *source_of(const struct volume_spec *spec)
{
	char text[PATH_MAX];

	text_escape(text, sizeof(text), spec->config.source);
	return must(json_string(text));
}

json_t *saved_exports_find(const struct saved_exports *saved_exports,
			   const struct volume_spec *spec)
{
	json_t *saved = json_object_get(saved_exports->by_name, spec->config.name),
	       *source = saved ? source_of(spec) : NULL;
	bool fits = json_is_string(saved) || json_equal(json_object_get(saved, "source"), source);

	json_decref(source);
	return fits ? saved : NULL;
}

/* The file is named after its numbers, so there are never more such files than sets of numbers. */
static int retire(struct saved_exports *saved_exports, const char *path, json_t *saved)
{
	char *numbers = must(json_dumps(json_object_get(saved, "numbers"), JSON_SORT_KEYS));
	char file[UUID_STR_LEN + sizeof(RETIRED_ENDING)];
	uuid_t hash;

	identity_name_uuid(hash, numbers);
	free(numbers);
	uuid_unparse_lower(hash, file);
	text_copy(file + strlen(file), sizeof(RETIRED_ENDING), RETIRED_ENDING);
	json_object_set(saved_exports->retired, file, saved);
	return rename(path, place_among_exports(saved_exports, file).path);
}

int saved_exports_forget(struct saved_exports *saved_exports, const char *name, struct error *err)
{
	json_t *saved = json_object_get(saved_exports->by_name, name);

	if (!saved)
		return 0;

	struct place place = place_of(saved_exports, name);
	int failed = json_is_object(json_object_get(saved, "numbers"))
			     ? retire(saved_exports, place.path, saved)
			     : unlink(place.path);
	int code = failed && errno != ENOENT ? -errno : file_sync_entry(place.path);

	if (code)
		return error_set(err, code, "cannot remove %s: %s", place.path, strerror(-code));
	json_object_del(saved_exports->by_name, name);
	return 0;
}

static int replace(struct saved_exports *saved_exports, const char *name, json_t *saved,
		   struct error *err)
{
	if (json_object_size(saved) == 2)
		return saved_exports_forget(saved_exports, name, err);
	if (file_make_folders(place_of(saved_exports, "").path, err) ||
	    store(place_of(saved_exports, name).path, saved, err))
		return err->code;
	return json_object_set(saved_exports->by_name, name, saved);
}

int saved_exports_set(struct saved_exports *saved_exports, const struct volume_spec *spec,
		      const char *key, json_t *value, struct error *err)
{
	json_t *old = saved_exports_find(saved_exports, spec),
	       *other = old ? NULL : json_object_get(saved_exports->by_name, spec->config.name);
	bool empty = !value || (json_is_object(value) && !json_object_size(value));
	int code = json_is_string(old) ? error_set(err, -EBADMSG, "%s", json_string_value(old)) : 0;

	/* A volume on the command line hides an added one of its name, and does not end it. */
	bool hides = spec->origin == FROM_FLAGS && json_object_get(other, "added");

	if (saved_exports->by_name && !code && !hides &&
	    (empty ? json_object_get(old, key) != NULL
		   : !json_equal(json_object_get(old, key), value))) {
		json_t *saved = old ? json_copy(old)
				    : must(json_pack("{s:i, s:o}", "version", SAVED_EXPORTS_VERSION,
						     "source", source_of(spec)));

		if (empty)
			json_object_del(saved, key);
		else
			json_object_set(saved, key, value);
		/* The entry of another source under this name has numbers of its own. */
		if (json_object_get(other, "numbers"))
			code = saved_exports_forget(saved_exports, spec->config.name, err);
		if (!code)
			code = replace(saved_exports, spec->config.name, saved, err);
		json_decref(saved);
	}
	json_decref(value);
	return code;
}

int saved_exports_disown(struct saved_exports *saved_exports, const struct volume_spec *spec,
			 struct error *err)
{
	if (!json_object_get(json_object_get(saved_exports->by_name, spec->config.name), "added"))
		return 0;
	return saved_exports_find(saved_exports, spec)
		       ? saved_exports_set(saved_exports, spec, "added", NULL, err)
		       : saved_exports_forget(saved_exports, spec->config.name, err);
}

int saved_exports_load_applied(const struct saved_exports *saved_exports, json_t **applied,
			       struct error *err)
{
	*applied = NULL;
	if (!saved_exports->by_name || access(applied_place(saved_exports).path, F_OK))
		return 0;
	*applied = load(applied_place(saved_exports).path, "text", err);
	return *applied ? 0 : err->code;
}

int saved_exports_save_applied(const struct saved_exports *saved_exports,
			       const struct config_text *file, struct error *err)
{
	json_t *applied = must(json_pack("{s:i, s:s, s:s%}", "version", SAVED_EXPORTS_VERSION,
					 "path", file->path, "text", file->text, file->length));
	int code = store(applied_place(saved_exports).path, applied, err);

	json_decref(applied);
	return code;
}
