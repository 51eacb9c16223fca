/* The part of a connection's state that no provider owns, and regions. */
#include "fabric/provider.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define CONNECTION "an RDMA connection"
#define REGION "an RDMA region"
/* No protocol comes near these. They keep a damaged document from asking for much memory. */
#define DEPTH_MAX 65536
#define RECEIVE_BYTES_MAX (1 * MIB)

static const struct fabric_handover_ops *const carriers[] = { &iwarp_handover_ops };

static const struct fabric_handover_ops *ops_of(const struct fabric_conn *conn)
{
	for (size_t i = 0; i < ARRAY_SIZE(carriers); i++)
		if (carriers[i]->provider == conn->provider)
			return carriers[i];
	return NULL;
}

const char *fabric_obstacle(const struct fabric_conn *conn)
{
	if (!ops_of(conn))
		return "its queue pair is on an RDMA device";
	if (conn->active || conn->params.exposes)
		return "it exposes buffers to its peer";
	if (conn->params.region && conn->params.region->fd < 0)
		return "its buffers are in memory that cannot be shared";
	return NULL;
}

void fabric_pause(struct fabric_conn *conn)
{
	if (conn->paused || conn->state != FABRIC_LIVE)
		return;
	conn->paused = true;
	ops_of(conn)->pause(conn);
	if (!list_empty(&conn->waiting))
		loop_defer(conn->loop, &conn->advance);
}

bool fabric_is_at_rest(const struct fabric_conn *conn)
{
	if (conn->state != FABRIC_LIVE || !conn->paused || !conn->announced ||
	    !list_empty(&conn->waiting))
		return false;
	list_for_each (op, &conn->posted, struct fabric_op, link)
		if (op->kind != FABRIC_READ)
			return false;
	return ops_of(conn)->is_at_rest(conn);
}

void fabric_resume(struct fabric_conn *conn)
{
	if (!conn->paused || conn->state != FABRIC_LIVE)
		return;
	conn->paused = false;
	loop_defer(conn->loop, &conn->advance);
	ops_of(conn)->resume(conn);
}

json_t *fabric_save(const struct fabric_conn *conn, const struct iovec *again, size_t again_count,
		    struct handover *handover)
{
	const struct fabric_params *params = &conn->params;
	json_t *messages = again_count || !list_empty(&conn->early) ? json_array() : NULL;

	for (size_t i = 0; i < again_count; i++)
		json_array_append_new(messages, handover_put_bytes(handover, &again[i], 1));
	list_for_each (message, &conn->early, struct fabric_message, link)
		json_array_append_new(messages,
				      handover_put_data(handover, message->data, message->length));
	return json_pack("{s:i, s:i, s:i, s:i, s:o, s:o*, s:o}", "receives", params->receive_depth,
			 "receive_bytes", params->receive_bytes, "sends", params->send_depth, "ord",
			 conn->read_depth, "greeting",
			 handover_put_data(handover, conn->greeting.data, conn->greeting.length),
			 "messages", messages, conn->provider->name,
			 ops_of(conn)->save(conn, handover));
}

static void orphan_ended(struct fabric_op *op, int status)
{
	free(op);
}

struct fabric_op *fabric_adopt_read(struct fabric_conn *conn, uint32_t key, uint32_t length)
{
	if (!conn->read_slots)
		return NULL;

	struct fabric_op *op = NEW(struct fabric_op);

	*op = (struct fabric_op){ .length = length,
				  .key = key,
				  .done = orphan_ended,
				  .kind = FABRIC_READ,
				  .conn = conn };
	conn->send_slots--;
	conn->read_slots--;
	conn->orphans++;
	list_append(&conn->posted, &op->link);
	return op;
}

static bool load_messages(struct fabric_conn *conn, const json_t *messages,
			  struct handover *handover)
{
	if ((messages && !json_is_array(messages)) ||
	    json_array_size(messages) > conn->params.receive_depth)
		return false;
	for (size_t i = 0; i < json_array_size(messages); i++) {
		size_t length;
		const void *data = handover_bytes(handover, json_array_get(messages, i), &length);

		if (!data || length > conn->params.receive_bytes)
			return false;

		struct fabric_message *message = ops_of(conn)->take_message(conn);

		memcpy(message->data, data, length);
		message->length = (uint32_t)length;
		conn->messages_held++;
		list_append(&conn->early, &message->link);
	}
	return true;
}

