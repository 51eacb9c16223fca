#include "fabric/verbs/memory.h"

#include <sys/mman.h>

#include "base/log.h"
#include "base/numa.h"
#include "fabric/pinned.h"

#define POST_BATCH 32
#define HOSTS_EXPECTED 4
#define UNSHARED_BYTES_MAX (4 * MIB)

static pthread_mutex_t arenas_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list arenas = { &arenas, &arenas };

/*
 * Relaxed ordering lets the adapter's writes to memory pass each other, though never the completion
 * that follows them. That is safe because nothing here learns of data by looking at memory.
 */
static int pin(struct ibv_mr **mr, const struct verbs_arena *arena, void *base, size_t bytes,
	       unsigned access, enum pinned_use use, struct error *err)
{
	struct ibv_pd *pd = arena->pd;
	int code = pinned_charge(use, bytes, err);

	if (code)
		return code;
	access |= IBV_ACCESS_LOCAL_WRITE;
	if (arena->device->found.relaxed_ordering)
		access |= IBV_ACCESS_RELAXED_ORDERING;
	if (base)
		numa_place(base, bytes, arena->device->numa_node);
	*mr = base ? ibv_reg_mr_iova2(pd, base, bytes, (uintptr_t)base, access) : NULL;
	if (*mr)
		return 0;
	code = verbs_errno();
	pinned_refund(use, bytes);
	return error_set(err, code,
			 "%s cannot pin another %zu KiB: %s; raise LimitMEMLOCK= (ulimit -l)",
			 ibv_get_device_name(pd->context->device), bytes / KIB, strerror(-code));
}

static void unpin(struct ibv_mr *mr, enum pinned_use use)
{
	if (!mr)
		return;
	pinned_refund(use, mr->length);
	ibv_dereg_mr(mr);
}

int verbs_memory_create(struct verbs_memory *memory, const struct verbs_arena *arena, size_t bytes,
			struct error *err)
{
	memory->bytes = round_up(bytes, POOL_PAGE);
	void *base = mmap(NULL, memory->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			  -1, 0);
	memory->base = base == MAP_FAILED ? NULL : base;
	return pin(&memory->mr, arena, memory->base, memory->bytes, 0, PINNED_CONNECTIONS, err);
}

void verbs_memory_destroy(struct verbs_memory *memory)
{
	unpin(memory->mr, PINNED_CONNECTIONS);
	if (memory->base)
		munmap(memory->base, memory->bytes);
	*memory = (struct verbs_memory){ 0 };
}

int verbs_receives_post(struct verbs_receives *receives, struct ibv_qp *qp, struct list *messages)
{
	struct ibv_recv_wr requests[POST_BATCH], *bad;
	struct ibv_sge buffers[POST_BATCH];
	int code = 0;

	while (!list_empty(messages)) {
		size_t count = 0;

		for (; count < POST_BATCH && !list_empty(messages); count++) {
			struct fabric_message *message =
				list_pop(messages, struct fabric_message, link);

			buffers[count] =
				(struct ibv_sge){ (uintptr_t)message->data, receives->bytes,
						  receives->memory.mr->lkey };
			requests[count] = (struct ibv_recv_wr){
				.wr_id = (uintptr_t)message | VERBS_WR_RECEIVE,
				.next = count + 1 < POST_BATCH && !list_empty(messages)
						? &requests[count + 1]
						: NULL,
				.sg_list = &buffers[count],
				.num_sge = 1,
			};
		}
		if (!code)
			code = receives->srq ? ibv_post_srq_recv(receives->srq, requests, &bad)
					     : ibv_post_recv(qp, requests, &bad);
	}
	return verbs_post_result(code);
}

static void receives_destroy(struct verbs_receives *receives)
{
	if (receives->srq)
		ibv_destroy_srq(receives->srq);
	pinned_refund(PINNED_CONNECTIONS, receives->driver_bytes);
	verbs_memory_destroy(&receives->memory);
	list_remove(&receives->link);
	free(receives->messages);
	free(receives);
}

static struct verbs_receives *receives_create(const struct verbs_arena *arena,
					      const struct fabric_params *params, unsigned count,
					      struct error *err)
{
	struct verbs_receives *receives = NEW(struct verbs_receives);
	size_t stride = pinned_receive_stride(params);

	verbs_memory_create(&receives->memory, arena, count * stride, err);
	if (!receives->memory.mr) {
		receives_destroy(receives);
		return NULL;
	}
	receives->count = count;
	receives->bytes = params->receive_bytes;
	receives->messages = NEW_ARRAY(struct fabric_message, count);
	for (unsigned i = 0; i < count; i++)
		receives->messages[i].data = receives->memory.base + i * stride;
	return receives;
}

/* Once a quarter of a queue's receives may be lost, new connections get a fresh queue. */
static bool is_worn(const struct verbs_receives *receives)
{
	return 4 * receives->doubts >= receives->count;
}

static struct verbs_receives *shared_receives(struct verbs_arena *arena,
					      const struct fabric_conn *conn, struct error *err)
{
	const struct ibv_device_attr *limits = &arena->device->limits;
	unsigned count = MIN(conn->fabric->config.shared_receives, (unsigned)limits->max_srq_wr);
	struct ibv_srq_init_attr attributes = {
		.attr = { .max_wr = MIN(count, conn->depth_limit), .max_sge = 1 },
	};
	struct list all;

	list_for_each (receives, &arena->shared_receives, struct verbs_receives, link)
		if (receives->bytes == conn->params.receive_bytes && !is_worn(receives))
			return receives;
	struct verbs_receives *receives =
		receives_create(arena, &conn->params, attributes.attr.max_wr, err);
	if (!receives)
		return NULL;

	size_t driver_bytes =
		pinned_ring_bytes(&conn->queue_costs->shared_receive, receives->count);

	if (pinned_charge(PINNED_CONNECTIONS, driver_bytes, err)) {
		receives_destroy(receives);
		return NULL;
	}
	receives->driver_bytes = driver_bytes;
	list_init(&all);
	for (unsigned i = 0; i < receives->count; i++)
		list_append(&all, &receives->messages[i].link);
	receives->srq = ibv_create_srq(arena->pd, &attributes);
	int code = receives->srq ? verbs_receives_post(receives, NULL, &all) : verbs_errno();
	if (code) {
		error_format(err, code, "%s", strerror(-code));
		receives_destroy(receives);
		return NULL;
	}
	list_append(&arena->shared_receives, &receives->link);
	return receives;
}

