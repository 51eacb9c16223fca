/* What both ends of a path do alike: immediates on any fabric, and the heartbeat. */
#pragma once

#include "fabric/fabric.h"
#include "rtrs/wire.h"

#define RTRS_SIGNAL_BYTES 8
#define RTRS_SPARE_RECEIVES 16 /* For heartbeats and fences. */
#define RTRS_SETUP_MS 30000
#define RTRS_MISSED_MAX 6 /* So many silent periods of the heartbeat end a path. */

/* ferry's chunks. Two paths of 32 fit the usual locked-memory limit. */
#define RTRS_DEPTH 32
#define RTRS_DATA_BYTES (64 * KIB)
#define RTRS_HEADER_BYTES (4 * KIB) /* Linux's client fails large reads below 2088. */
#define RTRS_CHUNK_BYTES (RTRS_DATA_BYTES + RTRS_HEADER_BYTES)

/*
 * A Write with immediate data, or a Write and a Send where the fabric has no immediates. Its owner
 * sets `done`.
 */
struct rtrs_signal {
	void (*done)(struct rtrs_signal *signal, int status); /* May be NULL. */
	bool busy;
	struct fabric_op write, send;
	be32 words[2];
};

/* What a signal writes. A zeroed one writes nothing. */
struct rtrs_transfer {
	void *data;
	uint32_t length, key;
	uint64_t address;
};

void rtrs_signal_send(struct rtrs_signal *signal, struct fabric_conn *conn,
		      struct rtrs_transfer transfer, uint32_t immediate);

/* Gets a message's immediate. Returns false if it carries none. */
bool rtrs_signal_read(const struct fabric_conn *conn, const struct fabric_message *message,
		      uint32_t *immediate);

/* A path's heartbeat, which runs on its first connection. */
struct rtrs_heartbeat {
	bool heard; /* Its owner sets this for whatever arrives on the path. */
	uint64_t latency_ns;

	struct fabric_conn *conn;
	void (*dead)(struct rtrs_heartbeat *heartbeat);
	struct timer timer;
	uint64_t period_ms, probed_ns;
	unsigned missed;
	bool owes_answer;
	struct rtrs_signal probe, answer;
};

/* Calls `dead` after six silent periods. Stop the heartbeat with timer_stop() on its `timer`. */
void rtrs_heartbeat_start(struct rtrs_heartbeat *heartbeat, struct fabric_conn *conn,
			  uint64_t period_ms, void (*dead)(struct rtrs_heartbeat *heartbeat));
void rtrs_heartbeat_probe(struct rtrs_heartbeat *heartbeat);

/* Returns whether the immediate was the heartbeat's. */
bool rtrs_heartbeat_take(struct rtrs_heartbeat *heartbeat, uint32_t immediate);
