/* The parts of the simulator. docs/testing.md says what it does, and how to replay a seed. */
#pragma once

#include "network.h"
#include "volume/volume.h"

#define BLOCK_BYTES 512
#define DISK_BLOCKS 128
#define OP_BLOCKS_MAX 64 /* No initiator splits a request of this length. */
#define HOSTS PROTOCOL_COUNT
#define NOBODY (-1)
#define IO_LOOPS_MAX 3
#define SIM_NQN "nqn.2026-01.test:disk"
#define SIM_IQN "iqn.2026-01.test:disk"

/*
 * Defines the function that the linker calls in place of `name`, from every file but the one that
 * defines `name`. REAL(name) is the original. tests/meson.build has to list the name.
 */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses them.
#define REAL(name) __real_##name
#define WRAP(type, name, ...)            \
	type __real_##name(__VA_ARGS__); \
	type __wrap_##name(__VA_ARGS__); \
	type __wrap_##name(__VA_ARGS__)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* main.c: the seed, the trace and the course of a run. */
uint32_t draw(uint32_t below);
bool one_in(uint32_t count);
void trace(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void violation(const char *format, ...) PRINTF_LIKE(1, 2);

/* hosts.c: the five initiators. */
void hosts_open(void);
void hosts_close(void);
void hosts_step(bool more); /* Polls one host. With `more`, that host may begin a request. */
bool hosts_busy(void);
void hosts_read_back(int host, void (*settle)(void));

/* links.c: what goes wrong on the network. */
void links_install(struct sys_ops *calls);
void links_fail_all(int code);
void links_cut_one(void);
void links_partition(void);

/* scheduler.c: runs the server's loops and workers on one thread, in a seeded order. */
void scheduler_install(struct sys_ops *calls);
void scheduler_reset(void);
void scheduler_set_main_loop(struct loop *loop); /* NULL once the server has stopped. */
struct loop *scheduler_any_loop(void);
void scheduler_step(void);
void scheduler_step_while_polling(int poll_fd); /* Leaves out the loop that waits on `poll_fd`. */

/* operator.c: starts, reconfigures and stops the real server. */
void operator_install(struct sys_ops *calls);
void operator_reset(void);
void operator_start_server(void);
int operator_stop_server(void); /* No change may be under way. Returns what server_stop() does. */
void operator_change_limits(void);
void operator_remove_volume(void);
void operator_step(void); /* Notices the end of a change, and brings a removed volume back. */
bool operator_changing(void);
struct volume *operator_volume(void); /* NULL while the volume is not being served. */

/* disk.c: files that fail, and that forget what was not synced. */
extern bool disk_fails_writes, disk_fails_syncs;
void disk_install(struct sys_ops *calls);
void disk_create(void);
void disk_opened(struct volume *volume);
void disk_closed(void);
bool disk_holds_pi(int fd);
void disk_lose_power(void); /* Nothing reaches the disk until disk_restore_power(). */
void disk_restore_power(void);

/* model.c: what hosts may see. */
struct op {
	int host;
	struct block_request request;
	uint64_t began, ended; /* By the model's count of events. */
	bool binding;	       /* It was acknowledged, and no crash can have undone it. */
	bool durable, crashed, may_conflict, must_conflict;
};

extern bool model_excuses_errors;
void model_reset(void);
struct op *model_begin(int host); /* Returns NULL once the run has had enough requests. */
struct op *model_begin_read(int host, unsigned block, unsigned count);
void model_end(struct op *op, int status);
void model_landing(const uint8_t *data, size_t length);
void model_flushed(void); /* Every change that has been acknowledged is durable. */
void model_crash(void);
void model_fence_changing(void);
void model_fence_settled(int holder);

/* limits.c: checks that the volume keeps to its rate limits. A rate of 0 is no limit. */
void limits_expect(uint64_t requests_per_s, uint64_t bytes_per_s);
void limits_passed(uint64_t submitted_ns, uint64_t bytes);

/* probe.c: a layer that watches the requests that have finished waiting. */
unsigned probe_in_flight(void);

/* pause.c: quiesces the volume, and changes its stack meanwhile. */
void pause_begin(void);
bool pause_under_way(void);
void pause_check_access(const char *what); /* A violation if the volume is quiesced. */

/* delay.c: a layer that passes each request on after a seeded time. */
struct block_device *delay_layer_create(void);
bool delay_layer_is(const struct block_device *device);

/* fence.c: moves a reservation between the hosts. */
void fence_reset(void);
void fence_change(void);
bool fence_changing(void);
void fence_check_restored(struct volume *volume);

/* reset.c: resets the SCSI logical unit. */
void reset_begin(void);
bool reset_under_way(void);

/* streams.c: an SDP connection, on a loop of its own. */
void streams_start(void);
void streams_step(bool more);
bool streams_finished(void);
void streams_stop(void);

/* planted.c: returns false if no fault has that name. */
bool plant(const char *name);
