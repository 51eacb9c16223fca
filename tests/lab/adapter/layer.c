/* Chooses the profile, keeps the records, reports, and stands in for devices and connecting. */
#include "layer.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

const struct profile *profile;
pthread_mutex_t layer_lock = PTHREAD_MUTEX_INITIALIZER;
static void *records;

static void report(bool loud, const char *format, va_list arguments)
{
	const char *path = getenv("ADAPTER_LOG");
	int saved = errno, log = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
	char text[256];

	vsnprintf(text, sizeof(text), format, arguments);
	if (log >= 0) {
		dprintf(log, "%s: %s: %s\n", profile->name, loud ? "violation" : "note", text);
		close(log);
	}
	if (loud)
		dprintf(STDERR_FILENO, "%s: violation: %s\n", profile->name, text);
	if (path && log < 0) /* A test must not pass because its log was lost. */
		abort();
	errno = saved;
}

void layer_violation(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	report(true, format, arguments);
	va_end(arguments);
}

void layer_note(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	report(false, format, arguments);
	va_end(arguments);
}

__attribute__((constructor)) static void choose_profile(void)
{
	const char *name = getenv("ADAPTER");

	for (profile = profiles; profile->name; profile++)
		if (name && strcmp(name, profile->name) == 0)
			return;
	fputs("ADAPTER has to be one of:", stderr);
	for (profile = profiles; profile->name; profile++)
		fprintf(stderr, " %s", profile->name);
	fputs("\n", stderr);
	_exit(2);
}

static int compare(const void *left, const void *right)
{
	const struct key *a = left, *b = right;

	if (a->object != b->object)
		return (uintptr_t)a->object < (uintptr_t)b->object ? -1 : 1;
	return (a->number > b->number) - (a->number < b->number);
}

void layer_add(struct key *key)
{
	struct key **node = tsearch(key, &records, compare);

	if (!node)
		abort();
	*node = key;
}

void layer_remove(struct key *key)
{
	tdelete(key, &records, compare);
}

void *layer_find(const void *object, uint32_t number)
{
	void **node = tfind(&(struct key){ object, number }, &records, compare);

	return node ? *node : NULL;
}

void *layer_allocate(size_t bytes)
{
	void *memory = calloc(1, bytes);

	if (!memory)
		abort();
	return memory;
}

/* Where the carrier has less than the adapter, only that much can be promised. */
int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	struct ibv_device_attr *limits = device_attr;
	int code = REAL(ibv_query_device)(context, limits);

	if (code)
		return code;
	limits->vendor_id = profile->vendor_id;
	limits->device_cap_flags = profile->flags;
	limits->max_qp_wr = MIN(limits->max_qp_wr, profile->max_qp_wr);
	limits->max_cqe = MIN(limits->max_cqe, profile->max_cqe);
	limits->max_sge = MIN(limits->max_sge, profile->max_sge);
	limits->max_sge_rd = MIN(limits->max_sge_rd, profile->max_sge_rd);
	limits->max_qp_rd_atom = MIN(limits->max_qp_rd_atom, profile->reads_in);
	limits->max_qp_init_rd_atom = MIN(limits->max_qp_init_rd_atom, profile->reads_out);
	limits->max_srq_wr = MIN(limits->max_srq_wr, profile->max_srq_wr);
	limits->max_srq_sge = MIN(limits->max_srq_sge, profile->max_sge);
	if (!profile->max_srq_wr)
		limits->max_srq = limits->max_srq_sge = 0;
	return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);

	if (!context)
		return NULL;
	if (profile->iwarp != (device->transport_type == IBV_TRANSPORT_IWARP))
		layer_violation("%s is the wrong kind of device to carry this profile",
				device->name);

	/* The extended calls would go around the layer. Queries fall back to the plain call. */
	struct verbs_context *extended = verbs_get_ctx(context);
	extended->query_device_ex = NULL;
	extended->create_cq_ex = NULL;
	extended->create_qp_ex = NULL;
	extended->create_srq_ex = NULL;

	pthread_mutex_lock(&layer_lock);
	struct device *record = layer_find(context, 0);
	record = record ? record : layer_allocate(sizeof(*record));
	*record = (struct device){ .key.object = context, .carrier = context->ops };
	ibv_query_device(context, &record->limits);
	layer_add(&record->key);
	pthread_mutex_unlock(&layer_lock);
	work_take_over(&context->ops);
	return context;
}

static bool private_data_fits(unsigned bytes, unsigned limit)
{
	if (bytes <= limit)
		return true;
	layer_violation("private data of %u bytes, and the limit is %u", bytes, limit);
	errno = EINVAL;
	return false;
}

static bool read_depth_fits(unsigned depth, int limit)
{
	/* The largest value asks librdmacm for whatever the device has. */
	if (depth <= (unsigned)limit || depth == RDMA_MAX_INIT_DEPTH)
		return true;
	layer_violation("a read depth of %u, and the limit is %d", depth, limit);
	errno = EINVAL;
	return false;
}

static bool may_connect(struct rdma_cm_id *id, const struct rdma_conn_param *param,
			unsigned private_bytes)
{
	pthread_mutex_lock(&layer_lock);
	if (id->qp)
		layer_qp(id->qp)->connected = true;
	pthread_mutex_unlock(&layer_lock);
	return !param || (private_data_fits(param->private_data_len, private_bytes) &&
			  read_depth_fits(param->responder_resources, profile->reads_in) &&
			  read_depth_fits(param->initiator_depth, profile->reads_out));
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	if (!may_connect(id, conn_param, profile->private_bytes.connect))
		return -1;
	layer_note("connecting");
	return REAL(rdma_connect)(id, conn_param);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	if (!may_connect(id, conn_param, profile->private_bytes.accept))
		return -1;
	layer_note("accepting");
	return REAL(rdma_accept)(id, conn_param);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	if (!private_data_fits(private_data_len, profile->private_bytes.reject))
		return -1;
	return REAL(rdma_reject)(id, private_data, private_data_len);
}