int verbs_receives_get(struct verbs_receives **out, struct verbs_arena *arena,
		       const struct fabric_conn *conn, struct error *err)
{
	/* Never on iWARP, where a moment with no receive left ends a connection. */
	if (conn->fabric->config.shared_receives && arena->sharing == ARENA_SHARED &&
	    !verbs_is_iwarp(arena->device->context) && arena->device->found.shared_receives) {
		pthread_mutex_lock(&arenas_lock);
		*out = shared_receives(arena, conn, err);
		if (*out)
			(*out)->users++;
		pthread_mutex_unlock(&arenas_lock);
		if (*out)
			return 0;
		log_limited("no shared receive queue, so the connection gets its own: %s",
			    err->text);
	}
	*out = receives_create(arena, &conn->params, conn->params.receive_depth, err);
	return *out ? 0 : err->code;
}

void verbs_receives_put(struct verbs_receives *receives)
{
	if (!receives->srq) {
		receives_destroy(receives);
		return;
	}
	pthread_mutex_lock(&arenas_lock);
	if (--receives->users == 0)
		receives_destroy(receives);
	pthread_mutex_unlock(&arenas_lock);
}

static void arena_destroy(struct verbs_arena *arena)
{
	unpin(arena->mr, arena->region ? PINNED_REGIONS : PINNED_POOLS);
	if (arena->pool)
		pool_destroy(arena->pool);
	if (arena->pd && arena->sharing != ARENA_SHARED)
		ibv_dealloc_pd(arena->pd);
	list_remove(&arena->link);
	free(arena);
}

static unsigned arena_access(const struct verbs_device *device, const struct fabric_params *params)
{
	return (verbs_is_iwarp(device->context) && params->reads_out ? IBV_ACCESS_REMOTE_WRITE
								     : 0) |
	       (params->exposes && verbs_has_windows(device) ? IBV_ACCESS_MW_BIND : 0);
}

static int arena_create(struct verbs_arena **out, const struct verbs_arena *wanted,
			const struct fabric_conn *conn, struct error *err)
{
	unsigned loops = pinned_loops(loop_pool_size(conn->fabric->loops));
	struct verbs_arena *arena = NEW(struct verbs_arena);
	bool shared = wanted->sharing == ARENA_SHARED;
	size_t bytes = shared ? pinned_pool_bytes(loops)
			      : MIN(pinned_pool_bytes(loops * HOSTS_EXPECTED), UNSHARED_BYTES_MAX);
	int code;

	*arena = *wanted;
	list_init(&arena->shared_receives);
	arena->pd = shared ? arena->device->pd : ibv_alloc_pd(arena->device->context);
	if (arena->pd && arena->region) {
		code = pin(&arena->mr, arena, arena->region->data, arena->region->bytes,
			   IBV_ACCESS_REMOTE_WRITE, PINNED_REGIONS, err);
	} else if (arena->pd) {
		arena->pool = pool_create(arena->loop, bytes, true);
		code = pin(&arena->mr, arena, arena->pool ? pool_base(arena->pool) : NULL, bytes,
			   arena_access(arena->device, &conn->params), PINNED_POOLS, err);
	} else {
		code = error_set(err, -ENOMEM, "the device has no protection domain left");
	}
	if (code) {
		arena_destroy(arena);
		return code;
	}
	list_append(&arenas, &arena->link);
	*out = arena;
	return 0;
}

static bool arena_suits(const struct verbs_arena *arena, const struct verbs_arena *wanted)
{
	if (arena->device != wanted->device || arena->loop != wanted->loop ||
	    arena->sharing != wanted->sharing)
		return false;
	if (wanted->sharing == ARENA_OF_HOST)
		return address_same_host(&arena->host, &wanted->host);
	return wanted->sharing != ARENA_PRIVATE && arena->region == wanted->region;
}

int verbs_arena_get(struct verbs_arena **out, struct verbs_device *device,
		    const struct fabric_conn *conn, struct error *err)
{
	struct verbs_arena wanted = { .device = device,
				      .loop = conn->loop,
				      .host = conn->peer,
				      .region = conn->params.region };
	int code = 0;

	if (wanted.region)
		wanted.sharing = ARENA_OF_REGION;
	else if (conn->params.exposes)
		wanted.sharing = ARENA_PRIVATE;
	else if (verbs_is_iwarp(device->context))
		wanted.sharing = ARENA_OF_HOST;

	*out = NULL;
	pthread_mutex_lock(&arenas_lock);
	list_for_each (arena, &arenas, struct verbs_arena, link)
		if (arena_suits(arena, &wanted))
			*out = arena;
	if (!*out)
		code = arena_create(out, &wanted, conn, err);
	if (*out)
		(*out)->users++;
	pthread_mutex_unlock(&arenas_lock);
	return code;
}

void verbs_arena_put(struct verbs_arena *arena)
{
	pthread_mutex_lock(&arenas_lock);
	if (--arena->users == 0)
		arena_destroy(arena);
	pthread_mutex_unlock(&arenas_lock);
}
