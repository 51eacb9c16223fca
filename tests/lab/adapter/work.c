/* Posting and polling: judges each request, and keeps the account of every queue. */
#include "layer.h"

/* The carrier knows a send by its serial number under this mark, and a receive by its own id. */
#define SEND_MARK 0xada9000000000000
#define MARK_MASK 0xffff000000000000

static void break_qp(const struct qp *qp)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_ERR };

	if (qp->verbs)
		REAL(ibv_modify_qp)(qp->verbs, &attributes, IBV_QP_STATE);
}

/* A program may try things on a queue pair of its own, but not on a peer's connection. */
static int object(const struct qp *qp, const struct ibv_send_wr *wr, int code, const char *why)
{
	(qp->connected ? layer_violation : layer_note)("opcode %d %s", (int)wr->opcode, why);
	return code;
}

/* Any moment's work can complete at once, in a flush or a burst from the peer. */
static void check_room(const struct cq *cq, const struct srq *srq)
{
	size_t promised = cq->promised + (srq ? srq->posted : 0);

	if (promised > cq->granted)
		layer_violation("a completion queue of %zu entries may be sent %zu", cq->granted,
				promised);
}

static int judge(const struct qp *qp, const struct ibv_send_wr *wr)
{
	size_t bytes = 0;

	if (!((profile->opcodes | profile->failing_opcodes) & 1U << wr->opcode))
		return object(qp, wr, EINVAL, "is refused by the provider");
	if (qp->sends == qp->cap.max_send_wr)
		return object(qp, wr, ENOMEM, "finds the send queue full");
	if (wr->num_sge > (int)qp->cap.max_send_sge ||
	    (wr->opcode == IBV_WR_RDMA_READ && wr->num_sge > profile->max_sge_rd))
		return object(qp, wr, EINVAL, "has too many SGEs");
	for (int i = 0; i < wr->num_sge; i++)
		bytes += wr->sg_list[i].length;
	if ((wr->send_flags & IBV_SEND_INLINE) && !profile->ignores_inline &&
	    bytes > qp->cap.max_inline_data)
		return object(qp, wr, EINVAL, "has too much inline data");
	return 0;
}

/* The provider looks for a Write and a Send that it can join, and trusts each to have an SGE. */
static bool misleads_provider(const struct ibv_send_wr *wr)
{
	const struct ibv_send_wr *next = wr->next;

	if (!profile->reads_first_sge || wr->opcode != IBV_WR_RDMA_WRITE || !next || next->next)
		return false;
	return !wr->sg_list || (!next->sg_list && (next->opcode == IBV_WR_SEND ||
						   next->opcode == IBV_WR_SEND_WITH_INV));
}

/* An adapter has none of siw's faults (docs/rdma.md), so the program must not meet them. */
static void suit_siw(struct ibv_send_wr *wr)
{
	wr->send_flags |= IBV_SEND_SIGNALED;
	if (wr->opcode == IBV_WR_SEND_WITH_INV) {
		wr->wr.rdma.rkey = wr->invalidate_rkey;
		wr->send_flags &= ~(unsigned)IBV_SEND_INLINE;
	}
}

