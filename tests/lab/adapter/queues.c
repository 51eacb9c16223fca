/* Makes and destroys queues, within the adapter's limits and at its cost in locked memory. */
#include <sys/mman.h>
#include <sys/param.h>

#include "layer.h"

static void *refuse(int code, const char *what)
{
	layer_note("refused %s", what);
	errno = code;
	return NULL;
}

static void unpin(struct pin *pin)
{
	int saved = errno;

	if (pin->mr) {
		void *base = pin->mr->addr;
		size_t bytes = pin->mr->length;

		ibv_dereg_mr(pin->mr);
		munmap(base, bytes);
	}
	if (pin->pd)
		ibv_dealloc_pd(pin->pd);
	errno = saved;
}

/* A program that counts as the provider does stops before the kernel has to refuse. */
static bool pin(struct pin *pin, struct ibv_context *context, size_t bytes, const char *what)
{
	void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (base == MAP_FAILED)
		return false;
	pin->pd = ibv_alloc_pd(context);
	pin->mr = pin->pd ? ibv_reg_mr(pin->pd, base, bytes, IBV_ACCESS_LOCAL_WRITE) : NULL;
	if (pin->mr)
		return true;
	if (errno == ENOMEM)
		layer_violation("no locked memory is left for the %zu KiB of a %s", bytes / 1024,
				what);
	munmap(base, bytes);
	unpin(pin);
	return false;
}

static struct device *device_of(const struct ibv_context *context)
{
	pthread_mutex_lock(&layer_lock);
	struct device *device = layer_find(context, 0);
	pthread_mutex_unlock(&layer_lock);
	return device;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	struct device *device = device_of(context);
	struct pin memory = { 0 };

	if (cqe < 1 || cqe > device->limits.max_cqe)
		return refuse(EINVAL, "the size of a completion queue");
	if (profile->pinned &&
	    !pin(&memory, context, profile->pinned->cq((size_t)cqe), "completion queue"))
		return NULL;

	/* The carrier has room for one more, so that it is the layer that sees an overrun. */
	size_t granted = profile->cq_entries ? profile->cq_entries((size_t)cqe) : (size_t)cqe;
	struct ibv_cq *verbs =
		REAL(ibv_create_cq)(context, MIN((int)granted + 1, device->limits.max_cqe),
				    cq_context, channel, comp_vector);
	if (!verbs) {
		unpin(&memory);
		return NULL;
	}
	verbs->cqe = (int)granted;

	struct cq *cq = layer_allocate(sizeof(*cq));
	*cq = (struct cq){
		{ verbs, 0 }, .verbs = verbs, .device = device, .pin = memory, .granted = granted
	};
	TAILQ_INIT(&cq->completions);
	pthread_mutex_lock(&layer_lock);
	layer_add(&cq->key);
	pthread_mutex_unlock(&layer_lock);
	return verbs;
}

/*
 * A record is taken out before its object is destroyed, because another thread may be given the
 * same address at once.
 */
static void *take_record(const void *object)
{
	pthread_mutex_lock(&layer_lock);
	struct key *key = layer_find(object, 0);
	layer_remove(key);
	pthread_mutex_unlock(&layer_lock);
	return key;
}

static int keep_record(struct key *key, int code)
{
	layer_violation("a queue could not be destroyed (errno %d)", code);
	pthread_mutex_lock(&layer_lock);
	layer_add(key);
	pthread_mutex_unlock(&layer_lock);
	return code;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct cq *record = take_record(cq);
	int code = REAL(ibv_destroy_cq)(cq);
	size_t lost = 0;

	if (code)
		return keep_record(&record->key, code);
	for (struct completion *next, *each = TAILQ_FIRST(&record->completions); each;
	     each = next) {
		next = TAILQ_NEXT(each, link);
		lost += each->shared;
		free(each);
	}
	if (lost)
		layer_violation("%zu shared receives were lost with a completion queue", lost);
	unpin(&record->pin);
	free(record);
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	struct device *device = device_of(pd->context);
	struct ibv_srq_init_attr asked = *srq_init_attr;
	size_t entries = asked.attr.max_wr;
	struct pin memory = { 0 };

	if (!profile->max_srq_wr)
		return refuse(EOPNOTSUPP, "a shared receive queue");
	if (entries > (size_t)device->limits.max_srq_wr ||
	    asked.attr.max_sge > (unsigned)device->limits.max_srq_sge)
		return refuse(EINVAL, "the size of a shared receive queue");
	if (profile->pinned &&
	    !pin(&memory, pd->context, profile->pinned->srq(entries), "shared receive queue"))
		return NULL;

	struct ibv_srq *verbs = REAL(ibv_create_srq)(pd, &asked);
	if (!verbs) {
		unpin(&memory);
		return NULL;
	}

	struct srq *srq = layer_allocate(sizeof(*srq));
	*srq = (struct srq){ { verbs, 0 }, .device = device, .pin = memory, .capacity = entries };
	pthread_mutex_lock(&layer_lock);
	layer_add(&srq->key);
	pthread_mutex_unlock(&layer_lock);
	layer_note("made a shared receive queue");
	return verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	struct srq *record = take_record(srq);
	int code = REAL(ibv_destroy_srq)(srq);

	if (code)
		return keep_record(&record->key, code);
	unpin(&record->pin);
	free(record);
	return 0;
}

