/*
 * Carries what all controllers share: the next controller ID, and the discovery log's generation.
 * The new server may have another configuration, so hashes of what goes into that log travel too.
 * A hash that a later version computes differently costs hosts only another reading of the log.
 */
#include "nvme/target/handover.h"

struct listing {
	uint64_t content; /* It does not depend on the order of the records. */
	uint64_t order;
};

static void add(struct listing *listing, uint64_t hash)
{
	listing->content = (listing->content + hash) & INT64_MAX;
	listing->order = hash_bytes(listing->order, &hash, sizeof(hash)) & INT64_MAX;
}

static uint64_t hash_access(const struct access_list *list)
{
	bool flags[] = { list && list->closed,
			 list && list->credentials && list->credentials->tls.length };
	uint64_t hash = hash_bytes(HASH_START, flags, sizeof(flags));

	for (size_t i = 0; list && i < list->count; i++) {
		bool has_secrets;

		hash = hash_text(hash, access_entry_text(list, i, &has_secrets));
		hash = hash_bytes(hash, &has_secrets, sizeof(has_secrets));
	}
	return hash;
}

/* The caller holds the target's lock. */
static struct listing list_target(struct target *target)
{
	const struct advertised *advertised = &target->config.advertised;
	uint64_t hash = hash_bytes(HASH_START, advertised->ports, sizeof(advertised->ports));
	struct listing listing = { 0 };

	if (advertised_has_address(advertised))
		hash = hash_text(hash, address_host_text(&advertised->address).text);
	add(&listing, hash);
	list_for_each (portal, &target->portals, struct portal, link)
		if (portal->open && !portal->config.discovery_only)
			add(&listing, hash_text(HASH_START + portal->id,
						address_text(&portal->config.where.address).text));
	pthread_mutex_lock(&target->catalog.lock);
	add(&listing, hash_access(target->catalog.access));
	list_for_each (export, &target->catalog.exports, struct export, link)
		add(&listing, hash_text(hash_access(export->access), export->name));
	pthread_mutex_unlock(&target->catalog.lock);
	return listing;
}

json_t *nvme_discovery_save(struct target *base, struct handover *handover)
{
	const struct nvme_target *target = container_of(base, struct nvme_target, base);
	json_t *saved = must(json_object());

	pthread_mutex_lock(&base->lock);

	struct listing listing = list_target(base);

	handover_set_number(saved, "cntlid_counter", target->last_controller_id);
	handover_set_number(saved, "genctr", target->generation + portal_changes());
	pthread_mutex_unlock(&base->lock);
	handover_set_number(saved, "content_hash", listing.content);
	handover_set_number(saved, "order_hash", listing.order);
	return saved;
}

int nvme_discovery_load(struct target *base, const json_t *saved, struct handover *handover,
			struct error *err)
{
	struct nvme_target *target = container_of(base, struct nvme_target, base);
	struct nvme_reader reader = { saved, handover, !json_is_object(saved) };

	pthread_mutex_lock(&base->lock);

	struct listing listing = list_target(base);

	target->last_controller_id =
		(uint16_t)nvme_load_number(&reader, "cntlid_counter", UINT16_MAX);
	target->generation = nvme_load_number(&reader, "genctr", INT64_MAX) - portal_changes();
	/* A host that is halfway through the log has to start over if the records have moved. */
	if (listing.order != nvme_load_number(&reader, "order_hash", INT64_MAX))
		target->generation++;
	target->upgrade_changed_discovery =
		listing.content != nvme_load_number(&reader, "content_hash", INT64_MAX);
	pthread_mutex_unlock(&base->lock);
	return reader.invalid ? handover_refuse("the NVMe target", err) : 0;
}
