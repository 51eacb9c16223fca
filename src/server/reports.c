#include "server/reports.h"

#include <inttypes.h>

#include "base/text.h"
#include "export/view.h"

json_t *report_text(const char *text)
{
	char escaped[2 * PATH_MAX];

	text_escape(escaped, sizeof(escaped), text);
	return must(json_string(escaped));
}

static json_t *describe(const struct served_volume *served)
{
	const struct volume *volume = served->problem ? NULL : served->volume;

	json_t *entry = must(json_pack("{s:s, s:s, s:I, s:b, s:b}", "name", served->name, "state",
				       volume ? "serving" : "waiting", "size_bytes",
				       (json_int_t)(volume ? volume->size_bytes : 0),
				       "flush_failed", volume && volume_flush_failed(volume),
				       "reserved", volume && volume_denied(served->volume, NULL)));

	if (volume && volume_availability_ops(volume))
		json_object_update_new(entry,
				       volume_availability_ops(volume)->describe(served->volume));
	return entry;
}

json_t *report_volume(const struct server *server, const struct served_volume *served,
		      const struct address *local, size_t local_count)
{
	static const char *const origins[] = { "flags", "file", "added" };
	const struct volume_spec *spec = served->spec;
	const struct volume *volume = served->volume;
	json_t *entry = describe(served), *paths = json_object();
	char uuid[UUID_STR_LEN];

	if (volume)
		uuid_unparse_lower(volume->identity.uuid, uuid);
	for (unsigned i = 0; volume && i < server->config->address_count; i++)
		json_object_set_new(
			paths, address_host_text(&server->config->addresses[i]).text,
			json_string(path_words[MIN(volume_path(volume, i), PATH_UNAVAILABLE)]));
	json_object_update_new(
		entry,
		must(json_pack(
			"{s:o, s:s, s:o?, s:i, s:b, s:i, s:I, s:I, s:s?, s:o, s:[], s:[]}",
			"source", report_text(spec->config.source), "origin", origins[spec->origin],
			"problem", served->problem ? report_text(served->problem) : NULL,
			"block_size", (int)spec->config.block_size, "read_only",
			volume ? volume->read_only : spec->config.read_only, "protection",
			volume ? volume->protection : 0, "iops_limit", (json_int_t)spec->iops_limit,
			"bandwidth_limit", (json_int_t)spec->bandwidth_limit, "uuid",
			volume ? uuid : NULL, "paths", paths, "urls", "commands")));
	for (int i = 0; i < NAMED_SERVICES; i++) {
		const struct served_export *exported = served->exports[i];

		json_object_set_new(entry, services[i].name_key,
				    exported ? report_text(exported->name) : json_null());
		json_object_set_new(entry, services[i].number_key,
				    exported ? json_integer(spec->mappings[i].number)
					     : json_null());
	}
	endpoints_add(entry, server, served, local, local_count);
	return entry;
}

static json_t *port_json(int port)
{
	return port == PORT_NONE ? json_null() : json_integer(port);
}

json_t *report_volumes(struct server *server)
{
	json_t *volumes = json_array();
	size_t local_count;
	struct address *local = address_list_local(&local_count);

	pthread_mutex_lock(&server->lock);
	list_for_each (served, &server->volumes, struct served_volume, link)
		json_array_append_new(volumes, report_volume(server, served, local, local_count));

	json_t *report = must(json_pack("{s:o, s:o, s:o}", "discovery_port",
					port_json(server->discovery_port), "metrics_port",
					port_json(server->metrics_port), "volumes", volumes));

	for (int i = 0; i < SERVICE_COUNT; i++)
		json_object_set_new(report, services[i].port_key,
				    port_json(server->port_numbers[i]));
	pthread_mutex_unlock(&server->lock);
	free(local);
	return report;
}

static json_t *describe_host_usage(const struct host_usage *host_usage)
{
	static const char *const keys[COUNT_BUCKETS] = {
		"reads",      "writes",	       "flushes", "discards",  "zeroings",
		"bytes_read", "bytes_written", "errors",  "latency_ns"
	};
	json_t *buckets = json_array();
	json_t *entry =
		must(json_pack("{s:s, s:o, s:o}", "protocol", protocol_names[host_usage->protocol],
			       "host", report_text(host_usage->host), "latency_buckets", buckets));

	for (int i = 0; i < COUNTERS; i++) {
		json_t *count = json_integer((json_int_t)host_usage->usage.counts[i]);

		if (i < COUNT_BUCKETS)
			json_object_set_new(entry, keys[i], count);
		else
			json_array_append_new(buckets, count);
	}
	return entry;
}

