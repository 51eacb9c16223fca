/* What a plan changes, from which value to which, and the connected hosts that it cuts off. */
#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "export/view.h"
#include "server/labels.h"
#include "server/plan.h"
#include "server/reports.h"

/* One thing about a volume that can change. */
struct attribute {
	const char *key;
	bool reopens;
	bool (*differs)(const struct volume_spec *old, const struct volume_spec *new, int which);
	json_t *(*show)(const struct volume_spec *spec, int which);
	int which;
};

#define DIFFERS(name, test)                                                                       \
	static bool name(const struct volume_spec *old, const struct volume_spec *new, int which) \
	{                                                                                         \
		return test;                                                                      \
	}
#define SHOW(name, value)                                              \
	static json_t *name(const struct volume_spec *spec, int which) \
	{                                                              \
		return value;                                          \
	}

/* As a user would type it, like 16M. */
static json_t *size_word(uint64_t bytes)
{
	const char *unit = "\0KMGTPE";

	for (; bytes && bytes % KIB == 0; bytes /= KIB)
		unit++;
	return json_sprintf("%" PRIu64 "%.1s", bytes, unit);
}

static json_t *number_word(uint64_t number)
{
	return number ? json_sprintf("%" PRIu64, number) : json_string("none");
}

static json_t *show_mapping(const struct volume_spec *spec, int service)
{
	const struct mapping_spec *mapping = &spec->mappings[service];

	if (!mapping->enabled)
		return json_string("not offered");
	if (!mapping->grouped)
		return *mapping->name || service >= NAMED_SERVICES
			       ? report_text(mapping_export_name(spec, service).text)
			       : json_string("its own");
	return json_sprintf("%s %s %d", mapping->name, services[service].number_key,
			    mapping->number);
}

static json_t *access_words(const struct access_list *list)
{
	json_t *hosts = report_access(list), *text = report_joined(hosts, ",");

	json_decref(hosts);
	return text;
}

/* The first list that differs from the server's, since the volume's own binds all that it has. */
static json_t *show_access(const struct volume_spec *spec, int which)
{
	for (enum service i = 0; i < SERVICE_COUNT; i++)
		if (spec->mappings[i].access)
			return access_words(spec->mappings[i].access);
	return json_string("the server's");
}

static json_t *show_visibility(const struct volume_spec *spec, int which)
{
	json_t *hosts = report_visibility(spec->visibility);
	json_t *text = spec->visibility ? report_joined(hosts, ",") : json_string("all");

	json_decref(hosts);
	return text;
}

static json_t *show_identity(const struct volume_spec *spec, int which)
{
	const uint8_t *uuid =
		uuid_is_null(spec->identity.uuid) ? spec->config.adopt : spec->identity.uuid;
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	if (!uuid_is_null(uuid))
		return json_string(text);
	return json_string(all_zero(&spec->identity_mask, sizeof(struct identity)) ? "its own"
										   : "as given");
}

static bool access_differs(const struct volume_spec *old, const struct volume_spec *new, int which)
{
	for (enum service i = 0; i < SERVICE_COUNT; i++)
		if (!access_equal(old->mappings[i].access, new->mappings[i].access))
			return true;
	return false;
}

DIFFERS(name_differs, strcmp(old->config.name, new->config.name) != 0)
DIFFERS(source_differs, !spec_same_source(old, new))
DIFFERS(block_size_differs, (new->config.insists_on_block_size || !spec_source_lasts(new)) &&
				    old->disk.block_size != new->config.block_size)
DIFFERS(cache_differs, old->config.write_through != new->config.write_through)
DIFFERS(read_only_differs, old->config.read_only != new->config.read_only)
DIFFERS(protection_differs,
	new->config.protection && old->config.protection != new->config.protection)
DIFFERS(identity_differs,
	!spec_same_identity(old, new) || (!uuid_is_null(new->config.adopt) &&
					  uuid_compare(old->config.adopt, new->config.adopt) != 0))
DIFFERS(mapping_differs, !mapping_same(&old->mappings[which], &new->mappings[which]))
DIFFERS(visibility_differs, !visibility_equal(old->visibility, new->visibility))
DIFFERS(removable_differs, old->removable != new->removable)
DIFFERS(labels_differ, !labels_equal(old->labels, new->labels))
DIFFERS(iops_differ, old->iops_limit != new->iops_limit)
DIFFERS(bandwidth_differs, old->bandwidth_limit != new->bandwidth_limit)

