/* The machine's devices, for showing to a person. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/numa.h"
#include "fabric/verbs/device.h"

/* An NVMe I/O queue of Linux's default size, without data in its capsules. */
static const struct fabric_params typical = { .receive_depth = 128,
					      .receive_bytes = 64,
					      .send_depth = 128 };

static void name_driver(struct ibv_device *device, uint32_t vendor, struct fabric_device *out)
{
	char path[PATH_MAX], target[PATH_MAX] = "";

	snprintf(path, sizeof(path), "%s/device/driver", device->ibdev_path);
	snprintf(out->driver, sizeof(out->driver), "%.63s",
		 vendor == VERBS_VENDOR_RXE			  ? "rxe"
		 : vendor == VERBS_VENDOR_SIW			  ? "siw"
		 : readlink(path, target, sizeof(target) - 1) > 0 ? basename(target)
								  : "unknown");
}

static const char *transport_of(struct ibv_context *context)
{
	struct ibv_port_attr port;

	if (verbs_is_iwarp(context))
		return "iWARP";
	return ibv_query_port(context, 1, &port) == 0 && port.link_layer == IBV_LINK_LAYER_ETHERNET
		       ? "RoCE"
		       : "InfiniBand";
}

static void describe(struct ibv_device *device, struct fabric_device *out)
{
	struct ibv_context *context = ibv_open_device(device);
	struct ibv_device_attr limits = { 0 };
	struct ibv_pd *pd =
		context && ibv_query_device(context, &limits) == 0 ? ibv_alloc_pd(context) : NULL;

	out->error = pd ? 0 : verbs_errno();
	out->transport = context ? transport_of(context) : "unknown";
	out->vendor_id = limits.vendor_id;
	out->numa_node = numa_node_of(device->ibdev_path);
	snprintf(out->name, sizeof(out->name), "%s", ibv_get_device_name(device));
	name_driver(device, limits.vendor_id, out);
	if (pd) {
		verbs_probe(pd, &limits, &out->abilities);
		out->connection_bytes =
			pinned_connection_bytes(verbs_queue_costs(&limits), &typical);
		ibv_dealloc_pd(pd);
	}
	if (context)
		ibv_close_device(context);
}

size_t fabric_describe_devices(struct fabric_device **devices)
{
	int count = 0;
	struct ibv_device **list = fabric_has_devices() ? ibv_get_device_list(&count) : NULL;

	*devices = NULL;
	if (!list)
		return 0;
	*devices = NEW_ARRAY(struct fabric_device, (size_t)count);
	for (int i = 0; i < count; i++)
		describe(list[i], &(*devices)[i]);
	ibv_free_device_list(list);
	return (size_t)count;
}
