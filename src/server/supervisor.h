/*
 * Whoever started the server goes on seeing one process, however often it is upgraded. systemd can
 * be told of a new main process. For anything else the first server's process stays, as the keeper.
 *
 * One thread at a time makes these calls, and it has SIGINT, SIGTERM and SIGHUP blocked.
 */
#pragma once

#include <sys/types.h>

#include "base/handover.h"

/* Whether the successor is to be systemd's main process. Otherwise there is going to be a keeper.
 */
bool supervisor_follows_main_pid(void);

/*
 * In the old server: its part of the offer, or NULL with errno set if descriptors have run out.
 * supervisor_cancel() or supervisor_retire() follows.
 */
json_t *supervisor_offer(struct handover *handover);

/*
 * In the new server, before it starts a thread. From now on it is killed if the process that was
 * first started ends.
 */
int supervisor_adopt(const json_t *offer, struct handover *handover, struct error *err);

/* After a failed upgrade or a dry run, once the successor has ended. */
void supervisor_cancel(void);

/*
 * The old server's last act. It closes every descriptor and shuts none down. `successor` was
 * started from `program`, and has not been waited for.
 */
_Noreturn void supervisor_retire(pid_t successor, const char *program);

/* Tells systemd that the server has started, unless a predecessor has. */
void supervisor_report_ready(void);

/* The socket on which the keeper passes on signals, or -1 if there is no keeper. */
int supervisor_socket(void);

/* Reads from that socket. Returns SIGTERM, SIGHUP, or 0 if there is nothing to do. */
int supervisor_read_signal(void);

/*
 * Reports that the server is stopping, and lets a second signal end it at once. One signal can come
 * both straight to this process and by way of another, so only the former counts. `signalled` says
 * whether one has come that way already.
 */
void supervisor_report_stopping(bool signalled);
