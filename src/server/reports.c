#include "server/reports.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "server/moves.h"
#include "server/pools.h"
#include "volume/nexus.h"
#include "volume/rollback.h"

#define SHOWN_HOSTS_MAX 16

json_t *report_text(const char *text)
{
	char escaped[2 * PATH_MAX];

	text_escape(escaped, sizeof(escaped), text);
	return must(json_string(escaped));
}

json_t *report_joined(const json_t *texts, const char *between)
{
	const json_t *text;
	size_t i, length;
	char *all;
	FILE *out = must(open_memstream(&all, &length));

	json_array_foreach (texts, i, text)
		fprintf(out, "%s%s", i ? between : "", json_string_value(text));
	fclose(out);

	json_t *result = json_string(i ? all : "nobody");

	free(all);
	return result;
}

void report_add_distinct(json_t *array, const json_t *more)
{
	json_t *item;
	size_t i, at;

	json_array_foreach (more, i, item) {
		for (at = 0;
		     at < json_array_size(array) && !json_equal(json_array_get(array, at), item);)
			at++;
		if (at == json_array_size(array))
			json_array_append(array, item);
	}
}

static void add_host(json_t *hosts, const char *who, const char *remark)
{
	char text[2 * SERVICE_NAME_BYTES];

	snprintf(text, sizeof(text), *remark ? "%s (%s)" : "%s", who, remark);
	json_array_append_new(hosts, report_text(text));
}

json_t *report_access(const struct access_list *list)
{
	json_t *hosts = json_array();
	bool has_secrets;

	for (size_t i = 0; i < list->count; i++) {
		const char *who = access_entry_text(list, i, &has_secrets);

		add_host(hosts, who, has_secrets ? "secret" : "");
	}
	if (!list->count && !list->closed)
		add_host(hosts, "localhost", list->credentials ? "secret" : "");
	return hosts;
}

json_t *report_visibility(const struct visibility *visibility)
{
	json_t *hosts = json_array();

	for (size_t i = 0; visibility && i < visibility->count; i++) {
		const struct visible_host *host = &visibility->hosts[i];
		char remark[32] = "";

		if (host->lun != VISIBLE_OWN_NUMBER)
			snprintf(remark, sizeof(remark), "lun %d%s", host->lun,
				 host->read_only ? " read-only" : "");
		add_host(hosts, host->name, *remark || !host->read_only ? remark : "read-only");
	}
	return hosts;
}

/* Who may connect, over any protocol. A long list of the server's is not repeated for each volume.
 */
static json_t *report_allowed(const struct server *server, const struct volume_spec *spec)
{
	const struct access_list *lists[SERVICE_COUNT] = { 0 };
	json_t *hosts = json_array();

	for (int i = 0; i < SERVICE_COUNT; i++) {
		const struct access_list *own = spec->mappings[i].access;
		bool is_new = spec->mappings[i].enabled && config_serves(&server->fixed, i);

		lists[i] = !is_new ? NULL : own ? own : server->config->access;
		for (int earlier = 0; earlier < i; earlier++)
			is_new &= lists[earlier] != lists[i];
		if (is_new && !own && lists[i]->count > SHOWN_HOSTS_MAX) {
			json_array_append_new(hosts,
					      json_sprintf("the server's %zu", lists[i]->count));
		} else if (is_new) {
			json_t *more = report_access(lists[i]);

			if (json_array_size(hosts))
				report_add_distinct(hosts, more);
			else
				json_array_extend(hosts, more);
			json_decref(more);
		}
	}
	return hosts;
}

