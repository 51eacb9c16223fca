/* What a server is to do, whichever way it was told. */
#pragma once

#include <jansson.h>
#include <limits.h>

#include "iscsi/target/target.h"
#include "nvme/target/target.h"
#include "rnbd/server.h"

#define VOLUMES_MAX 16384
#define CONFIG_BYTES_MAX (8 * MIB)
#define SERVICE_NAME_BYTES EXPORT_NAME_BYTES
#define GROUP_VOLUMES_MAX NVME_NAMESPACES_MAX
#define PORT_NONE (-1)
#define NUMBER_NONE (-1)

/* A family of protocols, which share a port and a name for each volume. */
enum service {
	SERVICE_NVME,
	SERVICE_ISCSI,
	SERVICE_RNBD,
	SERVICE_COUNT,
};

/* A protocol's target, and its words in options, files and reports. */
struct service_kind {
	const struct target_ops *ops;
	const char *protocols[CARRIER_COUNT],
		*schemes[CARRIER_COUNT]; /* Empty for no such carrier. */
	int default_port;
	const char *port_option, *port_key;
	bool has_discovery_port;

	/* Only the NAMED_SERVICES have the remaining fields. */
	const char *name_key, *group_key, *number_key;
	unsigned group_settings; /* The trait of the settings that a group takes; see settings.h. */
	const char *name_prefix; /* Of a default name. Hosts store those, so it never changes. */
	int first_number, last_number;
	bool url_has_number; /* Even for a volume that has its export to itself. */
	int (*parse_name)(char *out, const char *text, struct error *err);
};

/* The services below this have export names and numbers; the others use the volume's name. */
#define NAMED_SERVICES SERVICE_RNBD

extern const struct service_kind services[SERVICE_COUNT];

/* A volume's place in one service. */
struct mapping_spec {
	char name[SERVICE_NAME_BYTES]; /* Empty for the default. */
	bool grouped;
	int given_number;

	/* Set by mappings_resolve() and mappings_claim(). */
	bool enabled;
	bool lacks_secret; /* It is not enabled, because it cannot check the volume's secret. */
	int number;
	struct access_list *access;	 /* Held. NULL for the server's. */
	struct export_identity identity; /* Its serial is empty for the volume's. */
};

enum origin {
	FROM_FLAGS,
	FROM_FILE,
	FROM_CONTROL
};

/* One volume's description. It owns `config.source`, and holds its access lists. */
struct volume_spec {
	struct volume_config config;
	enum origin origin;
	unsigned line; /* In the file, or 0. */
	uint64_t iops_limit, bandwidth_limit;
	struct identity identity, identity_mask; /* The mask's bits are set for what was given. */
	struct access_list *access;
	struct visibility *visibility; /* Held. NULL if every admitted host sees it. */
	struct mapping_spec mappings[SERVICE_COUNT];
};

/* What the file says of a subsystem or a target that volumes share. */
struct group_spec {
	enum service service;
	char name[SERVICE_NAME_BYTES];
	struct export_identity identity;
	struct access_list *access;
};

/* What only a restart changes. */
struct fixed_config {
	struct service_config {
		bool carried[2];
		int port, verbs_port; /* 0 lets the kernel choose. */
	} services[SERVICE_COUNT];
	int discovery_port;
	struct fabric_config fabric;
	unsigned threads, rtrs_depth, max_connections;
	struct address metrics; /* Of no family for none. */
	char state_dir[PATH_MAX];
	char gateway[SERVER_NAME_BYTES]; /* Empty for the default. */
};

struct server_config {
	struct fixed_config fixed;
	struct address *addresses;
	size_t address_count;
	uint8_t listener_numbers[LISTENERS_MAX]; /* Of each address. Hosts know ports by them. */
	bool ipv6_optional; /* The IPv6 address was implied, so a machine may lack it. */
	struct access_list *access;
	struct volume_spec **volumes;
	size_t volume_count;
	struct group_spec *groups;
	size_t group_count;
	json_t *group_index;	    /* By service and name. */
	char *path;		    /* The file's, or NULL. */
	unsigned bare_volumes_line; /* Of a 'volumes:' with nothing behind it, or 0. */
};

