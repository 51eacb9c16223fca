#include "lib/options.h"

#include <stdio.h>

#include "base/files.h"
#include "base/text.h"
#include "iscsi/wire.h"
#include "nvme/wire.h"

#define DEFAULT_TIMEOUT_MS 30000
#define DEFAULT_RECONNECT_MS 30000

enum key {
	FABRIC,
	CRC,
	DIGESTS,
	TOS,
	SOURCE_ADDRESS,
	HOST_NQN,
	INITIATOR_IQN,
	ACCESS_MODE,
	PATH,
	POLICY,
	TIMEOUT,
	RECONNECT,
	FIRST_CREDENTIAL
};

#define NAME_OF(name, value, is_file, help) name,

static const char *const keys[] = { [FABRIC] = "fabric",
				    [CRC] = "crc",
				    [DIGESTS] = "digests",
				    [TOS] = "tos",
				    [SOURCE_ADDRESS] = "source-address",
				    [HOST_NQN] = "host-nqn",
				    [INITIATOR_IQN] = "initiator-iqn",

				    [ACCESS_MODE] = "access-mode",
				    [PATH] = "path",
				    [POLICY] = "path-policy",
				    [TIMEOUT] = "timeout",
				    [RECONNECT] = "reconnect",
				    CREDENTIALS(NAME_OF) };

static int parse_access_mode(const char *text, enum access_mode *mode, struct error *err)
{
	static const char *const words[] = { "auto", "ro", "rw", "migration" };
	int index = text_choice(text, words, ARRAY_SIZE(words));

	*mode = (enum access_mode)MAX(index, 0);
	return index < 0 ? error_set(err, -EINVAL, "'%s' is not auto, ro, rw or migration", text)
			 : 0;
}

/* The names are those of Linux's client. */
static int parse_policy(const char *text, enum path_policy *policy, struct error *err)
{
	static const char *const words[] = { "min-inflight", "round-robin", "min-latency" };
	int index = text_choice(text, words, ARRAY_SIZE(words));

	*policy = (enum path_policy)MAX(index, 0);
	return index < 0 ? error_set(err, -EINVAL,
				     "'%s' is not min-inflight, round-robin or min-latency", text)
			 : 0;
}

static int parse_value(void *context, int key, const char *value, struct error *err)
{
	struct initiator_options *options = context;

	switch (key) {
	case FABRIC:
		return fabric_parse_mode(value, &options->fabric.mode, err);
	case CRC:
		return text_parse_switch(value, &options->fabric.crc, err);
	case DIGESTS:
		return text_parse_switch(value, &options->digests, err);
	case TOS:
		return socket_options_set_tos(&options->fabric.socket, value, err);
	case SOURCE_ADDRESS:
		return socket_options_set_source(&options->fabric.socket, value, err);
	case HOST_NQN:
		return nvme_parse_nqn(options->host_nqn, value, err);
	case INITIATOR_IQN:
		return iscsi_parse_name(options->initiator_iqn, value, err);
	case ACCESS_MODE:
		return parse_access_mode(value, &options->access, err);
	case PATH:
		if (options->path_count == INITIATOR_PATHS_MAX)
			return error_set(err, -EINVAL, "there can be %d beside the URL's",
					 INITIATOR_PATHS_MAX);
		return url_resolve_authority(&options->paths[options->path_count++], value, err);
	case POLICY:
		return parse_policy(value, &options->policy, err);
	case TIMEOUT:
		if (text_parse_seconds(value, &options->timeout_ms, err))
			return err->code;
		return options->timeout_ms ? 0
					   : error_set(err, -EINVAL, "it has to be more than 0");
	case RECONNECT:
		return text_parse_seconds(value, &options->reconnect_ms, err);
	default:
		return credentials_set(&options->credentials, key - FIRST_CREDENTIAL, value, err);
	}
}

static void name_machine(char name[UUID_STR_LEN])
{
	char id[64];
	uuid_t uuid;

	if (file_read_line("/etc/machine-id", id, sizeof(id)))
		identity_name_uuid(uuid, id);
	else
		identity_random_uuid(uuid);
	uuid_unparse_lower(uuid, name);
}

/* The NQN is the one that nvme-cli uses, so that one entry of an access list admits both. */
static void default_names(struct initiator_options *options)
{
	char text[NVME_NQN_FIELD], machine[UUID_STR_LEN];
	struct error ignored;

	name_machine(machine);
	if (!*options->initiator_iqn)
		snprintf(options->initiator_iqn, sizeof(options->initiator_iqn),
			 "iqn.2026-12.ferry:host-%s", machine);
	if (!*options->host_nqn && (!file_read_line("/etc/nvme/hostnqn", text, sizeof(text)) ||
				    nvme_parse_nqn(options->host_nqn, text, &ignored)))
		snprintf(options->host_nqn, sizeof(options->host_nqn),
			 "nqn.2014-08.org.nvmexpress:uuid:%s", machine);
}

int options_each(const char *const *texts, const char *const *names, size_t count,
		 options_take_fn *take, void *context, struct error *err)
{
	for (; texts && *texts; texts++) {
		const char *equals = strchrnul(*texts, '=');
		char name[32];

		text_copy(name, MIN(sizeof(name), (size_t)(equals - *texts) + 1), *texts);
		int key = text_choice(name, names, count);
		if (key < 0 || !*equals)
			return error_set(
				err, -EINVAL,
				"'%s' is no option; write KEY=VALUE, as the manual lists them",
				name);
		if (take(context, key, equals + 1, err))
			return error_prefix(err, names[key]);
	}
	return 0;
}

int options_parse(struct initiator_options *options, const char *const *texts, struct error *err)
{
	*options = (struct initiator_options){
		.timeout_ms = DEFAULT_TIMEOUT_MS,
		.reconnect_ms = DEFAULT_RECONNECT_MS,
	};
	if (options_each(texts, keys, ARRAY_SIZE(keys), parse_value, options, err) ||
	    credentials_check_keys(&options->credentials, err))
		return err->code;
	default_names(options);
	return 0;
}
