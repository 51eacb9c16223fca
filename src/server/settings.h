/* Each setting once: as a flag of `serve` or `ctl add`, and as a key of the file. */
#pragma once

#include "server/config.h"

enum {
	AS_FLAG = 1 << 0,
	AT_TOP = 1 << 1,
	IN_VOLUME = 1 << 2,
	IN_SUBSYSTEM = 1 << 3,
	IN_TARGET = 1 << 4,
	IN_HOST = 1 << 5,
	IN_VISIBLE_HOST = 1 << 6,
	IN_POOL = 1 << 7,
	IN_API = 1 << 8,

	IS_LIST = 1 << 9,    /* It can be given several times. */
	IS_JOINED = 1 << 10, /* A list that is taken as one text. */
	IS_PATH = 1 << 11,
	MAY_HAVE_SCHEME = 1 << 12, /* With one, it is no path. */
};

/* What a setting goes into. Only what its place has is set. */
struct setting_target {
	struct server_config *config;
	struct volume_spec *volume;
	struct group_spec *group;
	struct pool_spec *pool;
	struct access_list **access; /* The list and the credentials are made on first use. */
	struct credentials **credentials;
	char *host; /* SERVICE_NAME_BYTES. */
	struct visible_host *visible;
	bool plain_names; /* A shared subsystem's name need not be an NQN. */
};

struct setting {
	const char *name;
	const char *value; /* How the help calls it; NULL for a switch. */
	const char *help;
	unsigned traits;
	int (*take)(const struct setting_target *target, int which, const char *value,
		    struct error *err);
	int which;
};

enum {
	SETTING_SOURCE,
	SETTING_NAME,
	SETTING_ALLOW,
	SETTING_VISIBLE_TO,
	SETTING_FIRST_CREDENTIAL
};

#define SETTINGS_MAX 112

extern const struct setting settings[]; /* It ends with a zeroed one. */

int setting_take(const struct setting_target *target, int index, const char *value,
		 struct error *err);

/* Whether a `set` request may change it: it concerns a volume's access, limits or labels. */
bool setting_can_be_set(const char *key);
