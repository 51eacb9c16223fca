#include "server/notes.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

struct place {
	char path[PATH_MAX + VOLUME_NAME_BYTES + 32];
};

static struct place place_of(const struct notes *notes, const char *name)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), *name ? "%s/exports/%s.json" : "%s/exports",
		 notes->state_dir, name);
	return place;
}

static struct place applied_place(const struct notes *notes)
{
	struct place place;

	snprintf(place.path, sizeof(place.path), "%s/applied.json", notes->state_dir);
	return place;
}

static json_t *load(const char *path, const char *text_key, struct error *err)
{
	json_t *stored = json_load_file(path, JSON_REJECT_DUPLICATES, NULL);
	json_int_t version = json_integer_value(json_object_get(stored, "version"));

	if (version == NOTES_VERSION && json_is_string(json_object_get(stored, text_key)))
		return stored;
	json_decref(stored);
	error_format(err, -EBADMSG, "cannot use %s: %s", path,
		     version > NOTES_VERSION ? "it is from a newer ferry; run that one"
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

void notes_load(struct notes *notes, const char *state_dir)
{
	*notes = (struct notes){ state_dir, json_object() };

	struct dirent **entries;
	int count = scandir(place_of(notes, "").path, &entries, NULL, alphasort);

	for (int i = 0; i < count; i++) {
		char *ending = strrchr(entries[i]->d_name, '.'), name[VOLUME_NAME_BYTES];
		struct error err;

		if (ending && strcmp(ending, ".json") == 0) {
			spec_make_name(name, entries[i]->d_name,
				       (size_t)(ending - entries[i]->d_name));

			json_t *note = load(place_of(notes, name).path, "source", &err);

			if (!note)
				log_line("%s", err.text);
			json_object_set_new(notes->by_name, name,
					    note ? note : json_string_nocheck(err.text));
		}
		free(entries[i]);
	}
	if (count >= 0)
		free(entries);
}

static json_t *source_of(const struct volume_spec *spec)
{
	char text[PATH_MAX];

	text_escape(text, sizeof(text), spec->config.source);
	return must(json_string(text));
}

json_t *notes_find(const struct notes *notes, const struct volume_spec *spec)
{
	json_t *note = json_object_get(notes->by_name, spec->config.name),
	       *source = note ? source_of(spec) : NULL;
	bool fits = json_is_string(note) || json_equal(json_object_get(note, "source"), source);

	json_decref(source);
	return fits ? note : NULL;
}

int notes_forget(struct notes *notes, const char *name, struct error *err)
{
	if (!json_object_get(notes->by_name, name))
		return 0;

	struct place place = place_of(notes, name);
	int code = unlink(place.path) && errno != ENOENT ? -errno : file_sync_entry(place.path);

	if (code)
		return error_set(err, code, "cannot remove %s: %s", place.path, strerror(-code));
	json_object_del(notes->by_name, name);
	return 0;
}

static int replace(struct notes *notes, const char *name, json_t *note, struct error *err)
{
	if (json_object_size(note) == 2)
		return notes_forget(notes, name, err);
	if (file_make_folders(place_of(notes, "").path, err) ||
	    store(place_of(notes, name).path, note, err))
		return err->code;
	return json_object_set(notes->by_name, name, note);
}

int notes_set(struct notes *notes, const struct volume_spec *spec, const char *key, json_t *value,
	      struct error *err)
{
	json_t *old = notes_find(notes, spec),
	       *other = old ? NULL : json_object_get(notes->by_name, spec->config.name);
	bool empty = !value || (json_is_object(value) && !json_object_size(value));
	int code = json_is_string(old) ? error_set(err, -EBADMSG, "%s", json_string_value(old)) : 0;

	/* A volume on the command line hides an added one of its name, and does not end it. */
	bool hides = spec->origin == FROM_FLAGS && json_object_get(other, "added");

	if (notes->by_name && !code && !hides &&
	    (empty ? json_object_get(old, key) != NULL
		   : !json_equal(json_object_get(old, key), value))) {
		json_t *note = old ? json_copy(old)
				   : must(json_pack("{s:i, s:o}", "version", NOTES_VERSION,
						    "source", source_of(spec)));

		if (empty)
			json_object_del(note, key);
		else
			json_object_set(note, key, value);
		code = replace(notes, spec->config.name, note, err);
		json_decref(note);
	}
	json_decref(value);
	return code;
}

int notes_disown(struct notes *notes, const struct volume_spec *spec, struct error *err)
{
	if (!json_object_get(json_object_get(notes->by_name, spec->config.name), "added"))
		return 0;
	return notes_find(notes, spec) ? notes_set(notes, spec, "added", NULL, err)
				       : notes_forget(notes, spec->config.name, err);
}

int notes_load_applied(const struct notes *notes, json_t **applied, struct error *err)
{
	*applied = NULL;
	if (!notes->by_name || access(applied_place(notes).path, F_OK))
		return 0;
	*applied = load(applied_place(notes).path, "text", err);
	return *applied ? 0 : err->code;
}

int notes_save_applied(const struct notes *notes, const struct config_text *file, struct error *err)
{
	json_t *applied = must(json_pack("{s:i, s:s, s:s%}", "version", NOTES_VERSION, "path",
					 file->path, "text", file->text, file->length));
	int code = store(applied_place(notes).path, applied, err);

	json_decref(applied);
	return code;
}
