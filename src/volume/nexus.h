/* The hosts that use a volume: what each may do, what it is told, and how that changes. */
#pragma once

#include "volume/volume.h"

/* One host's hold on one volume. Its owner sets the first group. One loop submits in its name. */
struct volume_nexus {
	struct list link;
	struct volume *volume;
	const struct host_id *host;
	const char *label; /* How the operator knows the host. */
	enum protocol protocol;
	unsigned listener;
	struct loop *loop;
	struct task *on_event; /* Posted there with each notice. May be NULL. */

	struct usage usage;
	atomic_uint events;
	atomic_uint generation; /* When it moves on, requests with the earlier one are cancelled. */
	_Atomic uint64_t verdict; /* What it is denied, and under which of the volume's policies. */
};

/* Whatever changes who may do what. The caller embeds it, and sets the first group. */
struct reservation_request {
	enum {
		RESERVATION_OP_PERSISTENT, /* A change to the persistent ones. */
		RESERVATION_OP_RESERVE6,   /* SCSI's RESERVE: it lasts no longer than its user. */
		RESERVATION_OP_RELEASE6,   /* And RELEASE. */
		RESERVATION_OP_RESET,	  /* Ends that, and the requests of this user's protocol. */
		RESERVATION_OP_CLEAR_ALL, /* The operator's, with no user: ends reservations of both
					     kinds. */
	} kind;
	struct reservation_change change;
	unsigned event; /* Of a reset. */
	struct nexus_ref issuer;
	struct volume *volume; /* If the pass has no user. */
	/* As reservations_apply(), or -ECANCELED, -EIO, or -ENOTSUP if nothing can persist. */
	void (*done)(struct reservation_request *reservation, int status);

	struct volume_barrier barrier;
	struct reservations *next;
	struct reservation_effects *effects;
	struct job job;
	int status;
	unsigned tries;
};

/* The rest of it is zeroed, and its host outlives it. */
void nexus_join(struct volume_nexus *nexus, struct volume *volume);

/*
 * From any thread, and idempotent. No further request of this user reaches the backend; its memory
 * stays until those in flight are done.
 */
void nexus_leave(struct volume_nexus *nexus);

#define GENERATION_REVOKED 1U

/* To be taken when a command arrives. */
static inline struct nexus_ref nexus_ref_take(struct volume_nexus *nexus)
{
	unsigned generation = atomic_load_explicit(&nexus->generation, memory_order_relaxed);

	return (struct nexus_ref){ nexus, generation & ~GENERATION_REVOKED };
}

static inline bool nexus_ref_aborted(struct nexus_ref issuer)
{
	return issuer.nexus && atomic_load(&issuer.nexus->generation) != issuer.generation;
}

/* The DENY_ bits for a user, or with NULL for a host that cannot register. */
unsigned volume_denied(struct volume *volume, struct volume_nexus *nexus);

/* Tells every user. */
void volume_announce(struct volume *volume, unsigned event);

/* What all users, past and present, have done, by protocol and host. The caller frees it. */
struct host_usage *volume_usage(struct volume *volume, size_t *count);

/* Tells the other users of the same protocol. */
void nexus_announce(struct volume_nexus *nexus, unsigned event);

/*
 * It takes effect, and is stored, once every change that was under way has finished. `done` runs
 * exactly once, on `loop`, never inside this call.
 */
void volume_submit_reservation(struct reservation_request *reservation, struct loop *loop);

bool volume_can_persist(const struct volume *volume);

/* A copy for the caller to free, or NULL while someone has seized the volume. */
struct reservations *volume_reservations(struct volume *volume);

/*
 * Takes on what other gateways have stored, and returns whether that differed. Only a ruling's own
 * `save` can do so while the ruling is under way.
 */
bool volume_follow_reservations(struct volume *volume, const struct reservations *state,
				bool saving);

/* For a backend's `open`. Those that a reboot has ended are dropped by then. */
void volume_restore_reservations(struct volume *volume, const struct reservations *state);
