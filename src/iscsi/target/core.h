/* The target's objects, and the seam to its transports. A connection is a session, on one loop. */
#pragma once

#include "iscsi/inbox.h"
#include "iscsi/keys.h"
#include "iscsi/target/target.h"
#include "scsi/scsi.h"
#include "target/connection.h"

#define ISCSI_WINDOW 128
#define ISCSI_IMMEDIATE_ROOM 8	  /* For requests beside the window. */
#define ISCSI_TEXT_MAX (32 * KIB) /* Of one request, across its PDUs. */

struct iscsi_conn;
struct iscsi_task;
struct iscsi_transport_handover;

struct iscsi_target {
	struct target base;

	/* Protected by the target's lock. */
	struct hash_table sessions; /* By node and I_T nexus; only the newest of each. */
	uint16_t last_tsih;
};

struct iscsi_transport {
	size_t task_bytes; /* Its own task, which begins with the core's. */
	/* A command has arrived. May be NULL. */
	void (*command)(struct iscsi_task *task);

	/* Both move `scsi.piece`, and call scsi_task_moved(). */
	void (*fetch)(struct iscsi_task *task);
	void (*send)(struct iscsi_task *task);
	/*
	 * Sends a command's last piece, then this PDU, and calls iscsi_task_delivered(). `data` is
	 * in the task's buffer, or no more than sense data, which is copied.
	 */
	void (*respond)(struct iscsi_task *task, struct iscsi_header *header, const void *data,
			uint32_t length);

	/* The final login response has been queued. */
	void (*logged_in)(struct iscsi_conn *conn);
	/* Ends the connection. Whatever is being fetched or sent then ends too, now or soon. */
	void (*close)(struct iscsi_conn *conn);
	/* No task is left. The transport calls target_conn_free(), now or later. */
	void (*drained)(struct iscsi_conn *conn);

	const struct iscsi_transport_handover *handover;
};

/* The transport's own connection begins with it. */
struct iscsi_conn {
	struct target_conn base;
	const struct iscsi_transport *transport;

	/* The transport sets these, and its own terms, before the first PDU. */

	unsigned window;
	uint32_t peer_segment_limit; /* After the login, whatever the peer says; 0 for none. */
	bool small_receives;	     /* The limit holds from the second login request on. */
	unsigned linger_ms;	     /* How long the peer has to hang up after a last response. */
	struct iscsi_terms terms;

	struct iscsi_inbox inbox;

	struct iscsi_login *login; /* Until it is over. */
	char initiator[ISCSI_NAME_MAX + 1];
	uint8_t isid[6];
	struct export *node; /* NULL in a discovery session. */
	bool has_nexus;	     /* Changes under the target's lock. */
	struct hash_link session_link;
	struct scsi_nexus nexus;

	uint32_t stat_sn, exp_cmd_sn, last_transfer_tag;
	unsigned window_used;
	struct list tasks, spare;
	struct list receiving;	     /* The tasks that wait for Data-Out. */
	struct list managing;	     /* The tasks that wait for aborted ones to end. */
	struct iscsi_task *arriving; /* The task that the arriving PDU's data is for, or NULL. */

	struct iscsi_text text_in, text_out;
	size_t text_sent;
	struct iscsi_task
		*text_reply; /* The task that is filling `text_out`, or still points into it. */

	struct task review;

	struct timer keepalive;
	unsigned silent_periods;
	bool heard; /* In this period, the initiator has sent a PDU, or data has moved. */
};

/* A request of any kind, or our ping, until its last PDU has left. It belongs to its connection. */
struct iscsi_task {
	struct list link;
	struct iscsi_conn *conn;
	struct iscsi_header request;
	enum {
		ISCSI_TASK_IDLE, /* Nothing else refers to it, so teardown can end it. */
		ISCSI_TASK_AT_DISK,
		ISCSI_TASK_RESETTING,
		ISCSI_TASK_LISTING, /* Waits for a walk of the catalog. */
		ISCSI_TASK_RESPONDING,
	} state;
	bool in_window;
	void (*left)(struct iscsi_conn *conn); /* To call when it ends. May be NULL. */
	struct scsi_task scsi;		       /* Requests of every kind use its `buffer`. */

	struct list queued; /* On `receiving` or `managing`. */
	struct {
		uint8_t *place;
		uint32_t offset, end, tag, data_sn, outcome;
		void (*then)(struct iscsi_task *task);
	} burst;
	uint32_t early_bytes;
	uint32_t data_sn; /* Of our next Data-In or R2T. */

	struct iscsi_header reply;
	const void *reply_data;
	uint32_t reply_bytes;
	void *owned; /* Freed with the task. */
};

/* session.c */
/* Ends the session that this one replaces, and returns the new one's TSIH. */
uint16_t iscsi_session_begin(struct iscsi_conn *conn, const uint8_t isid[6]);
/* For a session of the server before this one, which replaces none and has its TSIH. */
void iscsi_session_adopt(struct iscsi_conn *conn);
void iscsi_session_end(struct iscsi_conn *conn);
void iscsi_node_evict(struct iscsi_conn *conn); /* Closes every session of its node. */

