/* What can become of the storage under a volume, and how that is put to the operator. */
#pragma once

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

static inline bool backing_fails_changes(enum backing_state state)
{
	return state >= BACKING_REPLACED;
}

static inline bool backing_fails_reads(enum backing_state state)
{
	return state >= BACKING_GONE;
}
