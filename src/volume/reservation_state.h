/* A volume's reservations as they stand, what they deny to whom, and the request to change them. */
#pragma once

#include <stdatomic.h>

#include "base/work_queue.h"
#include "volume/device.h"
#include "volume/reservations.h"

struct volume;

/* A part of struct volume, whose lock protects all but `policy`. */
struct reservation_state {
	struct reservations *persistent; /* NULL until there have been any. */
	const struct volume_nexus *reserve6_holder;
	bool changing;		 /* A request is working out or saving new persistent ones. */
	_Atomic uint64_t policy; /* See reservation_state.c. */
};

enum reservation_op {
	RESERVATION_OP_PERSISTENT, /* Applies `change` to the persistent reservations. */
	RESERVATION_OP_RESERVE6,   /* SCSI's RESERVE(6), which lasts no longer than its nexus. */
	RESERVATION_OP_RELEASE6,
	RESERVATION_OP_RESET, /* Ends a RESERVE(6), and aborts the requests of its command set. */
	RESERVATION_OP_CLEAR_ALL, /* The operator's: ends reservations of both kinds. */
};

/* The caller embeds it, and sets the fields up to `done`. */
struct reservation_request {
	enum reservation_op kind;
	struct reservation_change change;
	unsigned event; /* What a reset tells the hosts. */
	struct nexus_ref issuer;
	struct volume *volume; /* Needed only if the issuer has no nexus. */
	/*
	 * The status is one of reservations_apply()'s, -ECANCELED, -EIO, -EAGAIN, -ENOLINK, or
	 * -ENOTSUP if the volume cannot store them.
	 */
	void (*done)(struct reservation_request *request, int status);

	struct block_io io;
};

/*
 * The request takes effect, and is stored, once every change of data that had reached the range
 * lock has finished. `done` runs exactly once, on `loop`, never inside this call.
 */
void volume_submit_reservation(struct reservation_request *request, struct loop *loop);

/* The DENY_ bits for a nexus. NULL stands for a host that cannot register. */
unsigned volume_denied(struct volume *volume, struct volume_nexus *nexus);

/* Whether the volume has a stored record, in which reservations outlast the process. */
bool volume_can_persist(const struct volume *volume);

/* A copy of the persistent ones, for the caller to free; or NULL while a RESERVE(6) is held. */
struct reservations *volume_reservations(struct volume *volume);

/* For a source's `open`, with the stored reservations that no reboot has ended. */
void volume_restore_reservations(struct volume *volume, const struct reservations *stored);

/*
 * Takes on what other servers have stored, and returns whether that differed. While a request is
 * changing the reservations, this does nothing unless that request's own `save` is the caller.
 */
bool volume_follow_reservations(struct volume *volume, const struct reservations *stored,
				bool saving);

/* The persistent reservations, never NULL. The caller holds the volume's lock. */
const struct reservations *reservation_state_current(const struct reservation_state *state);

/* Makes a change take effect on every loop. The caller holds the volume's lock. */
void reservation_state_changed(struct reservation_state *state);
