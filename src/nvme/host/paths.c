/* Asymmetric namespace access: this controller's state, and the subsystem's other addresses. */
#include "nvme/host/core.h"

#define LOG_HEADER_BYTES 16
#define LOG_GROUP_COUNT_OFFSET 8
#define RETURN_GROUPS_ONLY 1
#define STATE_MASK 0x0f
#define SCOUT_MS 2000

/* An ANA group descriptor. Its namespaces' IDs follow it. */
struct ana_group {
	le32 id, namespace_count;
	le64 change_count;
	uint8_t state;
	uint8_t reserved[15];
};
WIRE_SIZE(struct ana_group, 32);

static enum path_state state_of(const struct ana_group *group)
{
	switch (group->state & STATE_MASK) {
	case 0x2:
		return PATH_NON_OPTIMIZED;
	case 0x3:
		return PATH_STANDBY;
	case 0x4:
		return PATH_UNAVAILABLE;
	case 0xf:
		return PATH_TRANSITIONING;
	default:
		return PATH_OPTIMIZED;
	}
}

static void got_log(struct nvme_host *host, uint64_t result);

static void read_log(struct nvme_host *host)
{
	struct nvme_command command = {
		.opcode = NVME_GET_LOG_PAGE,
		.log = { .lid = NVME_LOG_ANA,
			 .lsp = RETURN_GROUPS_ONLY,
			 .numd = to_le32(NVME_PAGE_BYTES / 4 - 1),
			 .offset = to_le64(host->ana.offset) },
	};

	/* Without the log the path counts as optimized, until a request's status says otherwise. */
	host->may_fail = true;
	nvme_host_admin(host, "to report its ANA state", command, NVME_PAGE_BYTES, got_log);
}

static void got_log(struct nvme_host *host, uint64_t result)
{
	struct ana_group group;
	uint64_t at = 0;
	le16 count;

	if (!host->ana.offset) {
		memcpy(&count, host->page.bytes + LOG_GROUP_COUNT_OFFSET, sizeof(count));
		host->ana.groups_left = from_le16(count);
		at = LOG_HEADER_BYTES;
	}
	while (host->ana.groups_left && at + sizeof(group) <= NVME_PAGE_BYTES) {
		memcpy(&group, host->page.bytes + at, sizeof(group));
		at += sizeof(group) + (uint64_t)from_le32(group.namespace_count) * sizeof(le32);
		host->ana.groups_left--;
		if (from_le32(group.id) == host->ana.group)
			host->path->access = state_of(&group);
		if (from_le32(group.id) == host->ana.group || !from_le32(group.id))
			host->ana.groups_left = 0;
	}
	host->ana.offset += at;
	if (host->ana.groups_left)
		read_log(host);
	else
		nvme_host_open_io_queue(host);
}

void nvme_host_read_ana_state(struct nvme_host *host)
{
	if (host->ana.reported && host->ana.group)
		read_log(host);
	else
		nvme_host_open_io_queue(host);
}

/* Whatever became of the scout, the path itself is good. */
static void scout_closed(struct path *scout)
{
	struct nvme_host *host = container_of(scout, struct nvme_host, scout);

	timer_stop(&host->pause);
	if (host->closing)
		loop_defer(host->path->loop, &host->teardown);
	else
		host->path->ops->ready(host->path);
}

static void scout_overdue(struct timer *timer)
{
	nvme_host_close(&container_of(timer, struct nvme_host, pause)->scout);
}

void nvme_host_scout(struct nvme_host *host)
{
	static const struct path_ops ops = { .closed = scout_closed };
	struct path *path = host->path;

	if (!path->wants_offers || !host->many_ports) {
		path->ops->ready(path);
		return;
	}
	host->scout = *path;
	host->scout.ops = &ops;
	host->scout.discover = true;
	host->pause.expired = scout_overdue;
	timer_start(path->loop, &host->pause, MIN(SCOUT_MS, path->options->timeout_ms / 4));
	nvme_host_open(&host->scout, host->transport)->scouts_for = path;
}
