/*
 * Keeps a crash from leaving a pool with storage that belongs to no volume.
 *
 * While a pool's volume is being made or deleted, an *intent* in the state directory names its
 * source. Whoever finds one later deletes that source, unless some volume has it. Nothing else in a
 * pool is ever deleted, so a lost state directory costs no data.
 */
#pragma once

#include <jansson.h>
#include <pthread.h>

#include "base/loop.h"
#include "base/work_queue.h"

struct server;

/* Embedded in the server. It deletes what is left over, and tries again while that fails. */
struct pool_sweeper {
	pthread_mutex_t lock; /* Protects `sources`. */
	json_t *sources;

	/* The rest belongs to the main loop. */
	struct task wakeup;
	struct timer retry;
	struct work_queue queue;
	struct job job;
	bool is_busy;
};

/* These three block, on any worker. Each is durable on return. */
int pool_intent_note(const struct server *server, const char *source, struct error *err);
int pool_intent_drop(const struct server *server, const char *source, struct error *err);

/* Deletes the source, and then drops its intent. After a failure, the sweeper goes on trying. */
int pool_intent_carry_out(struct server *server, const char *source, struct error *err);

void pool_sweeper_init(struct pool_sweeper *sweeper);

/* On the main loop, before any request is taken: reads the intents that an earlier server has left.
 */
void pool_sweeper_start(struct server *server);

/* Turns the main loop until the attempt under way has ended. */
void pool_sweeper_await(struct server *server);

/* After the last change and the last closing. */
void pool_sweeper_close(struct server *server);
