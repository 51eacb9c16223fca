/* A SCSI disk for any transport. A nexus and its tasks belong to one loop. */
#pragma once

#include "base/io_buffer.h"
#include "export/view.h"
#include "scsi/wire.h"
#include "volume/emulated.h"
#include "volume/nexus.h"

/* The most data of a command that needs it all at once. Any pool has such a buffer. */
#define SCSI_WHOLE_BYTES POOL_SLAB
#define SCSI_TRANSPORT_ID_BYTES (4 + HOST_NAME_BYTES)

struct scsi_copy;
struct scsi_task;

struct scsi_transport {
	uint8_t protocol;
	uint16_t version;
	/* Between an initiator port's name and its TransportID. */
	size_t (*format_id)(const char *name, uint8_t id[SCSI_TRANSPORT_ID_BYTES]);
	bool (*parse_id)(char name[HOST_NAME_BYTES], const uint8_t *id, size_t length);

	/* `fetch` and `send` each move the task's `piece`, and call scsi_task_moved(). */
	void (*fetch)(struct scsi_task *task);
	void (*send)(struct scsi_task *task);
	/* Sends the last piece, if it is not empty, and the outcome; then it ends `buffer`. */
	void (*done)(struct scsi_task *task);
};

/* An I_T nexus. The transport embeds it, and sets the fields down to `transfer_hint`. */
struct scsi_nexus {
	const struct scsi_transport *transport;
	struct view view; /* The transport opens it, after scsi_nexus_open(). */
	struct buffer_account *account;
	char port_name[HOST_NAME_BYTES]; /* The target's. */
	struct chap_account proven;	 /* What the host logged in with. */
	uint32_t transfer_hint; /* The most bytes of a command to advertise; 0 for the default. */

	struct list tasks;
	unsigned ordered_count;
	struct task wake;
	bool paused; /* For an upgrade; see handover.h. */
	struct task revive;
};

enum scsi_attribute {
	SCSI_SIMPLE,
	SCSI_ORDERED,
	SCSI_HEAD_OF_QUEUE,
};

/* The bytes of a command that atomic.c watches. `link` and `torn` are under the volume's lock. */
struct scsi_span {
	struct list link;
	uint64_t start, end; /* `end` is 0 unless it is being watched. */
	uint32_t chunk_max;
	bool torn;
};

/* One command. The transport embeds it, zeroed at first, and sets `cdb` to `expected_out`. */
struct scsi_task {
	uint8_t cdb[SCSI_CDB_BYTES];
	int lun;
	enum scsi_attribute attribute;
	uint32_t expected_in, expected_out;

	struct io_buffer buffer;
	struct {
		uint8_t *data;
		uint32_t offset, length;
	} piece;
	/* For `done`. */
	bool aborted; /* By scsi_task_abort(): the initiator expects nothing. */
	bool inbound; /* Whether the data went to the initiator. */
	uint32_t outcome;
	uint64_t length; /* What the command had to move, whatever was expected. */
	struct scsi_detail detail;

	/* The remaining fields are private to the disk. */
	struct list link;
	struct scsi_nexus *nexus;
	struct view_link *at;	/* NULL if there is no such LUN. */
	struct scsi_copy *copy; /* The disks of an EXTENDED COPY that is under way. */
	struct nexus_ref issuer;
	enum {
		SCSI_TASK_ARRIVING,  /* Waits for data that the initiator sends unasked. */
		SCSI_TASK_DORMANT,   /* Waits for earlier tasks. */
		SCSI_TASK_SUSPENDED, /* Waits to be dispatched again, after an upgrade. */
		SCSI_TASK_CLAIMING,  /* Waits for a buffer. */
		SCSI_TASK_MOVING,    /* Waits for the transport. */
		SCSI_TASK_WORKING,   /* Runs, or waits for `reservation`. */
		SCSI_TASK_SUBMITTED, /* Waits for `io`. */
		SCSI_TASK_EMULATED,  /* Waits for `emulated`. */
		SCSI_TASK_DONE,
	} state;
	struct io_buffer early; /* The unsolicited data, on the heap, while `buffer` is awaited. */
	uint32_t early_bytes;	/* Of the next chunk, so many have come already. */
	uint32_t limit, buffer_bytes;
	uint32_t chunk_offset, chunk_bytes;
	bool continues; /* It has been suspended, and so has passed its checks. */
	/* Set while it is suspended amid its work: cleans up, should it end without going on. */
	void (*abandon)(struct scsi_task *task);
	struct pi_params pi;
	void (*step)(struct scsi_task *task);
	int (*describe)(struct scsi_task *task, uint8_t *out);
	uint64_t offset; /* On the volume. */
	unsigned index;
	union {
		struct block_io io;
		struct emulated_io emulated;
		struct reservation_request reservation;
	};
	struct block_extent extent;
	struct scsi_span span;
};

/* The caller embeds it. */
struct scsi_reset {
	struct scsi_nexus *nexus;
	struct view_link *at;
	unsigned next, last; /* LUNs. */
	struct reservation_request reservation;
	void (*done)(struct scsi_reset *reset);
};

void scsi_nexus_open(struct scsi_nexus *nexus);

void scsi_nexus_close(struct scsi_nexus *nexus); /* No task is left. */
struct view_link *scsi_nexus_find(const struct scsi_nexus *nexus, int lun);

/*
 * Resets one LUN, or with NULL all of them. Once `done` runs, no task that another nexus had can
 * change them. The transport aborts this nexus's own.
 */
void scsi_nexus_reset(struct scsi_nexus *nexus, struct view_link *only, struct scsi_reset *reset,
		      void (*done)(struct scsi_reset *reset));

/* When a command arrives. If `early_room` is not 0, returns where that much of its data can go; or
 * NULL if there is no room, and the transport then fails the task with SCSI_BUSY. */
uint8_t *scsi_task_arrive(struct scsi_task *task, struct scsi_nexus *nexus, uint32_t early_room);

/* The transport's callbacks may run inside a call that starts, moves or aborts a task. An `outcome`
 * other than good fails the task. */
void scsi_task_start(struct scsi_task *task, uint32_t early_bytes, uint32_t outcome);
void scsi_task_moved(struct scsi_task *task, uint32_t outcome);
/* `done` comes once no backend and no transfer is using the task. */
void scsi_task_abort(struct scsi_task *task);

/* For `done`: the sense data, if the outcome has any. */
size_t scsi_task_sense(const struct scsi_task *task, uint8_t sense[SCSI_SENSE_BYTES]);
