/*
 * What the state directory remembers of each volume by name: that it was added, its numbers, its
 * path states and a size; and the file that was last applied. docs/control.md has the formats.
 */
#pragma once

#include "server/config.h"

#define SAVED_EXPORTS_VERSION 1

/* Zeroed, it remembers nothing. */
struct saved_exports {
	const char *state_dir;
	json_t *by_name; /* An entry that cannot be used is a string that says why. */
	json_t *retired; /* By file name: the entries of removed volumes that had numbers. */
};

/* Whether the state directory holds an export or an applied file. */
bool saved_exports_exist(const char *state_dir);

/* Whether the state directory has room for another entry. */
int saved_exports_check_room(const struct saved_exports *saved_exports, struct error *err);

/* It also removes the drafts that a crash has left in the state directory. */
void saved_exports_load(struct saved_exports *saved_exports, const char *state_dir);

/* Calls mappings_mark_used() for every entry. */
void saved_exports_mark_used(const struct saved_exports *saved_exports, json_t *claims);

/* NULL if there is none, or if it was made for another source. */
json_t *saved_exports_find(const struct saved_exports *saved_exports,
			   const struct volume_spec *spec);

/*
 * Changes are durable on return. An empty or NULL `value` removes the key. The call takes over the
 * reference to `value`.
 */
int saved_exports_set(struct saved_exports *saved_exports, const struct volume_spec *spec,
		      const char *key, json_t *value, struct error *err);

/* An entry with numbers is retired, so that they are not given to another disk. */
int saved_exports_forget(struct saved_exports *saved_exports, const char *name, struct error *err);

/* The file has taken over an added volume's name. */
int saved_exports_disown(struct saved_exports *saved_exports, const struct volume_spec *spec,
			 struct error *err);

/* An object with "path" and "text", or NULL for none. The caller owns it. */
int saved_exports_load_applied(const struct saved_exports *saved_exports, json_t **applied,
			       struct error *err);
int saved_exports_save_applied(const struct saved_exports *saved_exports,
			       const struct config_text *file, struct error *err);
