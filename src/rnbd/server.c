#include "rnbd/server.h"

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "rnbd/session.h"
#include "rnbd/wire.h"

#define DISCARD_BYTES_MAX (1024 * MIB)
#define ZERO_BYTES_MAX (256 * MIB)
#define DISK_ID_BYTES 6

struct request {
	struct rtrs_request rtrs;
	struct block_io io;
	struct device *device; /* NULL unless `io` is at its volume. */
};

static struct device *find_device(struct session *session, le32 id)
{
	uint32_t index = from_le32(id) - session->first_id;

	struct device *device = index < session->device_count ? session->devices[index] : NULL;

	return device && device->open ? device : NULL;
}

static void count_writer(struct export *export, int change)
{
	pthread_mutex_lock(&export->catalog->lock);
	export->writers += (unsigned)change;
	pthread_mutex_unlock(&export->catalog->lock);
}

static void drop_device(struct device *device)
{
	if (--device->references)
		return;
	count_writer(device->view.export, -device->writable);
	device->session->devices[device->index] = NULL;
	view_drop(&device->view, device->link);
	view_close(&device->view);
	free(device);
}

void rnbd_device_close(struct device *device)
{
	if (!device || !device->open)
		return;
	device->open = false;
	drop_device(device);
}

/*
 * A removed volume closes only its device. An evicted host loses its whole session, and must hear
 * of no error first: Linux fails a request that gets one, and resends only those of a lost path.
 */
static void close_session_if_evicted(struct device *device)
{
	const struct export *export = device->view.export;

	pthread_mutex_lock(&export->catalog->lock);
	bool lost = device->view.evict && export->mapping_count;
	pthread_mutex_unlock(&export->catalog->lock);
	if (lost)
		rtrs_session_close(&device->session->rtrs);
}

static void evicted(struct view *view)
{
	struct device *device = container_of(view, struct device, view);

	close_session_if_evicted(device);
	rnbd_device_close(device);
}

static uint32_t free_place(struct session *session)
{
	for (uint32_t i = 0; i < session->device_count; i++)
		if (!session->devices[i])
			return i;
	if (!session->device_count) {
		sys->random(&session->first_id, sizeof(session->first_id));
		session->first_id >>= 2;
	}
	session->devices = must(
		reallocarray(session->devices, session->device_count + 1, sizeof(struct device *)));
	return session->device_count++;
}

static int become_writer(struct device *device, enum rnbd_mode mode)
{
	struct export *export = device->view.export;

	if (device->link->mapping->volume->read_only)
		return -EROFS;
	pthread_mutex_lock(&export->catalog->lock);
	device->writable = export->writers < (mode == RNBD_MIGRATION ? 2 : 1);
	export->writers += device->writable;
	pthread_mutex_unlock(&export->catalog->lock);
	return device->writable ? 0 : -EPERM;
}

void rnbd_device_keep_writing(struct device *device)
{
	device->writable = true;
	count_writer(device->view.export, 1);
}

struct disk_id {
	char text[1 + 2 * DISK_ID_BYTES + 1];
};

/*
 * Linux opens a device by its path again after it reconnects, and cannot check what it gets. A path
 * that has this after the name opens no other disk.
 */
static struct disk_id disk_id_of(const struct volume *volume)
{
	struct disk_id id = { "@" };

	text_hex(id.text + 1, volume->identity.uuid, DISK_ID_BYTES);
	return id;
}

static bool is_disk(const struct device *device, const char *id)
{
	return device->link &&
	       (!*id || strcmp(id, disk_id_of(device->link->mapping->volume).text) == 0);
}

struct device *rnbd_device_open(struct session *session, struct export *export, uint32_t index)
{
	struct device *device = NEW(struct device);

	/* A session has paths through several listeners, so it belongs to none. */
	*device = (struct device){ { session->rtrs.base.loop, PROTOCOL_RNBD, LISTENERS_MAX,
				     .host.protocol = HOST_ANONYMOUS,
				     .peer = session->rtrs.base.peer, .evicted = evicted },
				   session,
				   .index = index,
				   .open = true,
				   .references = 1 };
	session->devices[device->index] = device;
	view_open(&device->view, export);
	device->link = view_hold(view_find(&device->view, 0));
	return device;
}

static int open_device(struct session *session, struct export *export, const char *id,
		       enum rnbd_mode mode, struct device **out)
{
	for (uint32_t i = 0; i < session->device_count; i++) {
		*out = session->devices[i];
		if (*out && (*out)->view.export == export && (*out)->open)
			return !is_disk(*out, id)			      ? -ENOENT
			       : (mode != RNBD_READ_ONLY) == (*out)->writable ? 0
									      : -EPERM;
	}

