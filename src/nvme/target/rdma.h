/* A queue of the target over NVMe/RDMA, for rdma.c and rdma_handover.c. */
#pragma once

#include "nvme/target/core.h"

/* Owned by its loop, and freed when the connection has closed. */
struct rdma_queue {
	struct nvme_queue core;
	struct fabric_conn *conn;
	/* A host can see a response, and send again, before we have seen that Send finish. */
	struct list early;
	struct task resume;
};

static inline struct rdma_queue *rdma_queue_of(struct nvme_queue *core)
{
	return container_of(core, struct rdma_queue, core);
}

extern const struct fabric_conn_ops nvme_rdma_conn_ops;

/* NULL if the portal admits no further connection. */
struct rdma_queue *nvme_rdma_queue_create(struct portal *portal, struct fabric_conn *conn,
					  const struct nvme_rdma_request *request);
