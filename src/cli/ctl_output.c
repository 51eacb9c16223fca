#include "cli/ctl_output.h"

#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/ctl_move.h"
#include "cli/serving.h"
#include "server/reports.h"

#define SHOWN_HOSTS_MAX 3

void show_added(const json_t *reply)
{
	print_volume(json_object_get(reply, "volume"));
}

static json_t *remarks_on(const json_t *volume)
{
	json_t *remarks = json_array(), *problem = json_object_get(volume, "problem");

	if (json_object_get(volume, "role"))
		json_array_append_new(remarks, json_sprintf("this is %s; active on %s; Ceph: %s",
							    text_in(volume, "gateway"),
							    text_in(volume, "active_gateway"),
							    text_in(volume, "cluster_health")));
	else if (json_is_true(json_object_get(volume, "flush_failed")))
		json_array_append_new(remarks, json_string("a flush has failed"));
	else if (json_is_true(json_object_get(volume, "reserved")))
		json_array_append_new(remarks, json_string("reserved"));
	if (json_integer_value(json_object_get(volume, "lost_snapshots")))
		json_array_append_new(remarks, json_string("a snapshot is lost"));
	json_array_append_new(remarks, move_remark(json_object_get(volume, "move")));
	if (json_is_string(problem))
		json_array_append(remarks, problem);

	json_t *text = json_array_size(remarks) ? report_joined(remarks, "; ") : json_string("-");

	json_decref(remarks);
	return text;
}

static json_t *size_in(const json_t *volume, const char *key)
{
	const json_t *bytes = json_object_get(volume, key);

	return json_string(
		json_is_integer(bytes) ? text_size((uint64_t)json_integer_value(bytes)).text : "-");
}

/* `visible-to` narrows `allow`, so it is the nearer answer. */
static json_t *hosts_of(const json_t *volume)
{
	const json_t *visible = json_object_get(volume, "visible_to");
	const json_t *hosts = json_is_array(visible) ? visible : json_object_get(volume, "allow");
	size_t count = json_array_size(hosts);

	return count > SHOWN_HOSTS_MAX
		       ? json_sprintf("%s and %zu more",
				      json_string_value(json_array_get(hosts, 0)), count - 1)
		       : report_joined(hosts, ",");
}

void show_list(const json_t *reply)
{
	json_t *rows = json_pack("[[ssssssss]]", "NAME", "STATE", "SIZE", "USED", "SOURCE", "NQN",
				 "HOSTS", "NOTE"),
	       *volume;
	size_t i;

	json_array_foreach (json_object_get(reply, "volumes"), i, volume)
		json_array_append_new(
			rows,
			json_pack(
				"[ssoossoo]", text_in(volume, "name"),
				text_in(volume, json_object_get(volume, "role") ? "role" : "state"),
				size_in(volume, "size_bytes"), size_in(volume, "used_bytes"),
				text_in(volume, "source"), text_in(volume, "nqn"), hosts_of(volume),
				remarks_on(volume)));
	print_table(rows);
	if (json_is_string(json_object_get(reply, "config_problem")))
		log_line("serving the last good configuration: %s",
			 text_in(reply, "config_problem"));
}

void show_pools(const json_t *reply)
{
	json_t *rows = json_pack("[[sssssssss]]", "NAME", "VOLUMES", "PROVISIONED", "QUOTA",
				 "CAPACITY", "FREE", "OVERCOMMIT", "PATH", "NOTE"),
	       *pool;
	size_t i;

	json_array_foreach (json_object_get(reply, "pools"), i, pool) {
		const json_t *ratio = json_object_get(pool, "overcommit");

		json_array_append_new(
			rows,
			json_pack(
				"[sooooooss]", text_in(pool, "name"),
				json_sprintf("%" JSON_INTEGER_FORMAT,
					     json_integer_value(json_object_get(pool, "volumes"))),
				size_in(pool, "provisioned_bytes"), size_in(pool, "quota_bytes"),
				size_in(pool, "capacity_bytes"), size_in(pool, "free_bytes"),
				json_is_number(ratio)
					? json_sprintf("%.2f", json_number_value(ratio))
					: json_string("-"),
				text_in(pool, "path"), text_in(pool, "problem")));
	}
	print_table(rows);
}

