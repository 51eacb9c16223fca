/*
 * Preloaded into a program, this makes rxe or siw (the carrier) behave as the adapter that
 * $ADAPTER names. docs/adapters.md describes what it models and what it reports.
 */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "profile.h"

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

/* The start of each record that layer_find() returns. */
struct key {
	const void *object;
	uint32_t number;
};

/* An open device. Its record is never freed. */
struct device {
	struct key key; /* Its context. */
	struct ibv_context_ops carrier;
	struct ibv_device_attr limits;
};

/* Stands for the memory of a queue: a registration that the kernel counts as locked. */
struct pin {
	struct ibv_pd *pd;
	struct ibv_mr *mr;
};

/* A send request, from its post until the program has polled its completion or a later one. */
struct send {
	TAILQ_ENTRY(send) link;
	uint64_t serial, wr_id;
	bool signalled, fails;
};

/* A completion that the carrier has made, and that the program has not polled. */
struct completion {
	TAILQ_ENTRY(completion) link;
	struct ibv_wc wc;
	struct qp *qp;	 /* NULL once that is destroyed. */
	uint64_t serial; /* 0 for a receive. */
	bool shared;	 /* It returns a buffer of a shared receive queue. */
};

struct cq {
	struct key key; /* Its ibv_cq. */
	struct ibv_cq *verbs;
	struct device *device;
	struct pin pin;
	size_t granted, waiting;
	size_t promised; /* The work on its queue pairs' own queues, all of which a flush completes.
			  */
	bool overrun;
	TAILQ_HEAD(, completion) completions;
	LIST_HEAD(, qp) receivers;
};

struct srq {
	struct key key; /* Its ibv_srq. */
	struct device *device;
	struct pin pin;
	size_t capacity, posted;
};

struct qp {
	struct key key; /* Its context and number, which is how a completion names it. */
	struct ibv_qp *verbs;
	struct device *device;
	struct pin pin;
	struct ibv_qp_cap cap;
	struct cq *send_cq, *recv_cq;
	struct srq *srq;
	LIST_ENTRY(qp) receiver;
	bool signals_all, short_rnr_timer;
	bool connected; /* By the connection manager. Any other is taken to be a probe. */
	size_t sends, receives;
	unsigned opcodes_used;
	uint64_t last_serial;
	TAILQ_HEAD(, send) posted;
};

extern const struct profile *profile;
/* Protects every record. */
extern pthread_mutex_t layer_lock;

/* layer.c. The first three need the lock. */
void layer_add(struct key *key);
void layer_remove(struct key *key);
void *layer_find(const void *object, uint32_t number);
void *layer_allocate(size_t bytes);
/* Each appends a line to $ADAPTER_LOG. A violation goes to the standard error too. */
void layer_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
void layer_note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* work.c: the calls that go through a context's table. */
void work_take_over(struct ibv_context_ops *ops);
/* Settles the account of a queue pair that has been destroyed. It needs the lock. */
void work_forget(struct qp *qp);

static inline struct qp *layer_qp(const struct ibv_qp *qp)
{
	return layer_find(qp->context, qp->qp_num);
}
