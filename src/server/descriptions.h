/* An added volume's description, as JSON. Like the file's, its keys can be written in any case. */
#pragma once

#include "server/config.h"

/* NULL if it has no such key. */
json_t *description_get(const json_t *description, const char *key);

/* Takes over `value`. A null only removes the key. */
void description_put(json_t *description, const char *key, json_t *value);

/* A key's values as an array, for the caller to drop: the file may give one in place of a list. */
json_t *description_list(const json_t *description, const char *key);

/* Applies each KEY=VALUE or KEY- of a list to its labels. */
int description_change_labels(json_t *description, const json_t *changes, struct error *err);

enum access_change {
	ACCESS_GRANT,
	ACCESS_GRANT_ONLY, /* It takes every other host off the list. */
	ACCESS_REVOKE,
};

/* `hosts` is an array of valid entries. A host that stays on the list keeps its secrets. */
void description_change_access(json_t *description, enum access_change change, const json_t *hosts);
