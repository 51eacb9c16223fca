/*
 * Writes a remote disk's first block to standard output.
 *
 *   cc first_block.c $(pkg-config --cflags --libs libferry)
 *   ./a.out nvme+rdma://192.0.2.1/nqn.2026-01.com.example:disk | xxd
 */
#include <ferry/ferry.h>
#include <stdio.h>
#include <string.h>

#define PENDING 1

static void done(void *context, int status)
{
	*(int *)context = status;
}

int main(int argc, char **argv)
{
	static char block[4096];
	struct ferry_disk *disk;
	int status = PENDING;

	if (argc != 2 || ferry_open(argv[1], NULL, &disk)) {
		fprintf(stderr, "%s\n", argc != 2 ? "usage: first_block URL" : ferry_error());
		return 1;
	}
	int refused = ferry_read(disk, block, ferry_block_size(disk), 0, done, &status);
	while (!refused && status == PENDING)
		ferry_poll(disk, -1);
	if (refused || status)
		fprintf(stderr, "%s\n", refused ? ferry_error() : strerror(-status));
	else
		fwrite(block, ferry_block_size(disk), 1, stdout);
	ferry_close(disk);
	return refused || status;
}
