#include "net/changes.h"

#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"

#define KERNEL_UEVENTS 1

/* An overrun counts as a change, since it may have hidden one. */
static void read_event(struct changes *changes, int fd,
		       bool (*matters)(const void *event, size_t length))
{
	ssize_t count = recv(fd, changes->loop->scratch, LOOP_SCRATCH_BYTES, 0);

	if (count < 0 ? errno == ENOBUFS : matters(changes->loop->scratch, (size_t)count))
		changes->changed(changes);
}

/*
 * Linux announces an IPv4 address before it adds the local route that bind() looks for, so that
 * route is a change too. No other route is.
 */
static bool is_about_an_address(const void *event, size_t length)
{
	struct {
		struct nlmsghdr header;
		struct rtmsg route;
	} message = { 0 };

	memcpy(&message, event, MIN(length, sizeof(message)));
	return (message.header.nlmsg_type != RTM_NEWROUTE &&
		message.header.nlmsg_type != RTM_DELROUTE) ||
	       message.route.rtm_type == RTN_LOCAL;
}

static bool is_about_rdma(const void *event, size_t length)
{
	return memmem(event, length, "infiniband", strlen("infiniband"));
}

static void routes_ready(struct watch *watch, uint32_t events)
{
	read_event(container_of(watch, struct changes, routes), watch->fd, is_about_an_address);
}

static void devices_ready(struct watch *watch, uint32_t events)
{
	read_event(container_of(watch, struct changes, devices), watch->fd, is_about_rdma);
}

static void subscribe(struct loop *loop, struct watch *watch, int protocol, uint32_t groups)
{
	struct sockaddr_nl address = { .nl_family = AF_NETLINK, .nl_groups = groups };

	watch->fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol);
	if (watch->fd < 0 || bind(watch->fd, (struct sockaddr *)&address, sizeof(address)) ||
	    loop_watch(loop, watch, EPOLLIN))
		log_limited("cannot follow new addresses and RDMA devices: netlink: %s",
			    strerror(errno));
}

void changes_start(struct changes *changes, struct loop *loop, void (*changed)(struct changes *))
{
	*changes = (struct changes){
		.loop = loop,
		.changed = changed,
		.routes.ready = routes_ready,
		.devices.ready = devices_ready,
	};
	subscribe(loop, &changes->routes, NETLINK_ROUTE,
		  RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_IFADDR);
	subscribe(loop, &changes->devices, NETLINK_KOBJECT_UEVENT, KERNEL_UEVENTS);
}

static void unsubscribe(struct loop *loop, struct watch *watch)
{
	loop_watch(loop, watch, 0);
	if (watch->fd >= 0)
		close(watch->fd);
}

void changes_stop(struct changes *changes)
{
	unsubscribe(changes->loop, &changes->routes);
	unsubscribe(changes->loop, &changes->devices);
}

bool changes_address_absent(const struct address *address)
{
	struct address any_port = *address;
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return false;
	address_set_port(&any_port, 0);

	bool absent = bind(fd, &any_port.any, address_length(address)) &&
		      (errno == EADDRNOTAVAIL || errno == ENODEV);

	close(fd);
	return absent;
}
