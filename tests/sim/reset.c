/*
 * Resets the logical unit from a seeded loop, in the name of a further SCSI host. That aborts the
 * requests of the iSCSI and iSER hosts, wherever they wait.
 */
#include "sim.h"
#include "volume/nexus.h"

static struct volume *volume; /* Held while a reset is under way; otherwise NULL. */
static struct volume_nexus nexus;
static struct reservation_request request;
static struct task start;

bool reset_under_way(void)
{
	return volume != NULL;
}

static void reset_done(struct reservation_request *done, int status)
{
	if (status)
		violation("a reset failed: %s", strerror(-status));
	trace("the logical unit has been reset");
	nexus_leave(&nexus);
	volume_release(volume);
	volume = NULL;
}

static void submit(struct task *task)
{
	request = (struct reservation_request){ RESERVATION_OP_RESET, .event = VOLUME_EVENT_RESET,
						.issuer = nexus_ref_take(&nexus),
						.done = reset_done };
	volume_submit_reservation(&request, nexus.loop);
}

void reset_begin(void)
{
	static const struct host_id host = { HOST_SCSI, .name = "iqn.2026-01.test:resetter" };

	if (volume || !(volume = operator_volume()))
		return;
	volume_hold(volume);
	nexus = (struct volume_nexus){ .host = &host, .loop = scheduler_any_loop() };
	nexus_join(&nexus, volume);
	start.run = submit;
	loop_post(nexus.loop, &start);
}