/* connection.c */
extern const struct target_conn_ops iscsi_conn_ops;
void iscsi_conn_init(struct iscsi_conn *conn, const struct iscsi_transport *transport);
/* After a last response: closes the connection once the initiator has had time to do so. */
void iscsi_conn_hang_up(struct iscsi_conn *conn);

static inline void iscsi_conn_close(struct iscsi_conn *conn, const char *why)
{
	target_conn_close(&conn->base, why);
}

/* keepalive.c: runs from the login of a normal session until the connection closes. */
#define ISCSI_KEEPALIVE_PERIOD_MS 15000
void iscsi_keepalive_start(struct iscsi_conn *conn, unsigned first_period_ms);

/* task.c */
/* NULL, and the connection is closing, if the initiator has too many. */
struct iscsi_task *iscsi_task_take(struct iscsi_conn *conn);
void iscsi_task_end(struct iscsi_task *task);
/* For a transport: a piece has moved or failed to, and the task's last PDU has left. */
void iscsi_task_moved(struct iscsi_task *task, bool moved);
void iscsi_task_delivered(struct iscsi_task *task);
/* Fills in the sequence numbers, without using up a StatSN. */
void iscsi_stamp(const struct iscsi_conn *conn, struct iscsi_header *header);
void iscsi_task_respond(struct iscsi_task *task, struct iscsi_header *header, const void *data,
			uint32_t length);
/* For a response that is not a command's. `data` has to last until the task ends. */
void iscsi_task_reply(struct iscsi_task *task, struct iscsi_header header, const void *data,
		      uint32_t length);
/* On a paused connection: sends the reply at once, if the task waits for a buffer to send it from.
 */
void iscsi_task_hasten_reply(struct iscsi_task *task);
void iscsi_task_reject(struct iscsi_task *task, enum iscsi_reject_reason reason);
uint32_t iscsi_peer_segment(const struct iscsi_conn *conn);
uint32_t iscsi_next_transfer_tag(struct iscsi_conn *conn);

/* requests.c */
extern const struct iscsi_inbox_ops iscsi_target_inbox;
/* For a loaded task that is no command: places the data of the PDU whose header is in the inbox. */
void *iscsi_request_arrives(struct iscsi_task *task);
void iscsi_discovery_await_request(struct iscsi_conn *conn); /* Starts its idle time anew. */

/* Each kind of request has two calls: one for its header, which places the data, and one after. */
void *iscsi_text_arrives(struct iscsi_task *task); /* For login requests too. */
void iscsi_login_received(struct iscsi_task *task);
void iscsi_text_received(struct iscsi_task *task);
void iscsi_command_parse(struct iscsi_task *task); /* Sets what scsi_task_arrive() needs. */
void *iscsi_command_arrives(struct iscsi_task *task);
void iscsi_command_received(struct iscsi_task *task);
void iscsi_management_received(struct iscsi_task *task);
void iscsi_logout_received(struct iscsi_task *task);

/* login.c */
void iscsi_login_begin(struct iscsi_conn *conn);
void iscsi_login_end(struct iscsi_conn *conn);
void iscsi_login_refuse(struct iscsi_task *task, enum iscsi_login_status status, const char *why);

/* discovery.c: adds its answer to `text_out`, and calls iscsi_text_respond(), now or later. */
void iscsi_send_targets(struct iscsi_task *task, const char *which);

/* text.c: answers a text request with the next piece of `text_out`. */
void iscsi_text_respond(struct iscsi_task *task);
/* Gives the next piece of `text_out`, in whole pairs where that is possible. */
uint32_t iscsi_text_piece(struct iscsi_task *task, uint32_t limit, const void **data);

/* command.c */
extern const struct scsi_transport iscsi_scsi_transport;
/* Expects one sequence of Data-Out. `then` finds how it went in `burst.outcome`. */
void iscsi_expect_burst(struct iscsi_task *task, uint8_t *place, uint32_t offset, uint32_t length,
			uint32_t tag, void (*then)(struct iscsi_task *task));
void iscsi_early_data_received(struct iscsi_task *task); /* The `then` of unsolicited data. */
void *iscsi_data_out_arrives(struct iscsi_conn *conn);
void iscsi_data_out_received(struct iscsi_task *task);
void iscsi_command_abort(struct iscsi_task *task);

/* management.c: answers the requests in `managing` whose aborted tasks have ended. */
void iscsi_management_review(struct task *review);
/* For a request that has done its work: has it wait in `managing`. */
void iscsi_management_await_aborted(struct iscsi_task *task);

/* tcp.c and iser.c */
extern const struct target_tcp_ops iscsi_tcp_target_ops;
void iscsi_iser_requested(struct fabric_conn *fabric);
