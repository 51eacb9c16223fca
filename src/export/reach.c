#include "export/reach.h"

static bool is_named(const struct mapping *mapping, const uint8_t *naa)
{
	return memcmp(mapping->volume->identity.naa, naa, REACH_NAA_BYTES) == 0;
}

static struct view_link *find_in(const struct view *view, const uint8_t *naa)
{
	for (size_t i = 0; i < view->link_count; i++)
		if (is_named(view->links[i]->mapping, naa))
			return view->links[i];
	return NULL;
}

struct view_link *reach_find(const struct reach *reach, size_t index)
{
	const struct reach_disk *disk = index < reach->count ? &reach->disks[index] : NULL;

	return disk && disk->naa ? find_in(disk->export ? &disk->view : reach->home, disk->naa)
				 : NULL;
}

/* The secret counts too, since two targets can give one user name different ones. */
static bool has_proof_for(const struct reach *reach, const struct export *export)
{
	struct credentials needed;
	const struct chap_account *account = &needed.chap.initiator;

	export_credentials(export->catalog, export, reach->walk.peer, reach->walk.host, &needed);
	return !*account->user || (strcmp(account->user, reach->proven->user) == 0 &&
				   strcmp(account->secret, reach->proven->secret) == 0);
}

static void visit(struct catalog_walk *walk, struct export *export)
{
	struct reach *reach = container_of(walk, struct reach, walk);

	for (struct reach_disk *disk = reach->disks; disk < reach->disks + reach->count; disk++) {
		for (size_t i = 0; disk->sought && i < export->mapping_count; i++) {
			if (!is_named(export->mappings[i], disk->naa) ||
			    !has_proof_for(reach, export))
				continue;
			export_hold(export);
			disk->export = export;
			disk->view.only = export->mappings[i]->volume;
			disk->sought = false;
		}
	}
}

/* The view has been revoked, so the command fails at its next request there, and closes it. */
static void evicted(struct view *view)
{
}

static void open_views(struct catalog_walk *walk)
{
	struct reach *reach = container_of(walk, struct reach, walk);
	struct view *home = reach->home;

	for (struct reach_disk *disk = reach->disks; disk < reach->disks + reach->count; disk++) {
		if (!disk->export)
			continue;
		disk->view = (struct view){ .loop = home->loop,
					    .protocol = home->protocol,
					    .listener = home->listener,
					    .host = home->host,
					    .host_name = home->host_name,
					    .peer = home->peer,
					    .evicted = evicted,
					    .parent = home,
					    .only = disk->view.only };
		disk->view.host.port = export_port(disk->export, home->listener);
		view_open(&disk->view, disk->export);
	}
	reach->done(reach);
}

void reach_open(struct reach *reach, struct view *home, const struct chap_account *proven,
		void (*done)(struct reach *reach))
{
	bool seeks = false;

	reach->home = home;
	reach->proven = proven;
	reach->done = done;
	reach->walk = (struct catalog_walk){ home->loop, &home->peer, home->host_name, visit,
					     .done = open_views };
	for (size_t i = 0; i < reach->count; i++) {
		reach->disks[i].sought = reach->disks[i].naa && !reach_find(reach, i);
		seeks |= reach->disks[i].sought;
	}
	if (seeks)
		catalog_walk_start(&reach->walk, home->export->catalog);
	else
		done(reach);
}

void reach_close(struct reach *reach)
{
	for (size_t i = 0; i < reach->count; i++) {
		view_close(&reach->disks[i].view);
		export_drop(reach->disks[i].export);
	}
}
