#include "export/catalog.h"

#include "base/text.h"
#include "export/view.h"

void catalog_init(struct catalog *catalog, enum access_name kind, const struct access_list *access)
{
	*catalog = (struct catalog){ PTHREAD_MUTEX_INITIALIZER, kind, access, .listener_count = 1 };
	list_init(&catalog->exports);
}

static void unlock_changed(struct catalog *catalog)
{
	pthread_mutex_unlock(&catalog->lock);
	if (catalog->changed)
		catalog->changed(catalog);
}

static const struct access_list *access_of(const struct export *export)
{
	return export->access ? export->access : export->catalog->access;
}

bool export_admits(const struct export *export, const struct address *peer, const char *host)
{
	return access_admits(access_of(export), peer, export->catalog->kind, host);
}

void export_credentials(const struct catalog *catalog, const struct export *export,
			const struct address *peer, const char *host, struct credentials *out)
{
	*out = (struct credentials){ 0 };
	access_credentials(catalog->access, peer, catalog->kind, host, out);
	if (export && export->access)
		access_credentials(export->access, peer, catalog->kind, host, out);
}

static void evict_denied_hosts(struct export *export)
{
	list_for_each (view, &export->views, struct view, link)
		if (!export_admits(export, &view->peer, view->host_name))
			view_evict(view);
}

void catalog_set_access(struct catalog *catalog, const struct access_list *access)
{
	pthread_mutex_lock(&catalog->lock);
	catalog->access = access;
	list_for_each (export, &catalog->exports, struct export, link)
		evict_denied_hosts(export);
	unlock_changed(catalog);
}

void export_set_access(struct export *export, const struct access_list *access)
{
	pthread_mutex_lock(&export->catalog->lock);
	export->access = access;
	evict_denied_hosts(export);
	unlock_changed(export->catalog);
}

struct export *catalog_add(struct catalog *catalog, const char *name,
			   const struct export_identity *identity, const struct access_list *access)
{
	struct export *export = NEW(struct export);

	*export = (struct export){ catalog, .access = access, .references = 1 };
	text_copy(export->name, sizeof(export->name), name);
	export->identity = *identity;
	list_init(&export->views);
	pthread_mutex_lock(&catalog->lock);
	list_append(&catalog->exports, &export->link);
	unlock_changed(catalog);
	return export;
}

void export_map_volume(struct export *export, unsigned number, struct volume *volume)
{
	struct mapping *mapping = NEW(struct mapping);

	*mapping = (struct mapping){ volume, number, .references = 1 };
	volume->holds++;
	pthread_mutex_lock(&export->catalog->lock);

	size_t at = export->mapping_count++;

	export->mappings = must(
		reallocarray(export->mappings, export->mapping_count, sizeof(struct mapping *)));
	for (; at && export->mappings[at - 1]->number > number; at--)
		export->mappings[at] = export->mappings[at - 1];
	export->mappings[at] = mapping;
	list_for_each (view, &export->views, struct view, link)
		view_outdate(view, NULL);
	pthread_mutex_unlock(&export->catalog->lock);
}

void mapping_drop(struct mapping *mapping)
{
	if (--mapping->references)
		return;
	mapping->volume->holds--;
	free(mapping);
}

void export_unmap_volume(struct export *export, unsigned number)
{
	size_t kept = 0;

	pthread_mutex_lock(&export->catalog->lock);
	for (size_t i = 0; i < export->mapping_count; i++) {
		struct mapping *mapping = export->mappings[i];

		if (mapping->number != number) {
			export->mappings[kept++] = mapping;
			continue;
		}
		list_for_each (view, &export->views, struct view, link)
			view_outdate(view, mapping);
		mapping_drop(mapping);
	}
	export->mapping_count = kept;
	pthread_mutex_unlock(&export->catalog->lock);
}

void export_remove(struct export *export)
{
	pthread_mutex_lock(&export->catalog->lock);
	list_remove(&export->link);
	export->access = NULL;
	list_for_each (view, &export->views, struct view, link)
		view_evict(view);
	while (export->mapping_count)
		mapping_drop(export->mappings[--export->mapping_count]);
	unlock_changed(export->catalog);
	export_drop(export);
}

static bool is_named(const struct export *export, const char *name)
{
	return (export->catalog->kind == ACCESS_NQN ? strcmp : strcasecmp)(export->name, name) == 0;
}

int catalog_admit(struct catalog *catalog, const char *name, const struct address *peer,
		  const char *host, struct export **out, struct credentials *credentials)
{
	struct export *found = NULL;

	pthread_mutex_lock(&catalog->lock);

	bool known = access_admits(catalog->access, peer, catalog->kind, host);

	list_for_each (export, &catalog->exports, struct export, link) {
		if (name && !found && is_named(export, name))
			found = export;
		known = known || (export->access && export_admits(export, peer, host));
	}

	int code = found    ? export_admits(found, peer, host) ? 0 : -EACCES
		   : !known ? -EACCES
		   : name   ? -ENOENT
			    : 0;

	if (!code && credentials)
		export_credentials(catalog, found, peer, host, credentials);
	if (!code && found) {
		found->references++;
		*out = found;
	}
	pthread_mutex_unlock(&catalog->lock);
	return code;
}

bool portal_address(const struct remote_portal *portal, enum protocol protocol,
		    const struct address *peer, struct address *address)
{
	if (portal->protocol != protocol || !address_parse(address, portal->host))
		return false;
	address_set_port(address, portal->port);
	return !address_is_loopback(address) || address_is_loopback(peer);
}

struct remote_portal *export_remote_portals(const struct export *export, size_t *count)
{
	struct remote_portal *portals = NULL;

	*count = 0;
	for (size_t i = 0; export->identity.server_number && i < export->mapping_count && !portals;
	     i++)
		portals = volume_remote_portals(export->mappings[i]->volume, count);
	return portals;
}

void export_hold(struct export *export)
{
	pthread_mutex_lock(&export->catalog->lock);
	export->references++;
	pthread_mutex_unlock(&export->catalog->lock);
}

void export_drop(struct export *export)
{
	if (!export)
		return;
	pthread_mutex_lock(&export->catalog->lock);

	bool last = !--export->references;

	pthread_mutex_unlock(&export->catalog->lock);
	if (!last)
		return;
	free(export->mappings);
	free(export);
}
