/*
 * Carries an accepted connection through an upgrade. A protocol calls these from its hooks of the
 * same names in target/handover.h, so every loop is stopped and the caller acts as this one's.
 *
 * A paused connection receives nothing, and never waits for its peer. Sends and Writes may still be
 * posted, and finish soon: what the peer has not taken is saved. No Read finishes. After a failed
 * upgrade, Reads go on as if nothing had happened.
 *
 * Reads are not carried, whether outstanding or queued. The peer's memory stays as it is until its
 * command has a response, so the new server just reads it again. The fabric drops what the peer
 * still answers to the old Reads. A Send whose `key` is that of such a Read waits for the answer,
 * whether or not it invalidates.
 *
 * So a command that waits for a Read is at rest. The protocol either has it delivered again, or
 * saves it and calls fabric_read() anew, as early as in its `load`.
 */
#pragma once

#include "base/handover.h"
#include "fabric/fabric.h"

/* Why the connection cannot be carried, which never changes; or NULL, as the calls below need. */
const char *fabric_obstacle(const struct fabric_conn *conn);

/* Idempotent. `established` may still follow, but `received` does not. */
void fabric_pause(struct fabric_conn *conn);

/* Whether `established` has run, and every Send and Write is done. One that is ending never is. */
bool fabric_is_at_rest(const struct fabric_conn *conn);

/*
 * Changes nothing. Each of `again` is one message, which the new server's `received` gets after
 * fabric_resume(), in this order and before any other. They count against `receive_depth`, and none
 * is longer than `receive_bytes`. Other messages that the protocol holds are not carried.
 */
json_t *fabric_save(const struct fabric_conn *conn, const struct iovec *again, size_t again_count,
		    struct handover *handover);

/*
 * Makes a paused connection that is established already, so `established` does not run. It has the
 * addresses, the peer's greeting, the depths and the sizes that it had, and no holds. Of `params`,
 * only `ops`, `owner` and `region` are used. The caller may also set `conn->owner` afterwards.
 */
int fabric_load(struct fabric *fabric, struct loop *loop, const struct fabric_params *params,
		const json_t *saved, struct handover *handover, struct fabric_conn **conn,
		struct error *err);

/* In either server. Does nothing unless the connection is paused. No callback runs inside it. */
void fabric_resume(struct fabric_conn *conn);

/* As fabric_region_create(), for a region that is carried if connections like `conn` are. */
bool fabric_region_create_for(struct fabric_region *region, size_t bytes,
			      const struct fabric_conn *conn);

/* A region keeps its contents, its key and its address. It is loaded before its connections. */
json_t *fabric_region_save(const struct fabric_region *region, struct handover *handover);
int fabric_region_load(struct fabric_region *region, size_t bytes, const json_t *saved,
		       struct handover *handover, struct error *err);
