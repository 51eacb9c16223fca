#include "volume/snapshots/segment.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/sys.h"

static uint64_t place_of(const struct segment *segment, uint64_t offset)
{
	return round_up(bitmap_bytes(segment->kept->count), CHUNK_BYTES) + offset;
}

static int set_up(struct segment *segment, bool create)
{
	off_t length = (off_t)place_of(segment, segment->size_bytes);

	if (segment->fd < 0 || (create && ftruncate(segment->fd, length)))
		return -errno;
	if (lseek(segment->fd, 0, SEEK_END) != length)
		return -ENODATA;

	/* After a kill, bits may be in the cache alone, and writes are about to rely on them. */
	int code = sys->file_sync(segment->fd);

	return code || create ? code : bitmap_load(segment->kept, segment->fd, 0);
}

struct segment *segment_create(int fd, uint64_t size_bytes)
{
	struct segment *segment = NEW(struct segment);

	segment->fd = fd;
	segment->size_bytes = size_bytes;
	segment->kept = bitmap_create(chunks_in(size_bytes));
	return segment;
}

int segment_open(struct segment **out, const char *path, uint64_t size_bytes, bool create)
{
	struct segment *segment = segment_create(-1, size_bytes);

	segment->fd = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT | O_TRUNC : 0), 0600);

	int code = set_up(segment, create);

	if (code)
		segment_close(segment);
	*out = code ? NULL : segment;
	return code;
}

void segment_close(struct segment *segment)
{
	if (!segment)
		return;
	if (segment->fd >= 0)
		close(segment->fd);
	free(segment->kept);
	free(segment);
}

/* An earlier attempt may have left bytes here, but they are the same ones. */
int segment_write(struct segment *segment, struct chunk_run run, const uint8_t *data)
{
	size_t length = run_bytes(run, segment->size_bytes);
	int code = 0;

	for (size_t at = 0, end; at < length && !code; at = end + CHUNK_BYTES) {
		for (end = at;
		     end < length && !all_zero(data + end, MIN(CHUNK_BYTES, length - end));)
			end = MIN(end + CHUNK_BYTES, length);
		code = file_write_all(segment->fd, data + at, end - at,
				      place_of(segment, run.first * CHUNK_BYTES + at));
	}
	return code;
}

int segment_commit(struct segment *segment, const struct chunk_run *runs, size_t count)
{
	int code = count ? sys->file_sync(segment->fd) : 0;

	for (size_t i = 0; i < count && !code; i++)
		code = bitmap_set_stored(segment->fd, 0, runs[i].first, runs[i].end);
	if (count && !code)
		code = sys->file_sync(segment->fd);
	for (size_t i = 0; i < count && !code; i++)
		bitmap_set(segment->kept, runs[i].first, runs[i].end);
	if (count)
		segment->has_news = true;
	return code;
}

int segment_read(const struct segment *segment, void *data, size_t length, uint64_t offset)
{
	return file_read_all(segment->fd, data, length, place_of(segment, offset));
}

/* Without a credible answer, nothing is a hole. */
bool segment_is_hole(const struct segment *segment, struct chunk_run *run)
{
	uint64_t start = place_of(segment, run->first * CHUNK_BYTES);
	int64_t data = sys->file_seek(segment->fd, start, SEEK_DATA);

	/* A file that someone has cut short gives the same answer as one that ends in a hole. */
	if (data < (int64_t)start)
		return data == -ENXIO && lseek(segment->fd, 0, SEEK_END) ==
						 (off_t)place_of(segment, segment->size_bytes);

	uint64_t gap = ((uint64_t)data - start) / CHUNK_BYTES;
	int64_t hole = gap ? 0 : sys->file_seek(segment->fd, (uint64_t)data, SEEK_HOLE);

	if (gap || hole > data)
		run->end =
			MIN(run->end, run->first + (gap ? gap : chunks_in((uint64_t)hole - start)));
	return gap;
}

void segment_punch(struct segment *segment, struct chunk_run run)
{
	sys->file_allocate(segment->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
			   place_of(segment, run.first * CHUNK_BYTES),
			   run_bytes(run, segment->size_bytes));
}

uint64_t segment_used_bytes(const struct segment *segment)
{
	struct stat about;

	return fstat(segment->fd, &about) ? 0 : (uint64_t)about.st_blocks * 512;
}