static json_t *show_labels(const struct volume_spec *spec, int which)
{
	json_t *texts = labels_as_texts(spec->labels);
	json_t *text = json_array_size(texts) ? report_joined(texts, ",") : json_string("none");

	json_decref(texts);
	return text;
}

SHOW(show_name, json_string(spec->config.name))
SHOW(show_source, report_text(spec->config.source))
SHOW(show_block_size, number_word(spec->disk.block_size))
SHOW(show_cache, json_string(spec->config.write_through ? "off" : "on"))
SHOW(show_read_only, json_string(spec->config.read_only ? "on" : "off"))
SHOW(show_removable, json_string(spec->removable ? "on" : "off"))
SHOW(show_protection, number_word(spec->config.protection))
SHOW(show_iops, number_word(spec->iops_limit))
SHOW(show_bandwidth, spec->bandwidth_limit ? size_word(spec->bandwidth_limit) : number_word(0))

static const struct attribute attributes[] = {
	{ "name", false, name_differs, show_name, 0 },
	{ "source", true, source_differs, show_source, 0 },
	{ "block-size", true, block_size_differs, show_block_size, 0 },
	{ "write-cache", true, cache_differs, show_cache, 0 },
	{ "read-only", true, read_only_differs, show_read_only, 0 },
	{ "protection", true, protection_differs, show_protection, 0 },
	{ "identity", true, identity_differs, show_identity, 0 },
	{ "subsystem", false, mapping_differs, show_mapping, SERVICE_NVME },
	{ "target", false, mapping_differs, show_mapping, SERVICE_ISCSI },
	{ "rnbd", false, mapping_differs, show_mapping, SERVICE_RNBD },
	{ "allow", false, access_differs, show_access, 0 },
	{ "visible-to", false, visibility_differs, show_visibility, 0 },
	{ "removable", false, removable_differs, show_removable, 0 },
	{ "iops-limit", false, iops_differ, show_iops, 0 },
	{ "bandwidth-limit", false, bandwidth_differs, show_bandwidth, 0 },
	{ "label", false, labels_differ, show_labels, 0 },
};

bool spec_needs_reopening(const struct volume_spec *old, const struct volume_spec *new)
{
	for (const struct attribute *at = attributes; at < attributes + ARRAY_SIZE(attributes);
	     at++)
		if (at->reopens && at->differs(old, new, at->which))
			return true;
	return false;
}

static json_t *change_create(const char *action, const char *name)
{
	return must(json_pack("{s:s, s:s, s:[], s:{}, s:[]}", "action", action, "name", name,
			      "what", "values", "hosts"));
}

static void add_value(json_t *change, const char *key, json_t *old, json_t *new)
{
	json_array_append_new(json_object_get(change, "what"), json_string(key));
	json_object_set_new(json_object_get(change, "values"), key,
			    json_pack("{s:o, s:o}", "old", old, "new", new));
}

/* Whether the host loses the volume, its number for it, or its right to write. */
static bool cuts_off(const struct plan *plan, const struct step *step, enum service service,
		     const struct view *view)
{
	const struct volume_spec *old = step->served->spec, *new = step->spec;
	enum access_name kind = services[service].ops->host_names;
	bool was_read_only, is_read_only;
	int number = visibility_number(old->visibility, kind, view->host_name,
				       old->mappings[service].number, &was_read_only);

	if (number < 0)
		return false;
	if (!new || step->replaces || !mapping_stays(old, new, service))
		return true;

	const struct mapping_spec *mapping = &new->mappings[service];

	return !access_admits(mapping->access ? mapping->access : plan->config->access, &view->peer,
			      kind, view->host_name) ||
	       visibility_number(new->visibility, kind, view->host_name, mapping->number,
				 &is_read_only) != number ||
	       (is_read_only && !was_read_only);
}

static void add_hosts(json_t *change, const struct plan *plan, const struct step *step)
{
	json_t *hosts = json_object(), *host;
	const char *key;

	for (enum service i = 0; i < SERVICE_COUNT; i++) {
		struct export *export =
			step->served->exports[i] ? step->served->exports[i]->export : NULL;

		if (!export)
			continue;
		pthread_mutex_lock(&export->catalog->lock);
		list_for_each (view, &export->views, struct view, link) {
			char text[2 * EXPORT_NAME_BYTES];

			if (view->evict || !cuts_off(plan, step, i, view))
				continue;
			snprintf(text, sizeof(text), "%s %s", view->peer_text.text,
				 view_label(view));
			json_object_set_new_nocheck(hosts, text,
						    json_pack("{s:o, s:s}", "host",
							      report_text(view_label(view)),
							      "address", view->peer_text.text));
		}
		pthread_mutex_unlock(&export->catalog->lock);
	}
	json_object_foreach (hosts, key, host)
		json_array_append(json_object_get(change, "hosts"), host);
	json_decref(hosts);
}

