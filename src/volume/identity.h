/* The names by which hosts know a disk. */
#pragma once

#include <uuid/uuid.h>

#include "base/util.h"

#define IDENTITY_SERIAL_BYTES 20

/* Stored field by field, because a disk that came from another target keeps its own of each. */
struct identity {
	uuid_t uuid;
	uint8_t nguid[16]; /* A valid SCSI NAA 6 name too. */
	char serial[IDENTITY_SERIAL_BYTES + 1];
};

void identity_from_uuid(struct identity *identity, const uuid_t uuid);
void identity_generate(struct identity *identity);

/* Random, version 4. */
void identity_random_uuid(uuid_t uuid);

/* The same UUID for the same text, on any machine. */
void identity_name_uuid(uuid_t uuid, const char *text);
