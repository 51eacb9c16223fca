/*
 * Carries SCSI's state through an upgrade. Every loop is stopped during these calls.
 *
 * On a paused nexus no task starts or waits for a buffer, a read stops after the chunk that it has,
 * and a FORMAT UNIT or an EXTENDED COPY after its current step. Such tasks are suspended. Either
 * server resumes them in the same way: it executes them anew, from where they had got to.
 */
#pragma once

#include "base/handover.h"
#include "scsi/scsi.h"

void scsi_nexus_pause(struct scsi_nexus *nexus);
void scsi_nexus_resume(struct scsi_nexus *nexus); /* Its tasks go on once the loop does. */

/* Whether every task is suspended, dormant, or waits for the initiator's data. */
bool scsi_nexus_is_at_rest(const struct scsi_nexus *nexus);

/* What a task that is not at rest waits for, as in "a SANITIZE command"; or NULL. */
const char *scsi_nexus_long_command(const struct scsi_nexus *nexus);

/* All but its tasks. Loading follows view_open(), and leaves the nexus paused. */
json_t *scsi_nexus_save(const struct scsi_nexus *nexus, struct handover *handover);
int scsi_nexus_load(struct scsi_nexus *nexus, const json_t *saved, struct handover *handover,
		    struct error *err);

/* The mode settings of every LUN, which outlast its nexuses. */
json_t *scsi_settings_save(struct catalog *catalog);
int scsi_settings_load(struct catalog *catalog, const json_t *saved, struct error *err);

/* A range of a command's data that the initiator is sending, and that cannot be asked for again. */
struct scsi_inflow {
	uint32_t offset, end; /* All before `offset` has come. */
	bool solicited;	      /* It ends in scsi_task_moved(), and not in scsi_task_start(). */
	bool dropped;	      /* It has gone wrong, and will end with an outcome other than good. */
	uint8_t *place;	      /* Set by scsi_task_load(): where the byte at `offset` goes. */
};

/*
 * `inflow` is NULL if there is none. A piece that was being fetched is then fetched again.
 * Loading takes the place of scsi_task_arrive(), and goes in the order in which the tasks arrived.
 */
json_t *scsi_task_save(const struct scsi_task *task, const struct scsi_inflow *inflow,
		       struct handover *handover);
int scsi_task_load(struct scsi_task *task, struct scsi_nexus *nexus, struct scsi_inflow *inflow,
		   const json_t *saved, struct handover *handover, struct error *err);

/* An account goes among the bytes, so that no document holds a secret. NULL stands for none. */
json_t *scsi_account_save(const struct chap_account *account, struct handover *handover);
bool scsi_account_load(struct chap_account *account, const json_t *saved,
		       struct handover *handover);
