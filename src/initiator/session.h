/* A remote disk, across reconnections. It has a loop of its own, with no thread. */
#pragma once

#include "initiator/initiator.h"

#define SESSION_ADDRESSES_MAX 8

typedef void session_done_fn(void *context, int status);

/* Embedded by its owner, on whose thread everything runs. */
struct session {
	struct loop *loop;
	struct disk_info info;
	struct error error; /* Why it has failed for good. */
	uint64_t reconnects;
	uint64_t completions;

	const struct initiator *initiator;
	struct initiator_options options;
	struct url url;
	uuid_t id;
	uint16_t attempts;
	struct address addresses[SESSION_ADDRESSES_MAX];
	size_t address_count, address_at;
	struct loop_pool *loops;
	struct fabric *fabric;
	void (*found)(void *context, const char *url);
	void *found_context;

	enum {
		SESSION_CONNECTING,
		SESSION_READY,
		SESSION_WAITING, /* Pausing before it connects again. */
		SESSION_ENDED,
	} state;
	struct path path;
	bool opened; /* It has been ready, so `info` is what a new path has to match. */
	uint64_t give_up_ns, pause_ms;
	struct timer timer;
	struct task pump;
	struct list waiting, resend, in_flight, spare_requests, spare_pieces;
	unsigned in_flight_count;
	bool mapping; /* A BLOCK_MAP has left `waiting`, and has not finished. */
};

/*
 * Blocks until the disk is ready or, with `found`, until discovery has finished. Whatever it
 * returns, the caller must call session_close(). The error is in `session->error`.
 */
int session_open(struct session *session, const struct initiator *initiator, const struct url *url,
		 const struct initiator_options *options, void (*found)(void *, const char *),
		 void *context);

/* Requests that are left complete with -ECANCELED. */
void session_close(struct session *session);

/* `done` runs exactly once, from a turn of the loop, unless this returns an error. */
int session_submit(struct session *session, const struct block_request *request,
		   session_done_fn *done, void *context);

/* Internal to src/initiator. */
void session_requests_init(struct session *session);
void session_requests_free(struct session *session);
uint64_t session_oldest_request_ns(const struct session *session); /* 0 if none is in flight. */
void session_watch_requests(struct session *session);
