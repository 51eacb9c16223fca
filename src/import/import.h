/* Another target's configuration as ferry's: a JSON tree in the shape of the YAML file. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"

#define IMPORT_BYTES_MAX (64 * MIB)

struct import_options {
	const char *secrets_dir;
	unsigned tgt_release; /* The N of the old tgt's version 1.0.N, or 0 if that is not known. */
};

struct import {
	struct import_options options;
	json_t *config;
	json_t *losses;	  /* Sentences on what was not carried over. */
	json_t *refusals; /* Sentences on what would change its meaning. Any of them fails it. */
	json_t *portals;  /* By export, and then by protocol, the addresses that offered it. */
	json_t *secrets;  /* Each secret's text, keyed by the path of its file. */
	json_t *names, *sources, *naa_names; /* Those that volumes have already. */
};

/*
 * Reads an nvmet, LIO or tgt configuration, whichever `text` is. `path` is for messages and
 * includes; if it is NULL, includes are skipped.
 */
int import_read(struct import *import, const char *path, const char *text, size_t length,
		const struct import_options *options, struct error *err);
void import_free(struct import *import);
void import_write_yaml(const struct import *import, FILE *out);

/* The readers, and the helpers that they share. */
void import_nvmet(struct import *import, const json_t *saved);
void import_lio(struct import *import, const json_t *saved);
int import_tgt(struct import *import, const char *path, const char *text, struct error *err);

/* Refuses a result that the server would not take. */
void import_check_result(struct import *import);

/* Fails for a file with a NUL in it, as one in UTF-16 has. */
int import_check_text(const char *path, const char *text, size_t length, struct error *err);

/* The text behind its byte order mark, if it has one. */
const char *import_skip_mark(const char *text);

/* A loss gives no host more access, another disk or weaker writes. Whatever would is refused. */
void import_lose(struct import *import, const char *format, ...) PRINTF_LIKE(2, 3);
void import_refuse(struct import *import, const char *format, ...) PRINTF_LIKE(2, 3);

/* A missing key gives "" or 0. A number may be saved as text, with a point, or as a switch. */
const char *import_text(const json_t *object, const char *key);
json_int_t import_number(const json_t *object, const char *key);

/* Does nothing if `text` is empty. */
void import_set(json_t *object, const char *key, const char *text);

/* Appends to the list `key`, unless `value` is a string already there. Takes the reference. */
void import_append(json_t *object, const char *key, json_t *value);

/* Records that the subsystem or target `name` is offered there. */
void import_listener(struct import *import, const char *name, const char *address,
		     const char *port_key, json_int_t port, const char *protocol);

/* The same for a TCP socket of Linux's, which takes IPv4 too if it is bound to "::". */
void import_tcp_listener(struct import *import, const char *name, const char *address,
			 const char *port_key, json_int_t port, const char *protocol);

/* Refuses a host's name that "allow" would read as something else, such as "any". */
void import_check_host(struct import *import, const char *name, bool nvme);

/* The same for an address, which may have a prefix length. */
void import_check_network(struct import *import, const char *text);

/* The logical block size of a block device, or 0 if `path` is none. */
json_int_t import_device_block_size(const char *path);
void import_secret(struct import *import, json_t *owner, const char *key, const char *secret);
void import_chap(struct import *import, json_t *owner, bool mutual, const char *user,
		 const char *secret);

/* Two old disks can have the same NAA name. Only the first keeps it, and the loss is listed. */
void import_naa(struct import *import, json_t *volume, const char *naa);

/* Adds an entry to "subsystems" or "targets", with an empty "allow". */
json_t *import_group(struct import *import, const char *list, const char *key, const char *name);

/* Adds a volume. Returns NULL, and lists the loss, if the source or block size cannot be used. */
json_t *import_volume(struct import *import, const char *name, const char *source,
		      json_int_t block_size);
