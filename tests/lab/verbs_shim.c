/*
 * Preloaded into a server, to cause what rxe never does. Files in $SHIM_FOLDER switch it:
 *
 *   disconnect-fails   rdma_disconnect() fails, so nothing is flushed.
 *   address-change     the next connection request reaches its listener as ADDR_CHANGE, and
 *                      the file is removed.
 *   device-failure     a named pipe, on which each byte is a DEVICE_FATAL event.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <rdma/rdma_cma.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static _Thread_local struct rdma_cm_event *disguised;
static int async_fd = -1, failures = -1;

struct path {
	char text[PATH_MAX];
};

static struct path path_of(const char *name)
{
	struct path path;

	snprintf(path.text, sizeof(path.text), "%s/%s", getenv("SHIM_FOLDER"), name);
	return path;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	if (access(path_of("disconnect-fails").text, F_OK))
		return REAL(rdma_disconnect)(id);
	errno = EINVAL;
	return -1;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	int result = REAL(rdma_get_cm_event)(channel, event);

	if (!result && (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST &&
	    unlink(path_of("address-change").text) == 0) {
		(*event)->event = RDMA_CM_EVENT_ADDR_CHANGE;
		disguised = *event;
	}
	return result;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	struct rdma_cm_id *unwanted = event == disguised ? event->id : NULL;
	int result = REAL(rdma_ack_cm_event)(event);

	if (unwanted) {
		disguised = NULL;
		rdma_destroy_id(unwanted);
	}
	return result;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);

	if (context && failures < 0) {
		async_fd = context->async_fd;
		failures = open(path_of("device-failure").text, O_RDWR | O_NONBLOCK | O_CLOEXEC);
	}
	return context;
}

/* ferry waits for a device's events on a duplicate of its descriptor. */
int fcntl(int fd, int cmd, ...)
{
	va_list rest;

	va_start(rest, cmd);
	long argument = va_arg(rest, long);
	va_end(rest);
	if (cmd == F_DUPFD_CLOEXEC && fd == async_fd && failures >= 0)
		fd = failures;
	return (int)syscall(SYS_fcntl, fd, cmd, argument);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	char byte;

	if (failures < 0 || read(failures, &byte, 1) != 1)
		return REAL(ibv_get_async_event)(context, event);
	event->event_type = IBV_EVENT_DEVICE_FATAL;
	return 0;
}
