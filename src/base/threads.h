/* Real threads: the ones that run loops, and the ones behind sys->offload. */
#pragma once

#include <pthread.h>

struct job;

/* Starts a thread that receives no signals. Returns 0 or a negative errno. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Makes a worker if none is free. Idle workers end, and work queues bound their number. */
void threads_offload(struct job *job);
