/*
 * libferry: asynchronous block I/O on remote disks. See libferry(3).
 *
 * Calls return 0 or a negative errno. A disk is used by one thread at a time, and makes progress
 * only inside ferry_poll().
 */
#ifndef FERRY_FERRY_H
#define FERRY_FERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ferry_disk;

/*
 * Runs exactly once, inside ferry_poll() or ferry_close(). It may submit requests, but must not
 * call either of those.
 */
typedef void ferry_done_fn(void *context, int status);

typedef void ferry_found_fn(void *context, const char *url);

#define FERRY_FUA 0x1u	      /* The change is durable before it completes. */
#define FERRY_DEALLOCATE 0x2u /* The zeros may be a hole. */

/* A run of blocks that are alike. */
struct ferry_extent {
	uint64_t length;
	uint64_t flags; /* Ignore those that you do not know. */
};

#define FERRY_EXTENT_ZERO 0x1u /* It is a hole, and reads as zeros. */

/* Why this thread's latest call failed, as a sentence. */
const char *ferry_error(void);

/* Blocks. `options` is NULL, or "KEY=VALUE" strings with NULL after the last. */
int ferry_open(const char *url, const char *const *options, struct ferry_disk **disk);

/* Does not flush. Requests that are still pending complete with -ECANCELED. */
void ferry_close(struct ferry_disk *disk);

/* Blocks, and calls `found` with the URL of each disk that the target offers. */
int ferry_discover(const char *url, const char *const *options, ferry_found_fn *found,
		   void *context);

uint64_t ferry_size(const struct ferry_disk *disk);
uint32_t ferry_block_size(const struct ferry_disk *disk);

/* A property of the disk as text, valid until the next call on it; NULL if it has none. */
const char *ferry_property(struct ferry_disk *disk, const char *name);

/* Ranges are whole blocks, of any length. Unless the call fails, `done` will run. */
int ferry_read(struct ferry_disk *disk, void *data, size_t length, uint64_t offset,
	       ferry_done_fn *done, void *context);
int ferry_write(struct ferry_disk *disk, const void *data, size_t length, uint64_t offset,
		unsigned flags, ferry_done_fn *done, void *context);
int ferry_write_zeroes(struct ferry_disk *disk, uint64_t length, uint64_t offset, unsigned flags,
		       ferry_done_fn *done, void *context);
int ferry_discard(struct ferry_disk *disk, uint64_t length, uint64_t offset, ferry_done_fn *done,
		  void *context);

/*
 * Asks where a range's holes are. `*count` is the room in `extents`, and on success how many were
 * filled: at least one. They follow each other from `offset`, and may end before the range does.
 * What the target cannot or will not describe counts as data.
 */
int ferry_map(struct ferry_disk *disk, struct ferry_extent *extents, size_t *count, uint64_t length,
	      uint64_t offset, ferry_done_fn *done, void *context);

/* Makes durable every change that has completed. */
int ferry_flush(struct ferry_disk *disk, ferry_done_fn *done, void *context);

/*
 * Works until a request completes or `timeout_ms` has passed (negative: no limit). Returns how many
 * completed, or a negative errno once the disk is lost for good and every request has been failed.
 */
int ferry_poll(struct ferry_disk *disk, int timeout_ms);

/*
 * For an event loop: call ferry_poll(disk, 0) when ferry_fd() is readable, or after ferry_timeout()
 * milliseconds.
 */
int ferry_fd(const struct ferry_disk *disk);
int ferry_timeout(const struct ferry_disk *disk);

#ifdef __cplusplus
}
#endif

#endif
