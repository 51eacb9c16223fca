libferry(3)

# NAME

libferry - asynchronous block I/O on remote disks

# SYNOPSIS

```
#include <ferry/ferry.h>

int ferry_open(const char *url, const char *const *options,
               struct ferry_disk **disk);
void ferry_close(struct ferry_disk *disk);
int ferry_discover(const char *url, const char *const *options,
                   ferry_found_fn *found, void *context);
const char *ferry_error(void);

uint64_t ferry_size(const struct ferry_disk *disk);
uint32_t ferry_block_size(const struct ferry_disk *disk);
const char *ferry_property(struct ferry_disk *disk, const char *name);

int ferry_read(disk, data, length, offset, done, context);
int ferry_write(disk, data, length, offset, flags, done, context);
int ferry_write_zeroes(disk, length, offset, flags, done, context);
int ferry_discard(disk, length, offset, done, context);
int ferry_flush(disk, done, context);
int ferry_map(disk, extents, count, length, offset, done, context);

int ferry_poll(struct ferry_disk *disk, int timeout_ms);
int ferry_fd(const struct ferry_disk *disk);
int ferry_timeout(const struct ferry_disk *disk);
```

Build with *pkg-config --cflags --libs libferry*.

# DESCRIPTION

Calls return 0 or a negative errno, and *ferry_error*() then says why, as a
sentence. The library prints nothing. A disk is used by one thread at a time, and
makes progress only inside *ferry_poll*(). A disk that is not polled for longer
than the target's keep-alive time is disconnected, and reconnects when it is.

## Opening

*ferry_open*() blocks until the disk is ready. *ferry*(1) describes the URLs.
_options_ is NULL, or a list of "KEY=VALUE" strings that ends with NULL. The keys
are that page's client and CHAP options without their dashes; a switch takes *on*
or *off*.

*ferry_discover*() blocks, and calls _found_ with the URL of each disk that the
target offers.

*ferry_close*() completes the remaining requests with -ECANCELED. It does not
flush.

*ferry_property*() gives a fact as text that lasts until the next call on the
disk, or NULL: *uuid*, *nguid*, *serial*, *model*, *firmware*, *carrier*, *address*,
*protection*, *max_transfer_bytes*, *queue_depth*, *reconnects*, and, as "yes" or "no",
*read_only*, *write_cache*, *discard*, *write_zeroes* and *map*.

## Requests

Lengths and offsets are bytes, in whole blocks. There is no limit to their size
or number: the library splits and queues them. Requests are not ordered.

Unless the call fails, _done_ runs exactly once, inside *ferry_poll*() or
*ferry_close*(). It may submit requests, but may call neither of those two. The
buffer is the library's until then.

A change is durable when it completes if it had *FERRY_FUA*, and otherwise after
a later *ferry_flush*(). With *FERRY_DEALLOCATE*, zeros may be a hole. A discard
is a hint: the range may read as anything afterwards.

When a connection is lost, the library reconnects, checks that the disk is the
same, and sends the unanswered requests again. If *reconnects* has grown, the
target's machine may have restarted and lost writes that no flush had covered.

Over NVMe, iSCSI and iSER it also goes to another path when its own is lost or on
standby, which counts in *reconnects*. *address* is that of the path in use. The
other paths are those that the target names, and the *path* options. If all of
them stay on standby, the error is -ENOLINK. A request that the target keeps
putting off fails with -ETIMEDOUT.

## Holes

```
struct ferry_extent {
    uint64_t length;
    uint64_t flags;
};
```

*ferry_map*() asks the target which parts of a range are holes. It is a request
like the others, for at least one block. _count_ points to the number of
_extents_ that there is room for, and both are the library's until _done_ runs.
On success, it then holds the number filled, which is at least one.

The extents follow each other from _offset_, in whole blocks. They may end
before the range does; ask again from there. One that has *FERRY_EXTENT_ZERO*
reads as zeros. Any other may hold data. Ignore flags that you do not know.

The *map* property says whether the target is asked at all. Over iSCSI and iSER,
that takes a thinly provisioned disk whose unmapped blocks read as zeros
(LBPRZ). Over NVMe, it takes a controller that reports allocated LBAs, and a
namespace whose deallocated blocks read as zeros. RNBD has no such query.

If the target is not asked, refuses, or gives an answer that is empty, out of
order or outside the disk, the whole range comes back as one extent of data. So
_done_ gets an error only if the disk is lost or closed.

## Polling

*ferry_poll*() works until a request completes or _timeout_ms_ has passed
(negative: no limit), and returns how many completed. It returns a negative errno
once the disk is lost for good, by when every request has been failed.

In an event loop, call *ferry_poll*(disk, 0) when *ferry_fd*() is readable, or
after *ferry_timeout*() milliseconds (-1: never). Ask for the time-out anew
before each wait.

# ERRORS

*-EINVAL*
	A wrong URL or option, or a range that is not whole blocks.

*-ERANGE*
	The range goes past the end of the disk.

*-EROFS*, *-ENOSPC*, *-EIO*, *-EOPNOTSUPP*
	The disk is read-only, is full, has failed, or cannot do this.

*-EBUSY*
	Another host has reserved the disk.

*-EACCES*
	The target does not admit this host, or authentication failed.

*-ESTALE*
	Another disk answers at the URL now.

*-ETIMEDOUT*, *-ECONNREFUSED*, *-ECONNRESET*, *-EPROTO*
	The connection failed, and did not come back in time.

# SEE ALSO

*ferry*(1)
