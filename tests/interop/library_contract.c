/* What libferry(3) promises, through the shared library, against the 16 MiB disk at argv[1]. */
#include <assert.h>
#include <errno.h>
#include <ferry/ferry.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#define BYTES (1 << 20)
#define PENDING 1

static char out[BYTES], in[BYTES];

static void done(void *slot, int status)
{
	assert(*(int *)slot == PENDING);
	*(int *)slot = status;
}

/* As a program with an event loop of its own would. */
static int await(struct ferry_disk *disk, int submitted, int *slot)
{
	assert(submitted == 0 && *slot == PENDING);
	while (*slot == PENDING) {
		struct pollfd wait = { .fd = ferry_fd(disk), .events = POLLIN };

		poll(&wait, 1, ferry_timeout(disk));
		assert(ferry_poll(disk, 0) >= 0);
	}
	int status = *slot;
	*slot = PENDING;
	return status;
}

static void check_refusals(struct ferry_disk *disk)
{
	int slot = PENDING;

	assert(ferry_read(disk, in, 100, 0, done, &slot) == -EINVAL);
	assert(strstr(ferry_error(), "whole blocks"));
	assert(ferry_read(disk, in, 512, ferry_size(disk), done, &slot) == -ERANGE);
	assert(ferry_discard(disk, 1024, UINT64_MAX - 511, done, &slot) == -ERANGE);
	assert(ferry_write(disk, out, 512, 0, 0x80, done, &slot) == -EINVAL);
	assert(ferry_poll(disk, 1) == 0 && slot == PENDING);
	assert(!ferry_property(disk, "colour"));
}

static void check_data(struct ferry_disk *disk)
{
	int slot = PENDING;

	for (int i = 0; i < BYTES; i++)
		out[i] = (char)(i % 251);
	assert(await(disk, ferry_write(disk, out, BYTES, 512, FERRY_FUA, done, &slot), &slot) == 0);
	assert(await(disk, ferry_write_zeroes(disk, 1024, 1024, 0, done, &slot), &slot) == 0);
	assert(await(disk, ferry_discard(disk, BYTES, (size_t)2 * BYTES, done, &slot), &slot) == 0);
	assert(await(disk, ferry_read(disk, in, 0, 0, done, &slot), &slot) == 0);
	assert(await(disk, ferry_flush(disk, done, &slot), &slot) == 0);
	assert(await(disk, ferry_read(disk, in, BYTES, 512, done, &slot), &slot) == 0);
	memset(out + 512, 0, 1024);
	assert(memcmp(in, out, BYTES) == 0);
}

/* More at once than an NVMe admin queue holds. The blocks that check_data() wrote are no hole. */
static void check_map(struct ferry_disk *disk)
{
	enum {
		CALLS = 100
	};
	struct ferry_extent extents[CALLS];
	size_t counts[CALLS] = { 0 };
	int slots[CALLS];
	int asks = strcmp(ferry_property(disk, "map"), "yes") == 0;

	assert(ferry_map(disk, extents, counts, 512, 0, done, slots) == -EINVAL);
	for (size_t i = 0; i < CALLS; i++) {
		slots[i] = PENDING;
		counts[i] = 1;
		assert(ferry_map(disk, &extents[i], &counts[i], 8192, i % 2 ? 8 * BYTES : 4096,
				 done, &slots[i]) == 0);
	}
	for (size_t i = 0; i < CALLS; i++) {
		while (slots[i] == PENDING)
			assert(ferry_poll(disk, -1) > 0);
		assert(slots[i] == 0 && counts[i] == 1 && extents[i].length == 8192);
		assert(extents[i].flags == (i % 2 && asks ? FERRY_EXTENT_ZERO : 0));
	}
	assert(ferry_map(disk, extents, counts, 0, 0, done, slots) == -EINVAL);
	assert(ferry_map(disk, extents, counts, 512, ferry_size(disk), done, slots) == -ERANGE);
}

/* Far more requests than the queue holds, and a close with most of them unfinished. */
static void check_close(struct ferry_disk *disk)
{
	static int slots[2000];

	for (size_t i = 0; i < 2000; i++) {
		slots[i] = PENDING;
		assert(ferry_read(disk, in + i * 512, 512, 0, done, &slots[i]) == 0);
	}
	assert(ferry_poll(disk, -1) > 0);
	ferry_close(disk);
	for (size_t i = 0; i < 2000; i++)
		assert(slots[i] == 0 || slots[i] == -ECANCELED);
}

int main(int argc, char **argv)
{
	struct ferry_disk *disk;

	assert(ferry_open(argv[1], (const char *[]){ "colour=red", NULL }, &disk) == -EINVAL &&
	       !disk);
	assert(ferry_open(argv[1], (const char *[]){ "Timeout = 20", NULL }, &disk) == 0);
	assert(ferry_size(disk) == 16 << 20 && ferry_block_size(disk) == 512);
	check_refusals(disk);
	check_data(disk);
	check_map(disk);
	check_close(disk);
	puts("kept");
	return 0;
}
