#include "volume/backend.h"

#include <fcntl.h>
#include <inttypes.h>

#include "base/log.h"

int block_check_size(uint64_t size_bytes, uint32_t block_size, const char *remedy,
		     struct error *err)
{
	if (size_bytes && size_bytes % block_size == 0)
		return 0;
	return error_set(err, -EINVAL, "its size, %" PRIu64 " bytes, is %s; %s %zu", size_bytes,
			 !size_bytes	     ? "less than a block"
			 : block_size == 512 ? "no multiple of the 512-byte block"
					     : "no multiple of the 4096-byte block",
			 remedy, size_bytes ? round_up(size_bytes, block_size) : 1024 * MIB);
}

void backend_fail(struct block_channel *channel, struct block_io *io, int code)
{
	static const char *const verbs[] = { "read", "write", "flush", "discard", "zero", "map" };
	const struct block_request *request = &io->request;

	if (request->op != BLOCK_FLUSH)
		log_limited("%s: cannot %s %" PRIu64 " bytes at %" PRIu64 ": %s",
			    container_of(channel->device, struct block_backend, device)->name,
			    verbs[request->op], request->length, request->offset,
			    code == -ENODATA ? "the file has been cut short" : strerror(-code));
	block_complete(channel, io, code == -ENOSPC || code == -EDQUOT ? -ENOSPC : -EIO);
}

int backend_hold_lock(const struct block_backend *backend)
{
	return backend && backend->inspect ? fcntl(backend->fd, F_DUPFD_CLOEXEC, 0) : -1;
}

void backend_set_state(struct block_backend *backend, enum backing_state state)
{
	uint8_t before = backend->state;

	do
		if (before == state || backing_fails_reads(before))
			return;
	while (!atomic_compare_exchange_weak(&backend->state, &before, (uint8_t)state));
	if (state == BACKING_OK)
		log_news("%s: its file is back in its place", backend->name);
	else
		log_line("%s: %s", backend->name, backing_state_texts[state].sentence);
}
