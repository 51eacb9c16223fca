/*
 * The old server's link to the program that is to replace it. Every call blocks, and the errors
 * name the program. docs/upgrade.md has the messages.
 */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "base/handover.h"

#define UPGRADE_OPTION "upgrade-fd"

struct successor {
	char program[PATH_MAX];
	pid_t pid; /* 0 unless it has been started and not yet waited for. */
	int pidfd, socket;
	/* An eventfd that can be read once. Whichever process reads it serves the hosts. */
	int baton;
	const atomic_bool *gives_up; /* A wait ends when this is set. */
};

/* Runs `program` with this process's arguments. Call successor_end() even if it fails. */
int successor_start(struct successor *successor, const char *program, const atomic_bool *gives_up,
		    struct error *err);

/*
 * Sends a message, whose reference it drops, and waits until `deadline_ns` for an answer with this
 * "step". The caller owns the answer. NULL after a failure.
 */
json_t *successor_ask(struct successor *successor, json_t *message, struct handover *handover,
		      const char *step, uint64_t deadline_ns, struct error *err);

/* Returns false if the successor has taken over. Otherwise it never will. */
bool successor_withdraw_baton(struct successor *successor);

/* Kills it, and waits a while for its end. */
void successor_end(struct successor *successor);

/* Gives a worker the main thread's signal mask, which a program that it becomes inherits. */
void successor_block_signals(void);
