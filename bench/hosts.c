/*
 * Many NVMe/TCP hosts on one thread, so light that the target is what is measured.
 *
 *   hosts ADDRESS PORT NQN MIB SECONDS GROUP...      a GROUP is COUNT:DEPTH:BYTES:KIND
 *
 * A KIND is r for reads, w for writes, u for writes with FUA, or f for a flush after each write.
 * A lone host can also be p: it reads, pauses for a millisecond, and sleeps where the others poll.
 * It prints an empty line once all are connected, and then a JSON object on the first group.
 * SIGINT ends it early. If NQN ends with %, each host has a name of its own, and puts its number,
 * from 0, in that place. Requests go to random places in the first MIB of namespace 1, whose blocks
 * have 512 bytes. One that is too long for a command goes as several adjacent ones, as a host's
 * driver sends it.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "cli/histogram.h"
#include "nvme/tcp_pdu.h"

#define DEPTH_MAX 127
#define TRANSFER_MAX (128 * KIB)
#define IN_CAPSULE_MAX (4 * KIB)
#define STEP_BYTES (64 * KIB)
#define PAUSE_US 1000
#define SHORT_HEADER 24
#define COMMAND_HEADER 72

/* The PDUs of a host with large writes. They are sent in steps, so other hosts never wait. */
struct backlog {
	struct nvme_tcp_header headers[DEPTH_MAX + 1];
	size_t first, count, sent_bytes;
};

struct host {
	struct backlog *backlog; /* NULL unless the host sends large writes. */
	int fd;
	bool measured, writes;
	char kind;
	bool flushing[DEPTH_MAX];
	/* `depth` and `bytes` describe single commands, after splitting. */
	uint32_t depth, bytes, pieces, held, skip;
	uint64_t next; /* In units of `bytes`. */
	struct nvme_tcp_header in;
	uint64_t began_ns[DEPTH_MAX];
};

static struct sockaddr_in target = { .sin_family = AF_INET };
static const char *nqn;
static uint64_t span_bytes;
static struct histogram latencies;
static uint8_t output[(COMMAND_HEADER + IN_CAPSULE_MAX) * DEPTH_MAX], input[256 * KIB];
static size_t output_bytes;
static uint64_t now_ns;
static volatile sig_atomic_t interrupted;
static struct backlog *backlog; /* The backlog of the host that is being served. */

static void flush(int fd)
{
	if (output_bytes && send(fd, output, output_bytes, 0) != (ssize_t)output_bytes)
		err(1, "send");
	output_bytes = 0;
}

static void send_step(struct host *host)
{
	struct backlog *own = host->backlog;
	struct nvme_tcp_header *header = &own->headers[own->first];

	if (!own->count)
		return;

	size_t done = MIN(own->sent_bytes, header->hlen);
	struct iovec pieces[] = {
		{ (uint8_t *)header + done, header->hlen - done },
		{ input,
		  MIN(from_le32(header->plen) - MAX(own->sent_bytes, header->hlen), STEP_BYTES) },
	};
	ssize_t count = sendmsg(host->fd, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = 2 },
				MSG_DONTWAIT);

	if (count < 0 && errno != EAGAIN)
		err(1, "send");
	own->sent_bytes += (size_t)MAX(count, 0);
	if (own->sent_bytes < from_le32(header->plen))
		return;
	own->first = (own->first + 1) % ARRAY_SIZE(own->headers);
	own->count--;
	own->sent_bytes = 0;
}

/* Queues a PDU, and returns where its data goes. The caller need not fill that in. */
static void *put(struct nvme_tcp_header header, uint32_t data_bytes)
{
	header.pdo = data_bytes ? header.hlen : 0;
	header.plen = to_le32(header.hlen + data_bytes);
	if (backlog) {
		backlog->headers[(backlog->first + backlog->count++) %
				 ARRAY_SIZE(backlog->headers)] = header;
		return NULL;
	}
	memcpy(output + output_bytes, &header, header.hlen);
	output_bytes += header.hlen + data_bytes;
	return output + output_bytes - data_bytes;
}

static void *put_command(struct nvme_command command, uint32_t bytes, bool in_capsule)
{
	command.flags = NVME_FLAGS_SGL;
	command.sgl =
		(struct nvme_sgl){ .length = to_le32(bytes),
				   .type = in_capsule ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT };
	return put((struct nvme_tcp_header){ .type = NVME_TCP_COMMAND,
					     .hlen = COMMAND_HEADER,
					     .command = command },
		   in_capsule ? bytes : 0);
}

static uint64_t await(int fd, size_t bytes)
{
	struct nvme_tcp_header reply;

	flush(fd);
	if (recv(fd, &reply, bytes, MSG_WAITALL) != (ssize_t)bytes ||
	    (reply.type == NVME_TCP_RESPONSE && from_le16(reply.completion.status) >> 1))
		errx(1, "the target refused a host");
	return from_le64(reply.completion.result);
}

