/*
 * A served file carries its identity and its numbers in an extended attribute too, so that they
 * outlast the state directory. docs/control.md has the format.
 */
#pragma once

#include "base/bytes.h"
#include "server/saved_export.h"

#define MARK_NUMBERS_MAX 16

struct mark_number {
	uint8_t group[4]; /* A hash of its name. */
	be16 number;
};

/* What a source says of its own past. It starts zeroed, as for one that has no mark. */
struct disk_mark {
	uuid_t uuid;
	char label[VOLUME_NAME_BYTES];
	struct mark_number numbers[MARK_NUMBERS_MAX];
	size_t number_count;
	bool is_original; /* It is the very file that was marked, at the same path. */
	bool is_unknown;  /* The state directory has never had a source at its place. */
	bool cannot_tell; /* It holds data, and cannot have a mark. */
};

/* Blocks. */
void disk_mark_read(struct disk_mark *mark, const char *source, const char *state_dir);

/* Returns the hash of the file that was marked, or NULL if the bytes are no mark. */
const uint8_t *disk_mark_parse(struct disk_mark *mark, const uint8_t *bytes, size_t length);

/* NUMBER_NONE if it has none in that subsystem or target. */
int disk_mark_number(const struct disk_mark *mark, const char *group);

/* Blocks. Does nothing to a source that cannot have a mark, or that has this one. */
void disk_mark_write(const char *source, const struct saved_export *saved);
