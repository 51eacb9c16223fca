/* What the disk's commands share. Transports use scsi.h. */
#pragma once

#include <jansson.h>

#include "scsi/scsi.h"
#include "volume/medium.h"

#define SCSI_TRANSFER_BLOCKS_MAX 65536
#define SCSI_UNMAP_MAX (512 * MIB)
#define SCSI_UNMAP_DESCRIPTORS_MAX 256
#define SCSI_WRITE_SAME_MAX (256 * MIB)

enum {
	SCSI_SETTING_DESCRIPTOR_SENSE = 1 << 0,
	SCSI_SETTING_WRITE_PROTECT = 1 << 1,
};

struct scsi_command {
	/* The code, the service action if it has them, and the bits that the command looks at. */
	uint8_t usage[SCSI_CDB_BYTES];
	void (*execute)(struct scsi_task *task);
	unsigned flags; /* The DENY_ bit that bars it, and SCSI_HAS_ACTIONS and its kin. */
};

enum {
	SCSI_HAS_ACTIONS = 1 << 8,
	SCSI_ANY_STATE = 1 << 9, /* It needs no logical unit, and leaves unit attentions alone. */
	SCSI_CHANGES_DATA = 1 << 10,
	SCSI_ANY_PATH = 1 << 11,       /* It is answered in standby too. */
	SCSI_TAKES_PI = 1 << 12,       /* RDPROTECT or WRPROTECT. */
	SCSI_AFFECTS_OTHERS = 1 << 13, /* A host that alone is read-only is refused it. */
	SCSI_ANY_MEDIUM =
		1 << 14, /* It is answered with the medium ejected, as SCSI_ANY_PATH's are. */
	SCSI_IF_REMOVABLE = 1 << 15, /* Other disks do not have the command. */
	SCSI_IF_ERASABLE = 1 << 16,
	SCSI_IF_ATOMIC = 1 << 17,
};

static inline struct volume *scsi_volume(const struct scsi_task *task)
{
	return task->at->mapping->volume;
}

/* A longer transfer moves in chunks of this size, through one buffer. */
static inline uint32_t scsi_chunk_max(const struct scsi_task *task)
{
	return (uint32_t)pool_buffer_max(task->nexus->account->pool);
}

static inline unsigned scsi_settings(const struct view_link *link)
{
	return atomic_load_explicit(&link->mapping->settings, memory_order_relaxed);
}

/* Whether the host may still change what all hosts of a LUN share: its settings and its tasks. */
static inline bool scsi_may_affect_others(struct nexus_ref issuer)
{
	return !nexus_is_read_only(issuer.nexus) && !nexus_ref_aborted(issuer);
}

static inline uint32_t scsi_compare_and_write_blocks(const struct volume *volume)
{
	return (uint32_t)MIN(SCSI_WHOLE_BYTES / 2 / volume->block_size, UINT8_MAX);
}

/* READ CAPACITY(16) has 14 bits for where a physical block begins. */
static inline uint32_t scsi_blocks_per_physical(const struct volume *volume)
{
	return MIN(volume->geometry.physical_block_size / volume->block_size, 1U << 14);
}

/* A block's bytes in this command's data. */
static inline uint32_t scsi_stride(const struct scsi_task *task)
{
	return scsi_volume(task)->block_size + (task->pi.carried ? PI_BYTES : 0);
}

/* Records which byte of the CDB is wrong, and gives the outcome for that. */
static inline int scsi_bad_field(struct scsi_task *task, uint8_t field)
{
	task->detail = (struct scsi_detail){ .has_field = true, .field = field };
	return SCSI_BAD_CDB;
}

/* task.c. A command ends here, directly or through the last step of its transfer. */
void scsi_task_finish(struct scsi_task *task, uint32_t outcome);

/*
 * Moves `length` bytes, or as many as the initiator expects, a chunk at a time in `task->buffer`.
 * `step` fills or uses each, and goes on with scsi_task_stepped().
 */
void scsi_task_transfer(struct scsi_task *task, bool inbound, uint64_t length,
			void (*step)(struct scsi_task *task));
void scsi_task_stepped(struct scsi_task *task, uint32_t outcome);

/* Fetches a parameter list, which is one chunk and has to come whole, and calls `step`. */
void scsi_task_take_list(struct scsi_task *task, size_t length,
			 void (*step)(struct scsi_task *task));

/* `step` gets `room` bytes, and goes on with scsi_task_replied(). */
void scsi_task_reply(struct scsi_task *task, size_t room, uint32_t allocation_length,
		     void (*step)(struct scsi_task *task));
void scsi_task_replied(struct scsi_task *task, size_t length);

/* For a reply that needs no waiting: `describe` returns its length, or a negated outcome. */
void scsi_task_describe(struct scsi_task *task, size_t room, uint32_t allocation_length,
			int (*describe)(struct scsi_task *task, uint8_t *out));

/* Submits a request to the task's volume, as the task's initiator. */
void scsi_task_submit(struct scsi_task *task, struct block_request request,
		      void (*done)(struct block_io *io, int status));
