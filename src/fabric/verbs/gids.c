#include "fabric/verbs/gids.h"

#include "base/files.h"

#include <glob.h>
#include <infiniband/ib.h>
#include <limits.h>
#include <stdio.h>

static bool read_port(const char *port, const char *name, char *out, size_t size)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", port, name);
	return file_read_line(path, out, size);
}

void verbs_list_gids(struct address **addresses, size_t *count)
{
	char layer[16], gid[INET6_ADDRSTRLEN];
	glob_t ports;

	if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports))
		return;
	*addresses = must(reallocarray(*addresses, *count + ports.gl_pathc, sizeof(**addresses)));
	for (char **port = ports.gl_pathv; *port; port++)
		*count += read_port(*port, "link_layer", layer, sizeof(layer)) &&
			  strcmp(layer, "InfiniBand") == 0 &&
			  read_port(*port, "gids/0", gid, sizeof(gid)) &&
			  address_parse(&(*addresses)[*count], gid);
	globfree(&ports);
}

int verbs_bind_gid(struct rdma_cm_id *id, const struct address *gid)
{
	struct sockaddr_ib native = {
		.sib_family = AF_IB,
		.sib_pkey = htobe16(UINT16_MAX), /* The default partition. */
		.sib_sid = htobe64(RDMA_IB_PS_IB | address_port(gid)),
		.sib_sid_mask = UINT64_MAX,
	};

	memcpy(&native.sib_addr, &gid->v6.sin6_addr, sizeof(native.sib_addr));
	return rdma_bind_addr(id, (struct sockaddr *)&native);
}

void verbs_address_from(struct address *address, const struct sockaddr *socket_address)
{
	struct sockaddr_ib native;

	if (address_from(address, socket_address) || socket_address->sa_family != AF_IB)
		return;
	memcpy(&native, socket_address, sizeof(native));
	address->v6.sin6_family = AF_INET6;
	memcpy(&address->v6.sin6_addr, &native.sib_addr, sizeof(native.sib_addr));
	address_set_port(address, (uint16_t)be64toh(native.sib_sid));
}
