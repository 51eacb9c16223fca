/* Carries the target's connections through an upgrade: the seam to the transports, and the parts.
 */
#pragma once

#include "iscsi/target/core.h"
#include "scsi/handover.h"
#include "target/handover.h"

/* One connection that is being loaded. */
struct iscsi_loading {
	struct handover *handover;
	struct error *err;
	const json_t *saved, *transport; /* All of it, and what the transport's `save` gave. */
	struct export *node;
	void *place; /* Set by iscsi_conn_load(): where the arriving PDU's data goes, or NULL. */
};

/* As the hooks of the same names in target/handover.h, for the transport's own part. */
struct iscsi_transport_handover {
	const char *(*obstacle)(struct iscsi_conn *conn); /* May be NULL. */
	void (*pause)(struct iscsi_conn *conn);
	bool (*is_at_rest)(struct iscsi_conn *conn); /* May be NULL. */
	json_t *(*save)(struct iscsi_conn *conn, struct handover *handover);
	/* Admits and starts the connection, and calls iscsi_conn_load(). */
	int (*load)(struct portal *portal, struct loop *loop, struct iscsi_loading *loading);
	void (*resume)(struct iscsi_conn *conn);

	/* Where a task keeps the transport's header of its command. May be NULL. */
	void *(*command_header)(struct iscsi_task *task);
	size_t command_header_bytes;
};

extern const struct target_handover_ops iscsi_handover_ops;
extern const struct iscsi_transport_handover iscsi_tcp_handover, iscsi_iser_handover;

/* If a PDU's data is arriving, the transport has put its header and length in the inbox. */
int iscsi_conn_load(struct iscsi_conn *conn, struct iscsi_loading *loading);

/* login_handover.c */
json_t *iscsi_login_save(const struct iscsi_conn *conn, struct handover *handover);
int iscsi_login_load(struct iscsi_conn *conn, const json_t *saved, struct iscsi_loading *loading);

/* task_handover.c */
bool iscsi_task_is_at_rest(const struct iscsi_task *task);
json_t *iscsi_task_save(struct iscsi_task *task, struct handover *handover);
int iscsi_task_load(struct iscsi_conn *conn, const json_t *saved, struct iscsi_loading *loading);

/* Whether each of these, as Jansson unpacked it, is a 32-bit field's value. */
static inline bool iscsi_are_words(const json_int_t *values, size_t count)
{
	uint64_t bits = 0;

	for (size_t i = 0; i < count; i++)
		bits |= (uint64_t)values[i];
	return bits <= UINT32_MAX;
}
