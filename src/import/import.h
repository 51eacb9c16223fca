/* Another target's configuration as ferry's: a JSON tree in the shape of the YAML file. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"

#define IMPORT_BYTES_MAX (64 * MIB)

struct import {
	json_t *config;
	json_t *losses;	 /* Sentences on what was not carried over. */
	json_t *secrets; /* By the path that the configuration gives for each. */
	const char *secrets_dir;
	json_t *names, *sources; /* Those that are taken. */
};

/* Tells the kind from the text. `path` is for messages and includes; with NULL none is followed. */
int import_read(struct import *import, const char *path, const char *text, size_t length,
		const char *secrets_dir, struct error *err);
void import_free(struct import *import);
void import_write_yaml(const struct import *import, FILE *out);

/* For the readers. */
void import_nvmet(struct import *import, const json_t *saved);
void import_lio(struct import *import, const json_t *saved);
int import_tgt(struct import *import, const char *path, const char *text, struct error *err);

void import_lose(struct import *import, const char *format, ...) PRINTF_LIKE(2, 3);

/* "" and 0 for what is missing. A number may be saved as text, or as true. */
const char *import_text(const json_t *object, const char *key);
json_int_t import_number(const json_t *object, const char *key);

/* Does nothing with an empty text. */
void import_set(json_t *object, const char *key, const char *text);

/* Adds to a list of the configuration, unless it has that. It takes the reference. */
void import_append(json_t *object, const char *key, json_t *value);
void import_listener(struct import *import, const char *address, const char *port_key,
		     json_int_t port, const char *protocol);
void import_secret(struct import *import, json_t *owner, const char *key, const char *secret);
void import_chap(struct import *import, json_t *owner, bool mutual, const char *user,
		 const char *secret);

/* An entry of "subsystems" or "targets", with an empty "allow". */
json_t *import_group(struct import *import, const char *list, const char *key, const char *name);

/* NULL, with the loss listed, if its source has been taken. */
json_t *import_volume(struct import *import, const char *name, const char *source,
		      json_int_t block_size);
