/* A request's data where the fabric can reach it: in place, or copied to the connection's pool. */
#pragma once

#include "base/pool.h"
#include "fabric/fabric.h"

#define STAGING_OPERATIONS 3 /* A command's Send, and on verbs a bind and an unbind. */

/* Embedded in a command. A zeroed one is idle, and so is one that has ended. */
struct staging {
	void *data; /* What to send or expose. */
	struct fabric_window window;

	struct fabric_conn *conn;
	struct pool_account *account;
	void *user_data;
	uint32_t length;
	bool outbound;
	struct pool_claim claim;
	void (*ready)(struct staging *staging);
};

/* `ready` may run inside this call. `account` is on the connection's pool. */
void staging_begin(struct staging *staging, struct fabric_conn *conn, struct pool_account *account,
		   void *data, uint32_t length, bool outbound,
		   void (*ready)(struct staging *staging));

static inline bool staging_waits(const struct staging *staging)
{
	return list_linked(&staging->claim.link);
}

/* Lets the peer read outbound data, or write inbound data, through `window`. */
void staging_expose(struct staging *staging);

/*
 * Withdraws the window, and copies the first `received_bytes` to the caller's buffer. Returns false
 * if the peer was still using the window, in which case the connection is failing.
 */
bool staging_end(struct staging *staging, uint32_t received_bytes);

/* Releases the buffer without withdrawing the window. Call it from the connection's `stopped`. */
void staging_abandon(struct staging *staging);
