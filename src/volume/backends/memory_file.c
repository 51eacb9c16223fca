#include "volume/backends/memory_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Since Linux 6.1 and glibc 2.37. */
#endif

#define HUGE_PAGES_FROM_BYTES (64 * MIB)
#define GROWTH_MAX 64
#define RESERVED_MAX (UINT64_C(1) << 38)
#define ADDRESSES_MAX (UINT64_C(1) << 56)

static int no_memory(uint64_t size_bytes, struct error *err)
{
	return error_set(err, -ENOMEM,
			 "this machine cannot provide %s of memory; ask for less, or serve a file",
			 text_size(size_bytes).text);
}

/* A memfd takes any size. Of private memory, the kernel refuses what it could never provide. */
static bool could_be_provided(uint64_t size_bytes)
{
	void *trial =
		mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return trial != MAP_FAILED && munmap(trial, size_bytes) == 0;
}

static uint64_t marks_bytes(uint64_t reserved_bytes)
{
	return (reserved_bytes / GRANULE_BYTES / WORD_GRANULES + 1) * sizeof(struct granule_marks);
}

/* What the data's offset and length are multiples of. */
static size_t unit_bytes(bool wants_huge_pages)
{
	return wants_huge_pages ? HUGE_PAGE_BYTES : (size_t)getpagesize();
}

static bool wants_huge_pages(const struct memory_file *file)
{
	return file->data_offset % HUGE_PAGE_BYTES == 0;
}

static uint64_t length_for(const struct memory_file *file, uint64_t size_bytes)
{
	return file->data_offset + round_up(size_bytes, unit_bytes(wants_huge_pages(file)));
}

/* MADV_COLLAPSE does not heed this setting itself. */
static bool huge_pages_are_allowed(void)
{
	char setting[64];

	return file_read_line("/sys/kernel/mm/transparent_hugepage/enabled", setting,
			      sizeof(setting)) &&
	       !strstr(setting, "[never]");
}

/* A huge page can be mapped only at an address that is aligned as its offset is. */
static uint8_t *map_aligned(int fd, size_t length, size_t unit)
{
	uint8_t *room = mmap(NULL, length + unit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (room == MAP_FAILED)
		return NULL;

	size_t lead = round_up((uintptr_t)room, unit) - (uintptr_t)room;

	if (mmap(room + lead, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
	    MAP_FAILED) {
		munmap(room, length + unit);
		return NULL;
	}
	if (lead)
		munmap(room, lead);
	munmap(room + lead + length, unit - lead);
	return room + lead;
}

static bool is_sound(const struct memory_file *file)
{
	return file->size_bytes && file->size_bytes <= file->reserved_bytes &&
	       file->reserved_bytes < ADDRESSES_MAX && file->data_offset < ADDRESSES_MAX &&
	       file->data_offset >= marks_bytes(file->reserved_bytes) &&
	       file->data_offset % (size_t)getpagesize() == 0 &&
	       lseek(file->fd, 0, SEEK_END) >= (off_t)length_for(file, file->size_bytes);
}

int memory_file_map(struct memory_file *file, struct error *err)
{
	if (!is_sound(file)) {
		close(file->fd);
		return error_set(err, -EBADMSG, "its memory is not laid out as described");
	}

	size_t length = length_for(file, file->reserved_bytes);
	uint8_t *start = map_aligned(file->fd, length, unit_bytes(wants_huge_pages(file)));

	if (!start) {
		close(file->fd);
		return no_memory(file->size_bytes, err);
	}
	file->marks = (struct granule_marks *)start;
	file->data = start + file->data_offset;
	file->gets_huge_pages = wants_huge_pages(file) && huge_pages_are_allowed();
	madvise(start, length, MADV_DONTDUMP); /* A core dump would give memory to every hole. */
	if (file->gets_huge_pages)
		madvise(file->data, length - file->data_offset, MADV_HUGEPAGE);
	return 0;
}

int memory_file_extend(const struct memory_file *file, uint64_t size_bytes, struct error *err)
{
	if (size_bytes > file->reserved_bytes)
		return error_set(err, -ENOMEM, "it can grow only to %s",
				 text_size(file->reserved_bytes).text);
	if (!could_be_provided(size_bytes))
		return no_memory(size_bytes, err);
	if (ftruncate(file->fd, (off_t)length_for(file, size_bytes)) == 0)
		return 0;
	return errno == EFBIG ? error_set(err, -EFBIG,
					  "the limit on the size of files also holds for memory; "
					  "raise LimitFSIZE= (ulimit -f), or ask for less than %s",
					  text_size(size_bytes).text)
			      : no_memory(size_bytes, err);
}

int memory_file_create(struct memory_file *file, uint64_t size_bytes, struct error *err)
{
	uint64_t reserved_bytes =
		MAX(size_bytes, MIN(size_bytes, RESERVED_MAX / GROWTH_MAX) * GROWTH_MAX);

	*file = (struct memory_file){
		memfd_create("ferry-mem", MFD_CLOEXEC), size_bytes, reserved_bytes,
		.data_offset = round_up(marks_bytes(reserved_bytes),
					unit_bytes(size_bytes >= HUGE_PAGES_FROM_BYTES))
	};
	if (file->fd < 0)
		return error_set(err, -errno, "cannot make its memory: %s", strerror(errno));
	if (memory_file_extend(file, size_bytes, err)) {
		close(file->fd);
		return err->code;
	}
	return memory_file_map(file, err);
}

/*
 * A fault brings a huge page only if shmem_enabled says so, which by default it does not.
 * Collapsing works regardless, once the stretch has a page.
 */
void memory_file_take_huge_page(const struct memory_file *file, uint64_t offset)
{
	(void)*(volatile uint8_t *)(file->data + offset);
	madvise(file->data + offset / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES,
		MADV_COLLAPSE);
}

void memory_file_close(struct memory_file *file)
{
	munmap(file->marks, length_for(file, file->reserved_bytes));
	close(file->fd);
}