static void add_qp(struct ibv_qp *verbs, const struct ibv_qp_init_attr *attributes,
		   const struct pin *memory)
{
	struct qp *qp = layer_allocate(sizeof(*qp));

	pthread_mutex_lock(&layer_lock);
	*qp = (struct qp){
		.key = { verbs->context, verbs->qp_num },
		.verbs = verbs,
		.device = layer_find(verbs->context, 0),
		.pin = *memory,
		.cap = attributes->cap,
		.send_cq = layer_find(attributes->send_cq, 0),
		.recv_cq = layer_find(attributes->recv_cq, 0),
		.srq = layer_find(attributes->srq, 0),
		.signals_all = attributes->sq_sig_all,
	};
	TAILQ_INIT(&qp->posted);
	LIST_INSERT_HEAD(&qp->recv_cq->receivers, qp, receiver);
	layer_add(&qp->key);
	pthread_mutex_unlock(&layer_lock);
}

/* Grants just what was asked for. Most providers round up, but by amounts that change. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const struct ibv_device_attr *limits = &device_of(pd->context)->limits;
	struct ibv_qp_cap *cap = &qp_init_attr->cap;
	struct pin memory = { 0 };

	if (qp_init_attr->srq)
		cap->max_recv_wr = cap->max_recv_sge = 0;
	if (profile->ignores_inline)
		cap->max_inline_data = 0;
	if (MAX(cap->max_send_wr, cap->max_recv_wr) > (unsigned)limits->max_qp_wr)
		return refuse(EINVAL, "the depth of a queue pair");
	if (MAX(cap->max_send_sge, cap->max_recv_sge) > (unsigned)limits->max_sge)
		return refuse(EINVAL, "the SGEs of a queue pair");
	if (cap->max_inline_data > profile->max_inline)
		return refuse(EINVAL, "the inline data of a queue pair");
	if (profile->pinned && !pin(&memory, pd->context, profile->pinned->qp(cap), "queue pair"))
		return NULL;

	struct ibv_qp_init_attr asked = *qp_init_attr;
	struct ibv_qp *verbs = REAL(ibv_create_qp)(pd, &asked);
	if (verbs)
		add_qp(verbs, qp_init_attr, &memory);
	else
		unpin(&memory);
	return verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	int code = REAL(ibv_modify_qp)(qp, attr, attr_mask);

	pthread_mutex_lock(&layer_lock);
	if (!code && (attr_mask & IBV_QP_MIN_RNR_TIMER))
		layer_qp(qp)->short_rnr_timer = attr->min_rnr_timer != 0;
	pthread_mutex_unlock(&layer_lock);
	return code;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	pthread_mutex_lock(&layer_lock);
	struct qp *record = layer_qp(qp);
	int code = 0;

	/* The real call waits for the program to acknowledge events, which may need the lock. */
	record->verbs = NULL;
	pthread_mutex_unlock(&layer_lock);
	code = REAL(ibv_destroy_qp)(qp);
	pthread_mutex_lock(&layer_lock);
	if (code) {
		record->verbs = qp;
		layer_violation("a queue pair could not be destroyed (errno %d)", code);
	} else {
		work_forget(record);
		LIST_REMOVE(record, receiver);
		if (layer_find(record->key.object, record->key.number) == record)
			layer_remove(&record->key);
	}
	pthread_mutex_unlock(&layer_lock);
	if (!code) {
		unpin(&record->pin);
		free(record);
	}
	return code;
}
