/*
 * Preloaded into a server, to cause what rxe never does. Files in $SHIM_FOLDER switch it:
 *
 *   disconnect-fails   rdma_disconnect() fails, so nothing is flushed.
 *   address-change     the next connection request reaches its listener as ADDR_CHANGE, and
 *                      the file is removed.
 *   device-failure     a named pipe, on which each byte is a DEVICE_FATAL event.
 *   refuses            once a connection is made, the provider refuses to post Send with
 *                      Invalidate and to bind a window.
 *   no-gids            a port seems to have no address, so no probe can post anything.
 *
 * It adds lines to the file `seen` there, on each refusal, registration and disconnection.
 */
#include <arpa/inet.h>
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
static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

struct path {
	char text[PATH_MAX];
};

static struct path path_of(const char *name)
{
	struct path path;

	snprintf(path.text, sizeof(path.text), "%s/%s", getenv("SHIM_FOLDER"), name);
	return path;
}

static __attribute__((format(printf, 1, 2))) void note(const char *format, ...)
{
	int fd = open(path_of("seen").text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
	va_list rest;

	va_start(rest, format);
	vdprintf(fd, format, rest);
	va_end(rest);
	close(fd);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	if (length > 4096 && (access & IBV_ACCESS_RELAXED_ORDERING))
		note("relaxed ordering\n");
	return REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
	if (access(path_of("no-gids").text, F_OK) == 0)
		return -1;
	return REAL(ibv_query_gid)(context, port_num, index, gid);
}

static int post_refusing(struct ibv_qp *qp, struct ibv_send_wr *requests, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *request = requests; request; request = request->next) {
		struct ibv_send_wr alone = *request;

		alone.next = NULL;
		if (alone.opcode == IBV_WR_SEND_WITH_INV || alone.opcode == IBV_WR_BIND_MW)
			note("refused %s\n",
			     alone.opcode == IBV_WR_BIND_MW ? "bind" : "invalidation");
		else if (real_post_send(qp, &alone, bad) == 0)
			continue;
		*bad = request;
		return EINVAL;
	}
	return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	if (!real_post_send && access(path_of("refuses").text, F_OK) == 0) {
		real_post_send = id->verbs->ops.post_send;
		id->verbs->ops.post_send = post_refusing;
	}
	return REAL(rdma_create_qp)(id, pd, qp_init_attr);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr now;
	char peer[INET_ADDRSTRLEN];

	if (id->qp && ibv_query_qp(id->qp, &now, IBV_QP_AV | IBV_QP_MIN_RNR_TIMER, &made) == 0)
		note("peer %s tos %u rnr_timer %u\n",
		     inet_ntop(AF_INET, &id->route.addr.dst_sin.sin_addr, peer, sizeof(peer)),
		     now.ah_attr.grh.traffic_class, now.min_rnr_timer);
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
