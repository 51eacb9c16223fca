/* The target's objects, and what its command handlers share. Transports use transport.h. */
#pragma once

#include "nvme/target/transport.h"

#define NVME_VERSION 0x00010400
#define NVME_EVENT_REQUESTS 4
#define NVME_ABORTS_MAX 4
#define NVME_KEEP_ALIVE_UNIT_MS 100
#define NVME_DISCOVERY_EVENT_BIT (UINT32_C(1) << 31)

#define NVME_NAMESPACE_EVENT_BIT (UINT32_C(1) << 8)
#define NVME_ANA_EVENT_BIT (UINT32_C(1) << 11)
#define NVME_FUSED_BLOCKS_MAX 16
#define NVME_COPY_RANGES_MAX 128
#define NVME_COPY_BLOCKS_MAX 65535
#define NVME_NOTIFICATIONS_MAX 16

/* A link's `flags` hold the Reservation Notification Mask, and above it Error Recovery's limit. */
#define NVME_NOTIFICATION_BITS 0x0eU
#define NVME_TIME_LIMIT_SHIFT 16

/* In kelvins. There is no sensor, but the fields are mandatory, and tools show 0 as -273 °C. */
#define NVME_TEMPERATURE 293
#define NVME_TEMPERATURE_WARNING 343
#define NVME_TEMPERATURE_CRITICAL 358

struct nvme_target {
	struct target base;

	/* Protected by the target's lock. */
	struct hash_table by_id, by_host, by_subsystem, by_session; /* Its controllers. */
	uint16_t last_controller_id;

	uint64_t generation;		/* Of the discovery log. */
	bool upgrade_changed_discovery; /* The log differs from that of the server before. */
};

enum nvme_event {
	NVME_EVENT_DISCOVERY,
	NVME_EVENT_RELIABILITY,
	NVME_EVENT_TEMPERATURE,
	NVME_EVENT_NAMESPACES,
	NVME_EVENT_ANA,
	NVME_EVENT_RESERVATION,
	NVME_EVENT_COUNT,
};

/* What a controller reports as its Volatile Write Cache. */
enum nvme_cache {
	NVME_CACHE_UNDECIDED,
	NVME_CACHE_PRESENT,
	NVME_CACHE_ABSENT,
};

/* Belongs to its admin queue's loop, except where it says otherwise. Its last queue frees it. */
struct nvme_controller {
	struct export *subsystem; /* NULL for discovery. */
	uint16_t id;
	uint8_t hostid[16], session_id[16];
	char hostnqn[NVME_NQN_FIELD];
	enum nvme_cache cache; /* Set once, under the target's lock, before Connect completes. */
	atomic_bool write_through; /* It reports no write cache, or the host has turned that off. */

	uint32_t cc, csts;
	struct nvme_request *transition; /* The Property Set that waits for I/O queues to go. */
	uint32_t keep_alive_ms;
	struct timer keep_alive, probe;
	uint64_t keep_alive_left_ms;	/* While its admin queue is paused; 0 for no time-out. */
	unsigned aborts;		/* The Abort commands that have not completed. */
	uint16_t temperature_limits[2]; /* The upper threshold, and the lower. */
	uint32_t features[NVME_FEATURE_EVENTS + 1]; /* The values that are stored and read back. */
	unsigned events_reported;		    /* Held back until their log is read. */
	uint8_t changed_namespaces[NVME_NAMESPACES_MAX / 8];
	uint64_t ana_changes, notification_count;
	struct nvme_notification {
		uint32_t nsid;
		uint8_t type;
		uint64_t number;
	} notifications[NVME_NOTIFICATIONS_MAX];
	unsigned notifications_unread;
	struct nvme_discovery_log *discovery_log; /* NULL until the host reads it. */
	struct portal_watch other_servers;	  /* Only for discovery. */

