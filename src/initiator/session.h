/* A remote disk, across reconnections. It has a loop of its own, with no thread. */
#pragma once

#include "initiator/initiator.h"
#include "initiator/routes.h"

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
	bool identified; /* A path has described the disk, so `info` is what others have to match.
			  */
	bool opened;	 /* It has been ready. */
	bool leaving;	 /* The path has stopped serving, and ends once all is answered. */
	struct timer timer;

	/* The search for a path goes through the routes in rounds, each beginning at `home`. */
	struct routes routes;
	struct route *route; /* The current path's. */
	struct route *home;  /* The last that served, or else the first that described the disk. */
	struct route *fallback; /* The round's first non-optimized one, or NULL. */
	struct error failure;	/* What to report if no route does better, with its address. */
	struct address failed_address;
	bool has_offers; /* A target has been asked for its addresses in this round. */
	uint64_t search_ns, fallback_ns; /* When the search began, and when it found `fallback`. */
	uint64_t pause_ms, attempt_ms;
	/* Until this time, a change that `home` left unanswered may still land. */
	uint64_t unfenced_until_ns;

	struct timer backoff; /* No request is sent while it runs. */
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
void session_lost_change(struct session *session); /* Its path ended before it was answered. */