static int connect_queue(size_t host, uint16_t id, uint16_t *controller)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	const char *mark = strchr(nqn, '%');
	struct nvme_connect_data data = { { 1 },
					  to_le16(id ? *controller : NVME_ANY_CONTROLLER),
					  .hostnqn = "nqn.2026-01.test:hosts" };

	if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ||
	    connect(fd, (struct sockaddr *)&target, sizeof(target)))
		err(1, "connect");
	put((struct nvme_tcp_header){ .type = NVME_TCP_IC_REQUEST, .hlen = 128 }, 0);
	await(fd, 128);
	text_copy(data.subnqn, sizeof(data.subnqn), nqn);
	if (mark) {
		snprintf(data.subnqn, sizeof(data.subnqn), "%.*s%zu", (int)(mark - nqn), nqn, host);
		snprintf(data.hostnqn, sizeof(data.hostnqn), "nqn.2026-01.test:host%zu", host);
		memcpy(data.hostid + 1, &host, sizeof(host));
	}
	memcpy(put_command((struct nvme_command){ .opcode = NVME_FABRICS,
						  .fctype = NVME_CONNECT,
						  .connect = { .qid = to_le16(id),
							       .sqsize = to_le16(id ? DEPTH_MAX
										    : 31) } },
			   sizeof(data), true),
	       &data, sizeof(data));
	*controller = (uint16_t)await(fd, SHORT_HEADER);
	return fd;
}

static int connect_host(size_t host)
{
	uint16_t controller = 0;
	int admin = connect_queue(host, 0, &controller);

	put_command((struct nvme_command){ .opcode = NVME_FABRICS,
					   .property = { .offset = to_le32(NVME_CC),
							 .value = to_le64(NVME_CC_ENTRY_SIZES |
									  NVME_CC_ENABLE) } },
		    0, false);
	await(admin, SHORT_HEADER);
	return connect_queue(host, 1, &controller);
}

static void issue(struct host *host, uint16_t cid)
{
	static uint64_t state = 1;

	state = state * UINT64_C(6364136223846793005) + 1442695040888963407;
	if (host->next % host->pieces == 0)
		host->next =
			(state >> 32) % (span_bytes / host->bytes / host->pieces) * host->pieces;
	host->began_ns[cid] = now_ns;
	put_command(
		(struct nvme_command){
			.opcode = host->writes ? NVME_WRITE : NVME_READ,
			.cid = to_le16(cid),
			.nsid = to_le32(1),
			.rw = { .slba = to_le64(host->next++ * (host->bytes / 512)),
				.nlb = to_le16((uint16_t)(host->bytes / 512 - 1)),
				.control = to_le16(host->kind == 'u' ? NVME_RW_FUA : 0) } },
		host->bytes, host->writes && host->bytes <= IN_CAPSULE_MAX);
}

static void header_arrived(struct host *host)
{
	struct nvme_tcp_header *in = &host->in;
	bool response = in->type == NVME_TCP_RESPONSE;
	uint16_t cid = from_le16(response ? in->completion.cid : in->transfer.cccid);

	if (cid >= host->depth || (response && from_le16(in->completion.status) >> 1))
		errx(1, "a request failed");
	host->held = 0;
	host->skip = from_le32(in->plen) - SHORT_HEADER;
	if (in->type == NVME_TCP_R2T) {
		put((struct nvme_tcp_header){ .type = NVME_TCP_H2C_DATA,
					      .flags = NVME_TCP_LAST,
					      .hlen = SHORT_HEADER,
					      .transfer = in->transfer },
		    MIN(from_le32(in->transfer.length), TRANSFER_MAX));
	} else if (host->kind == 'f' && (host->flushing[cid] = !host->flushing[cid])) {
		put_command((struct nvme_command){ .opcode = NVME_FLUSH,
						   .cid = to_le16(cid),
						   .nsid = to_le32(1) },
			    0, false);
	} else if (response || (in->flags & NVME_TCP_SUCCESS)) {
		if (host->measured)
			histogram_add(&latencies, now_ns - host->began_ns[cid]);
		if (host->kind == 'p') {
			usleep(PAUSE_US);
			now_ns = sys->now_ns();
		}
		issue(host, cid);
	}
}

static void receive(struct host *host)
{
	ssize_t count = recv(host->fd, input, sizeof(input), host->kind == 'p' ? 0 : MSG_DONTWAIT);

	if (!count || (count < 0 && errno != EAGAIN))
		errx(1, "the target has gone");
	backlog = host->backlog;
	now_ns = sys->now_ns();
	for (size_t at = 0, step; (ssize_t)at < count; at += step) {
		step = MIN((size_t)count - at, host->skip ? host->skip : SHORT_HEADER - host->held);
		if (host->skip) {
			host->skip -= (uint32_t)step;
			continue;
		}
		memcpy((uint8_t *)&host->in + host->held, input + at, step);
		if ((host->held += (uint32_t)step) == SHORT_HEADER)
			header_arrived(host);
	}
	flush(host->fd);
}