	/* Protected by the target's lock. */
	struct hash_link by_id, by_host, by_subsystem, by_session;
	struct nvme_queue *admin; /* NULL once it has closed. */
	struct list io_queues;
	unsigned io_queue_limit;
	bool takes_io_queues, reported_flush_failure;
	atomic_uint events_pending; /* It needs no lock. */
	union nvme_error_entry last_error;
	uint64_t media_errors;
	struct task wakeup; /* Posted to the admin queue's loop when any of this has changed. */
};

struct nvme_handler {
	/* Sets `length`, or returns a status to fail with. NULL for a command with no data. */
	uint16_t (*prepare)(struct nvme_request *request);
	/* Has the host's data, or room for ours. It ends in nvme_request_complete(). */
	void (*execute)(struct nvme_request *request);
	/* Makes a request that is executing end soon. NULL if it cannot be aborted by then. */
	void (*cancel)(struct nvme_request *request);
};

static inline uint16_t nvme_final(enum nvme_status status)
{
	return status | NVME_DO_NOT_RETRY;
}

static inline struct nvme_target *nvme_target_of(const struct nvme_queue *queue)
{
	return container_of(queue->base.target, struct nvme_target, base);
}

/* What the host asked for, rounded up to the unit that Identify gives. */
static inline uint64_t nvme_keep_alive_ms(const struct nvme_controller *controller)
{
	return round_up(controller->keep_alive_ms, NVME_KEEP_ALIVE_UNIT_MS);
}

static inline bool nvme_request_is_fused(const struct nvme_request *request)
{
	return request->queue->id && (request->command.flags & NVME_FLAGS_FUSED);
}

/* request.c */
/* Finds the handler and checks the command. Returns a status. */
uint16_t nvme_request_prepare(struct nvme_request *request);
/* Gets a buffer for a command that has been checked, and goes on with it. */
void nvme_request_claim(struct nvme_request *request);
void nvme_request_complete(struct nvme_request *request, uint16_t status);

/* Looks up the namespace, and sets `at`, `volume` and `io.issuer`. Returns a status. */
uint16_t nvme_request_find_volume(struct nvme_request *request);
/* Moves `at` and `volume` on to the first namespace above `step`. False if there is none. */
bool nvme_request_next_volume(struct nvme_request *request);
struct nvme_work *nvme_request_work(struct nvme_request *request, size_t data_bytes);

/* controller.c */
/* It has the ID in `host`, or a free one for NVME_ANY_CONTROLLER. Returns a status. */
uint16_t nvme_controller_create(struct nvme_queue *queue, struct export *subsystem,
				const struct nvme_connect_data *host, uint32_t keep_alive_ms);
/* With the target's lock held. False if it has an I/O queue of that ID already. */
bool nvme_controller_join(struct nvme_controller *controller, struct nvme_queue *queue,
			  uint16_t id);
/* The controller's admin queue is closing. */
void nvme_controller_closing(struct nvme_controller *controller);
void nvme_controller_leave(struct nvme_queue *queue);
void nvme_controller_configure(struct nvme_request *request, uint32_t cc);
void nvme_controller_keep_alive(struct nvme_controller *controller);
void nvme_controller_log_error(const struct nvme_request *request);

/* registry.c, with the target's lock held. A NULL subsystem stands for discovery. */
/* Gives the controller an ID, unless it has one. False if none is free, or its own is taken. */
bool nvme_registry_add(struct nvme_target *target, struct nvme_controller *controller);
void nvme_registry_remove(struct nvme_target *target, struct nvme_controller *controller);
struct nvme_controller *nvme_registry_find(struct nvme_target *target,
					   const struct export *subsystem, uint16_t id);
/* The ID of one of that host's controllers, or NVME_ANY_CONTROLLER. */
uint16_t nvme_registry_id_of_host(struct nvme_target *target, const struct export *subsystem,
				  const uint8_t hostid[16]);
/* What the host's other controllers of the subsystem report; undecided if it has none. */
enum nvme_cache nvme_registry_cache_of_host(struct nvme_target *target,
					    const struct export *subsystem,
					    const uint8_t hostid[16]);
