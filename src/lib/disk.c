/* The public block API, on a session. */
#include "lib/disk.h"

#include <limits.h>

#include "base/sys.h"
#include "base/text.h"
#include "iscsi/initiator/initiator.h"
#include "lib/options.h"
#include "nvme/host/host.h"
#include "rnbd/client.h"

static const struct initiator *const initiators[] = {
	&nvme_rdma_initiator, &nvme_tcp_initiator, &iser_initiator,
	&iscsi_initiator,     &rnbd_initiator,
};

static _Thread_local char last_error[sizeof(struct error)];

const char *ferry_error(void)
{
	return last_error;
}

int library_fail(int code, const char *why)
{
	text_escape(last_error, sizeof(last_error), why);
	return code;
}

static const struct initiator *initiator_for(const struct url *url, struct error *err)
{
	for (size_t i = 0; i < ARRAY_SIZE(initiators); i++)
		if (strcmp(initiators[i]->scheme, url->scheme) == 0)
			return initiators[i];
	error_format(err, -EINVAL,
		     "ferry does not speak %s://; use nvme+rdma://, nvme+tcp://, iser://, iscsi:// "
		     "or rnbd://",
		     url->scheme);
	return NULL;
}

static int open_session(const char *text, const char *const *texts, ferry_found_fn *found,
			void *context, struct ferry_disk **out)
{
	const struct initiator *initiator;
	struct initiator_options options;
	struct error err;
	struct url url;

	*out = NULL;
	if (url_parse(&url, text, &err) || !(initiator = initiator_for(&url, &err)) ||
	    options_parse(&options, texts, &err))
		return library_fail(-EINVAL, err.text);

	struct ferry_disk *disk = NEW(struct ferry_disk);
	int code = session_open(&disk->session, initiator, &url, &options, found, context);
	if (code) {
		library_fail(code, disk->session.error.text);
		ferry_close(disk);
		return code;
	}
	*out = disk;
	return 0;
}

int ferry_open(const char *url, const char *const *options, struct ferry_disk **disk)
{
	return open_session(url, options, NULL, NULL, disk);
}

int ferry_discover(const char *url, const char *const *options, ferry_found_fn *found,
		   void *context)
{
	struct ferry_disk *disk;
	int code = found ? open_session(url, options, found, context, &disk)
			 : library_fail(-EINVAL, "ferry_discover() needs a function to call");

	if (!code)
		ferry_close(disk);
	return code;
}

void ferry_close(struct ferry_disk *disk)
{
	if (disk)
		session_close(&disk->session);
	free(disk);
}

uint64_t ferry_size(const struct ferry_disk *disk)
{
	return disk->session.info.size_bytes;
}

uint32_t ferry_block_size(const struct ferry_disk *disk)
{
	return disk->session.info.block_size;
}

static int submit(struct ferry_disk *disk, struct block_request request, unsigned flags,
		  ferry_done_fn *done, void *context)
{
	if (!done || (flags & ~(FERRY_FUA | (request.op == BLOCK_ZERO ? FERRY_DEALLOCATE : 0))))
		return library_fail(-EINVAL,
				    "the request has no function to call, or an unknown flag");
	request.fua = flags & FERRY_FUA;
	request.may_deallocate = flags & FERRY_DEALLOCATE;

	int code = session_submit(&disk->session, &request, done, context);
	if (!code)
		return 0;
	if (disk->session.error.code)
		return library_fail(code, disk->session.error.text);
	return library_fail(code, code == -EROFS    ? "the disk is read-only"
				  : code == -ERANGE ? "the range goes past the end of the disk"
						    : "the range is not whole blocks");
}

static struct block_request range(enum block_op op, const void *data, uint64_t length,
				  uint64_t offset)
{
	return (struct block_request){
		.op = op, .data = (void *)data, .length = length, .offset = offset
	};
}

int ferry_read(struct ferry_disk *disk, void *data, size_t length, uint64_t offset,
	       ferry_done_fn *done, void *context)
{
	return submit(disk, range(BLOCK_READ, data, length, offset), 0, done, context);
}

int ferry_write(struct ferry_disk *disk, const void *data, size_t length, uint64_t offset,
		unsigned flags, ferry_done_fn *done, void *context)
{
	return submit(disk, range(BLOCK_WRITE, data, length, offset), flags, done, context);
}

int ferry_write_zeroes(struct ferry_disk *disk, uint64_t length, uint64_t offset, unsigned flags,
		       ferry_done_fn *done, void *context)
{
	return submit(disk, range(BLOCK_ZERO, NULL, length, offset), flags, done, context);
}

int ferry_discard(struct ferry_disk *disk, uint64_t length, uint64_t offset, ferry_done_fn *done,
		  void *context)
{
	return submit(disk, range(BLOCK_DISCARD, NULL, length, offset), 0, done, context);
}

/* One ferry_map(). It frees itself as it completes. */
struct map_call {
	struct extent_map map;
	const struct session *session;
	struct ferry_extent *extents;
	size_t *count;
	uint64_t length;
	ferry_done_fn *done;
	void *context;
};

/* Only the loss of the disk is a failure. After any other, the caller can still read the range. */
static void mapped(void *context, int status)
{
	struct map_call *call = context;
	size_t count = status ? 0 : MIN(call->map.count, *call->count);

	call->extents[0] = (struct ferry_extent){ .length = call->length };
	for (size_t i = 0; i < count; i++)
		call->extents[i] = (struct ferry_extent){
			.length = call->map.extents[i].length,
			.flags = call->map.extents[i].hole ? FERRY_EXTENT_ZERO : 0,
		};
	*call->count = MAX(count, 1);
	call->done(call->context, call->session->error.code ? status : 0);
	free(call);
}

int ferry_map(struct ferry_disk *disk, struct ferry_extent *extents, size_t *count, uint64_t length,
	      uint64_t offset, ferry_done_fn *done, void *context)
{
	if (!done || !*count || !length)
		return library_fail(-EINVAL, "ferry_map() needs a function to call, room for an "
					     "extent, and at least one block");

	struct map_call *call = NEW(struct map_call);

	call->session = &disk->session;
	call->extents = extents;
	call->count = count;
	call->length = length;
	call->done = done;
	call->context = context;

	int code = submit(disk, range(BLOCK_MAP, &call->map, length, offset), 0, mapped, call);
	if (code)
		free(call);
	return code;
}

int ferry_flush(struct ferry_disk *disk, ferry_done_fn *done, void *context)
{
	return submit(disk, range(BLOCK_FLUSH, NULL, 0, 0), 0, done, context);
}

int ferry_poll(struct ferry_disk *disk, int timeout_ms)
{
	struct session *session = &disk->session;
	uint64_t before = session->completions;
	uint64_t end_ns = timeout_ms > 0 ? sys->now_ns() + (uint64_t)timeout_ms * NS_PER_MS : 0;

	do {
		loop_turn(session->loop, session->state == SESSION_ENDED ? 0 : timeout_ms);
		if (session->state == SESSION_ENDED)
			return library_fail(session->error.code, session->error.text);
		if (end_ns)
			timeout_ms = (int)((end_ns - MIN(session->loop->now_ns, end_ns) +
					    NS_PER_MS - 1) /
					   NS_PER_MS);
	} while (timeout_ms && session->completions == before);
	return (int)MIN(session->completions - before, INT_MAX);
}

int ferry_fd(const struct ferry_disk *disk)
{
	return disk->session.loop->poll_fd;
}

int ferry_timeout(const struct ferry_disk *disk)
{
	return loop_timeout_ms(disk->session.loop);
}
