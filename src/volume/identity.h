/* The names by which hosts know a disk. */
#pragma once

#include <uuid/uuid.h>

#include "base/util.h"

#define IDENTITY_SERIAL_BYTES 20 /* Of those that ferry makes, and of NVMe's. */

/* Field by field, because a disk that came from another target keeps its own of each. */
struct identity {
	uuid_t uuid;
	uint8_t nguid[16], eui64[8]; /* NVMe's. All zeros for none. */
	uint8_t naa[16];	     /* SCSI's, of type 6, like the next three. */
	char serial[65];
	char vendor[9], product[17]; /* Empty for ferry's own. */
};

void identity_from_uuid(struct identity *identity, const uuid_t uuid);
void identity_generate(struct identity *identity);

/* Random, version 4. */
void identity_random_uuid(uuid_t uuid);

/* The same UUID for the same text, on any machine. */
void identity_name_uuid(uuid_t uuid, const char *text);
