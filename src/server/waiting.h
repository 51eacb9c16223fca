/*
 * Opens the volumes that wait: at once when a file appears where one is missing or a file system is
 * mounted, and at growing intervals for causes that nothing announces, such as another program's
 * lock, a Ceph cluster, or a file that another machine makes.
 */
#pragma once

#include "base/work_queue.h"

struct server;

/* A part of struct server. It belongs to the main loop, and holds nothing while no volume waits. */
struct waiting {
	struct watch folders, mounts;
	struct timer timer;
	unsigned interval_ms;
	bool is_watching;

	struct job job;
	struct work_queue workers;
	struct list retries; /* What the job has found to do. */
	bool is_listing, was_nudged;
	unsigned retry_count;
};

void waiting_init(struct waiting *waiting);

/* After any change: starts or stops waiting. */
void waiting_schedule(struct server *server);

/* Something has happened that may let a volume open. */
void waiting_nudge(struct server *server);

/* From a retry's worker, before it tries the source. It blocks. */
void waiting_watch_path(const struct waiting *waiting, const char *source);
