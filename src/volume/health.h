/* What has gone wrong with a volume's storage. Backends report it, and any thread may read it. */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* What has become of the file or device under a volume, from harmless to worst. */
enum backing_state {
	BACKING_OK,
	BACKING_RENAMED,  /* It has another name on the same file system. I/O goes on. */
	BACKING_REPLACED, /* Its path leads to another file. Changes and flushes fail. */
	BACKING_DELETED,  /* Or moved to another file system. Changes and flushes fail. */
	BACKING_GONE,	  /* Its device or its file system has left. All I/O fails. */
	BACKING_CUT,	  /* It has been made shorter than the volume. All I/O fails. */
	BACKING_STATE_COUNT,
};

extern const struct backing_state_text {
	const char *word;     /* For JSON and metrics. */
	const char *sentence; /* The cause, its effect and the remedy. NULL for BACKING_OK. */
} backing_state_texts[BACKING_STATE_COUNT];

/* A volume owns it, and all of the volume's devices share it. */
struct block_health {
	const char *name;	  /* The volume's, for the log. */
	atomic_bool flush_failed; /* Final until the volume is opened again. */
	atomic_uchar backing;	  /* The worst enum backing_state among the devices. */
};

static inline bool backing_fails_changes(enum backing_state state)
{
	return state >= BACKING_REPLACED;
}

static inline bool backing_fails_reads(enum backing_state state)
{
	return state >= BACKING_GONE;
}
