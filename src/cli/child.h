/*
 * A function that runs in a process of its own and answers with a line of JSON, so that the caller
 * outlives its crash or its hang. The caller has one thread, and has opened no RDMA device, because
 * a child could not use that.
 */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "base/error.h"

struct child {
	pid_t pid;
	int output, log; /* A pipe from its standard output, and a memfd as its standard error. */
};

/* From here on SIGINT, SIGTERM and SIGHUP only end the wait for a child's answer. */
void children_catch_signals(void);
bool children_interrupted(void);

/* `run` returns the exit status. Unless this fails, call child_end(). */
int child_start(struct child *child, int (*run)(const void *argument), const void *argument,
		struct error *err);

/* NULL if the child ends without one, if the time is up, or after a signal. */
json_t *child_answer(struct child *child, unsigned seconds, struct error *err);

/*
 * Sends the signal, unless that is 0, and kills a child that does not end. Returns whether it
 * exited with 0. `said` gets the end of its log, as one line.
 */
bool child_end(struct child *child, int signal, char *said, size_t size);
