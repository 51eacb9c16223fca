/*
 * The RTRS client: one session over one or more paths. A lost path's calls go to another, and it
 * is connected again in the background. The session ends with its last path.
 */
#pragma once

#include "rtrs/signal.h"

#define RTRS_CLIENT_PATHS_MAX 8
#define RTRS_CLIENT_DEPTH_MAX 128

enum rtrs_policy {
	RTRS_FEWEST_IN_FLIGHT,
	RTRS_ROUND_ROBIN,
	RTRS_LOWEST_LATENCY,
};

/* One request. The caller owns it, and leaves it untouched until `done`. */
struct rtrs_call {
	bool is_read;
	void *data;
	uint32_t length; /* Up to the client's `data_bytes`. */
	const void *message;
	uint16_t message_length;
	/* The server's negative errno, or -ECONNRESET if the session ended first. */
	void (*done)(struct rtrs_call *call, int status);

	struct rtrs_client_path *path; /* NULL while it waits for one. */
};

/* One of the server's addresses, and the path to it if there is one. */
struct rtrs_route {
	struct rtrs_client *client;
	struct address address;
	struct rtrs_client_path *path;
	struct timer retry;
	uint64_t pause_ms;
};

/*
 * Embedded by its owner, who zeroes it, and sets the fields from `loop` to `route_count` and each
 * route's address.
 */
struct rtrs_client {
	struct loop *loop;
	struct fabric *fabric;
	const uint8_t *session_id;
	uint16_t *reconnects; /* A counter that all clients with this session ID share. */
	enum rtrs_policy policy;
	uint64_t heartbeat_ms;
	void (*ready)(struct rtrs_client *client);
	void (*closed)(struct rtrs_client *client); /* Every call is done. See `error`. */
	unsigned route_count;
	struct rtrs_route routes[RTRS_CLIENT_PATHS_MAX];

	/* Valid from `ready` on. */
	unsigned depth;
	uint32_t data_bytes;
	const char *carrier;

	struct error error;
	bool is_ready, closing, had_predecessor;
	struct rtrs_answer answer;
	struct rtrs_call *calls[RTRS_CLIENT_DEPTH_MAX]; /* Indexed by chunk. */
	unsigned free_chunks[RTRS_CLIENT_DEPTH_MAX], free_count;
	unsigned last_route;
	struct task finish;
};

/* No callback runs inside an rtrs_client_ call. */
void rtrs_client_open(struct rtrs_client *client);

/* Valid from `ready` until `closed`, with at most `depth` calls at once. */
void rtrs_client_call(struct rtrs_client *client, struct rtrs_call *call);
void rtrs_client_close(struct rtrs_client *client); /* Idempotent. */

static inline bool rtrs_client_idle(const struct rtrs_client *client)
{
	return client->free_count == client->depth;
}
