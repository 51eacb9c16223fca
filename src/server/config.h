/* What a server is to do, whichever way it was told. */
#pragma once

#include <jansson.h>
#include <limits.h>

#include "iscsi/target/target.h"
#include "nvme/target/target.h"
#include "rnbd/server.h"
#include "server/api/secrets.h"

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
	const char *word; /* Its key in what an upgrade hands over. */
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

	/* Set by the planner. */
	bool enabled;
	const char *unguarded; /* If that is why it is not enabled: what it cannot check. */
	int number;
	struct access_list *access;	 /* Held. NULL for the server's. */
	struct export_identity identity; /* Its serial is empty for the volume's. */
};

enum origin {
	FROM_FLAGS,
	FROM_FILE,
	FROM_CONTROL
};

/* Each as in "it is ...". */
extern const char *const origin_phrases[];

/* One volume's description. It owns its texts, and holds its access lists. */
struct volume_spec {
	struct volume_config config;
	enum origin origin;
	unsigned line;	   /* In the file, or 0. */
	char *description; /* Of an added volume: the JSON that is stored, and read at each start.
			    */
	char ascii_name[VOLUME_NAME_BYTES]; /* See names.h for these two. */
	uint64_t spelling;
	uint64_t iops_limit, bandwidth_limit;
	bool removable;
	struct identity identity, identity_mask; /* The mask's bits are set for what was given. */
	struct access_list *access;
	struct visibility *visibility; /* Held. NULL if every admitted host sees it. */
	struct mapping_spec mappings[SERVICE_COUNT];
	json_t *labels;		      /* Held, and never changed. May be NULL. */
	char pool[VOLUME_NAME_BYTES]; /* Empty for none; see pools.h. */
	char *cloned_from;	      /* NAME@SNAP, as they were named then; or NULL. */

	/* Set by the planner. */
	struct {
		char label[VOLUME_NAME_BYTES]; /* Its name in its default NQN and IQN. */
		uuid_t uuid;		       /* Null unless it is open. */
		uint8_t server_number;
		uint32_t block_size; /* The description's, unless it is open. */
	} disk;
	bool is_redirected; /* The file or the flags name a source that it has been moved from. */
};

/* What the file says of a subsystem or a target that volumes share. */
struct group_spec {
	enum service service;
	char name[SERVICE_NAME_BYTES];
	struct export_identity identity;
	struct access_list *access;
};

struct pool_spec {
	char name[VOLUME_NAME_BYTES];
	char *location;	      /* See volume/pool_storage.h. */
	uint64_t quota_bytes; /* 0 for none. */
};

/* What only a restart or an upgrade changes. */
struct fixed_config {
	struct service_config {
		bool carried[2];
		int port, verbs_port; /* 0 lets the kernel choose. */
	} services[SERVICE_COUNT];
	int discovery_port;
	struct fabric_config fabric;
	unsigned threads, rtrs_depth, max_connections;
	struct advertised advertised;
	struct address metrics; /* Of no family for none. */
	struct address api;	/* Likewise. */
	bool api_has_tls;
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
	json_t *group_index; /* By service and name. */
	struct pool_spec *pools;
	size_t pool_count;
	struct api_secrets api;
	bool mdns;		    /* Its discovery controller is announced. */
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
	int upgrade_fd; /* The socket to the server that this one replaces; or 0. */
};

struct config_text {
	const char *path; /* For messages, and for the paths in it. */
	const char *text;
	size_t length;
	bool stored;   /* The server has accepted it before, perhaps under looser rules. */
	bool is_start; /* No disk is served unless it is accepted. */
};

/*
 * Flags override the file, which may be NULL. It checks everything that needs no plan. Unless the
 * file is `stored`, it also refuses what is valid but most likely a slip: a file that ends at
 * 'volumes:', or a misspelt subsystem or target.
 */
int config_load(struct server_config **config, const struct serve_options *command_line,
		const struct config_text *file, struct error *err);
bool config_load_fails(const struct serve_options *command_line, const struct config_text *file);

/* The state directory, as far as a file that may have mistakes tells. */
void config_find_state_dir(const struct serve_options *command_line, const struct config_text *file,
			   char state_dir[PATH_MAX]);

/* Where the file declares subsystems or targets, the volume's has to be one of them. */
int config_check_groups(const struct server_config *config, const struct volume_spec *spec,
			struct error *err);
void config_drop_volumes(struct server_config *config);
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

/* The name can come out empty. */
void spec_set_name(struct volume_spec *spec, const char *text, size_t length);
void spec_default_name(struct volume_spec *spec);

/* Whether the source is storage that outlasts the server, and so says which disk it is. */
bool spec_source_lasts(const struct volume_spec *spec);

/* Whether two descriptions say the same: in all, of the source, or of the identity. */
bool spec_same(const struct volume_spec *a, const struct volume_spec *b);
bool spec_same_source(const struct volume_spec *a, const struct volume_spec *b);
bool spec_same_identity(const struct volume_spec *a, const struct volume_spec *b);

/* "[NAME=]SOURCE". Gives the source, and the length of the name, which is 0 if there is none. */
const char *spec_split(const char *text, size_t *name_length);

/* Prefixes the error with the file and line that describe the volume. */
int spec_blame(const struct server_config *config, const struct volume_spec *spec,
	       struct error *err);

/* plan_moves.c: what the operator should change in a description that is redirected. */
json_t *spec_redirection(const struct volume_spec *spec);

/* A relative path on the command line would mean another file in another folder. */
void spec_whole_source(char whole[PATH_MAX], const char *source);

/* config_file.c */
int config_read_file(struct server_config *config, const struct config_text *file,
		     struct error *err);
int config_read_volume(struct volume_spec **spec, const json_t *settings, bool stored,
		       struct error *err);

/* mappings.c */
int mappings_resolve(const struct server_config *config, struct volume_spec *spec,
		     struct error *err);

/* Whether two mappings are the same, apart from their access lists. */
bool mapping_same(const struct mapping_spec *a, const struct mapping_spec *b);

/* Whether the hosts of that service keep the volume from one description to the other. */
bool mapping_stays(const struct volume_spec *old, const struct volume_spec *new,
		   enum service service);

struct export_name {
	char text[SERVICE_NAME_BYTES];
};

/* The NQN, IQN or RNBD device name of a volume that has been planned. */
struct export_name mapping_export_name(const struct volume_spec *spec, enum service service);
