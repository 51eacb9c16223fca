/* An I_T nexus: its units, their unit attentions, the order of its tasks, and resets. */
#include "scsi/disk.h"

/* Starts one dormant task that may start: none overtakes an ordered one, which overtakes none. */
static void wake(struct task *deferred)
{
	struct scsi_nexus *nexus = container_of(deferred, struct scsi_nexus, wake);
	bool first = true;

	list_for_each (task, &nexus->tasks, struct scsi_task, link) {
		bool ordered = task->attribute == SCSI_ORDERED;

		if (task->state == SCSI_TASK_DORMANT && (first || !ordered)) {
			loop_defer(nexus->lessee->loop, deferred);
			scsi_dispatch(task);
			return;
		}
		if (ordered)
			return;
		first = false;
	}
}

void scsi_nexus_open(struct scsi_nexus *nexus)
{
	struct scsi_device *device = nexus->device;

	list_init(&nexus->tasks);
	nexus->wake.run = wake;
	nexus->links = NEW_ARRAY(struct scsi_link, device->unit_count);
	for (size_t i = 0; i < device->unit_count; i++) {
		struct scsi_link *link = &nexus->links[i];

		link->unit = &device->units[i];
		volume_user_join(&link->user, link->unit->volume, &nexus->host);
		atomic_fetch_or(&link->user.notices, NOTICE_STARTED);
	}
}

void scsi_nexus_revoke(struct scsi_nexus *nexus)
{
	for (size_t i = 0; i < nexus->device->unit_count; i++)
		volume_user_leave(&nexus->links[i].user);
}

void scsi_nexus_close(struct scsi_nexus *nexus)
{
	assert(list_empty(&nexus->tasks));
	scsi_nexus_revoke(nexus);
	task_cancel(&nexus->wake);
	for (size_t i = 0; i < nexus->device->unit_count; i++)
		free(nexus->links[i].copies);
	free(nexus->links);
}

static int compare_lun(const void *lun, const void *link)
{
	return *(const int *)lun - (int)((const struct scsi_link *)link)->unit->lun;
}

struct scsi_link *scsi_nexus_find(const struct scsi_nexus *nexus, int lun)
{
	return bsearch(&lun, nexus->links, nexus->device->unit_count, sizeof(*nexus->links),
		       compare_lun);
}

uint32_t scsi_take_attention(struct scsi_link *link)
{
	/* In the order of the NOTICE_ bits, which is that of their precedence. */
	static const uint32_t attentions[] = {
		SCSI_POWERED_ON,
		SCSI_TARGET_WAS_RESET,
		SCSI_UNIT_WAS_RESET,
		SCSI_RESERVATIONS_PREEMPTED,
		SCSI_RESERVATIONS_RELEASED,
		SCSI_REGISTRATIONS_PREEMPTED,
		SCSI_MODE_CHANGED,
	};
	const unsigned resets = NOTICE_STARTED | NOTICE_TARGET_RESET | NOTICE_RESET;
	unsigned notices = atomic_load_explicit(&link->user.notices, memory_order_relaxed);

	if (!notices)
		return SCSI_GOOD;
	int first = __builtin_ctz(notices);
	atomic_fetch_and(&link->user.notices, notices & resets ? ~resets : ~(1U << first));
	return attentions[first];
}

uint32_t scsi_check_writable(const struct scsi_link *link)
{
	if (link->unit->volume->read_only)
		return SCSI_WRITE_PROTECTED;
	return scsi_settings(link) & SCSI_SETTING_WRITE_PROTECT ? SCSI_SOFTWARE_PROTECTED
								: SCSI_GOOD;
}

static void reset_next(struct volume_ruling *ruling, int status)
{
	struct scsi_reset *reset = container_of(ruling, struct scsi_reset, ruling);

	if (reset->next == reset->end) {
		reset->done(reset);
		return;
	}
	atomic_store(&reset->next->unit->settings, 0);
	ruling->pass = volume_user_pass(&reset->next++->user);
	volume_rule(ruling, reset->loop);
}

void scsi_nexus_reset(struct scsi_nexus *nexus, struct scsi_link *only, struct scsi_reset *reset,
		      void (*done)(struct scsi_reset *reset))
{
	*reset = (struct scsi_reset){
		.next = only ? only : nexus->links,
		.end = only ? only + 1 : nexus->links + nexus->device->unit_count,
		.loop = nexus->lessee->loop,
		.ruling = { .kind = RULING_RESET,
			    .notice = only ? NOTICE_RESET : NOTICE_TARGET_RESET,
			    .done = reset_next },
		.done = done,
	};
	reset_next(&reset->ruling, 0);
}
