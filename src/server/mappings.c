/* Over which protocols and under which names a volume is offered, and to whom. */
#include <stdio.h>

#include "base/text.h"
#include "server/config.h"

#define NAME_ID_BYTES 6

static int resolve_group(const struct server_config *config, const struct volume_spec *spec,
			 struct mapping_spec *mapping, enum service service, struct error *err)
{
	const struct group_spec *group = config_find_group(config, service, mapping->name);
	uuid_t hash;

	if (group && !mapping->grouped)
		return error_set(err, -EINVAL,
				 "%s is a %s for several volumes; write '%s' in place of '%s'",
				 mapping->name, services[service].group_key,
				 services[service].group_key, services[service].name_key);
	if (!mapping->grouped)
		return 0;
	if (spec->access && !(group && group->access))
		return error_set(err, -EINVAL,
				 "the volume's own 'allow' cannot bind the %s that it shares; give "
				 "%s one under '%ss'",
				 services[service].group_key, mapping->name,
				 services[service].group_key);
	if (group) {
		mapping->access = access_hold(group->access);
		mapping->identity = group->identity;
	}
	/* From its name, so that it stays the same whichever volumes it has. */
	identity_name_uuid(hash, mapping->name);
	if (!*mapping->identity.serial)
		text_hex(mapping->identity.serial, hash, IDENTITY_SERIAL_BYTES / 2);
	return 0;
}

static bool checks_nothing(const struct credentials *credentials)
{
	return false;
}

static access_proof_fn *proof_of(enum service service)
{
	return services[service].ops->authenticates ? services[service].ops->authenticates
						    : checks_nothing;
}

static bool checks_secret_of(const struct access_list *list, enum service service)
{
	return list && list->credentials && proof_of(service)(list->credentials);
}

/* Whether the service can check a secret that is set for all hosts of the volume's mapping. */
static bool has_common_secret(const struct server_config *config, const struct volume_spec *spec,
			      enum service service)
{
	return checks_secret_of(config->access, service) ||
	       checks_secret_of(spec->mappings[service].access, service);
}

static void close_service(struct mapping_spec *mapping, const char *unguarded)
{
	mapping->enabled = false;
	mapping->unguarded = unguarded;
}

/*
 * A secret that is set for a disk guards every way to it. So a service is closed if it would admit
 * a host without proof, although the disk has a secret for all hosts, or that host has its own.
 */
static void close_unguarded(const struct server_config *config, struct volume_spec *spec)
{
	bool guarded = false;

	/* The volume's own secret counts even if no mapping that could check it has that list. */
	for (enum service i = 0; i < SERVICE_COUNT; i++)
		guarded |= has_common_secret(config, spec, i) || checks_secret_of(spec->access, i);
	for (enum service i = 0; i < SERVICE_COUNT; i++) {
		struct mapping_spec *mapping = &spec->mappings[i];
		enum access_name kind = services[i].ops->host_names;

		/* The server's entry for a host gives it secrets under a list of the volume's too.
		 */
		if (mapping->enabled && !has_common_secret(config, spec, i) &&
		    (access_admits_unproven(mapping->access ? mapping->access : config->access,
					    kind, proof_of(i), guarded) ||
		     access_admits_unproven(config->access, kind, proof_of(i), false)))
			close_service(mapping, "its secret");
	}
}

int mappings_resolve(const struct server_config *config, struct volume_spec *spec,
		     struct error *err)
{
	bool confined = false, reachable = false;

	for (int i = 0; i < SERVICE_COUNT; i++) {
		struct mapping_spec *mapping = &spec->mappings[i];

		access_drop(mapping->access);
		mapping->access = NULL;
		mapping->identity = (struct export_identity){ 0 };
		mapping->number = mapping->given_number != NUMBER_NONE || mapping->grouped
					  ? mapping->given_number
					  : services[i].first_number;
		if (i < NAMED_SERVICES && resolve_group(config, spec, mapping, i, err))
			return err->code;
		confined |= mapping->access != NULL;
	}
	/* A volume that a group's access list confines is not left open through other services. */
	for (int i = 0; i < SERVICE_COUNT; i++) {
		struct mapping_spec *mapping = &spec->mappings[i];

		if (!mapping->grouped)
			mapping->access = access_hold(spec->access);
		mapping->enabled = true;
		mapping->unguarded = NULL;
		if (confined && !mapping->access)
			close_service(mapping,
				      "the list of the subsystem or target that it shares");
		else if (services[i].ops->host_names == ACCESS_NAMELESS &&
			 (spec->visibility ||
			  access_has_only_names(mapping->access ? mapping->access
								: config->access)))
			close_service(mapping, "its hosts' names");
		else if (!mapping->grouped)
			mapping->enabled =
				visibility_has_kind(spec->visibility, services[i].ops->host_names);
	}
	close_unguarded(config, spec);
	for (int i = 0; i < SERVICE_COUNT; i++)
		reachable |= spec->mappings[i].enabled && !spec->mappings[i].access;
	if (reachable && !config->access->count && config_public_address(config))
		return error_set(err, -EINVAL,
				 "other machines can reach %s, so say who may connect: --allow "
				 "with an address, a network, a host's NQN or IQN, or any",
				 address_host_text(config_public_address(config)).text);
	return 0;
}

bool mapping_same(const struct mapping_spec *a, const struct mapping_spec *b)
{
	return a->enabled == b->enabled && a->grouped == b->grouped && a->number == b->number &&
	       strcmp(a->name, b->name) == 0 &&
	       memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0;
}

bool mapping_stays(const struct volume_spec *old, const struct volume_spec *new,
		   enum service service)
{
	return mapping_same(&old->mappings[service], &new->mappings[service]) &&
	       (service < NAMED_SERVICES || strcmp(old->config.name, new->config.name) == 0);
}

struct export_name mapping_export_name(const struct volume_spec *spec, enum service service)
{
	const char *given =
		service < NAMED_SERVICES ? spec->mappings[service].name : spec->config.name;
	struct export_name name;
	char id[2 * NAME_ID_BYTES + 1];

	text_hex(id, spec->disk.uuid, NAME_ID_BYTES);
	if (*given)
		text_copy(name.text, sizeof(name.text), given);
	else
		snprintf(name.text, sizeof(name.text), "%s%s-%s", services[service].name_prefix,
			 spec->disk.label, id);
	return name;
}
