/*
 * Touching a mapped page that its file no longer has, or has no room for, raises SIGBUS. Between
 * mapping_enter() and mapping_leave(), such a fault instead sets a flag and turns the page into
 * zeros, for every thread. So whoever reads the mapping has to look at that flag afterwards.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* This TLS model needs no call, which also makes it safe in a signal handler. */
extern _Thread_local atomic_bool *volatile mapping_fault_flag
	__attribute__((tls_model("initial-exec")));

/* Has to be called before the first mapping_enter(). */
void mapping_catch_faults(void);

static inline void mapping_enter(atomic_bool *faulted)
{
	mapping_fault_flag = faulted;
	atomic_signal_fence(memory_order_seq_cst);
}

/* Returns whether the mapping has never had a fault. */
static inline bool mapping_leave(atomic_bool *faulted)
{
	atomic_signal_fence(memory_order_seq_cst);
	atomic_thread_fence(memory_order_acquire);
	mapping_fault_flag = NULL;
	return !*faulted;
}