/* Makes the controller its session's, and returns the one that was, or NULL. */
struct nvme_controller *nvme_registry_take_session(struct nvme_target *target,
						   struct nvme_controller *controller);
void nvme_registry_raise(struct nvme_target *target, const struct export *subsystem,
			 enum nvme_event event);

/* events.c */
/* Dword 0 of the completion that reports the event. */
uint32_t nvme_event_result(enum nvme_event event);
void nvme_event_request(struct nvme_request *request);
/* From any thread, with the target's lock held. */
void nvme_event_raise(struct nvme_controller *controller, enum nvme_event event);
void nvme_events_collect(struct view *view);
void nvme_events_namespace_changed(struct view *view, unsigned nsid);
void nvme_events_deliver(struct nvme_controller *controller);
void nvme_events_log_read(struct nvme_controller *controller, uint8_t page);

/* Each gives NULL for a command that does not exist. */
const struct nvme_handler *nvme_fabrics_handler(uint8_t type, bool admin);
const struct nvme_handler *nvme_admin_handler(uint8_t opcode, bool discovery);
const struct nvme_handler *nvme_io_handler(uint8_t opcode);

extern const struct nvme_handler nvme_identify_handler, nvme_log_handler;
extern const struct nvme_handler nvme_lba_status_handler;
extern const struct nvme_handler nvme_get_features_handler, nvme_set_features_handler;

/* abort.c */
extern const struct nvme_handler nvme_abort_handler;
void nvme_abort_victim_ended(struct nvme_request *victim);
/* An Abort that waits for this request stops doing so, unless the request is executing. */
void nvme_abort_hurry(struct nvme_request *victim);

/* authentication.c */
extern const struct nvme_handler nvme_authentication_send_handler,
	nvme_authentication_receive_handler;
/* Gives the queue a new `exchange`. */
void nvme_authentication_begin(struct nvme_queue *queue);
bool nvme_find_psk(struct nvme_queue *queue, const char *identity, struct tls_psk *psk);
bool nvme_queue_secured_for(const struct nvme_queue *queue, const char *host_nqn,
			    const char *subsystem_nqn);

/* compare.c */
extern const struct nvme_handler nvme_compare_handler, nvme_copy_handler;

/* Called for each fused command: as it arrives, and when it has its data or has failed. */
void nvme_fused_arrived(struct nvme_request *request);
void nvme_fused_ready(struct nvme_request *request, uint16_t status);
/* For one that is held or executing. The other of its pair fails too. */
void nvme_fused_cancel(struct nvme_request *request);

/* reservations.c */
extern const struct nvme_handler nvme_reserve_handler, nvme_report_handler;
/* Completes a Set Features, for its namespace or for all. */
void nvme_set_persistence(struct nvme_request *request);

/* io.c */
/* Checks the range, and sets `io.request` except for its data. */
uint16_t nvme_prepare_range(struct nvme_request *request);
bool nvme_wants_fua(const struct nvme_request *request);
uint16_t nvme_status_of(struct nvme_request *request, const struct block_io *io, int code);

/* features.c */
void nvme_features_reset(struct nvme_controller *controller);
bool nvme_temperature_warning(const struct nvme_controller *controller);

/* io.c: flushes every namespace, and then calls `then` with the first failure. */
void nvme_flush_all(struct nvme_request *request,
		    void (*then)(struct nvme_request *request, uint16_t status));

/* log.c: copies what the host asked for of the log's bytes from `at` to `at + length`. */
void nvme_log_put(struct nvme_request *request, uint64_t at, const void *bytes, size_t length);

/* log.c: completes Get Log Page, for a log whose whole size is `size`. */
void nvme_log_complete(struct nvme_request *request, uint64_t size);

/* discovery.c and health.c: these logs are built in steps, and end with nvme_log_complete(). */
void nvme_discovery_log_read(struct nvme_request *request);
void nvme_discovery_log_free(struct nvme_discovery_log *log); /* Does nothing if it is NULL. */
void nvme_health_log_read(struct nvme_request *request);
