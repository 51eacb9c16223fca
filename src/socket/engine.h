/*
 * The loop under a process's fabric connections. A thread that uses one turns the loop itself,
 * under a lock. A thread of our own does what is left while no other comes by.
 */
#pragma once

#include "fabric/fabric.h"

/* Starts it if need be. After 0, the caller holds the lock. */
int engine_start(void);

void engine_lock(void);

/* Sends what the caller has posted, and lets go. */
void engine_unlock(void);

/* The rest need the lock. */
struct loop *engine_loop(void);

/* NULL for verbs in the child of a process that has used it. */
struct fabric *engine_fabric(enum fabric_mode mode);

/* Handles what is ready, without waiting. */
void engine_turn(void);

/* The caller leaves work behind, so our thread must not nap for long. */
void engine_hurry(void);

/* What the end of the process waits for. */
struct engine_duty {
	struct list link;
	void (*exiting)(struct engine_duty *duty);
	bool (*done)(struct engine_duty *duty);
};

/* Until list_remove() of its link. */
void engine_add_duty(struct engine_duty *duty);

/* How often this process has forked while the engine ran. */
unsigned engine_forks(void);
