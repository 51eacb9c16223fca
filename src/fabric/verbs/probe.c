#include "fabric/verbs/probe.h"

#include <unistd.h>

#include "fabric/verbs/device.h"

#define TRIED_DEPTH_MAX 1024 /* A deeper queue would pin too much for a trial. */
#define SMALL_DEPTH 4
#define GIDS_MAX 256
#define COMPLETION_WAIT_MS 1000

/* A queue pair that is connected to itself, and what it needs. */
struct trial {
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_mw *mw;
	unsigned inline_bytes; /* As granted. hfi1 takes any request, and grants none. */
	uint8_t memory[64];
};

/* From each provider's arithmetic in rdma-core, for our 2 SGEs and 64 inline bytes. */
static const struct {
	uint32_t vendor;
	struct queue_costs costs;
} providers[] = {
	/* mlx5: 320 bytes a request, in a ring whose size in bytes is a power of two. */
	{ 0x02c9, { { 512, 0 }, { 16, 0 }, { 64, 1 }, { 64, 1 } } },
	/* bnxt_re: fixed slots, a PSN table beside the sends, and twice the completions. */
	{ 0x14e4, { { 144, 129 }, { 128, 1 }, { 64, 1 }, { 128, 1 } } },
	/* irdma: four quanta of 32 bytes a request, and 258 quanta in reserve. */
	{ 0x8086, { { 128, 65 }, { 32, 1 }, { 64, 1 }, { 32, 1 } } },
	/* qedr: room for the longest request in each entry. */
	{ 0x1077, { { 288, 0 }, { 64, 0 }, { 32, 1 }, { 80, 0 } } },
	/* cxgb4, hfi1, rxe and siw map the kernel's memory, which the limit does not count. */
	{ .vendor = 0x1425 },
	{ .vendor = 0x1175 },
	{ .vendor = VERBS_VENDOR_RXE },
	{ .vendor = VERBS_VENDOR_SIW },
};

const struct queue_costs *verbs_queue_costs(const struct ibv_device_attr *limits)
{
	for (size_t i = 0; i < ARRAY_SIZE(providers); i++)
		if (providers[i].vendor == limits->vendor_id)
			return &providers[i].costs;
	return &providers[0].costs; /* The dearest. */
}

static void destroy_queues(struct trial *trial)
{
	if (trial->qp)
		ibv_destroy_qp(trial->qp);
	if (trial->cq)
		ibv_destroy_cq(trial->cq);
	trial->qp = NULL;
	trial->cq = NULL;
}

/* The queues' context is no alarm, so their asynchronous events reach nobody. */
static bool create_queues(struct trial *trial, unsigned depth, unsigned inline_bytes)
{
	destroy_queues(trial);
	trial->cq = ibv_create_cq(trial->pd->context, (int)pinned_completions(depth, depth), trial,
				  NULL, 0);

	struct ibv_qp_init_attr attributes = {
		.qp_context = trial,
		.send_cq = trial->cq,
		.recv_cq = trial->cq,
		.cap = { depth, depth, VERBS_SEND_SGES, 1, inline_bytes },
		.qp_type = IBV_QPT_RC,
	};

	trial->qp = trial->cq ? ibv_create_qp(trial->pd, &attributes) : NULL;
	trial->inline_bytes = attributes.cap.max_inline_data;
	return trial->qp;
}

static unsigned find_inline_bytes(struct trial *trial)
{
	unsigned bytes = 64;

	while (bytes && !create_queues(trial, SMALL_DEPTH, bytes))
		bytes -= 16;
	return MIN(bytes, trial->inline_bytes);
}

static unsigned find_depth(struct trial *trial, unsigned claimed, unsigned inline_bytes)
{
	unsigned depth = MIN(claimed, TRIED_DEPTH_MAX);

	if (create_queues(trial, depth, inline_bytes))
		return claimed;
	for (depth /= 2; depth; depth /= 2)
		if (create_queues(trial, depth, inline_bytes))
			return depth;
	return claimed; /* The cause is not the depth, and each connection will report it. */
}