void volume_status_copy(struct volume_status *status, const struct served_volume *served,
			bool with_usage)
{
	struct volume *volume = served->problem ? NULL : served->volume;

	*status = (struct volume_status){ .serving = volume };
	memcpy(status->name, served->name, sizeof(status->name));
	if (!volume)
		return;
	status->flush_failed = volume_flush_failed(volume);
	status->reserved = volume_denied(volume, NULL);
	status->backing = volume_backing_state(volume);
	status->size_bytes = volume->size_bytes;
	for (int i = 0; i < SNAPSHOT_STATE_COUNT; i++)
		status->snapshot_counts[i] = volume->snapshot_counts[i];
	status->availability = volume_describe_availability(volume);
	if (with_usage)
		status->usages = volume_usage(volume, &status->usage_count);
}

void volume_status_free(struct volume_status *status)
{
	json_decref(status->availability);
	free(status->usages);
}

static json_t *describe(const struct volume_status *status)
{
	json_t *entry =
		must(json_pack("{s:s, s:s, s:I, s:b, s:b, s:s?}", "name", status->name, "state",
			       status->serving ? "serving" : "waiting", "size_bytes",
			       (json_int_t)status->size_bytes, "flush_failed", status->flush_failed,
			       "reserved", status->reserved, "backing_store",
			       status->serving ? backing_state_texts[status->backing].word : NULL));

	json_object_set_new(entry, "snapshots",
			    json_integer(status->snapshot_counts[SNAPSHOT_READY]));
	json_object_set_new(entry, "lost_snapshots",
			    json_integer(status->snapshot_counts[SNAPSHOT_LOST]));
	if (status->availability)
		json_object_update(entry, status->availability);
	return entry;
}

/* It is text, since an inode number can have more bits than a JSON reader keeps. */
static json_t *report_file_id(const struct volume *volume)
{
	uint64_t device_number, inode;

	return volume && volume_file_numbers(volume, &device_number, &inode)
		       ? json_sprintf("%ju:%ju", (uintmax_t)device_number, (uintmax_t)inode)
		       : json_null();
}

/* What a program needs of a pool's volume, beyond what people are shown. */
static void add_pool_facts(json_t *entry, const struct served_volume *served)
{
	const struct volume_spec *spec = served->spec;
	char naa[2 * sizeof(served->volume->identity.naa) + 1];
	json_t *granted = json_array();

	for (size_t i = 0; spec->access && i < spec->access->count; i++)
		json_array_append_new(
			granted, report_text(access_entry_text(spec->access, i, &(bool){ false })));
	if (served->volume)
		text_hex(naa, served->volume->identity.naa, sizeof(served->volume->identity.naa));
	json_object_update_new(entry,
			       must(json_pack("{s:s, s:s?, s:o, s:s?, s:[]}", "pool", spec->pool,
					      "cloned_from", spec->cloned_from, "granted", granted,
					      "naa", served->volume ? naa : NULL, "portals")));
}

