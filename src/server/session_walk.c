#include "server/session_walk.h"

#include <stdio.h>

#include "base/text.h"
#include "export/view.h"
#include "server/reports.h"

#define EXPORTS_PER_LOCK 256

/* What is copied from one export under its catalog's lock, to be formatted without it. */
struct export_copy {
	struct connection_copy {
		enum protocol protocol;
		struct address_text peer;
		char host[EXPORT_NAME_BYTES];
	} * connections;
	size_t connection_count;
	enum access_name kind;
	struct volume_copy {
		char name[VOLUME_NAME_BYTES];
		struct visibility *visibility; /* Held. */
	} * volumes;
	size_t volume_count;
};

/* Selects connections by address if the text is one, and otherwise by the host's name. */
struct host_filter {
	bool any, by_address, by_name;
	struct address address;
	char name[EXPORT_NAME_BYTES];
};

static struct host_filter filter_for(const char *text)
{
	struct host_filter filter = { .any = !text };

	filter.by_address = text && address_parse(&filter.address, text);
	filter.by_name =
		text && !filter.by_address && text_trim(filter.name, sizeof(filter.name), text);
	return filter;
}

static bool filter_matches(const struct host_filter *filter, const struct view *view)
{
	return filter->any ||
	       (filter->by_address && address_same_host(&filter->address, &view->peer)) ||
	       (filter->by_name && strcasecmp(view_label(view), filter->name) == 0);
}

/* The caller holds the catalog's lock. Connections that a filter singles out are evicted. */
static void copy_export(struct export_copy *copy, struct export *export,
			const struct host_filter *filter)
{
	size_t room = 0;

	list_for_each (view, &export->views, struct view, link)
		room++;
	copy->connections = NEW_ARRAY(struct connection_copy, room);
	list_for_each (view, &export->views, struct view, link) {
		if (view->evict || !filter_matches(filter, view))
			continue;

		struct connection_copy *connection = &copy->connections[copy->connection_count++];

		connection->protocol = view->protocol;
		connection->peer = view->peer_text;
		text_copy(connection->host, sizeof(connection->host), view_label(view));
		if (!filter->any)
			view_evict(view);
	}
	copy->volume_count = export->mapping_count;
	copy->kind = export->catalog->kind;
	copy->volumes = NEW_ARRAY(struct volume_copy, copy->volume_count);
	for (size_t i = 0; i < copy->volume_count; i++) {
		text_copy(copy->volumes[i].name, VOLUME_NAME_BYTES,
			  export->mappings[i]->volume->name);
		copy->volumes[i].visibility = visibility_hold(export->mappings[i]->visibility);
	}
}

static json_t *volumes_seen_by(const struct export_copy *copy, const char *host)
{
	json_t *volumes = json_array();
	bool read_only;

	for (size_t i = 0; i < copy->volume_count; i++)
		if (visibility_number(copy->volumes[i].visibility, copy->kind, host, 0,
				      &read_only) >= 0)
			json_array_append_new(volumes, json_string(copy->volumes[i].name));
	return volumes;
}

static json_t *group_into_sessions(const struct export_copy *copy, const char *export_name)
{
	json_t *sessions = json_object();

	for (size_t i = 0; i < copy->connection_count; i++) {
		const struct connection_copy *connection = &copy->connections[i];
		char key[2 * EXPORT_NAME_BYTES];

		snprintf(key, sizeof(key), "%d %s %s", connection->protocol, connection->peer.text,
			 connection->host);

		json_t *session = json_object_get(sessions, key);

		if (!session) {
			session = must(json_pack(
				"{s:s, s:o, s:s, s:o, s:o, s:i}", "protocol",
				protocol_names[connection->protocol], "host",
				report_text(connection->host), "address", connection->peer.text,
				"export", report_text(export_name), "volumes",
				volumes_seen_by(copy, connection->host), "connections", 0));
			json_object_set_new_nocheck(sessions, key, session);
		}

		json_t *count = json_object_get(session, "connections");

		json_integer_set(count, json_integer_value(count) + 1);
	}
	return sessions;
}

/* The caller holds the catalog's lock. */
static bool is_wanted(const struct session_walk *walk, const struct export *export)
{
	bool has_volume = !walk->volume, is_within = !walk->within || export->mapping_count;

	for (size_t i = 0; (walk->volume || walk->within) && i < export->mapping_count; i++) {
		const char *name = export->mappings[i]->volume->name;

		has_volume |= walk->volume && strcmp(name, json_string_value(walk->volume)) == 0;
		is_within &= !walk->within || json_object_get(walk->within, name);
	}
	return has_volume && is_within;
}

/*
 * Returns the export at which this turn with the lock ends, or NULL at the end of the catalog. An
 * export that has been removed is on no list, so the walk then starts again and skips `visited`.
 */
static struct export *advance(const struct session_walk *walk, struct catalog *catalog,
			      bool *has_sessions)
{
	struct list *link = walk->position && list_linked(&walk->position->link)
				    ? walk->position->link.next
				    : catalog->exports.next;

	for (unsigned passed = 1; link != &catalog->exports; link = link->next, passed++) {
		struct export *export = container_of(link, struct export, link);

		*has_sessions = !list_empty(&export->views) &&
				!json_object_get(walk->visited, export->name) &&
				is_wanted(walk, export);
		if (*has_sessions || passed == EXPORTS_PER_LOCK)
			return export;
	}
	return NULL;
}

static void visit_next_export(struct session_walk *walk, struct catalog *catalog)
{
	struct host_filter filter = filter_for(walk->drop);
	struct export_copy copy = { 0 };
	bool has_sessions = false;

	if (!walk->visited)
		walk->visited = json_object();
	pthread_mutex_lock(&catalog->lock);

	struct export *export = advance(walk, catalog, &has_sessions);

	if (export)
		export->references++;
	if (export && has_sessions)
		copy_export(&copy, export, &filter);
	pthread_mutex_unlock(&catalog->lock);
	export_drop(walk->position);
	walk->position = export;
	if (!export) {
		walk->service++;
		json_object_clear(walk->visited);
	} else if (has_sessions) {
		json_object_set_new_nocheck(walk->visited, export->name, json_true());
		json_decref(walk->sessions);
		walk->sessions = group_into_sessions(&copy, export->name);
	}
	for (size_t i = 0; i < copy.volume_count; i++)
		visibility_drop(copy.volumes[i].visibility);
	free(copy.connections);
	free(copy.volumes);
}

json_t *session_walk_next(struct session_walk *walk, struct server *server)
{
	while (!json_object_size(walk->sessions) && walk->service < SERVICE_COUNT)
		visit_next_export(walk, server->catalogs[walk->service]);

	void *first = json_object_iter(walk->sessions);

	if (!first)
		return NULL;

	json_t *session = json_incref(json_object_iter_value(first));

	json_object_del(walk->sessions, json_object_iter_key(first));
	return session;
}

void session_walk_end(struct session_walk *walk)
{
	export_drop(walk->position);
	json_decref(walk->volume);
	json_decref(walk->within);
	json_decref(walk->visited);
	json_decref(walk->sessions);
	*walk = (struct session_walk){ 0 };
}
