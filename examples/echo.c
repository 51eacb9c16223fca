/*
 * An echo server and its client on libferry's sockets, in one process:
 *
 *   cc echo.c $(pkg-config --cflags --libs libferry) && ./a.out 127.0.0.1:0 fabric=iwarp
 */
#include <ferry/ferry.h>
#include <ferry/socket.h>

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define TOTAL_BYTES (8 << 20)

static ssize_t check(ssize_t result, const char *doing)
{
	if (result >= 0)
		return result;
	fprintf(stderr, "cannot %s: %s\n", doing, strerror((int)-result));
	exit(1);
}

/* The server uses blocking calls. */
static void *serve(void *listener)
{
	static char data[1 << 20];
	struct ferry_socket *stream;
	ssize_t count;

	check(ferry_socket_accept(listener, 0, &stream), "accept");
	while ((count = check(ferry_socket_recv(stream, data, sizeof(data), 0), "receive")))
		check(ferry_socket_send(stream, data, (size_t)count, 0), "send");
	ferry_socket_close(stream, 0);
	return NULL;
}

/* The client never blocks in a call, and waits as an event loop would. Returns the bytes echoed. */
static size_t talk(struct ferry_socket *stream, const char *out, char *in)
{
	struct pollfd change = { .fd = ferry_socket_fd(stream), .events = POLLIN };
	size_t sent = 0, received = 0;

	for (ssize_t count = 1; count;) {
		int events =
			ferry_socket_events(stream, POLLIN | (sent < TOTAL_BYTES ? POLLOUT : 0));

		if (!events)
			poll(&change, 1, -1);
		if (events & POLLOUT) {
			sent += (size_t)check(ferry_socket_send(stream, out + sent,
								TOTAL_BYTES - sent, MSG_DONTWAIT),
					      "send");
			if (sent == TOTAL_BYTES)
				check(ferry_socket_shutdown(stream, SHUT_WR), "shut down");
		}
		if (events & POLLIN) {
			count = ferry_socket_recv(stream, in + received, TOTAL_BYTES + 1 - received,
						  MSG_DONTWAIT);
			received += (size_t)check(count, "receive");
		}
	}
	return received;
}

int main(int argc, char **argv)
{
	static char out[TOTAL_BYTES], in[TOTAL_BYTES + 1];
	const char *const *options = (const char *const *)argv + 2;
	struct ferry_socket *listener, *stream;
	pthread_t server;

	if (argc < 2 || ferry_socket_listen(argv[1], options, &listener) ||
	    ferry_socket_connect(ferry_socket_property(listener, "local"), options, 0, &stream)) {
		fprintf(stderr, "%s\n",
			argc < 2 ? "usage: echo HOST:PORT [KEY=VALUE]..." : ferry_error());
		return 1;
	}
	for (size_t i = 0; i < TOTAL_BYTES; i++)
		out[i] = (char)(i % 251);
	pthread_create(&server, NULL, serve, listener);

	int whole = talk(stream, out, in) == TOTAL_BYTES && memcmp(out, in, TOTAL_BYTES) == 0;

	printf("%s over %s\n", whole ? "echoed" : "damaged", ferry_socket_property(stream, "path"));
	pthread_join(server, NULL);
	ferry_socket_close(stream, 0);
	ferry_socket_close(listener, 0);
	return !whole;
}
