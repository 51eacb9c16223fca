/* Moves a volume to other storage while hosts use it. docs/move.md is the manual. */
#pragma once

#include <limits.h>

#include "volume/volume.h"

#define MOVE_WARNINGS_MAX 4

enum move_state {
	MOVE_COPYING,
	MOVE_WAITING, /* All is copied, and `problem` says what holds up the switch. */
	MOVE_DONE,
	MOVE_CANCELLED,
	MOVE_FAILED,
	MOVE_STATE_COUNT
};

extern const char *const move_state_words[MOVE_STATE_COUNT];

struct move_status {
	uuid_t id;
	char destination[PATH_MAX];
	enum move_state state;
	uint64_t done_bytes, total_bytes; /* Of the data and the tags, with their holes. */
	uint64_t copied_bytes;		  /* What has been read, and counts against the rate. */
	uint64_t bytes_per_s;
	struct error problem; /* Its code is 0 if there is none. */
};

struct move_options {
	char from[PATH_MAX]; /* Its present source, as it would be named from any folder. */
	/* Only `source`, `state_dir`, `server_name` and `watcher` count. */
	struct volume_config to;
	uint64_t bytes_per_s; /* 0 is no limit. */
	bool overwrite;	      /* The destination may hold data. */
	bool has_neighbours;  /* Other volumes are in its subsystem or target. */
	struct loop *loop;    /* Any loop that is being turned. */
};

struct move;

/*
 * Blocks. Claims and holds the volume, and opens and checks the destination. A failure leaves no
 * trace. Otherwise move_run() and move_end() have to follow.
 */
int move_begin(struct move **move, struct volume *volume, const struct move_options *options,
	       struct error *err);

/* What hosts will lose on the destination. NULL after the last. */
const char *move_warning(const struct move *move, size_t index);

/* Blocks until the volume is on the destination, or stays where it was for good. */
int move_run(struct move *move);

/* Shows the outcome in the volume's status, and lets go of `move`. It does not block. */
void move_end(struct move *move);

/* None of the rest blocks, and any thread may call them. */

/* Of the volume's latest move since it was opened. False if there has been none. */
bool volume_move_status(struct volume *volume, struct move_status *status);

static inline bool move_is_under_way(const struct move_status *status)
{
	return status->state < MOVE_DONE;
}

/* These do nothing unless a move is under way. One that has begun to switch may still succeed. */
void volume_set_move_rate(struct volume *volume, uint64_t bytes_per_s);
void volume_cancel_move(struct volume *volume);

/* For an upgrade: makes a move that has ended the latest of a volume that is being opened. */
void volume_recall_move(struct volume *volume, const struct move_status *status);

/* For volume.c: no host uses the volume any more, and later it is closed. */
void volume_disown_moves(struct volume *volume);
void volume_close_moves(struct volume *volume);