	struct device *device = *out = rnbd_device_open(session, export, free_place(session));
	int status = !is_disk(device, id)     ? -ENOENT
		     : mode == RNBD_READ_ONLY ? 0
					      : become_writer(device, mode);

	if (status)
		rnbd_device_close(device);
	return status;
}

static void describe(const struct volume *volume, uint32_t id, struct rtrs_request *request)
{
	struct rnbd_open_response response = {
		.type = to_le16(RNBD_OPEN_RESPONSE),
		.device_id = to_le32(id),
		.sectors = to_le64(volume->size_bytes / RNBD_SECTOR_BYTES),
		.max_transfer_sectors = to_le32(RTRS_DATA_BYTES / RNBD_SECTOR_BYTES),
		.max_zero_sectors = to_le32(ZERO_BYTES_MAX / RNBD_SECTOR_BYTES),
		.max_discard_sectors = to_le32(DISCARD_BYTES_MAX / RNBD_SECTOR_BYTES),
		.discard_granularity = to_le32(volume->geometry.discard_granularity),
		.discard_alignment = to_le32(volume->geometry.alignment_offset %
					     volume->geometry.discard_granularity),
		.physical_block_size = to_le16((uint16_t)volume->geometry.physical_block_size),
		.logical_block_size = to_le16((uint16_t)volume->block_size),
		.max_segments = to_le16(RTRS_DATA_BYTES / RNBD_SECTOR_BYTES),
		.cache = volume->write_through ? 0 : RNBD_CACHE_FUA | RNBD_CACHE_WRITE_BACK,
	};

	memcpy(response.mark, RNBD_IDENTITY_MARK, sizeof(response.mark));
	memcpy(response.uuid, volume->identity.uuid, sizeof(response.uuid));
	memcpy(response.nguid, volume->identity.nguid, sizeof(response.nguid));
	text_to_field(response.serial, sizeof(response.serial), volume->identity.serial);
	memcpy(request->data, &response, MIN(sizeof(response), request->length));
}

static int serve_open(struct rtrs_request *request, const struct rnbd_open *open)
{
	struct session *session = session_of(request->session);
	struct export *export = NULL;
	struct device *device;

	if (!request->is_read || request->length < RNBD_OPEN_RESPONSE_BYTES ||
	    open->mode > RNBD_MIGRATION || !memchr(open->name, 0, sizeof(open->name)))
		return -EINVAL;

	const char *id = strchrnul(open->name, '@');
	char name[sizeof(open->name)];

	text_copy(name, (size_t)(id - open->name) + 1, open->name);

	int status = catalog_admit(&session->rtrs.base.target->catalog, name,
				   &session->rtrs.base.peer, NULL, &export, NULL);

	status = status ? -ENOENT : open_device(session, export, id, open->mode, &device);
	export_drop(export);
	if (!status)
		describe(device->link->mapping->volume, session->first_id + device->index, request);
	else if (status != -EROFS)
		log_limited("%s: refused to open '%s' over RNBD: %s",
			    address_text(&session->rtrs.base.peer).text, open->name,
			    status == -ENOENT
				    ? "it is offered no volume of that name; device_path is a "
				      "volume's name, not a path"
				    : "it is open in a way that excludes this access_mode");
	return status;
}

static int serve_session_info(struct rtrs_request *request, const struct rnbd_session_info *info)
{
	struct rnbd_session_info response = { to_le16(RNBD_SESSION_INFO_RESPONSE),
					      .version = MIN(info->version, RNBD_VERSION) };

	if (!request->is_read || request->length != sizeof(response))
		return -EINVAL;
	memcpy(request->data, &response, sizeof(response));
	return 0;
}

static void io_done(struct block_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);
	struct device *device = request->device;

	request->device = NULL;
	/* An eviction aborts requests before this loop is told of it. */
	if (status == -ECANCELED)
		close_session_if_evicted(device);
	drop_device(device);
	rtrs_respond(&request->rtrs, status == -EBUSY	 ? -RNBD_RESERVED
				     : status == -ERANGE ? -EINVAL
				     : pi_error(status)	 ? -EILSEQ
							 : status);
}