json_t *report_usage(struct server *server)
{
	json_t *volumes = json_array();

	usage_timed = true;
	pthread_mutex_lock(&server->lock);
	list_for_each (served, &server->volumes, struct served_volume, link) {
		json_t *entry = describe(served), *hosts = json_array();
		size_t count = 0;
		struct host_usage *usages =
			served->volume ? volume_usage(served->volume, &count) : NULL;

		for (size_t i = 0; i < count; i++)
			json_array_append_new(hosts, describe_host_usage(&usages[i]));
		free(usages);
		json_object_set_new(entry, "usage", hosts);
		json_array_append_new(volumes, entry);
	}
	pthread_mutex_unlock(&server->lock);
	return volumes;
}

static bool is_of(const struct view *view, const char *who)
{
	struct address address;
	char name[EXPORT_NAME_BYTES];

	return address_parse(&address, who) ? address_same_host(&address, &view->peer)
					    : text_trim(name, sizeof(name), who) &&
						      strcasecmp(view_label(view), name) == 0;
}

/* A host's connections to one export, from one address and in one protocol, are one session. */
static void count_connection(json_t *sessions, const struct view *view)
{
	char key[3 * EXPORT_NAME_BYTES];

	snprintf(key, sizeof(key), "%d %s %s\n%s", view->protocol, view->peer_text.text,
		 view->export->name, view_label(view));

	json_t *session = json_object_get(sessions, key);

	if (!session) {
		json_t *volumes = json_array();

		for (size_t i = 0; i < view->export->mapping_count; i++)
			json_array_append_new(volumes,
					      json_string(view->export->mappings[i]->volume->name));
		session = must(json_pack(
			"{s:s, s:o, s:s, s:o, s:o, s:i}", "protocol",
			protocol_names[view->protocol], "host", report_text(view_label(view)),
			"address", view->peer_text.text, "export", report_text(view->export->name),
			"volumes", volumes, "connections", 0));
		json_object_set_new_nocheck(sessions, key, session);
	}

	json_t *connections = json_object_get(session, "connections");

	json_integer_set(connections, json_integer_value(connections) + 1);
}

json_t *report_sessions(struct server *server, const char *drop)
{
	json_t *sessions = json_object(), *list = json_array(), *session;
	const char *key;

	for (int i = 0; i < SERVICE_COUNT; i++) {
		pthread_mutex_lock(&server->catalogs[i]->lock);
		list_for_each (export, &server->catalogs[i]->exports, struct export, link) {
			list_for_each (view, &export->views, struct view, link) {
				if (view->evict || (drop && !is_of(view, drop)))
					continue;
				count_connection(sessions, view);
				if (drop)
					view_evict(view);
			}
		}
		pthread_mutex_unlock(&server->catalogs[i]->lock);
	}
	json_object_foreach (sessions, key, session)
		json_array_append(list, session);
	json_decref(sessions);
	return list;
}

json_t *report_reservations(struct volume *volume)
{
	static const char *const types[] = {
		[RESERVATION_WRITE_EXCLUSIVE] = "write-exclusive",
		[RESERVATION_EXCLUSIVE] = "exclusive-access",
		[RESERVATION_WRITE_EXCLUSIVE_REGISTRANTS] = "write-exclusive-registrants-only",
		[RESERVATION_EXCLUSIVE_REGISTRANTS] = "exclusive-access-registrants-only",
		[RESERVATION_WRITE_EXCLUSIVE_ALL] = "write-exclusive-all-registrants",
		[RESERVATION_EXCLUSIVE_ALL] = "exclusive-access-all-registrants",
	};
	struct reservations *state = volume_reservations(volume);
	json_t *registrants = json_array();

	for (int i = 0; state && i < state->count; i++) {
		const struct host_id *host = &state->registrants[i].host;

		json_array_append_new(
			registrants,
			must(json_pack("{s:s, s:o, s:o, s:b}", "protocol",
				       host->protocol == HOST_NVME ? "nvme" : "scsi", "host",
				       report_text(host->name), "key",
				       json_sprintf("0x%" PRIx64, state->registrants[i].key),
				       "holds", reservations_held_by(state, host))));
	}

	json_t *report = must(json_pack("{s:s?, s:b, s:o}", "type",
					state ? types[state->type] : "scsi-reserve", "persistent",
					state && state->persistent, "registrants", registrants));

	free(state);
	return report;
}
