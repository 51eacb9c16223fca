/* The NVMe-oF host. */
#pragma once

#include "initiator/initiator.h"

extern const struct initiator nvme_rdma_initiator, nvme_tcp_initiator;
