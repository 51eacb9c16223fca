/*
 * What a server says of itself. Any thread may ask, and the caller owns the JSON that is returned.
 * No report touches storage.
 */
#pragma once

#include "server/server.h"

/* Returns a JSON string with \xNN in place of what JSON or a terminal could not take. */
json_t *report_text(const char *text);

/* A copy of a volume's state, which stays valid after server->lock has been released. */
struct volume_status {
	char name[VOLUME_NAME_BYTES];
	bool serving; /* If false, the volume is waiting and the fields below are zero. */
	bool flush_failed, reserved;
	enum backing_state backing;
	uint64_t size_bytes;
	unsigned snapshot_counts[SNAPSHOT_STATE_COUNT];
	json_t *availability; /* The role and cluster health of a shared volume; otherwise NULL. */
	struct host_usage *usages;
	size_t usage_count;
};

/* The caller holds server->lock, and later passes the copy to volume_status_free(). */
void volume_status_copy(struct volume_status *status, const struct served_volume *served,
			bool with_usage);
void volume_status_free(struct volume_status *status);

/* Returns a volume's state and the counters of each of its hosts. */
json_t *report_usage(const struct volume_status *status);

/*
 * Returns a volume's settings, its URLs and the commands that connect to it. The caller holds
 * server->lock. `local` has the machine's addresses.
 */
json_t *report_volume(const struct server *server, const struct served_volume *served,
		      const struct address *local, size_t local_count);

/* Returns its process, the ports, the listeners, and what is wrong with the configuration file. */
json_t *report_server(struct server *server);

/* Arrays of texts, with a word on secrets, numbers and write protection behind each host. */
json_t *report_access(const struct access_list *list);
json_t *report_visibility(const struct visibility *visibility);

/* Returns one text of an array's, or "nobody" if it is empty. */
json_t *report_joined(const json_t *texts, const char *between);

/* Appends those of `more` that `array` lacks. */
void report_add_distinct(json_t *array, const json_t *more);

/* `state` comes from volume_reservations(), so NULL stands for a SCSI RESERVE(6). */
json_t *report_reservations(const struct reservations *state);

/* endpoints.c: adds to an entry's "urls", "commands" and, if it has them, "portals". `local` has
 * the machine's addresses. */
void endpoints_add(json_t *entry, const struct server *server, const struct served_volume *served,
		   const struct address *local, size_t local_count);

/* Tells the other servers of a shared volume how hosts reach it here. Only a change calls it. */
void endpoints_announce(struct server *server, const struct served_volume *served);
