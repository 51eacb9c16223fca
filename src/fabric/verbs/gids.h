/* Native InfiniBand's own addresses. Outside this provider, a GID is an IPv6 address. */
#pragma once

#include "net/address.h"

#include <rdma/rdma_cma.h>

/* Appends the first GID of each InfiniBand port to an array on the heap. It blocks. */
void verbs_list_gids(struct address **addresses, size_t *count);

/* As rdma_bind_addr(), for an id in RDMA_PS_IB. */
int verbs_bind_gid(struct rdma_cm_id *id, const struct address *gid);

/* As address_from(), for AF_IB too. */
void verbs_address_from(struct address *address, const struct sockaddr *socket_address);
