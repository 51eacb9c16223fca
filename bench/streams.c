/*
 * Round trips and bulk on plain blocking sockets, few enough calls for rsockets' preload too.
 *
 *   streams serve ADDRESS PORT
 *   streams trips|bulk ADDRESS PORT SECONDS     prints round trips, or MiB, a second
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TRIP_BYTES 64

static char data[128 * 1024];

static void check(int good, const char *doing)
{
	if (good)
		return;
	perror(doing);
	exit(1);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int take(int fd, size_t length)
{
	ssize_t count = 1;

	for (size_t done = 0; done < length && count > 0; done += (size_t)count)
		count = read(fd, data + done, length - done);
	return count > 0;
}

static void give(int fd, size_t length)
{
	check(write(fd, data, length) == (ssize_t)length, "write");
}

/* Each message's first byte says what it is: a trip, or the start of bulk. */
static void serve(int fd, const struct sockaddr *address)
{
	check(!bind(fd, address, sizeof(struct sockaddr_in)) && !listen(fd, 1), "listen");
	puts("listening");
	fflush(stdout);
	for (int stream; (stream = accept(fd, NULL, NULL)) >= 0; close(stream))
		while (take(stream, TRIP_BYTES))
			if (data[0] == 't')
				give(stream, TRIP_BYTES);
			else
				take(stream, sizeof(data) - TRIP_BYTES);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	double count = 0;

	check(argc >= 4 && inet_pton(AF_INET, argv[2], &address.sin_addr) == 1, "usage");
	address.sin_port = htons((uint16_t)strtoul(argv[3], NULL, 10));
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	if (argc == 4) {
		serve(fd, (struct sockaddr *)&address);
		return 1;
	}
	check(!connect(fd, (struct sockaddr *)&address, sizeof(address)), "connect");

	double began = now(), end = began + strtod(argv[4], NULL);

	data[0] = argv[1][0];
	while (data[0] == 'b' && now() < end) {
		give(fd, sizeof(data));
		count += (double)sizeof(data) / (1 << 20);
	}
	data[0] = 't';
	do {
		give(fd, TRIP_BYTES);
		check(take(fd, TRIP_BYTES), "read");
		count += argv[1][0] == 't';
	} while (now() < end);
	printf("%.1f\n", count / (now() - began));
	return close(fd);
}
