/* The verbs provider's side of one connection. */
#pragma once

#include "fabric/nudge.h"
#include "fabric/verbs/alarm.h"
#include "fabric/verbs/channel.h"
#include "fabric/verbs/memory.h"

/*
 * Owned by the connection's loop, except that while `busy` a worker has it, and the loop gets
 * none of its events.
 */
struct verbs_link {
	struct fabric_conn *conn;
	struct verbs_id cm;
	struct verbs_channel *events, *completions;
	bool hears_events; /* The id is on `events`, and not parked. */
	struct verbs_alarm alarm;
	/* A connect request's parameters, with the depths already seen from our side. */
	struct rdma_conn_param request_param;
	struct fabric_private request;

	struct job job;
	bool busy, stop_wanted;
	enum fabric_event outcome; /* The event to report if the job has set `error`. */
	struct error error;

	struct verbs_arena *arena;
	struct verbs_receives *receives;
	struct verbs_memory headers; /* FABRIC_HEADER_MAX bytes for each send slot, used in turn. */
	size_t driver_bytes;
	struct ibv_cq *cq;
	unsigned send_depth, inline_bytes, next_header;

	bool polling;
	bool awaited; /* The next chain has to end with a signalled request. */
	struct poller poller;
	struct task flush;
	struct list released; /* Messages to post again. */
	/* The first operation of `conn->posted` that the device has not been given yet. */
	struct fabric_op *unposted;
	struct fabric_nudger nudger;
	struct fabric_op nudge; /* Its `done` is NULL unless it is under way. */
	struct list keys, spare_keys;
	struct verbs_key *trial_key; /* Bound only to see whether the device can. */

	bool took_last_receive; /* See ALARM_LAST_RECEIVE. */
	struct timer settle;	/* Bounds the wait for that. */
};

/* The key of one window at a time. */
struct verbs_key {
	struct list link;
	struct ibv_mw *mw;
	struct ibv_mr *mr;
	unsigned access;
	struct fabric_op bind, unbind;
};

/* resources.c: on a worker. The two destroy calls also clean up after a failed create. */
int verbs_queues_create(struct verbs_link *link, struct error *err);
void verbs_queues_break(struct verbs_link *link); /* It comes before verbs_queues_destroy(). */
void verbs_queues_destroy(struct verbs_link *link);
void verbs_buffers_destroy(struct verbs_link *link);

/* data.c: on the loop. */
void verbs_completions_ready(struct watch *watch, uint32_t events);
void verbs_data_start(struct verbs_link *link);
void verbs_data_stop(struct verbs_link *link);
void verbs_poll_now(struct verbs_link *link);
void verbs_post(struct fabric_conn *conn, struct fabric_op *op);
void verbs_release(struct fabric_conn *conn, struct fabric_message *message);

/* windows.c: on the loop, except verbs_keys_revoke() and verbs_keys_free(), on a worker. */
void verbs_expose(struct fabric_conn *conn, struct fabric_window *window);
bool verbs_withdraw(struct fabric_conn *conn, struct fabric_window *window);
void verbs_describe_key(const struct verbs_link *link, struct fabric_op *op,
			struct ibv_send_wr *request);
void verbs_keys_revoke(struct verbs_link *link);
void verbs_keys_free(struct verbs_link *link);

/* listener.c: on the main loop. */
int verbs_listen(struct fabric *fabric, const struct fabric_listen_params *params, void **state,
		 struct error *err);
bool verbs_serves(void *state, const struct address *local);
void verbs_unlisten(void *state);
void verbs_take_over(struct fabric *fabric);
void verbs_let_go(struct fabric *fabric);

/* verbs.c: acknowledges a request's event, and takes over its id. */
void verbs_take_request(struct fabric *fabric, const struct fabric_listen_params *params,
			int numa_node, struct rdma_cm_event *event);

static inline struct fabric_message *verbs_message_of(const struct ibv_wc *completion)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): an id is all that verbs hands back. */
	return (struct fabric_message *)(uintptr_t)(completion->wr_id &
						    ~(uint64_t)VERBS_WR_RECEIVE);
}
