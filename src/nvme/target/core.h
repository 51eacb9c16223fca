/* The target's objects, and what its command handlers share. Transports use transport.h. */
#pragma once

#include "nvme/target/transport.h"

#define NVME_VERSION 0x00010400
#define NVME_EVENT_REQUESTS 4
#define NVME_DISCOVERY_EVENT_BIT (UINT32_C(1) << 31)

/* Fixed once listening begins, but for what `target->roster.lock` guards. */
struct nvme_subsystem {
	struct list link;
	char nqn[NVME_NQN_MAX + 1];
	char serial[IDENTITY_SERIAL_BYTES + 1];
	struct volume **volumes;
	uint32_t volume_count;
	bool is_discovery;

	struct list controllers;	/* Locked. */
	uint16_t last_controller_id;	/* Locked. */
	uint64_t totals[NVME_COUNTERS]; /* Locked: of the queues that have gone. */
};

struct nvme_target {
	struct crew *crew;
	struct fabric *fabric;
	const struct access_list *access;
	struct list subsystems; /* Without discovery. */
	struct nvme_subsystem discovery;

	/* Its lock is taken to connect, to leave and for admin commands; never for I/O that
	 * succeeds. */
	struct roster roster;
	struct list portals;
	uint64_t generation; /* Of the discovery log. */
};

enum nvme_event {
	NVME_EVENT_DISCOVERY,
	NVME_EVENT_RELIABILITY,
	NVME_EVENT_COUNT,
};

/* Belongs to its admin queue's loop, but for the locked part. Its last queue frees it. */
struct nvme_controller {
	struct nvme_subsystem *subsystem;
	uint16_t id;
	uint8_t hostid[16];
	char hostnqn[NVME_NQN_FIELD];
	atomic_bool write_through; /* The host has turned the write cache off. */

	uint32_t cc, csts;
	struct nvme_request *transition; /* The Property Set that waits for I/O queues to go. */
	uint32_t keep_alive_ms;
	struct timer keep_alive;
	uint32_t features[NVME_FEATURE_EVENTS + 1]; /* Those that are only stored. */
	unsigned events_reported;		    /* Held back until their log is read. */

	/* Under `target->roster.lock`. */
	struct list link;
	struct nvme_queue *admin; /* NULL once it has closed. */
	struct list io_queues;
	unsigned io_queue_limit;
	bool takes_io_queues;
	unsigned events_pending;
	union nvme_error_entry last_error;
	struct task poke; /* Posted to the admin queue's loop when any of this has changed. */
};

struct nvme_handler {
	/* Sets `length`, or returns a status to fail with. NULL for a command with no data. */
	uint16_t (*prepare)(struct nvme_request *request);
	/* Has the host's data, or room for ours. Ends with nvme_request_complete(), now or later.
	 */
	void (*execute)(struct nvme_request *request);
};

static inline uint16_t nvme_final(enum nvme_status status)
{
	return status | NVME_DO_NOT_RETRY;
}

/* target.c */
struct nvme_subsystem *nvme_target_find(struct nvme_target *target, const char *nqn);
struct volume *nvme_subsystem_volume(const struct nvme_subsystem *subsystem, uint32_t nsid);
/* With the lock held: whether the portal hears what is sent to `local`, ports aside. */
bool nvme_portal_serves(const struct nvme_portal *portal, const struct address *local);

/* request.c */
void nvme_request_complete(struct nvme_request *request, uint16_t status);

/* controller.c */
uint16_t nvme_controller_create(struct nvme_queue *queue, struct nvme_subsystem *subsystem,
				const struct nvme_connect_data *host, uint32_t keep_alive_ms);
void nvme_controller_closing(struct nvme_controller *controller); /* Its admin queue is. */
void nvme_controller_leave(struct nvme_queue *queue);
void nvme_controller_configure(struct nvme_request *request, uint32_t cc);
void nvme_controller_keep_alive(struct nvme_controller *controller);
void nvme_controller_note_error(const struct nvme_request *request);

/* events.c */
void nvme_event_request(struct nvme_request *request);
void nvme_event_raise(struct nvme_subsystem *subsystem, enum nvme_event event); /* Locked. */
void nvme_events_deliver(struct nvme_controller *controller);
void nvme_events_log_read(struct nvme_controller *controller, uint8_t page);

/* Each gives NULL for a command that does not exist. */
const struct nvme_handler *nvme_fabrics_handler(uint8_t type, bool admin);
const struct nvme_handler *nvme_admin_handler(uint8_t opcode, bool discovery);
const struct nvme_handler *nvme_io_handler(uint8_t opcode);

extern const struct nvme_handler nvme_identify_handler, nvme_log_handler;
extern const struct nvme_handler nvme_get_features_handler, nvme_set_features_handler;

/* features.c */
void nvme_features_reset(struct nvme_controller *controller);

/* io.c: flushes every namespace, and then calls `then` with the first failure. */
void nvme_flush_all(struct nvme_request *request,
		    void (*then)(struct nvme_request *request, uint16_t status));

/* log.c: copies what the host asked for of the log's bytes from `at` to `at + length`. */
void nvme_log_put(struct nvme_request *request, uint64_t at, const void *bytes, size_t length);

/* discovery.c: writes the log, and returns its whole size. */
uint64_t nvme_discovery_log(struct nvme_request *request);
