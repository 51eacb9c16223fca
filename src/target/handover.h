/*
 * Carries a target's connections through an upgrade.
 *
 *   old server:  pause > is_at_rest, until it is > save      after a failure:  resume
 *   new server:  load > resume
 *
 * Every loop is stopped during each of these calls, and the caller acts as the connection's loop.
 * So a hook may read what belongs to other loops. It may defer tasks, start timers and watch
 * descriptors, none of which has an effect until the loops go on. Connections are saved and loaded
 * in the order in which they were admitted.
 */
#pragma once

#include "base/handover.h"
#include "base/loop_halt.h"
#include "target/connection.h"

struct target_handover_ops {
	/*
	 * Why the connection cannot be carried, as in "it uses TLS"; or NULL. Such a connection
	 * gets no further call, and ends with the old server. The answer is asked for anew at each
	 * step.
	 */
	const char *(*obstacle)(struct target_conn *conn);
	/*
	 * For a connection with an obstacle: refuses the upgrade if its peer would not get over its
	 * end. May be NULL.
	 */
	int (*check_end)(struct target_conn *conn, struct error *err);
	/* Takes no further command. Those that have their data go on to their end. */
	void (*pause)(struct target_conn *conn);
	/*
	 * Whether `save` could describe it now. That has to come true however the peer behaves: it
	 * may wait for storage, and for nothing else.
	 */
	bool (*is_at_rest)(struct target_conn *conn);
	/* The long command that keeps it from rest, as in "a SANITIZE command"; or NULL. May be
	 * NULL. */
	const char *(*long_command)(struct target_conn *conn);
	/* It changes nothing. */
	json_t *(*save)(struct target_conn *conn, struct handover *handover);
	/*
	 * Makes a paused connection, with target_conn_admit(), which refuses nothing meanwhile. It
	 * neither touches the socket nor submits to a volume. It may leave out a connection whose
	 * export has gone.
	 */
	int (*load)(struct portal *portal, struct loop *loop, const json_t *saved,
		    struct handover *handover, struct error *err);
	void (*resume)(struct target_conn *conn);

	/* What the target keeps beside its connections. It is loaded before them. May be NULL. */
	json_t *(*save_target)(struct target *target, struct handover *handover);
	int (*load_target)(struct target *target, const json_t *saved, struct handover *handover,
			   struct error *err);
};

/* For all of these, the caller has stopped every loop; see base/loop_halt.h. */

/* Appends an object for each connection that cannot be carried. */
void target_list_obstacles(struct target *target, json_t *list);

/* Refuses if one of those has to stay. */
int target_check_ends(struct target *target, struct error *err);

/* Idempotent. Returns a connection that is not yet at rest, or NULL. */
struct target_conn *target_pause(struct target *target);
json_t *target_save(struct target *target, struct handover *handover);
int target_load(struct target *target, const json_t *saved, struct handover *handover,
		struct loop_halt *halt, struct error *err);
void target_resume(struct target *target);
