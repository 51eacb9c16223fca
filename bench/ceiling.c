/*
 * The most that a socket and a file allow: a server that does no protocol work, and a light client.
 *
 *   ceiling serve FILE             prints its port, and serves one client
 *   ceiling drive PORT FILE SECONDS    prints the reads a second
 *
 * The server receives requests in batches, does one pread for each, and answers a batch in one
 * sendmsg. Requests and response headers have the sizes of NVMe/TCP's. Both ends poll.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define DEPTH 32
#define BLOCK_BYTES 4096
#define HEADER_BYTES 24

struct request {
	uint64_t offset;
	uint8_t rest[64];
};

static long checked(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static int tcp_socket(void)
{
	int fd = (int)checked(socket(AF_INET, SOCK_STREAM, 0), "socket"), on = 1;

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	return fd;
}

static struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = htons(port),
				     .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
}

/* Returns 0 once the peer has gone. */
static size_t poll_for_input(int fd, void *data, size_t room)
{
	ssize_t count;

	while ((count = recv(fd, data, room, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
		continue;
	return count < 0 ? 0 : (size_t)count;
}

static void serve(int file)
{
	static uint8_t blocks[DEPTH][BLOCK_BYTES] __attribute__((aligned(4096)));
	static uint8_t header[HEADER_BYTES];
	struct sockaddr_in address = loopback(0);
	socklen_t length = sizeof(address);
	struct request requests[DEPTH];
	struct iovec iov[2 * DEPTH];
	int listener = tcp_socket();
	size_t held = 0, more;

	checked(bind(listener, (struct sockaddr *)&address, length), "bind");
	checked(listen(listener, 1), "listen");
	checked(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
	printf("%u\n", ntohs(address.sin_port));
	fflush(stdout);

	int fd = (int)checked(accept(listener, NULL, NULL), "accept");
	while ((more = poll_for_input(fd, (uint8_t *)requests + held, sizeof(requests) - held))) {
		size_t count = (held + more) / sizeof(*requests);
		struct msghdr message = { .msg_iov = iov, .msg_iovlen = 2 * count };

		for (size_t i = 0; i < count; i++) {
			checked(pread(file, blocks[i], BLOCK_BYTES, (off_t)requests[i].offset),
				"pread");
			iov[2 * i] = (struct iovec){ header, sizeof(header) };
			iov[2 * i + 1] = (struct iovec){ blocks[i], BLOCK_BYTES };
		}
		held = (held + more) % sizeof(*requests);
		memmove(requests, requests + count, held);
		if (sendmsg(fd, &message, MSG_NOSIGNAL) < 0)
			break;
	}
}

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void drive(uint16_t port, uint64_t block_count, double seconds)
{
	static uint8_t input[DEPTH * (HEADER_BYTES + BLOCK_BYTES)];
	static struct request requests[DEPTH];
	struct sockaddr_in address = loopback(port);
	uint64_t sent = 0, received_bytes = 0, answered = 0, state = 1;
	int fd = tcp_socket();

	checked(connect(fd, (struct sockaddr *)&address, sizeof(address)), "connect");
	double start_s = now_s();
	while (now_s() - start_s < seconds) {
		size_t count = DEPTH - (sent - answered);

		for (size_t i = 0; i < count; i++) {
			state = state * UINT64_C(6364136223846793005) + 1442695040888963407;
			requests[i].offset = (state >> 32) % block_count * BLOCK_BYTES;
		}
		if (count)
			checked(send(fd, requests, count * sizeof(*requests), 0), "send");
		sent += count;
		size_t more = poll_for_input(fd, input, sizeof(input));
		if (!more)
			errx(1, "the server has gone");
		received_bytes += more;
		answered = received_bytes / (HEADER_BYTES + BLOCK_BYTES);
	}
	printf("%.0f\n", (double)answered / (now_s() - start_s));
}

static int open_file(const char *path)
{
	return (int)checked(open(path, O_RDONLY), path);
}

int main(int argc, char **argv)
{
	if (argc == 3 && strcmp(argv[1], "serve") == 0)
		serve(open_file(argv[2]));
	else if (argc == 5 && strcmp(argv[1], "drive") == 0)
		drive((uint16_t)strtoul(argv[2], NULL, 10),
		      (uint64_t)lseek(open_file(argv[3]), 0, SEEK_END) / BLOCK_BYTES,
		      strtod(argv[4], NULL));
	else
		errx(2, "usage: ceiling serve FILE | ceiling drive PORT FILE SECONDS");
	return 0;
}