static int post_one(struct qp *qp, const struct ibv_send_wr *wr)
{
	struct ibv_send_wr passed = *wr, *bad;
	bool fails = profile->failing_opcodes & 1U << wr->opcode;

	passed.next = NULL;
	passed.wr_id = SEND_MARK | ++qp->last_serial;
	if (profile->ignores_inline)
		passed.send_flags &= ~(unsigned)IBV_SEND_INLINE;
	if (profile->iwarp)
		suit_siw(&passed);
	if (fails) {
		object(qp, wr, 0, "is accepted by the provider and failed by the device");
		/* As with a device, a queue pair that is not ready only refuses or flushes it. */
		fails = qp->verbs->state == IBV_QPS_RTS;
		if (fails)
			break_qp(qp);
	}
	int code = qp->device->carrier.post_send(qp->verbs, &passed, &bad);
	if (code)
		return code;

	struct send *send = layer_allocate(sizeof(*send));
	*send = (struct send){ .serial = qp->last_serial,
			       .wr_id = wr->wr_id,
			       .signalled = qp->signals_all || (wr->send_flags & IBV_SEND_SIGNALED),
			       .fails = fails };
	TAILQ_INSERT_TAIL(&qp->posted, send, link);
	if (qp->connected && !(qp->opcodes_used & 1U << wr->opcode))
		layer_note("posted opcode %d", (int)wr->opcode);
	qp->opcodes_used |= 1U << wr->opcode;
	qp->sends++;
	qp->send_cq->promised++;
	return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	pthread_mutex_lock(&layer_lock);
	struct qp *qp = layer_qp(verbs);
	int code = misleads_provider(wr) ? object(qp, wr, EFAULT, "would crash the provider") : 0;

	/* By its first send, a program has had every chance to change the timer. */
	if (qp->srq && qp->connected && !qp->last_serial && !qp->short_rnr_timer)
		layer_violation("a min_rnr_timer of 0 stalls a peer for 655 ms whenever the shared "
				"receive queue is empty");
	while (wr && !code) {
		code = judge(qp, wr);
		code = code ? code : post_one(qp, wr);
		wr = code ? wr : wr->next;
	}
	check_room(qp->send_cq, qp->send_cq == qp->recv_cq ? qp->srq : NULL);
	pthread_mutex_unlock(&layer_lock);
	if (code)
		*bad = wr;
	return code;
}

static size_t length_before(const struct ibv_recv_wr *wr, const struct ibv_recv_wr *end)
{
	size_t length = 0;

	for (; wr != end; wr = wr->next)
		length++;
	return length;
}

static int check_receives(struct ibv_recv_wr *wr, size_t room, struct ibv_recv_wr **bad)
{
	if (length_before(wr, NULL) <= room)
		return 0;
	layer_violation("a receive finds its queue full");
	*bad = wr;
	return ENOMEM;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	pthread_mutex_lock(&layer_lock);
	struct qp *qp = layer_qp(verbs);
	int code = check_receives(wr, qp->cap.max_recv_wr - qp->receives, bad);

	code = code ? code : qp->device->carrier.post_recv(verbs, wr, bad);
	size_t posted = length_before(wr, code ? *bad : NULL);
	qp->receives += posted;
	qp->recv_cq->promised += posted;
	check_room(qp->recv_cq, NULL);
	pthread_mutex_unlock(&layer_lock);
	return code;
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	pthread_mutex_lock(&layer_lock);
	struct srq *srq = layer_find(verbs, 0);
	int code = check_receives(wr, srq->capacity - srq->posted, bad);

	code = code ? code : srq->device->carrier.post_srq_recv(verbs, wr, bad);
	srq->posted += length_before(wr, code ? *bad : NULL);
	pthread_mutex_unlock(&layer_lock);
	return code;
}

/* Restores the program's id. Returns whether the adapter would have made this completion. */
static bool translate_send(struct completion *completion)
{
	struct ibv_wc *wc = &completion->wc;
	struct send *send = completion->qp ? TAILQ_FIRST(&completion->qp->posted) : NULL;

	completion->serial = wc->wr_id & ~MARK_MASK;
	while (send && send->serial != completion->serial)
		send = TAILQ_NEXT(send, link);
	if (!send)
		return false;
	wc->wr_id = send->wr_id;
	if (send->fails)
		wc->status = IBV_WC_LOC_QP_OP_ERR;
	return send->signalled || wc->status != IBV_WC_SUCCESS;
}

static void overrun(struct cq *cq)
{
	layer_violation("a completion queue of %zu entries was overrun", cq->granted);
	cq->overrun = true;
	for (struct qp *qp = LIST_FIRST(&cq->receivers); qp; qp = LIST_NEXT(qp, receiver))
		break_qp(qp);
}