json_t *report_volume(const struct server *server, const struct served_volume *served,
		      const struct address *local, size_t local_count)
{
	static const char *const origins[] = { "flags", "file", "added" };
	const struct volume_spec *spec = served->spec;
	const struct volume *volume = served->volume;
	int64_t used_bytes = volume ? volume_used_bytes(volume) : -1;
	struct volume_status status;
	char uuid[UUID_STR_LEN];

	volume_status_copy(&status, served, false);

	json_t *entry = describe(&status), *paths = json_object();
	const char *problem =
		served->problem ? served->problem : backing_state_texts[status.backing].sentence;
	struct error rollback;

	volume_status_free(&status);
	if (!problem && volume && rollback_check_whole(served->volume, &rollback))
		problem = rollback.text;
	if (volume)
		uuid_unparse_lower(volume->identity.uuid, uuid);
	for (unsigned i = 0; volume && i < server->config->address_count; i++)
		json_object_set_new(
			paths, address_host_text(&server->config->addresses[i]).text,
			json_string(path_words[MIN(
				volume_path(volume, server->config->listener_numbers[i]),
				PATH_UNAVAILABLE)]));
	json_object_update_new(
		entry,
		must(json_pack(
			"{s:o, s:s, s:o?, s:i, s:b, s:i, s:I, s:I, s:s?, s:o, s:[], s:[]}",
			"source", report_text(served_source(served)), "origin",
			origins[spec->origin], "problem", problem ? report_text(problem) : NULL,
			"block_size", (int)spec->disk.block_size, "read_only",
			volume ? volume->read_only : spec->config.read_only, "protection",
			volume ? volume->protection : 0, "iops_limit", (json_int_t)spec->iops_limit,
			"bandwidth_limit", (json_int_t)spec->bandwidth_limit, "uuid",
			volume ? uuid : NULL, "paths", paths, "urls", "commands")));
	json_object_set_new(entry, "file_id", report_file_id(volume));
	json_object_set_new(entry, "move", report_move(served->volume));
	json_object_set_new(entry, "removable", json_boolean(spec->removable));
	json_object_set_new(entry, "ejected", json_boolean(volume && volume->ejected));
	for (int i = 0; i < NAMED_SERVICES; i++) {
		const struct served_export *exported = served->exports[i];

		json_object_set_new(entry, services[i].name_key,
				    exported ? report_text(exported->name) : json_null());
		json_object_set_new(entry, services[i].number_key,
				    exported ? json_integer(spec->mappings[i].number)
					     : json_null());
	}
	json_object_update_new(
		entry, json_pack("{s:o?, s:o, s:o?}", "used_bytes",
				 used_bytes < 0 ? NULL : json_integer(used_bytes), "allow",
				 report_allowed(server, spec), "visible_to",
				 spec->visibility ? report_visibility(spec->visibility) : NULL));
	json_object_set_new(entry, "labels",
			    spec->labels ? json_deep_copy(spec->labels) : json_object());
	json_object_set_new(entry, "pool", json_null());
	if (pool_of(server, served))
		add_pool_facts(entry, served);
	endpoints_add(entry, server, served, local, local_count);
	return entry;
}

static json_t *port_json(int port)
{
	return port == PORT_NONE ? json_null() : json_integer(port);
}

json_t *report_server(struct server *server)
{
	json_t *report = json_object();

	json_object_set_new(report, "pid", json_integer(getpid()));
	pthread_mutex_lock(&server->lock);
	json_object_set_new(report, "discovery_port", port_json(server->discovery_port));
	json_object_set_new(report, "metrics_port", port_json(server->metrics_port));
	json_object_set_new(report, "api_port", port_json(server->api_port));
	for (int i = 0; i < SERVICE_COUNT; i++)
		json_object_set_new(report, services[i].port_key,
				    port_json(server->port_numbers[i]));
	json_object_set_new(report, "listeners", listeners_report(server));
	json_object_set_new(report, "config_problem",
			    server->config_problem ? report_text(server->config_problem)
						   : json_null());
	pthread_mutex_unlock(&server->lock);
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

json_t *report_usage(const struct volume_status *status)
{
	json_t *entry = describe(status), *hosts = json_array();

	for (size_t i = 0; i < status->usage_count; i++)
		json_array_append_new(hosts, describe_host_usage(&status->usages[i]));
	json_object_set_new(entry, "usage", hosts);
	return entry;
}

json_t *report_reservations(const struct reservations *state)
{
	static const char *const types[] = {
		[RESERVATION_WRITE_EXCLUSIVE] = "write-exclusive",
		[RESERVATION_EXCLUSIVE] = "exclusive-access",
		[RESERVATION_WRITE_EXCLUSIVE_REGISTRANTS] = "write-exclusive-registrants-only",
		[RESERVATION_EXCLUSIVE_REGISTRANTS] = "exclusive-access-registrants-only",
		[RESERVATION_WRITE_EXCLUSIVE_ALL] = "write-exclusive-all-registrants",
		[RESERVATION_EXCLUSIVE_ALL] = "exclusive-access-all-registrants",
	};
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
	return must(json_pack("{s:s?, s:b, s:o}", "type",
			      state ? types[state->type] : "scsi-reserve", "persistent",
			      state && state->persistent, "registrants", registrants));
}
