#include "fabric/verbs/device.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/numa.h"

struct work_queue verbs_work_queue = {
	.lock = PTHREAD_MUTEX_INITIALIZER,
	.waiting = { &verbs_work_queue.waiting, &verbs_work_queue.waiting },
	.width = 8,
};

static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list devices = { &devices, &devices };

static struct {
	pthread_mutex_t lock;
	struct rdma_event_channel *channel;
	unsigned users;
} parking = { .lock = PTHREAD_MUTEX_INITIALIZER };

int verbs_set_nonblocking(int fd)
{
	return fcntl(fd, F_SETFL, O_NONBLOCK) ? verbs_errno() : 0;
}

static int open_parking(struct verbs_id *cm)
{
	pthread_mutex_lock(&parking.lock);
	if (!parking.users)
		parking.channel = rdma_create_event_channel();
	cm->channel = parking.channel;
	parking.users += cm->channel != NULL;
	pthread_mutex_unlock(&parking.lock);
	return cm->channel ? 0 : verbs_errno();
}

static int open_own_channel(struct verbs_id *cm)
{
	cm->channel = rdma_create_event_channel();
	return cm->channel ? verbs_set_nonblocking(cm->channel->fd) : verbs_errno();
}

static void close_channel(struct rdma_event_channel *channel)
{
	pthread_mutex_lock(&parking.lock);
	bool shared = channel == parking.channel;
	bool last = !shared || --parking.users == 0;

	if (shared && last)
		parking.channel = NULL;
	pthread_mutex_unlock(&parking.lock);
	if (last)
		rdma_destroy_event_channel(channel);
}

int verbs_id_open(struct verbs_id *cm, enum rdma_port_space space, bool listens, uint8_t tos)
{
	int code = listens ? open_own_channel(cm) : open_parking(cm);

	if (code)
		return code;
	/* Without the option, the port's own default holds. */
	if (rdma_create_id(cm->channel, &cm->id, NULL, space) ||
	    (tos && rdma_set_option(cm->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos))))
		return verbs_errno();
	return 0;
}

int verbs_id_adopt(struct verbs_id *cm, struct rdma_cm_id *requested)
{
	int code = open_parking(cm);

	cm->id = requested;
	if (!code && rdma_migrate_id(requested, cm->channel))
		code = verbs_errno();
	return code;
}

static struct verbs_device *find_or_add(struct ibv_context *context)
{
	list_for_each (device, &devices, struct verbs_device, link)
		if (device->context == context)
			return device;

	struct verbs_device *device = NEW(struct verbs_device);
	device->context = context;
	device->numa_node = numa_node_of(context->device->ibdev_path);
	pthread_mutex_init(&device->probe_lock, NULL);
	if (verbs_set_nonblocking(context->async_fd) == 0 &&
	    ibv_query_device(context, &device->limits) == 0)
		device->pd = ibv_alloc_pd(context);
	if (!device->pd) {
		free(device);
		return NULL;
	}
	list_append(&devices, &device->link);
	return device;
}

int verbs_id_attach(struct verbs_id *cm)
{
	pthread_mutex_lock(&devices_lock);
	cm->device = find_or_add(cm->id->verbs);
	int code = cm->device ? 0 : verbs_errno();
	if (cm->device)
		cm->device->users++;
	pthread_mutex_unlock(&devices_lock);
	return code;
}

void verbs_device_probe(struct verbs_device *device)
{
	pthread_mutex_lock(&device->probe_lock);
	if (!device->probed) {
		verbs_probe(device->pd, &device->limits, &device->found);
		device->has_bound = device->found.windows && device->found.posted;
	}
	device->probed = true;
	pthread_mutex_unlock(&device->probe_lock);
}

bool verbs_device_gone(struct verbs_device *device)
{
	if (access(device->context->device->dev_path, F_OK) && errno == ENOENT)
		atomic_store(&device->removed, true);
	return atomic_load(&device->removed);
}

void verbs_close_behind(int fd)
{
	int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);

	if (nothing < 0)
		return;
	dup3(nothing, fd, O_CLOEXEC);
	close(nothing);
}

/*
 * Linux cannot finish removing rxe or siw while a process has the device open, and librdmacm (44)
 * never closes the last device of a machine. So replace its descriptors with /dev/null. The
 * descriptors stay, for librdmacm to close when it notices.
 */
static void let_go(struct ibv_context *context)
{
	verbs_close_behind(context->cmd_fd);
	verbs_close_behind(context->async_fd);
}

void verbs_id_close(struct verbs_id *cm)
{
	struct verbs_device *device = cm->device;

	pthread_mutex_lock(&devices_lock);
	if (device && --device->users == 0) {
		ibv_dealloc_pd(device->pd);
		if (verbs_device_gone(device))
			let_go(device->context);
		list_remove(&device->link);
		free(device);
	}
	pthread_mutex_unlock(&devices_lock);
	if (cm->id)
		rdma_destroy_id(cm->id);
	if (cm->channel)
		close_channel(cm->channel);
	*cm = (struct verbs_id){ 0 };
}
