/* The stored record of one file or device, as text. docs/volumes.md describes the format. */
#pragma once

#include <jansson.h>

#include "volume/fingerprint.h"
#include "volume/identity.h"
#include "volume/reservations.h"

/* A record has version 1 unless a ferry that knows only that one would serve the wrong bytes. */
#define RECORD_VERSION 2
/* The extended attribute in which a served file has a second copy of its identity. */
#define RECORD_MARK_ATTRIBUTE "user.ferry"
/* The place in a record that several servers share, whose reservations no reboot ends. */
#define RECORD_SHARED_PLACE "rbd:"
#define RECORD_BYTES_MAX (1 * MIB)

/* docs/move.md has the order in which a move writes these. */
struct record_move {
	enum record_role {
		RECORD_IN_USE,
		RECORD_ARRIVING, /* It counts once the other has departed with the same ID. */
		RECORD_DEPARTED, /* The storage is stale. */
	} role;
	uuid_t id;
	char other[PATH_MAX]; /* The source that it arrives from, or has departed to. */
};

struct record {
	struct identity identity;
	struct fingerprint source;
	struct inode_mark written_to; /* The file that it was written to, if it says. */
	uint32_t block_size;
	uint8_t protection;
	struct reservations reservations; /* Parsing drops those that a reboot has ended. */
	uint64_t size_bytes;		  /* Of a file when it was last opened; or 0. */
	bool was_uncached;		  /* It has been served with its write cache off. */
	bool zeroes_discards;		  /* Hosts were promised that on its former storage. */
	uint64_t limit_bytes; /* The volume's size, if it was moved to larger storage; or 0. */
	struct record_move move;
	/* It replaces one that may say `departed`, which a power cut could still bring back. */
	bool was_put_back;
};

int record_parse(struct record *record, const char *text, size_t length, struct error *err);

/* Returns the record as text, for the caller to free. */
char *record_format(const struct record *record);

/* The part of a record that has the reservations. Taking it needs a zeroed `state`. */
json_t *record_pack_reservations(const struct reservations *state);
bool record_take_reservations(struct reservations *state, json_t *object, bool outlast_boots);
