/*
 * An NBD connection: handshake.c haggles over options, and has exports.c look things up on a
 * worker. Then commands.c takes the requests, and replies.c answers them in order, in parts that
 * reads.c and status.c fill side by side.
 */
#pragma once

#include "nbd/target.h"
#include "nbd/wire.h"
#include "net/stream.h"
#include "target/connection.h"

#define NBD_CONTEXTS_MAX 8 /* A dirty bitmap takes 2 MiB for each TiB. */
#define NBD_SETUP_MS 30000 /* For each option. */

struct nbd_target {
	struct target target;
	const struct nbd_names *names;
	void *owner;
	atomic_uint pauser_count; /* Of the connections that have paused. */
};

/* A metadata context that the client has selected. Its ID is its index. */
struct nbd_context {
	char since[SNAPSHOT_NAME_BYTES]; /* The snapshot of a dirty bitmap; empty for allocation. */
	struct bitmap *changed;		 /* Of a dirty bitmap, once the export is open. */
};

/* An option that names exports. While its job is out, the worker has it and the export. */
struct nbd_lookup {
	char *export_name;
	char **queries;
	size_t query_count;

	char **answers; /* The names of exports, or of contexts. */
	size_t answer_count;
	struct error err;
};

struct nbd_export {
	char name[VOLUME_NAME_BYTES + SNAPSHOT_NAME_BYTES + sizeof("/pi")];
	struct snapshot_view view; /* Its `volume` is NULL unless it is open. */
	bool is_pi;		   /* It has the blocks' protection information, and no data. */
	uint64_t size_bytes;
	uint32_t block_size;

	char *contexts_for; /* The export's name as it was given when they were selected. */
	struct nbd_context contexts[NBD_CONTEXTS_MAX];
	unsigned context_count;
};

struct nbd_command {
	struct list link;
	be64 cookie;
	uint64_t offset;
	uint32_t length;
	uint16_t type, flags;
	uint32_t error; /* If it is refused, with `refusal` as the message. */
	const char *refusal;
};

/* As much of a reply as one buffer holds. replies.c frees it once it has been sent. */
struct nbd_part {
	struct list link;
	struct nbd_conn *conn;
	struct nbd_command command;
	uint32_t at; /* Of a read, the bytes before it; of a block status, the context. */
	bool is_last;
	enum {
		PART_AWAITS_BUFFER,
		PART_AWAITS_VOLUME,
		PART_AWAITS_TURN,
		PART_AWAITS_PEER
	} state;

	struct io_buffer buffer;
	size_t buffer_bytes;
	uint8_t *payload; /* In the buffer. */
	uint32_t payload_bytes;
	int status;
	char *failure; /* What a status other than 0 means. */

	struct block_io io;
	struct block_extent extent;
	uint64_t mapped_to;
	unsigned map_count;
	struct job job;
	struct stream_note sent;
};

struct nbd_conn {
	struct target_conn base;
	struct stream stream;
	struct work_queue work; /* Its own, so that a stuck volume holds up no other client. */
	struct job job;
	struct task revoked;
	bool no_zeroes, structured;
	bool is_transmitting; /* The handshake is over, and `export` is open. */
	struct nbd_export export;

	union {
		be32 client_flags;
		struct nbd_option option;
		struct nbd_request request;
	} input;
	uint8_t sink[4 * KIB];
	uint32_t skip_bytes;
	stream_filled_fn *skipped;

	uint32_t option;
	uint8_t *option_data;
	struct nbd_lookup lookup;

	struct list commands; /* Those that have parts left to begin. */
	unsigned command_count;
	uint32_t next_at; /* Of the first command's next part. */
	bool disconnecting;

	struct list parts;   /* In order, until they are given to the stream. */
	unsigned part_count; /* Also of those that the stream has. */
	size_t part_bytes;   /* Of the same parts. */
	struct task advance;
	uint64_t turn_ns;
	size_t turn_bytes; /* Of the parts that have begun in that turn of the loop. */
	struct timer next_turn;
	bool has_paused;     /* Its unsent replies have been moved from the pool to the heap. */
	bool has_header;     /* The read that is being sent has promised all its data. */
	char *reply_failure; /* The first failure in the reply that is being sent, or NULL. */
};

static inline struct nbd_target *nbd_target_of(const struct nbd_conn *conn)
{
	return container_of(conn->base.target, struct nbd_target, target);
}

static inline struct nbd_conn *nbd_conn_of(struct stream *stream)
{
	return container_of(stream, struct nbd_conn, stream);
}

/* target.c */

/* Closes the connection, and reads no further. `why` is logged, unless NULL. */
void nbd_close(struct nbd_conn *conn, const char *why);

/* Drops that much input, and calls `then`; at once if it is 0. */
void nbd_skip(struct nbd_conn *conn, uint32_t bytes, stream_filled_fn *then);

/* handshake.c */

void nbd_handshake_start(struct nbd_conn *conn);
void nbd_lookup_clear(struct nbd_lookup *lookup);

/* exports.c. These block. The first five answer `conn->lookup`, or fail with its `err`. */

int nbd_exports_list(struct nbd_conn *conn);
int nbd_contexts_list(struct nbd_conn *conn);
int nbd_contexts_select(struct nbd_conn *conn);
int nbd_export_describe(struct nbd_conn *conn);
int nbd_export_open(struct nbd_conn *conn);
void nbd_export_close(struct nbd_export *export);

/* Says why a request to the export has failed. The caller frees the text. */
char *nbd_export_explain(const struct nbd_export *export, int status);

/* commands.c */

void nbd_commands_start(struct nbd_conn *conn);

/* The first command has no part left to begin. */
void nbd_commands_pop(struct nbd_conn *conn);

/* replies.c */

void nbd_replies_init(struct nbd_conn *conn);

/* Ends the commands, and the parts that are not at the volume. The stream has been closed. */
void nbd_replies_close(struct nbd_conn *conn);

/* A part has its payload, or has failed with that status of a block_io. */
void nbd_part_filled(struct nbd_part *part, int status);

/* reads.c and status.c. Planning sets `is_last` and a read's length, and returns a buffer's. */

size_t nbd_read_plan(struct nbd_part *part);
void nbd_read_fill(struct nbd_part *part);
size_t nbd_status_plan(struct nbd_part *part);
void nbd_status_fill(struct nbd_part *part);

/* How much of the export one block is. */
static inline uint32_t nbd_unit_bytes(const struct nbd_export *export)
{
	return export->is_pi ? PI_BYTES : export->block_size;
}
