#include "cli/self_test_traffic.h"

#include <ferry/ferry.h>
#include <ferry/socket.h>
#include <stdio.h>

#include "base/text.h"

#define ROUND_BYTES_MAX (8 * MIB)

/* The sizes lie on both sides of the limits for inline data, for a piece and for zero copy. */
static const struct round {
	size_t bytes, depth;
} rounds[] = {
	{ 512, 1 },	  { 512, 128 }, { 4 * KIB, 1 }, { 4 * KIB, 128 }, { 8 * KIB + 512, 32 },
	{ 68 * KIB, 32 }, { MIB, 1 },	{ MIB, 8 },
};

static const char *const socket_options[] = { "fabric=verbs", NULL };

/* Moves one round's data there and back. */
typedef int exchange_fn(void *peer, const struct round *round, uint8_t *out, uint8_t *in);

static int require_verbs(const char *carrier, struct error *err)
{
	return carrier && strcmp(carrier, "verbs") == 0
		       ? 0
		       : error_set(err, -EPROTO, "it went over %s, and not through the device",
				   carrier ? carrier : "nothing");
}

/* No two words of a run are alike, so data that is stale or misplaced is found. */
static void fill(uint64_t *words, size_t bytes, uint64_t *counter)
{
	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = ++*counter * UINT64_C(0x9e3779b97f4a7c15);
}

static int compare(const uint8_t *out, const uint8_t *in, size_t bytes, struct error *err)
{
	size_t at = 0;

	if (memcmp(out, in, bytes) == 0)
		return 0;
	while (at < bytes - 1 && out[at] == in[at])
		at++;
	return error_set(err, -EBADMSG, "byte %zu came back wrong", at);
}

/* The buffers are never freed: after a failure the device may still have them. */
static ssize_t run_rounds(exchange_fn *exchange, void *peer, struct error *err)
{
	static uint64_t out[ROUND_BYTES_MAX / sizeof(uint64_t)], in[ARRAY_SIZE(out)];
	uint64_t counter = 0;
	size_t total = 0;

	for (const struct round *round = rounds; round < rounds + ARRAY_SIZE(rounds); round++) {
		size_t bytes = round->bytes * round->depth;

		fill(out, bytes, &counter);

		int code = exchange(peer, round, (uint8_t *)out, (uint8_t *)in);

		if (code ? error_set(err, code, "%s", strerror(-code))
			 : compare((uint8_t *)out, (uint8_t *)in, bytes, err)) {
			char which[64];

			snprintf(which, sizeof(which), "%zu bytes at depth %zu", round->bytes,
				 round->depth);
			return error_prefix(err, which);
		}
		total += bytes;
	}
	return (ssize_t)total;
}

struct disk_run {
	struct ferry_disk *disk;
	size_t pending;
	int failure;
};

static void request_done(void *context, int status)
{
	struct disk_run *run = context;

	run->pending--;
	run->failure = run->failure ? run->failure : status;
}

static int transfer(struct disk_run *run, const struct round *round, uint8_t *data, bool writes)
{
	int code = 0;

	for (size_t at = 0; !code && at < round->bytes * round->depth; at += round->bytes) {
		code = writes ? ferry_write(run->disk, data + at, round->bytes, at, 0, request_done,
					    run)
			      : ferry_read(run->disk, data + at, round->bytes, at, request_done,
					   run);
		run->pending += !code;
	}
	while (code >= 0 && run->pending)
		code = ferry_poll(run->disk, -1);
	return code < 0 ? code : run->failure;
}

static int write_and_read(void *run, const struct round *round, uint8_t *out, uint8_t *in)
{
	int code = transfer(run, round, out, true);

	return code ? code : transfer(run, round, in, false);
}

ssize_t traffic_to_disk(const char *url, struct error *err)
{
	/* A reconnection would hide the failure that made it necessary. */
	static const char *const options[] = { "fabric=verbs", "reconnect=0", NULL };
	struct disk_run run = { 0 };
	int code = ferry_open(url, options, &run.disk);

	if (code)
		return error_set(err, code, "%s", ferry_error());

	ssize_t result = require_verbs(ferry_property(run.disk, "carrier"), err);

	if (!result)
		result = run_rounds(write_and_read, &run, err);
	ferry_close(run.disk);
	return result;
}

static int stream_round(struct ferry_socket *stream, const struct round *round, uint8_t *data,
			bool sends)
{
	for (size_t at = 0, end = round->bytes * round->depth; at < end;) {
		size_t length = round->bytes - at % round->bytes;
		ssize_t moved = sends ? ferry_socket_send(stream, data + at, length, 0)
				      : ferry_socket_recv(stream, data + at, length, 0);

		if (moved <= 0)
			return moved ? (int)moved : -ECONNRESET;
		at += (size_t)moved;
	}
	return 0;
}

static int send_and_receive(void *stream, const struct round *round, uint8_t *out, uint8_t *in)
{
	int code = stream_round(stream, round, out, true);

	return code ? code : stream_round(stream, round, in, false);
}

static int receive_and_send(void *stream, const struct round *round, uint8_t *out, uint8_t *in)
{
	int code = stream_round(stream, round, in, false);

	return code ? code : stream_round(stream, round, in, true);
}

ssize_t traffic_to_echo(const char *address, struct error *err)
{
	struct ferry_socket *stream;
	int code = ferry_socket_connect(address, socket_options, 0, &stream);

	if (code)
		return error_set(err, code, "%s", ferry_error());

	ssize_t result = require_verbs(ferry_socket_property(stream, "path"), err);

	if (!result)
		result = run_rounds(send_and_receive, stream, err);
	ferry_socket_close(stream, result < 0);
	return result;
}

static bool comes_from(struct ferry_socket *stream, const struct address *address)
{
	const char *peer = ferry_socket_property(stream, "peer");
	struct address_text own = address_text(address);

	return peer &&
	       strncmp(peer, own.text, (size_t)(strrchr(own.text, ':') - own.text) + 1) == 0;
}

int traffic_echo(const struct address *address, void (*listening)(void), struct error *err)
{
	struct ferry_socket *listener, *stream;
	int code = ferry_socket_listen(address_text(address).text, socket_options, &listener);

	if (code)
		return error_set(err, code, "%s", ferry_error());
	listening();
	while (!(code = ferry_socket_accept(listener, 0, &stream)) && !comes_from(stream, address))
		ferry_socket_close(stream, true);
	ferry_socket_close(listener, false);
	if (code)
		return error_set(err, code, "cannot accept: %s", strerror(-code));
	code = run_rounds(receive_and_send, stream, err) < 0 ? err->code : 0;
	/* What has been sent is safe only once the peer has hung up. */
	if (!code)
		ferry_socket_recv(stream, &(char){ 0 }, 1, 0);
	ferry_socket_close(stream, code);
	return code;
}
