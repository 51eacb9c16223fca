/* Which of an export's hosts see a volume, and how. It is built once, and then only read. */
#pragma once

#include <stdatomic.h>

#include "auth/access_index.h"
#include "base/error.h"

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
	struct access_index index; /* Of `hosts`, which only visibility_add() may change. */
};

/* Nobody sees the volume until hosts are added. */
struct visibility *visibility_create(void);

/* `who` is a host's NQN or an initiator's IQN, and is matched as access lists match it. */
int visibility_add(struct visibility *visibility, const char *who, int lun, bool read_only,
		   struct error *err);

/* Both do nothing if `visibility` is NULL. */
struct visibility *visibility_hold(struct visibility *visibility);
void visibility_drop(struct visibility *visibility);

bool visibility_equal(const struct visibility *a, const struct visibility *b);

/* Whether some host of that kind sees the volume. */
bool visibility_has_kind(const struct visibility *visibility, enum access_name kind);

/* The number at which a host sees a volume whose own is `number`, or -1 if it does not see it. */
int visibility_number(const struct visibility *visibility, enum access_name kind, const char *host,
		      int number, bool *read_only);

struct visible_volume {
	const char *name;
	int number;
	const struct visibility *visibility;
};

/*
 * For the volumes of one iSCSI target. Fails with -EINVAL if a host would see two of them at one
 * LUN, and then sets `culprit` to the index of the later one.
 */
int visibility_check_numbers(const struct visible_volume *volumes, size_t count, size_t *culprit,
			     struct error *err);