/* NULL if the step changes nothing. */
static json_t *report_step(const struct plan *plan, const struct step *step)
{
	if (!step->served)
		return step->spec ? change_create("add", step->spec->config.name) : NULL;

	const struct volume_spec *old = step->served->spec, *new = step->spec;
	const struct volume *volume = step->served->volume;
	json_t *change = change_create(!new		? "remove"
				       : step->replaces ? "replace"
							: "change",
				       (new ? new : old)->config.name);

	for (const struct attribute *at = attributes;
	     new &&at < attributes + ARRAY_SIZE(attributes); at++)
		if (at->differs(old, new, at->which))
			add_value(change, at->key, at->show(old, at->which),
				  at->show(new, at->which));
	if (new &&volume && !source_differs(old, new, 0) && step->size_bytes > volume->size_bytes)
		add_value(change, "size", size_word(volume->size_bytes),
			  size_word(step->size_bytes));
	add_hosts(change, plan, step);
	if (!new || json_array_size(json_object_get(change, "what")) ||
	    json_array_size(json_object_get(change, "hosts")))
		return change;
	json_decref(change);
	return NULL;
}

static void report_addresses(json_t *changes, const char *action, const struct server_config *in,
			     const struct server_config *not_in)
{
	for (size_t i = 0; i < in->address_count; i++) {
		size_t at = 0;

		while (at < not_in->address_count &&
		       !address_same_host(&in->addresses[i], &not_in->addresses[at]))
			at++;
		if (at == not_in->address_count)
			json_array_append_new(
				changes,
				change_create(action, address_host_text(&in->addresses[i]).text));
	}
}

static json_t *pools_words(const struct server_config *config)
{
	json_t *texts = json_array();

	for (const struct pool_spec *pool = config->pools;
	     pool && pool < config->pools + config->pool_count; pool++) {
		json_t *quota = size_word(pool->quota_bytes);

		json_array_append_new(
			texts, json_sprintf("%s=%s%s%s", pool->name, pool->location,
					    pool->quota_bytes ? " up to " : "",
					    pool->quota_bytes ? json_string_value(quota) : ""));
		json_decref(quota);
	}

	json_t *text = config->pool_count ? report_joined(texts, ",") : json_string("none");

	json_decref(texts);
	return text;
}

static json_t *report_settings(const struct server_config *old, const struct server_config *new)
{
	json_t *change = change_create("change", "the server");
	json_t *old_pools = pools_words(old), *new_pools = pools_words(new);

	if (!access_equal(old->access, new->access))
		add_value(change, "allow", access_words(old->access), access_words(new->access));
	if (!json_equal(old_pools, new_pools))
		add_value(change, "pools", json_incref(old_pools), json_incref(new_pools));
	if (!api_secrets_equal(&old->api, &new->api))
		add_value(change, "api", json_string("its secrets"), json_string("its secrets"));
	if (old->mdns != new->mdns)
		add_value(change, "mdns", json_string(old->mdns ? "on" : "off"),
			  json_string(new->mdns ? "on" : "off"));
	json_decref(old_pools);
	json_decref(new_pools);
	if (json_array_size(json_object_get(change, "what")))
		return change;
	json_decref(change);
	return NULL;
}

json_t *plan_report(const struct plan *plan)
{
	const struct server_config *old = plan->server->config, *new = plan->config;
	json_t *changes = json_array(), *of_server = report_settings(old, new);

	report_addresses(changes, "unlisten", old, new);
	report_addresses(changes, "listen", new, old);
	if (of_server)
		json_array_append_new(changes, of_server);
	for (size_t i = 0; i < plan->step_count; i++) {
		json_t *change = report_step(plan, &plan->steps[i]);

		if (!change)
			continue;
		/* A volume that stays as it is can lose hosts only to the server's list. */
		if (of_server && plan->steps[i].served && plan->steps[i].spec &&
		    !json_array_size(json_object_get(change, "what"))) {
			report_add_distinct(json_object_get(of_server, "hosts"),
					    json_object_get(change, "hosts"));
			json_decref(change);
		} else {
			json_array_append_new(changes, change);
		}
	}
	return changes;
}