/* Starts `task->emulated`, which the caller has filled in. */
void scsi_task_emulated(struct scsi_task *task);

/* Sets aside a task that waits for a buffer. Its data and its place in the transfer stay. */
void scsi_task_suspend(struct scsi_task *task);

/*
 * For a long command, between two steps: suspends it and returns true if its nexus is paused. It is
 * executed anew later, with its parameter list, `offset` and `index` as they are, and `abandon`
 * set.
 */
bool scsi_task_yields(struct scsi_task *task, void (*abandon)(struct scsi_task *task));

/* nexus.c */
uint32_t scsi_take_attention(struct view_link *link); /* SCSI_GOOD if there is none. */
uint32_t scsi_check_writable(const struct view_link *link);
uint32_t scsi_check_ready(const struct view_link *link); /* For access to the medium. */

/* commands.c: checks the command against the table and the LUN's state, and executes it. */
void scsi_dispatch(struct scsi_task *task);

/* blocks.c */
/* Checks the CDB's range of blocks, and gives it in bytes: `task->offset` and `length`. */
uint32_t scsi_range(struct scsi_task *task, uint64_t limit_bytes, uint64_t *length);
/* A `done` for scsi_task_submit() that calls scsi_task_stepped(). */
void scsi_request_done(struct block_io *io, int status);
/* Runs emulated I/O on the task's range, and then calls scsi_task_stepped(). */
void scsi_run_emulated(struct scsi_task *task, enum emulated_op op, uint64_t length,
		       size_t data_bytes);
void scsi_read(struct scsi_task *task);
void scsi_write(struct scsi_task *task);
void scsi_verify(struct scsi_task *task);
void scsi_write_and_verify(struct scsi_task *task);
void scsi_compare_and_write(struct scsi_task *task);
void scsi_orwrite(struct scsi_task *task);
void scsi_pre_fetch(struct scsi_task *task);
void scsi_synchronize_cache(struct scsi_task *task);

/* handover.c: names a volume in a saved state, and tells whether it is the one so named. */
json_t *scsi_save_disk(const struct volume *volume);
bool scsi_is_saved_disk(const struct volume *volume, const char *saved);

/* atomic.c. A span covers `length` bytes from `task->offset`, until the task finishes. */
void scsi_span_begin(struct scsi_task *task, uint64_t length, bool atomic);
uint32_t scsi_span_end(struct scsi_task *task, uint32_t outcome); /* Gives the final outcome. */
void scsi_write_atomic(struct scsi_task *task);

/* start_stop.c */
void scsi_start_stop_unit(struct scsi_task *task);
void scsi_prevent_allow(struct scsi_task *task);

/* provisioning.c */
void scsi_write_same(struct scsi_task *task);
void scsi_unmap(struct scsi_task *task);
void scsi_get_lba_status(struct scsi_task *task);

/* inquiry.c and reports.c */
void scsi_inquiry(struct scsi_task *task);
void scsi_test_unit_ready(struct scsi_task *task);
void scsi_request_sense(struct scsi_task *task);
void scsi_report_luns(struct scsi_task *task);
void scsi_read_capacity(struct scsi_task *task);
void scsi_report_port_groups(struct scsi_task *task);
void scsi_read_defect_data(struct scsi_task *task);

/* format.c and diagnostics.c */
void scsi_format_unit(struct scsi_task *task);
/* For a loaded task that had yielded. Returns false if it cannot go on from its `offset`. */
bool scsi_format_reenter(struct scsi_task *task);
void scsi_sanitize(struct scsi_task *task);
bool scsi_is_failing(const struct volume *volume);
void scsi_send_diagnostic(struct scsi_task *task);
void scsi_log_sense(struct scsi_task *task);

/* mode.c */
void scsi_mode_sense(struct scsi_task *task);
void scsi_mode_select(struct scsi_task *task);

/* reserve.c */
void scsi_reserve(struct scsi_task *task);
void scsi_release(struct scsi_task *task);
void scsi_persistent_reserve_in(struct scsi_task *task);
void scsi_persistent_reserve_out(struct scsi_task *task);

/* copy.c */
#define SCSI_COPY_LIST_IDS (UINT8_MAX + 1)

/* A link's `own` is NULL, or one of these for each list identifier. */
struct scsi_copy_status {
	enum {
		COPY_UNKNOWN,
		COPY_RUNNING,
		COPY_SUCCEEDED,
		COPY_FAILED
	} state;
	uint16_t segments;
	uint64_t bytes;
};

struct scsi_copy_status *scsi_copy_status(struct view_link *link, uint8_t list_id);
void scsi_extended_copy(struct scsi_task *task);
bool scsi_copy_reenter(struct scsi_task *task); /* As scsi_format_reenter(). */
void scsi_receive_copy_status(struct scsi_task *task);
void scsi_receive_copy_parameters(struct scsi_task *task);
size_t scsi_copy_page(const struct scsi_task *task, uint8_t *out); /* Third-party Copy VPD. */
