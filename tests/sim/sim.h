/* The parts of the simulator. docs/testing.md says what it does, and how to replay a seed. */
#pragma once

#include "network.h"
#include "rig.h"

#define BLOCK_BYTES 512
#define DISK_BLOCKS 128
#define OP_BLOCKS_MAX 64 /* So that no initiator splits a request. */
#define HOSTS PROTOCOL_COUNT
#define NOBODY (-1)

/* main.c */
uint32_t draw(uint32_t below);
bool one_in(uint32_t count);
void trace(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void violation(const char *format, ...) PRINTF_LIKE(1, 2);

/* disk.c: files that forget what was not synced, and workers that take their time. */
extern bool disk_fails_writes, disk_fails_syncs;
void disk_install(struct sys_ops *calls);
void disk_create(void);
void disk_opened(void); /* After rig_start(). */
void disk_run_job(void);
void disk_lose_power(void); /* Nothing reaches it until the next. */
void disk_restore_power(void);

/* model.c */
struct op {
	int host;
	struct block_request request;
	uint64_t began, ended; /* By the model's count of events. */
	bool binding;	       /* It was acknowledged, and no crash can have undone it. */
	bool durable, crashed, may_conflict, must_conflict;
};

extern bool model_excuses_errors;
void model_reset(void);
struct op *model_begin(int host); /* NULL if there have been enough. */
struct op *model_begin_read(int host, unsigned block, unsigned count);
void model_end(struct op *op, int status);
void model_landing(const uint8_t *data, size_t length);
void model_crash(void);
void model_fence_changing(void);
void model_fence_settled(int holder);

/* fence.c */
void fence_reset(void);
void fence_change(void);
bool fence_changing(void);
void fence_check_restored(void);

/* streams.c: an SDP connection, on a loop of its own. */
void streams_start(void);
void streams_step(bool more);
bool streams_finished(void);
void streams_stop(void);

/* planted.c: false if no fault has that name. */
bool plant(const char *name);