static size_t add_group(struct host **hosts, size_t count, char *text)
{
	size_t more = strtoul(text, &text, 10);
	struct host each = { .measured = !count, .depth = (uint32_t)strtoul(text + 1, &text, 10) };

	each.bytes = (uint32_t)strtoul(text + 1, &text, 10);
	each.kind = text[1];
	each.writes = each.kind != 'r' && each.kind != 'p';
	each.pieces = (uint32_t)MAX(each.bytes / TRANSFER_MAX, 1);
	each.depth *= each.pieces;
	each.bytes /= each.pieces;
	if (!more || each.depth > DEPTH_MAX || !each.bytes || each.bytes > TRANSFER_MAX)
		errx(2, "a group has hosts, and a depth of up to %d commands of up to %zu bytes",
		     DEPTH_MAX, TRANSFER_MAX);
	*hosts = must(reallocarray(*hosts, count + more, sizeof(each)));
	for (size_t i = count; i < count + more; i++) {
		(*hosts)[i] = each;
		(*hosts)[i].fd = connect_host(i);
		if (each.writes && each.bytes > IN_CAPSULE_MAX)
			(*hosts)[i].backlog = NEW(struct backlog);
	}
	return count + more;
}

static void interrupt(int number)
{
	interrupted = true;
}

/* A request that is still waiting counts too. */
static uint64_t longest_wait_ns(const struct host *hosts, size_t count)
{
	uint64_t longest_ns = latencies.largest;

	for (const struct host *host = hosts; host < hosts + count && host->measured; host++)
		for (uint32_t cid = 0; cid < host->depth; cid++)
			longest_ns = MAX(longest_ns, now_ns - host->began_ns[cid]);
	return longest_ns;
}

int main(int argc, char **argv)
{
	static struct host *hosts;
	struct epoll_event events[64];
	int poll_fd = epoll_create1(0);
	struct rlimit limit;
	bool streams = false;
	size_t count = 0;

	if (argc < 7 || inet_pton(AF_INET, argv[1], &target.sin_addr) != 1)
		errx(2, "usage: hosts ADDRESS PORT NQN MIB SECONDS COUNT:DEPTH:BYTES:r|w|u|f|p...");
	target.sin_port = htons((uint16_t)strtoul(argv[2], NULL, 10));
	nqn = argv[3];
	span_bytes = strtoull(argv[4], NULL, 10) * MIB;
	getrlimit(RLIMIT_NOFILE, &limit);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
	for (int i = 6; i < argc; i++)
		count = add_group(&hosts, count, argv[i]);
	signal(SIGINT, interrupt);
	puts("");
	fflush(stdout);

	uint64_t start_ns = now_ns = sys->now_ns(),
		 end_ns = start_ns + (uint64_t)(strtod(argv[5], NULL) * NS_PER_S);

	for (struct host *host = hosts; host < hosts + count; host++) {
		epoll_ctl(poll_fd, EPOLL_CTL_ADD, host->fd,
			  &(struct epoll_event){ EPOLLIN, { .ptr = host } });
		backlog = host->backlog;
		streams |= backlog != NULL;
		for (uint32_t cid = 0; cid < host->depth; cid++)
			issue(host, (uint16_t)cid);
		flush(host->fd);
	}
	while (!interrupted && sys->now_ns() < end_ns) {
		for (size_t i = 0; streams && i < count; i++)
			if (hosts[i].backlog)
				send_step(&hosts[i]);
		if (count == 1)
			receive(hosts);
		for (int i = 0, ready = count == 1 ? 0
						   : epoll_wait(poll_fd, events, ARRAY_SIZE(events),
								hosts->depth ? 0 : 100);
		     i < ready; i++)
			receive(events[i].data.ptr);
	}
	now_ns = sys->now_ns();
	end_ns = MIN(end_ns, now_ns);
	printf("{\"ios\": %lu, \"iops\": %.0f, "
	       "\"latency_us\": {\"p50\": %.1f, \"p99\": %.1f, \"max\": %.1f}}\n",
	       (unsigned long)latencies.total,
	       (double)latencies.total * NS_PER_S / (double)(end_ns - start_ns),
	       (double)histogram_quantile(&latencies, 0.5) / NS_PER_US,
	       (double)histogram_quantile(&latencies, 0.99) / NS_PER_US,
	       (double)longest_wait_ns(hosts, count) / NS_PER_US);
	return 0;
}
