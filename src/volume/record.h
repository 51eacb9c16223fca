/* The stored record of one file or device, as text. docs/volumes.md describes the format. */
#pragma once

#include "volume/fingerprint.h"
#include "volume/identity.h"
#include "volume/reservations.h"

#define RECORD_VERSION 1
/* The place in a record that several servers share, whose reservations no reboot ends. */
#define RECORD_SHARED_PLACE "rbd:"
#define RECORD_BYTES_MAX (1 * MIB)

struct record {
	struct identity identity;
	struct fingerprint source;
	struct inode_mark written_to; /* The file that it was written to, if it says. */
	uint32_t block_size;
	uint8_t protection;
	struct reservations reservations; /* Parsing drops those that a reboot has ended. */
	uint64_t size_bytes;		  /* Of a file when it was last opened; or 0. */
	bool was_uncached;		  /* It has been served with its write cache off. */
};

int record_parse(struct record *record, const char *text, size_t length, struct error *err);

/* Returns the record as text, for the caller to free. */
char *record_format(const struct record *record);
