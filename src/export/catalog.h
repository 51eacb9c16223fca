/*
 * What a target offers: exports by name, each with numbered volumes and its own say on who may
 * connect. An export is an NVMe subsystem, an iSCSI target or an RNBD device. All of it can change
 * while hosts are connected, and any thread may call.
 */
#pragma once

#include "auth/access.h"
#include "volume/availability.h"

#define EXPORT_NAME_BYTES 224

/* What an export says of itself. The texts are NVMe's. */
struct export_identity {
	char serial[IDENTITY_SERIAL_BYTES + 1];
	char model[41];	       /* Empty for ferry's own. */
	uint8_t server_number; /* The server's number among its volumes' gateways, or 0. */
};

struct mapping {
	struct volume *volume;
	unsigned number;
	atomic_uint settings; /* The protocol's. */
	unsigned references;
};

/* Under its catalog's lock, but for the first group. */
struct export
{
	struct catalog *catalog;
	char name[EXPORT_NAME_BYTES];
	struct export_identity identity;

	struct list link;
	const struct access_list *access; /* NULL: the catalog's. */
	struct mapping **mappings;	  /* By rising number. */
	size_t mapping_count;
	struct list views;
	unsigned references;
	unsigned writers; /* The protocol's. */
};

/* Embedded by a target. Its lock comes after the target's own, and before a volume's. */
struct catalog {
	pthread_mutex_t lock;
	enum access_name kind;
	const struct access_list *access;
	struct list exports;
	atomic_uint listener_count;

	void (*changed)(
		struct catalog *catalog); /* Without the lock: who is offered what. May be NULL. */
};

void catalog_init(struct catalog *catalog, enum access_name kind, const struct access_list *access);

/* Here and below, a list stays until it has been replaced. Hosts that it does not admit are
 * evicted. */
void catalog_set_access(struct catalog *catalog, const struct access_list *access);

/* The caller has a reference until export_remove(), and keeps the names distinct. */
struct export *catalog_add(struct catalog *catalog, const char *name,
			   const struct export_identity *identity,
			   const struct access_list *access);
void export_set_access(struct export *export, const struct access_list *access);
void export_map_volume(struct export *export, unsigned number, struct volume *volume);

/* Neither lets another request reach the volumes. Their `holds` drop as the connections let go. */
void export_unmap_volume(struct export *export, unsigned number);
void export_remove(struct export *export);

/*
 * Gives a reference to the export, and what the host has to prove. A NULL name asks about
 * discovery. -EACCES; or -ENOENT, but only for a host that is admitted to something.
 */
int catalog_admit(struct catalog *catalog, const char *name, const struct address *peer,
		  const char *host, struct export **export, struct credentials *credentials);

/* With the lock held. A NULL host stands for any at that address. */
bool export_admits(const struct export *export, const struct address *peer, const char *host);

/* Likewise. A NULL export stands for discovery. */
void export_credentials(const struct catalog *catalog, const struct export *export,
			const struct address *peer, const char *host, struct credentials *out);

/* How hosts know a listener. Each gateway has numbers of its own. A NULL export stands for
 * discovery. */
static inline uint16_t export_port(const struct export *export, unsigned listener)
{
	return (uint16_t)(1 + listener +
			  (export && export->identity.server_number
				   ? export->identity.server_number - 1U
				   : 0) *
				  LISTENERS_MAX);
}

/* With the lock held: where the other gateways offer it. The caller frees it. */
struct remote_portal *export_remote_portals(const struct export *export, size_t *count);

/* False if it is not of that protocol, or is out of that peer's reach. */
bool portal_address(const struct remote_portal *portal, enum protocol protocol,
		    const struct address *peer, struct address *address);

void export_hold(struct export *export);
void export_drop(struct export *export); /* It may be NULL. */

/* For view.c, with the lock held. */
void mapping_drop(struct mapping *mapping);