static void collect(struct cq *cq)
{
	struct completion found = { 0 };

	while (cq->device->carrier.poll_cq(cq->verbs, 1, &found.wc) == 1) {
		found.qp = layer_find(cq->verbs->context, found.wc.qp_num);
		found.serial = 0;
		if ((found.wc.wr_id & MARK_MASK) == SEND_MARK && !translate_send(&found))
			continue;
		found.shared = !found.serial && found.qp && found.qp->srq;

		struct completion *kept = layer_allocate(sizeof(*kept));
		*kept = found;
		TAILQ_INSERT_TAIL(&cq->completions, kept, link);
		if (++cq->waiting > cq->granted && !cq->overrun)
			overrun(cq);
	}
}

/* A completion frees its own entry, and those of the unsignalled requests before it. */
static void retire_sends(struct qp *qp, uint64_t serial)
{
	struct send *next, *send = TAILQ_FIRST(&qp->posted);

	for (; send && send->serial <= serial; send = next) {
		next = TAILQ_NEXT(send, link);
		if (send->signalled && send->serial != serial && qp->verbs)
			continue; /* siw completes a Send before an earlier Read. */
		TAILQ_REMOVE(&qp->posted, send, link);
		free(send);
		qp->sends--;
		qp->send_cq->promised--;
	}
}

static void settle(const struct completion *completion)
{
	struct qp *qp = completion->qp;

	if (qp && completion->serial) {
		retire_sends(qp, completion->serial);
	} else if (qp && qp->srq) {
		qp->srq->posted--;
	} else if (qp) {
		qp->receives--;
		qp->recv_cq->promised--;
	}
}

static void discard(struct cq *cq, struct completion *completion)
{
	TAILQ_REMOVE(&cq->completions, completion, link);
	cq->waiting--;
	free(completion);
}

static int poll_cq(struct ibv_cq *verbs, int wanted, struct ibv_wc *wc)
{
	pthread_mutex_lock(&layer_lock);
	struct cq *cq = layer_find(verbs, 0);
	int count = 0;

	collect(cq);
	for (struct completion *next, *each = TAILQ_FIRST(&cq->completions);
	     each && count < wanted && !cq->overrun; each = next) {
		next = TAILQ_NEXT(each, link);
		wc[count++] = each->wc;
		settle(each);
		discard(cq, each);
	}
	count = cq->overrun ? -1 : count;
	pthread_mutex_unlock(&layer_lock);
	return count;
}

static void disown_completions(struct cq *cq, const struct qp *qp)
{
	size_t lost = 0;

	collect(cq);
	for (struct completion *next, *each = TAILQ_FIRST(&cq->completions); each; each = next) {
		next = TAILQ_NEXT(each, link);
		if (each->qp != qp)
			continue;
		settle(each);
		each->qp = NULL;
		if (profile->purges_cq) {
			lost += each->shared;
			discard(cq, each);
		}
	}
	if (lost)
		layer_violation("%zu shared receives were lost with a queue pair", lost);
}

void work_forget(struct qp *qp)
{
	disown_completions(qp->send_cq, qp);
	disown_completions(qp->recv_cq, qp);
	retire_sends(qp, qp->last_serial);
	qp->recv_cq->promised -= qp->receives;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	if (!(profile->window_types & 1U << type)) {
		layer_note("refused a window of type %d", (int)type);
		errno = EOPNOTSUPP;
		return NULL;
	}
	pthread_mutex_lock(&layer_lock);
	const struct device *device = layer_find(pd->context, 0);
	pthread_mutex_unlock(&layer_lock);
	return device->carrier.alloc_mw(pd, type);
}

void work_take_over(struct ibv_context_ops *ops)
{
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->post_srq_recv = post_srq_recv;
	ops->poll_cq = poll_cq;
	ops->alloc_mw = alloc_mw;
}