static bool has_shared_receives(struct ibv_pd *pd)
{
	struct ibv_srq_init_attr attributes = { .attr = { .max_wr = SMALL_DEPTH, .max_sge = 1 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &attributes);

	if (srq)
		ibv_destroy_srq(srq);
	return srq;
}

/* A port's own address. On RoCE an IPv4 address is the surest to resolve, so it is preferred. */
static bool find_own_address(struct ibv_context *context, uint8_t number, struct ibv_ah_attr *own)
{
	struct ibv_port_attr port;
	bool found = false;

	if (ibv_query_port(context, number, &port) || port.state != IBV_PORT_ACTIVE)
		return false;
	*own = (struct ibv_ah_attr){ .dlid = port.lid, .port_num = number, .grh.hop_limit = 1 };
	if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
		return true;
	own->is_global = true;
	for (int index = 0; index < MIN(port.gid_tbl_len, GIDS_MAX); index++) {
		union ibv_gid gid;

		if (ibv_query_gid(context, number, index, &gid) || all_zero(&gid, sizeof(gid)))
			continue;
		own->grh.dgid = gid;
		own->grh.sgid_index = (uint8_t)index;
		found = true;
		if (!gid.global.subnet_prefix)
			break;
	}
	return found;
}

static bool connect_to_itself(struct ibv_qp *qp, uint8_t port)
{
	static const struct {
		enum ibv_qp_state state;
		int mask;
	} steps[] = {
		{ IBV_QPS_RESET, 0 },
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER },
		{ IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC },
	};
	struct ibv_qp_attr attributes = {
		.port_num = port,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.timeout = 18,
		.retry_cnt = 7,
		.min_rnr_timer = 1,
	};

	if (!find_own_address(qp->context, port, &attributes.ah_attr))
		return false;
	for (size_t i = qp->state == IBV_QPS_RESET; i < ARRAY_SIZE(steps); i++) {
		attributes.qp_state = steps[i].state;
		if (ibv_modify_qp(qp, &attributes, IBV_QP_STATE | steps[i].mask))
			return false;
	}
	return true;
}

static enum ibv_wc_status execute(struct trial *trial, struct ibv_send_wr *request)
{
	struct ibv_send_wr *bad;
	struct ibv_wc completion;
	int count = 0;

	request->send_flags = IBV_SEND_SIGNALED;
	if (ibv_post_send(trial->qp, request, &bad))
		return IBV_WC_LOC_QP_OP_ERR;
	for (int waited_ms = 0; waited_ms < COMPLETION_WAIT_MS; waited_ms++) {
		count = ibv_poll_cq(trial->cq, 1, &completion);
		if (count)
			break;
		usleep(1000);
	}
	return count == 1 ? completion.status : IBV_WC_GENERAL_ERR;
}

static bool binds_and_unbinds(struct trial *trial)
{
	uint32_t key = ibv_inc_rkey(trial->mw->rkey);
	struct ibv_send_wr unbind = { .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = key };
	struct ibv_send_wr bind = {
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { trial->mw,
			     key,
			     { trial->mr, (uintptr_t)trial->memory, sizeof(trial->memory),
			       IBV_ACCESS_REMOTE_READ } },
	};

	return execute(trial, &bind) == IBV_WC_SUCCESS && execute(trial, &unbind) == IBV_WC_SUCCESS;
}

/*
 * No receive is posted, so a Send that gets out is turned away before its key matters. bnxt_re's
 * provider refuses it up to rdma-core 46; later ones take it, and it fails as a bad operation.
 */
static bool sends_invalidation(struct trial *trial)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND_WITH_INV };

	return execute(trial, &send) == IBV_WC_RNR_RETRY_EXC_ERR;
}

static bool loop_back(struct trial *trial, const struct ibv_device_attr *limits)
{
	/* An iWARP queue pair can be connected only through TCP. */
	if (verbs_is_iwarp(trial->pd->context) || !create_queues(trial, SMALL_DEPTH, 0))
		return false;
	for (unsigned port = 1; port <= limits->phys_port_cnt; port++)
		if (connect_to_itself(trial->qp, (uint8_t)port))
			return true;
	return false;
}

static bool registers(struct trial *trial, unsigned access)
{
	if (trial->mr)
		ibv_dereg_mr(trial->mr);
	trial->mr = ibv_reg_mr_iova2(trial->pd, trial->memory, sizeof(trial->memory),
				     (uintptr_t)trial->memory, IBV_ACCESS_LOCAL_WRITE | access);
	return trial->mr;
}

void verbs_probe(struct ibv_pd *pd, const struct ibv_device_attr *limits,
		 struct fabric_abilities *found)
{
	struct trial trial = { .pd = pd };

	*found = (struct fabric_abilities){
		.send_sges = (unsigned)limits->max_sge,
		.shared_receives = limits->max_srq && has_shared_receives(pd),
		.relaxed_ordering = registers(&trial, IBV_ACCESS_RELAXED_ORDERING),
	};
	found->inline_bytes = find_inline_bytes(&trial);
	found->depth = find_depth(
		&trial, (unsigned)MIN(limits->max_qp_wr, (limits->max_cqe - COMPLETIONS_SPARE) / 2),
		found->inline_bytes);
	if (registers(&trial, IBV_ACCESS_MW_BIND))
		trial.mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	found->windows = trial.mw;

	found->posted = loop_back(&trial, limits);
	if (found->posted && trial.mw) {
		found->windows = binds_and_unbinds(&trial);
		if (!found->windows) /* The failure may have broken the queue pair. */
			found->posted = loop_back(&trial, limits);
	}
	/* RFC 5040 requires it of iWARP. Elsewhere a plain Send is the safe choice when in doubt.
	 */
	found->invalidates =
		found->posted ? sends_invalidation(&trial) : verbs_is_iwarp(pd->context);

	if (trial.mw)
		ibv_dealloc_mw(trial.mw);
	destroy_queues(&trial);
	if (trial.mr)
		ibv_dereg_mr(trial.mr);
}
