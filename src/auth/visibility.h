/* Which of an export's hosts see a volume, and how. It is built once, and then only read. */
#pragma once

#include <stdatomic.h>

#include "auth/access_index.h"

#define VISIBLE_HOST_BYTES 224
#define VISIBLE_OWN_NUMBER (-1)

struct visible_host {
	enum access_name kind;
	int lun; /* Or VISIBLE_OWN_NUMBER, for the volume's. */
	bool read_only;
	char name[VISIBLE_HOST_BYTES];
};

/* A NULL one stands for every host that the export admits. */
struct visibility {
	struct visible_host *hosts;
	size_t count;
	atomic_uint references;
};

/* Both do nothing if `visibility` is NULL. */
struct visibility *visibility_hold(struct visibility *visibility);
void visibility_drop(struct visibility *visibility);

bool visibility_equal(const struct visibility *a, const struct visibility *b);

/* Whether some host of that kind sees the volume. */
bool visibility_has_kind(const struct visibility *visibility, enum access_name kind);

/* The number at which a host sees a volume whose own is `number`, or -1 if it does not see it. */
int visibility_number(const struct visibility *visibility, enum access_name kind, const char *host,
		      int number, bool *read_only);