static int translate(const struct rtrs_request *request, const struct rnbd_io *io,
		     struct block_request *block)
{
	*block = (struct block_request){
		.fua = from_le32(io->operation) & RNBD_FUA,
		.may_deallocate = true,
		.length = from_le32(io->length),
		.data = request->data,
	};
	switch (from_le32(io->operation) & RNBD_OPERATION_MASK) {
	case RNBD_FLUSH: /* Linux gives it a sector that means nothing. */
		*block = (struct block_request){ .op = BLOCK_FLUSH };
		return request->length ? -EINVAL : 0;
	case RNBD_READ:
		block->op = BLOCK_READ;
		break;
	case RNBD_WRITE:
		block->op = BLOCK_WRITE;
		break;
	case RNBD_DISCARD:
		block->op = BLOCK_DISCARD;
		break;
	case RNBD_WRITE_ZEROES:
		block->op = BLOCK_ZERO;
		break;
	default:
		return -EOPNOTSUPP;
	}
	if (request->is_read != (block->op == BLOCK_READ) ||
	    request->length != (block->op <= BLOCK_WRITE ? block->length : 0) ||
	    block->length > (block->op == BLOCK_ZERO ? ZERO_BYTES_MAX : DISCARD_BYTES_MAX) ||
	    __builtin_mul_overflow(from_le64(io->sector), RNBD_SECTOR_BYTES, &block->offset))
		return -EINVAL;
	return 0;
}

static void serve_io(struct request *request, const struct rnbd_io *io)
{
	struct session *session = session_of(request->rtrs.session);
	struct device *device = find_device(session, io->device_id);
	int status = device ? translate(&request->rtrs, io, &request->io.request) : -ENOTCONN;

	if (!status && !device->writable && block_op_changes_data(request->io.request.op))
		status = -EROFS;
	if (status) {
		rtrs_respond(&request->rtrs, status);
		return;
	}
	device->references++;
	request->device = device;
	request->io.issuer = nexus_ref_take(&device->link->nexus);
	request->io.done = io_done;
	volume_submit(device->link->mapping->volume, session->rtrs.base.loop, &request->io);
}

static void serve(struct rtrs_request *request, const void *message, size_t length)
{
	struct session *session = session_of(request->session);
	const struct rnbd_close *close = message;
	unsigned type = from_le16(close->type);

	if (type == RNBD_IO && length >= offsetof(struct rnbd_io, priority)) {
		serve_io(container_of(request, struct request, rtrs), message);
	} else if (type == RNBD_OPEN && length >= sizeof(struct rnbd_open)) {
		rtrs_respond(request, serve_open(request, message));
	} else if (type == RNBD_SESSION_INFO && length >= sizeof(struct rnbd_session_info)) {
		rtrs_respond(request, serve_session_info(request, message));
	} else if (type == RNBD_CLOSE && length >= sizeof(*close)) {
		rnbd_device_close(find_device(session, close->device_id));
		rtrs_respond(request, 0);
	} else {
		rtrs_respond(request, -EINVAL);
	}
}

/* The client sends it again on another path, if it has one. */
static void cancel(struct rtrs_request *rtrs)
{
	struct request *request = container_of(rtrs, struct request, rtrs);

	if (request->device)
		volume_cancel(&request->io);
}

static void ended(struct rtrs_session *rtrs)
{
	struct session *session = session_of(rtrs);

	for (uint32_t i = 0; i < session->device_count; i++)
		rnbd_device_close(session->devices[i]);
	free(session->devices);
}

static void init(struct target *target)
{
	static const struct rtrs_service service = {
		sizeof(struct session), sizeof(struct request), serve, cancel, ended,
		rnbd_session_save,	rnbd_session_load
	};

	rtrs_server_init(target, &service);
}

/* A session's name has to differ between the hosts of a server, and between a host's servers. */
static json_t *connect_command(const struct target_endpoint *endpoint)
{
	const struct volume *volume = endpoint->volume;
	const struct address *address = endpoint->address;
	char id[2 * 4 + 1];
	char name[4 * EXPORT_NAME_BYTES];

	text_shell_word(name, sizeof(name), endpoint->export_name);
	/* A name that needs quotes of its own stands outside the double quotes. */
	const char *gap = *name == '\'' ? "\"" : "";

	text_hex(id, volume->identity.uuid, 4);
	return json_sprintf("echo \"sessname=$(hostname -s)-%s path=ip:%s dest_port=%u "
			    "device_path=%s%s%s%s%s\" >/sys/class/rnbd-client/ctl/map_device",
			    id, address_host_text(address).text, address_port(address), gap, name,
			    gap, disk_id_of(volume).text,
			    volume->read_only ? " access_mode=ro" : "");
}

const struct target_ops rnbd_target_ops = {
	.protocols = { [OVER_RDMA] = PROTOCOL_RNBD },
	.host_names = ACCESS_NAMELESS,
	.target_bytes = sizeof(struct rtrs_server),
	.init = init,
	.rdma_requested = rtrs_server_requested,
	.rdma_by_gid = true,
	.conn = &rtrs_session_ops,
	.handover = &rtrs_handover_ops,
	.connect_command = connect_command,
};