void show_snapshots(const json_t *reply)
{
	json_t *rows = json_pack("[[ssssss]]", "NAME", "STATE", "CREATED", "USED", "METHOD",
				 "NOTE"),
	       *entry;
	size_t i;

	json_array_foreach (json_object_get(reply, "snapshots"), i, entry)
		json_array_append_new(
			rows, json_pack("[ossoss]",
					json_sprintf("%s@%s", text_in(entry, "volume"),
						     text_in(entry, "name")),
					text_in(entry, "state"), text_in(entry, "created"),
					size_in(entry, "used_bytes"), text_in(entry, "method"),
					json_is_true(json_object_get(entry, "temporary"))
						? "temporary"
						: text_in(entry, "problem")));
	print_table(rows);
}

void show_rollback(const json_t *reply)
{
	json_t *written = size_in(reply, "written_bytes"), *zeroed = size_in(reply, "zeroed_bytes");

	if (json_object_get(reply, "written_bytes"))
		printf("wrote %s, and zeroed %s\n", json_string_value(written),
		       json_string_value(zeroed));
	json_decref(written);
	json_decref(zeroed);
}

void show_sessions(const json_t *reply)
{
	json_t *rows = json_pack("[[sssss]]", "PROTOCOL", "HOST", "ADDRESS", "CONNECTIONS",
				 "VOLUMES"),
	       *session;
	size_t i;

	json_array_foreach (json_object_get(reply, "sessions"), i, session)
		json_array_append_new(
			rows, json_pack("[sssoo]", text_in(session, "protocol"),
					text_in(session, "host"), text_in(session, "address"),
					json_sprintf("%" JSON_INTEGER_FORMAT,
						     json_integer_value(json_object_get(
							     session, "connections"))),
					report_joined(json_object_get(session, "volumes"), ",")));
	print_table(rows);
}

void show_reservations(const json_t *reply)
{
	json_t *rows = json_pack("[[ssss]]", "KEY", "HOLDS", "PROTOCOL", "HOST"), *entry;
	size_t i;

	json_array_foreach (json_object_get(reply, "registrants"), i, entry)
		json_array_append_new(rows, json_pack("[ssss]", text_in(entry, "key"),
						      json_is_true(json_object_get(entry, "holds"))
							      ? text_in(reply, "type")
							      : "-",
						      text_in(entry, "protocol"),
						      text_in(entry, "host")));
	if (strcmp(text_in(reply, "type"), "scsi-reserve") == 0)
		json_array_append_new(rows, json_pack("[ssss]", "-", "scsi-reserve", "scsi", "-"));
	print_table(rows);
}

static void print_hosts(FILE *out, const json_t *change)
{
	const json_t *host;
	size_t i;

	json_array_foreach (json_object_get(change, "hosts"), i, host) {
		const char *name = text_in(host, "host"), *address = text_in(host, "address");

		fprintf(out,
			strcmp(name, address) != 0 ? "  cuts off %s at %s\n" : "  cuts off %s\n",
			name, address);
	}
}

void print_changes(FILE *out, const json_t *reply)
{
	json_t *change, *values;
	const char *key;
	size_t i;

	json_array_foreach (json_object_get(reply, "changes"), i, change) {
		const char *before = ": ";

		fprintf(out, "%s %s", text_in(change, "action"), text_in(change, "name"));
		json_object_foreach (json_object_get(change, "values"), key, values) {
			const char *old = text_in(values, "old"), *new = text_in(values, "new");

			/* Secrets are not shown, so a new one looks like the old. */
			fprintf(out, strcmp(old, new) != 0 ? "%s%s %s -> %s" : "%s%s", before, key,
				old, new);
			before = "; ";
		}
		fputc('\n', out);
		print_hosts(out, change);
	}
	if (!i)
		fputs("nothing differs\n", out);
}

void show_changes(const json_t *reply)
{
	print_changes(stdout, reply);
}

void print_upgrade(FILE *out, const json_t *reply)
{
	const json_t *host, *pause_ms = json_object_get(reply, "pause_ms");
	size_t i;

	json_array_foreach (json_object_get(reply, "reconnecting"), i, host)
		fprintf(out, "%s has to reconnect over %s: %s\n", text_in(host, "address"),
			text_in(host, "protocol"), text_in(host, "reason"));
	if (pause_ms)
		fprintf(out, "upgraded to ferry %s (%s); hosts waited %.1f ms\n",
			text_in(reply, "version"), text_in(reply, "program"),
			json_number_value(pause_ms));
	else
		fprintf(out, "ferry %s (%s) can take over, and %s host stays connected\n",
			text_in(reply, "version"), text_in(reply, "program"),
			i ? "every other" : "every");
}

void show_upgrade(const json_t *reply)
{
	print_upgrade(stdout, reply);
}
