#include "cli/nbd_reader.h"

#include <libnbd.h>

#include "base/library.h"
#include "base/text.h"
#include "server/control.h"

#define STATUS_BYTES_MAX (4095 * (uint64_t)MIB) /* A request's length has 32 bits. */

/* clang-format off */
#define NBD_CALLS(EACH) \
	EACH(nbd_add_meta_context) EACH(nbd_aio_get_fd) EACH(nbd_aio_in_flight) EACH(nbd_aio_pread) \
	EACH(nbd_block_status) EACH(nbd_can_meta_context) EACH(nbd_close) EACH(nbd_connect_socket) \
	EACH(nbd_create) EACH(nbd_get_error) EACH(nbd_get_size) EACH(nbd_poll) \
	EACH(nbd_set_export_name) EACH(nbd_set_pread_initialize) EACH(nbd_shutdown)
/* clang-format on */

static struct {
	NBD_CALLS(LIBRARY_MEMBER)
} libnbd;

struct read {
	nbd_reader_done_fn *done;
	void *context;
};

static int failed(const struct nbd_reader *reader, struct error *err)
{
	const char *why = libnbd.nbd_get_error();

	return error_set(err, -EIO, "cannot read %s (%s); see the server's log", reader->name,
			 why ? why : "no reason is given");
}

int nbd_reader_open(struct nbd_reader *reader, const char *state_dir, const char *name,
		    const char *context, struct error *err)
{
	*reader = (struct nbd_reader){ 0 };
	text_copy(reader->name, sizeof(reader->name), name);
	if (library_load(&libnbd, NBD_CALLS, "libnbd.so.0", "install libnbd0, 1.12 or later", err))
		return err->code;

	struct nbd_handle *handle = reader->handle = libnbd.nbd_create();

	if (!handle || libnbd.nbd_set_export_name(handle, name) ||
	    libnbd.nbd_set_pread_initialize(handle, false) ||
	    (context && libnbd.nbd_add_meta_context(handle, context)))
		return failed(reader, err);

	int fd = control_connect(state_dir, NBD_SOCKET, err);

	if (fd < 0)
		return fd;

	int64_t size = libnbd.nbd_connect_socket(handle, fd) ? -1 : libnbd.nbd_get_size(handle);

	if (size < 0)
		return failed(reader, err);
	reader->size_bytes = (uint64_t)size;
	if (context && libnbd.nbd_can_meta_context(handle, context) != 1)
		return error_set(err, -ENOTSUP, "%s does not offer %s", name, context);
	return 0;
}

void nbd_reader_close(struct nbd_reader *reader)
{
	if (!reader->handle)
		return;
	if (libnbd.nbd_aio_in_flight(reader->handle) == 0)
		libnbd.nbd_shutdown(reader->handle, 0);
	libnbd.nbd_close(reader->handle);
	reader->handle = NULL;
}

// NOLINTNEXTLINE(readability-non-const-parameter): libnbd gives the type.
static int read_done(void *context, int *error)
{
	const struct read *read = context;

	read->done(read->context, -*error);
	return 1; /* libnbd retires the command. */
}

int nbd_reader_read(struct nbd_reader *reader, void *data, size_t length, uint64_t offset,
		    nbd_reader_done_fn *done, void *context, struct error *err)
{
	struct read *read = NEW(struct read);

	*read = (struct read){ done, context };
	return libnbd.nbd_aio_pread(reader->handle, data, length, offset,
				    (nbd_completion_callback){ read_done, read, free }, 0) < 0
		       ? failed(reader, err)
		       : 0;
}

int nbd_reader_wait(struct nbd_reader *reader, int timeout_ms, struct error *err)
{
	return libnbd.nbd_poll(reader->handle, timeout_ms) < 0 ? failed(reader, err) : 0;
}

int nbd_reader_fd(const struct nbd_reader *reader)
{
	return libnbd.nbd_aio_get_fd(reader->handle);
}

/* Each extent is two words: its length and its flags. */
// NOLINTNEXTLINE(readability-non-const-parameter): libnbd gives the type.
static int take_extents(void *context, const char *name, uint64_t offset, uint32_t *words,
			size_t word_count, int *error) // NOLINT(readability-non-const-parameter)
{
	struct nbd_reader *reader = context;

	reader->count = 0;
	for (size_t i = 0; i + 1 < word_count && words[i] && reader->count < NBD_READER_EXTENTS;
	     i += 2) {
		offset += words[i];
		reader->extents[reader->count++] =
			(struct nbd_reader_extent){ MIN(offset, reader->size_bytes), words[i + 1] };
	}
	return 0;
}

int nbd_reader_extent(struct nbd_reader *reader, uint64_t offset, uint64_t limit,
		      struct nbd_reader_extent *extent, struct error *err)
{
	while (reader->at < reader->count && reader->extents[reader->at].end <= offset)
		reader->at++;
	if (reader->at == reader->count || offset < reader->start) {
		reader->at = reader->count = 0;
		if (libnbd.nbd_block_status(reader->handle, MIN(limit - offset, STATUS_BYTES_MAX),
					    offset,
					    (nbd_extent_callback){ take_extents, reader, NULL }, 0))
			return failed(reader, err);
		if (!reader->count)
			return error_set(err, -EPROTO, "the server told no extent of %s",
					 reader->name);
	}
	reader->start = offset;
	*extent = reader->extents[reader->at];
	return 0;
}
