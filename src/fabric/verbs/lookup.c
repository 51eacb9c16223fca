/* What reports ask of rdma-core, apart from any connection. */
#include "fabric/lookup.h"

#include <dlfcn.h>
#include <limits.h>
#include <rdma/rdma_cma.h>

#include "base/text.h"

int fabric_port_at(const struct address *address, struct fabric_port *port)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct address local = *address;
	struct rdma_cm_id *id;

	if (!channel)
		return -errno;

	int code = rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ? -errno : 0;

	if (!code) {
		/* A wildcard or loopback address is bound, but to no device. */
		code = rdma_bind_addr(id, &local.any) ? -errno : id->verbs ? 0 : -ENODEV;
		if (!code) {
			text_copy(port->device, sizeof(port->device),
				  ibv_get_device_name(id->verbs->device));
			port->number = id->port_num;
		}
		rdma_destroy_id(id);
	}
	rdma_destroy_event_channel(channel);
	return code;
}

unsigned fabric_port_mtu(const struct fabric_port *port)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;
	struct ibv_port_attr attributes;
	unsigned bytes = 0;

	for (size_t i = 0; devices && devices[i] && !context; i++)
		if (strcmp(ibv_get_device_name(devices[i]), port->device) == 0)
			context = ibv_open_device(devices[i]);
	if (context && !ibv_query_port(context, (uint8_t)port->number, &attributes))
		bytes = 128U << attributes.active_mtu; /* IBV_MTU_256 is 1. */
	if (context)
		ibv_close_device(context);
	if (devices)
		ibv_free_device_list(devices);
	return bytes;
}

/* No call gives the version. The library's file is libibverbs.so.1.ABI.VERSION. */
void fabric_rdma_core_version(char *out, size_t size)
{
	char path[PATH_MAX];
	Dl_info library;
	const char *at = NULL;

	if (dladdr(ibv_node_type_str(IBV_NODE_CA), &library) && realpath(library.dli_fname, path))
		at = strstr(path, "libibverbs.so.1.");
	if (at)
		at = strchr(at + strlen("libibverbs.so.1."), '.');
	text_copy(out, size, at ? at + 1 : "unknown");
}
