/*
 * MPA, DDP, RDMAP, NVMe and iSCSI on RDMA and TCP, RTRS and RNBD, as both ends parse them. The real
 * host talks to the real target, and the input damages what passes between them, so it reaches
 * every state with no corpus.
 *
 * Input: a mode, a piece size, then edits of { sends to skip, kind, offset, length, bytes }.
 */
#include <ferry/ferry.h>

#include "fuzz.h"

enum {
	OVERWRITE,
	INSERT,
	CUT,
	REPEAT,
	KINDS
};

static const uint8_t *edits;
static size_t edits_left, skipped;
static bool damaged;
static int pending, failures;

static void damage(int fd, const uint8_t *bytes, size_t length)
{
	if (edits_left < 4 || skipped++ < edits[0]) {
		network_deliver(fd, bytes, length);
		return;
	}
	int kind = edits[1] % KINDS;
	size_t at = (edits[2] + (size_t)edits[1] / KINDS * 256) % length;
	size_t count = MIN(edits[3], edits_left - 4);
	size_t resume = kind == OVERWRITE || kind == CUT ? MIN(at + count, length) : at;

	network_deliver(fd, bytes, kind == REPEAT ? length : at);
	if (kind == OVERWRITE || kind == INSERT)
		network_deliver(fd, edits + 4, kind == INSERT ? count : resume - at);
	network_deliver(fd, bytes + resume, length - resume);
	edits += 4 + count;
	edits_left -= 4 + count;
	skipped = 0;
	damaged = true;
}

static void found(void *context, const char *url)
{
	assert(strstr(url, "://") && !strpbrk(url, " \n"));
}

static void done(void *context, int status)
{
	pending--;
	failures += status != 0;
}

static void submitted(int code)
{
	pending += !code;
	failures += code != 0;
}

static void await_all(struct ferry_disk *disk)
{
	while (pending)
		ferry_poll(disk, -1);
}

static void map(struct ferry_disk *disk)
{
	struct ferry_extent extents[4];
	size_t count = ARRAY_SIZE(extents);
	uint64_t left = ferry_size(disk);
	int failures_before = failures;

	submitted(ferry_map(disk, extents, &count, left, 0, done, NULL));
	await_all(disk);
	if (failures != failures_before)
		return;
	assert(count >= 1 && count <= ARRAY_SIZE(extents));
	for (size_t i = 0; i < count; i++) {
		assert(extents[i].length && extents[i].length <= left);
		assert(extents[i].length % ferry_block_size(disk) == 0);
		left -= extents[i].length;
	}
}

static void use(struct ferry_disk *disk)
{
	/* The buffer has the exact size, so that the sanitizer sees any overrun. */
	const size_t small = 4096, large = 20480;
	uint8_t *out = must(malloc(small + large)), *in = must(calloc(1, small + large));

	memset(out, 0x5a, small + large);
	submitted(ferry_write(disk, out, small, 0, FERRY_FUA, done, NULL));
	submitted(ferry_write(disk, out + small, large, small, 0, done, NULL));
	await_all(disk);
	submitted(ferry_read(disk, in, small + large, 0, done, NULL));
	submitted(ferry_write_zeroes(disk, small, MIB, 0, done, NULL));
	submitted(ferry_discard(disk, small, MIB, done, NULL));
	submitted(ferry_flush(disk, done, NULL));
	await_all(disk);
	map(disk);
	assert(damaged || (!failures && memcmp(in, out, small + large) == 0));
	ferry_property(disk, "model");
	ferry_close(disk);
	free(out);
	free(in);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct ferry_disk *disk = NULL;

	if (size < 2)
		return 0;
	static const char *const urls[] = { "nvme+tcp://127.0.0.1/" RIG_NQN,
					    "nvme+rdma://127.0.0.1/" RIG_NQN,
					    "iscsi://user%secret@127.0.0.1/" RIG_IQN,
					    "iser://user%secret@127.0.0.1/" RIG_IQN };
	bool iscsi = data[0] & 16, chap = iscsi && (data[0] & 32);
	bool rnbd = !iscsi && (data[0] & 32);
	const char *url = rnbd ? "rnbd://127.0.0.1/disk" : urls[2 * iscsi + (data[0] & 1)];
	const char *options[] = { "fabric=iwarp",
				  "timeout=1",
				  "reconnect=0.3",
				  "host-nqn=nqn.host",
				  data[0] & 2 ? "crc=on" : "crc=off",
				  data[0] & 2 ? "digests=on" : "digests=off",
				  chap ? "mutual-chap-user=target" : NULL,
				  NULL };
	edits = data + 2;
	edits_left = size - 2;
	skipped = pending = failures = damaged = 0;
	setenv("FERRY_MUTUAL_CHAP_SECRET", "other", 1);
	fuzz_begin(chap ? FUZZ_ISCSI_WITH_CHAP : iscsi ? FUZZ_ISCSI : rnbd ? FUZZ_RNBD : FUZZ_NVME);
	network_tap = damage;
	if (data[0] & 4)
		network_piece_bytes = 5 + data[1];

	int code = (data[0] & 8) && !rnbd ? ferry_discover(url, options, found, NULL)
					  : ferry_open(url, options, &disk);
	assert(damaged || !code);
	if (disk)
		use(disk);
	fuzz_end();
	return 0;
}
