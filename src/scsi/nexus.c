/* An I_T nexus: its LUNs, their unit attentions, the order of its tasks, and resets. */
#include "scsi/disk.h"

/* Starts one dormant task that may start: none overtakes an ordered one, which overtakes none. */
static void wake(struct task *deferred)
{
	struct scsi_nexus *nexus = container_of(deferred, struct scsi_nexus, wake);
	bool first = true;

	if (nexus->paused)
		return;
	list_for_each (task, &nexus->tasks, struct scsi_task, link) {
		bool ordered = task->attribute == SCSI_ORDERED;

		if (task->state == SCSI_TASK_DORMANT && (first || !ordered)) {
			loop_defer(nexus->account->loop, deferred);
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
	list_init(&nexus->tasks);
	nexus->wake.run = wake;
}

void scsi_nexus_close(struct scsi_nexus *nexus)
{
	assert(list_empty(&nexus->tasks));
	task_cancel(&nexus->wake);
	task_cancel(&nexus->revive);
	view_close(&nexus->view);
}

struct view_link *scsi_nexus_find(const struct scsi_nexus *nexus, int lun)
{
	return view_find(&nexus->view, (unsigned)lun);
}

uint32_t scsi_take_attention(struct view_link *link)
{
	/* In the order of the VOLUME_EVENT_ bits, which is that of their precedence. */
	static const uint32_t attentions[] = {
		SCSI_POWERED_ON,
		SCSI_TARGET_WAS_RESET,
		SCSI_UNIT_WAS_RESET,
		SCSI_RESERVATIONS_PREEMPTED,
		SCSI_RESERVATIONS_RELEASED,
		SCSI_REGISTRATIONS_PREEMPTED,
		SCSI_MODE_CHANGED,
		SCSI_CAPACITY_CHANGED,
		SCSI_PATH_CHANGED,
		SCSI_LUNS_CHANGED,
		SCSI_MEDIUM_CHANGED,
		SCSI_INQUIRY_CHANGED,
	};
	const unsigned resets =
		VOLUME_EVENT_STARTED | VOLUME_EVENT_TARGET_RESET | VOLUME_EVENT_RESET;
	unsigned events = atomic_load_explicit(&link->nexus.events, memory_order_relaxed);

	if (!events)
		return SCSI_GOOD;
	int first = __builtin_ctz(events);
	atomic_fetch_and(&link->nexus.events, events & resets ? ~resets : ~(1U << first));
	return attentions[first];
}

uint32_t scsi_check_writable(const struct view_link *link)
{
	if (view_read_only(link))
		return SCSI_WRITE_PROTECTED;
	return scsi_settings(link) & SCSI_SETTING_WRITE_PROTECT ? SCSI_SOFTWARE_PROTECTED
								: SCSI_GOOD;
}

uint32_t scsi_check_ready(const struct view_link *link)
{
	enum path_state path = view_path(link);

	if (path >= PATH_STANDBY)
		return path == PATH_STANDBY	  ? SCSI_IN_STANDBY
		       : path == PATH_UNAVAILABLE ? SCSI_UNAVAILABLE
						  : SCSI_IN_TRANSITION;
	if (medium_is_ejected(link->mapping->volume))
		return SCSI_NO_MEDIUM;
	return atomic_load_explicit(&link->mapping->not_ready, memory_order_relaxed);
}

static void reset_next(struct reservation_request *reservation, int status)
{
	struct scsi_reset *reset = container_of(reservation, struct scsi_reset, reservation);

	struct view *view = &reset->nexus->view;

	view_drop(view, reset->at);

	struct view_link *link = view_find_from(view, reset->next);

	/* A host that may not change a volume resets only its own side of it. */
	for (; link && link->number <= reset->last; link = view_find_from(view, link->number + 1)) {
		if (scsi_may_affect_others(nexus_ref_take(&link->nexus)))
			break;
		atomic_fetch_or(&link->nexus.events, reservation->event);
		medium_lock(&link->nexus, false);
	}
	if (!link || link->number > reset->last) {
		reset->done(reset);
		return;
	}
	reset->at = view_hold(link);
	reset->next = link->number + 1;
	atomic_store(&link->mapping->settings, 0);
	reservation->issuer = nexus_ref_take(&link->nexus);
	volume_submit_reservation(reservation, view->loop);
}

void scsi_nexus_reset(struct scsi_nexus *nexus, struct view_link *only, struct scsi_reset *reset,
		      void (*done)(struct scsi_reset *reset))
{
	*reset = (struct scsi_reset){
		.nexus = nexus,
		.next = only ? only->number : 0,
		.last = only ? only->number : SCSI_LUN_MAX,
		.reservation = { .kind = RESERVATION_OP_RESET,
				 .event = only ? VOLUME_EVENT_RESET : VOLUME_EVENT_TARGET_RESET,
				 .done = reset_next },
		.done = done,
	};
	reset_next(&reset->reservation, 0);
}