/* A command line. It points into the program's arguments. */
struct serve_options {
	struct flag {
		int setting;
		const char *value;
	} * flags;
	size_t flag_count;
	char **operands;
	int operand_count;
	const char *file;
};

struct config_text {
	const char *path; /* For messages, and for the paths in it. */
	const char *text;
	size_t length;
	bool stored; /* The server has accepted it before, perhaps under looser rules. */
};

/* Flags override the file, which may be NULL. It checks everything except the mappings. */
int config_load(struct server_config **config, const struct serve_options *command_line,
		const struct config_text *file, struct error *err);

/*
 * Refuses what is valid but most likely a slip: a file that ends at 'volumes:', or a misspelt
 * subsystem or target. It is not asked of what the server has stored, which has to keep opening.
 */
int config_check_slips(const struct server_config *config, struct error *err);

/* Where the file declares subsystems or targets, the volume's has to be one of them. */
int config_check_groups(const struct server_config *config, const struct volume_spec *spec,
			struct error *err);
void config_free(struct server_config *config);

/* Leaves `out` empty if there is no home folder. */
void config_default_state_dir(char *out, size_t size);

static inline bool config_serves(const struct fixed_config *fixed, enum service service)
{
	return fixed->services[service].carried[OVER_TCP] ||
	       fixed->services[service].carried[OVER_RDMA];
}

/* The first address that other machines can reach, or NULL. */
const struct address *config_public_address(const struct server_config *config);

/* A bit for each listener's number. */
uint64_t config_listener_set(const struct server_config *config);

int config_add_address(struct server_config *config, const char *text, struct error *err);
int config_add_volume(struct server_config *config, struct volume_spec *spec, struct error *err);
int config_add_group(struct server_config *config, const struct group_spec *group,
		     struct error *err);
const struct group_spec *config_find_group(const struct server_config *config, enum service service,
					   const char *name);

/* Checks that the secrets fit together. Succeeds if `credentials` is NULL. */
int config_check_secrets(struct credentials *credentials, struct error *err);

/* spec.c */
struct volume_spec *spec_create(enum origin origin);
struct volume_spec *spec_copy(const struct volume_spec *spec);
void spec_free(struct volume_spec *spec);

/* Lower-case letters and digits, with single dots and hyphens between. It can come out empty. */
void spec_make_name(char name[VOLUME_NAME_BYTES], const char *text, size_t length);
void spec_default_name(struct volume_spec *spec);

/* "[NAME=]SOURCE". Gives the source, and the length of the name, which is 0 if there is none. */
const char *spec_split(const char *text, size_t *name_length);

/* Prefixes the error with the file and line that describe the volume. */
int spec_blame(const struct server_config *config, const struct volume_spec *spec,
	       struct error *err);

/* config_file.c */
int config_read_file(struct server_config *config, const struct config_text *file,
		     struct error *err);
int config_read_volume(struct volume_spec **spec, const json_t *settings, bool stored,
		       struct error *err);

/* mappings.c. Claims are a JSON object of the names and numbers that are taken. */
int mappings_resolve(const struct server_config *config, struct volume_spec *spec,
		     struct error *err);

/* Whether two mappings are the same, apart from their access lists. */
bool mapping_same(const struct mapping_spec *a, const struct mapping_spec *b);

/* Each pass is made over all volumes before the next. After a failure, release that volume's. */
enum claim_pass {
	CLAIM_GIVEN,
	CLAIM_REMEMBERED,
	CLAIM_RENAMED, /* The number that its source had under another name. */
	CLAIM_FREE,
	CLAIM_PASSES
};
int mappings_claim(json_t *claims, struct volume_spec *spec, enum claim_pass pass,
		   const json_t *saved, struct error *err);

/*
 * Marks the numbers of a saved export as used before. CLAIM_FREE gives out such a number only when
 * no other is left, since a host may still take it for the old disk. Unless the export has been
 * `retired`, CLAIM_RENAMED gives its numbers to a volume with the same source.
 */
void mappings_mark_used(json_t *claims, const json_t *saved, bool retired);

/* Resolves and claims a whole configuration as a server with no state would. */
int mappings_check(struct server_config *config, struct error *err);
bool mappings_have_name(const json_t *claims, const char *name);

/* If the volume `was_served`, its numbers count as used from now on. */
void mappings_release(json_t *claims, const struct volume_spec *spec, bool was_served);