static const struct fabric_handover_ops *ops_named_in(const json_t *saved)
{
	for (size_t i = 0; i < ARRAY_SIZE(carriers); i++)
		if (json_object_get(saved, carriers[i]->provider->name))
			return carriers[i];
	return NULL;
}

int fabric_load(struct fabric *fabric, struct loop *loop, const struct fabric_params *params,
		const json_t *saved, struct handover *handover, struct fabric_conn **out,
		struct error *err)
{
	const struct fabric_handover_ops *ops = ops_named_in(saved);
	json_int_t receives, receive_bytes, sends, ord;
	json_t *greeting, *messages = NULL;
	size_t length;
	int code =
		handover_unpack(saved, CONNECTION, err, "{s:I, s:I, s:I, s:I, s:o, s?o}",
				"receives", &receives, "receive_bytes", &receive_bytes, "sends",
				&sends, "ord", &ord, "greeting", &greeting, "messages", &messages);

	if (code)
		return code;

	const void *data = handover_bytes(handover, greeting, &length);

	if (!ops || !data || length > FABRIC_PRIVATE_MAX || receives < 1 || receives > DEPTH_MAX ||
	    receive_bytes < 1 || receive_bytes > (json_int_t)RECEIVE_BYTES_MAX || sends < 1 ||
	    sends > DEPTH_MAX || ord < 0 || ord > FABRIC_READ_DEPTH_MAX)
		return handover_refuse(CONNECTION, err);

	struct fabric_conn *conn = *out = fabric_conn_create(fabric, ops->provider, loop);

	conn->params.ops = params->ops;
	conn->params.owner = conn->owner = params->owner;
	conn->params.region = params->region;
	conn->params.receive_depth = (unsigned)receives;
	conn->params.receive_bytes = (uint32_t)receive_bytes;
	conn->params.send_depth = (unsigned)sends;
	conn->send_slots = (int)sends;
	conn->read_depth = conn->read_slots = (unsigned)ord;
	fabric_private_set(&conn->greeting, data, length);
	conn->state = FABRIC_LIVE;
	conn->announced = conn->paused = true;
	code = ops->load(conn, json_object_get(saved, ops->provider->name), handover, err);
	if (!code && !load_messages(conn, messages, handover))
		return handover_refuse(CONNECTION, err);
	return code;
}

/* Takes over `fd` if it succeeds. */
static bool map_region(struct fabric_region *region, size_t bytes, int fd)
{
	void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (data == MAP_FAILED)
		return false;
	*region = (struct fabric_region){ data, bytes, .fd = fd };
	return true;
}

/* Nothing tells which parts the peer has filled, and a copy of it all would lengthen the pause. */
bool fabric_region_create_for(struct fabric_region *region, size_t bytes,
			      const struct fabric_conn *conn)
{
	int fd = ops_of(conn) ? memfd_create("ferry-region", MFD_CLOEXEC) : -1;

	if (fd >= 0 && ftruncate(fd, (off_t)bytes) == 0 && map_region(region, bytes, fd))
		return true;
	if (fd >= 0)
		close(fd);
	return fabric_region_create(region, bytes);
}

json_t *fabric_region_save(const struct fabric_region *region, struct handover *handover)
{
	return json_pack("{s:o, s:I, s:I}", "memory", handover_put_fd(handover, region->fd), "key",
			 (json_int_t)region->key, "address", (json_int_t)region->address);
}

int fabric_region_load(struct fabric_region *region, size_t bytes, const json_t *saved,
		       struct handover *handover, struct error *err)
{
	json_int_t key, address;
	json_t *memory;
	struct stat status;
	int code = handover_unpack(saved, REGION, err, "{s:o, s:I, s:I}", "memory", &memory, "key",
				   &key, "address", &address);

	if (code)
		return code;

	int fd = handover_take_fd(handover, memory);

	if (fd < 0 || fstat(fd, &status) || status.st_size != (off_t)bytes || key < 1 ||
	    key > UINT32_MAX || address < 0)
		return handover_refuse(REGION, err);
	if (!map_region(region, bytes, fd))
		return error_set(err, -errno, "cannot map %s of %zu bytes: %s", REGION, bytes,
				 strerror(errno));
	region->key = (uint32_t)key;
	region->address = (uint64_t)address;
	return 0;
}
