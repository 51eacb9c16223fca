/* Under which names and numbers each volume is offered, and to whom. */
#include <stdio.h>

#include "base/text.h"
#include "server/config.h"

struct claim {
	char key[SERVICE_NAME_BYTES + 32];
};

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

/* Whether the service can check a secret that is set for all hosts of the volume's mapping. */
static bool has_common_secret(const struct server_config *config, const struct volume_spec *spec,
			      enum service service)
{
	const struct access_list *own = spec->mappings[service].access;

	return (config->access->credentials && proof_of(service)(config->access->credentials)) ||
	       (own && own->credentials && proof_of(service)(own->credentials));
}

/*
 * A secret that is set for a disk guards every way to it. So a service is closed if it would admit
 * a host without proof, although the disk has a secret for all hosts, or that host has its own.
 */
static void close_unguarded(const struct server_config *config, struct volume_spec *spec)
{
	bool guarded = false;

	for (enum service i = 0; i < SERVICE_COUNT; i++)
		guarded |= spec->mappings[i].enabled && has_common_secret(config, spec, i);
	for (enum service i = 0; i < SERVICE_COUNT; i++) {
		struct mapping_spec *mapping = &spec->mappings[i];
		enum access_name kind = services[i].ops->host_names;

		/* The server's entry for a host gives it secrets under a list of the volume's too.
		 */
		mapping->lacks_secret =
			mapping->enabled && !has_common_secret(config, spec, i) &&
			(access_admits_unproven(mapping->access ? mapping->access : config->access,
						kind, proof_of(i), guarded) ||
			 access_admits_unproven(config->access, kind, proof_of(i), false));
		mapping->enabled &= !mapping->lacks_secret;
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
		mapping->enabled =
			(mapping->access || !confined || *mapping->name) &&
			(mapping->grouped ||
			 visibility_has_kind(spec->visibility, services[i].ops->host_names));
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

static struct claim claim_of(const char *kind, const char *name, int number)
{
	struct claim claim;

	snprintf(claim.key, sizeof(claim.key), number == NUMBER_NONE ? "%s %s" : "%s %s, number %d",
		 kind, name, number);
	return claim;
}

/* The names and numbers that no other volume may have, except numbers not yet assigned. */
static size_t list_claims(const struct volume_spec *spec, struct claim claims[8])
{
	const struct {
		const char *kind;
		const uint8_t *bytes;
	} names[] = { { "uuid", spec->identity.uuid },
		      { "nguid", spec->identity.nguid },
		      { "naa", spec->identity.naa } };
	size_t count = 0;
	char digits[33];

	for (int i = 0; i < NAMED_SERVICES; i++) {
		const struct mapping_spec *mapping = &spec->mappings[i];

		if (*mapping->name && (!mapping->grouped || mapping->number != NUMBER_NONE))
			claims[count++] =
				claim_of(services[i].name_key, mapping->name,
					 mapping->grouped ? mapping->number : NUMBER_NONE);
	}
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		text_hex(digits, names[i].bytes, 16);
		if (!all_zero(names[i].bytes, 16))
			claims[count++] = claim_of(names[i].kind, digits, NUMBER_NONE);
	}
	claims[count++] = claim_of("name", spec->config.name, NUMBER_NONE);
	return count;
}

static const char *holder_of(const json_t *claims, struct claim claim)
{
	return json_string_value(json_object_get(claims, claim.key));
}

static bool take(json_t *claims, struct claim claim, const struct volume_spec *spec)
{
	return !holder_of(claims, claim) &&
	       json_object_set_new_nocheck(claims, claim.key, json_string(spec->config.name)) == 0;
}

static int claim_given(json_t *claims, const struct volume_spec *spec, struct error *err)
{
	struct claim wanted[8];
	size_t count = list_claims(spec, wanted);

	if (holder_of(claims, wanted[count - 1]))
		return error_set(err, -EINVAL,
				 "two volumes would be named '%s'; give each file once, with a "
				 "name of its own, as NAME=SOURCE",
				 spec->config.name);
	for (size_t i = 0; i < count; i++)
		if (holder_of(claims, wanted[i]))
			return error_set(err, -EINVAL,
					 "'%s' and '%s' cannot both have the %s; volumes share a "
					 "name only through --subsystem or --target",
					 holder_of(claims, wanted[i]), spec->config.name,
					 wanted[i].key);
	while (count--)
		take(claims, wanted[count], spec);
	return 0;
}

static bool take_number(json_t *claims, struct volume_spec *spec, enum service service,
			json_int_t number)
{
	struct mapping_spec *mapping = &spec->mappings[service];

	if (number >= services[service].first_number && number <= services[service].last_number &&
	    take(claims, claim_of(services[service].name_key, mapping->name, (int)number), spec))
		mapping->number = (int)number;
	return mapping->number != NUMBER_NONE;
}

static struct claim used_mark(const char *group, int number)
{
	return claim_of("used", group, number);
}

static struct claim source_mark(const char *group, const char *source)
{
	char digits[UUID_STR_LEN];
	uuid_t hash;

	identity_name_uuid(hash, source);
	text_hex(digits, hash, 12);
	return claim_of(digits, group, NUMBER_NONE);
}

void mappings_mark_used(json_t *claims, const json_t *saved, bool retired)
{
	const char *source = json_string_value(json_object_get(saved, "source")), *group;
	/* Two volumes in memory can have the same source, and are still two disks. */
	bool may_be_renamed = !retired && source && strchr(source, '/');
	json_t *number;

	json_object_foreach (json_object_get(saved, "numbers"), group, number) {
		json_object_set_nocheck(
			claims, used_mark(group, (int)json_integer_value(number)).key, json_true());
		if (may_be_renamed)
			json_object_set_nocheck(claims, source_mark(group, source).key, number);
	}
}

static bool take_free_number(json_t *claims, struct volume_spec *spec, enum service service,
			     bool used_too)
{
	const char *group = spec->mappings[service].name;
	int first = services[service].first_number;

	for (int number = first; number < first + GROUP_VOLUMES_MAX; number++)
		if ((used_too || !json_object_get(claims, used_mark(group, number).key)) &&
		    take_number(claims, spec, service, number))
			return true;
	return false;
}

int mappings_claim(json_t *claims, struct volume_spec *spec, enum claim_pass pass,
		   const json_t *saved, struct error *err)
{
	if (pass == CLAIM_GIVEN)
		return claim_given(claims, spec, err);
	for (int i = 0; i < NAMED_SERVICES; i++) {
		const struct mapping_spec *mapping = &spec->mappings[i];
		const json_t *remembered =
			json_object_get(json_object_get(saved, "numbers"), mapping->name);
		char source[PATH_MAX];

		if (mapping->number != NUMBER_NONE)
			continue;
		if (pass == CLAIM_RENAMED) {
			text_escape(source, sizeof(source), spec->config.source);
			remembered =
				json_object_get(claims, source_mark(mapping->name, source).key);
		}
		if (pass != CLAIM_FREE && remembered)
			take_number(claims, spec, i, json_integer_value(remembered));
		if (pass == CLAIM_FREE && !take_free_number(claims, spec, i, false) &&
		    !take_free_number(claims, spec, i, true))
			return error_set(err, -EINVAL, "a %s holds up to %d volumes",
					 services[i].group_key, GROUP_VOLUMES_MAX);
	}
	return 0;
}

int mappings_check(struct server_config *config, struct error *err)
{
	json_t *claims = json_object();
	int code = 0;

	for (enum claim_pass pass = 0; pass < CLAIM_PASSES; pass++) {
		for (size_t i = 0; i < config->volume_count && !code; i++) {
			struct volume_spec *spec = config->volumes[i];

			if ((pass == CLAIM_GIVEN && mappings_resolve(config, spec, err)) ||
			    mappings_claim(claims, spec, pass, NULL, err))
				code = spec_blame(config, spec, err);
		}
	}
	json_decref(claims);
	return code;
}

bool mappings_have_name(const json_t *claims, const char *name)
{
	return holder_of(claims, claim_of("name", name, NUMBER_NONE));
}

void mappings_release(json_t *claims, const struct volume_spec *spec, bool was_served)
{
	struct claim held[8];

	for (int i = 0; was_served && i < NAMED_SERVICES; i++)
		if (spec->mappings[i].grouped)
			json_object_set_nocheck(
				claims,
				used_mark(spec->mappings[i].name, spec->mappings[i].number).key,
				json_true());
	for (size_t count = list_claims(spec, held); count--;)
		json_object_del(claims, held[count].key);
}

bool mapping_same(const struct mapping_spec *a, const struct mapping_spec *b)
{
	return a->enabled == b->enabled && a->grouped == b->grouped && a->number == b->number &&
	       strcmp(a->name, b->name) == 0 &&
	       memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0;
}
