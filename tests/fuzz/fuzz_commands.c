/*
 * NVMe commands, on an admin queue and an I/O queue that are properly connected.
 *
 * Input: records of { queue and flags, bytes of data / 16, a command }, each followed by its data.
 */
#include "base/sys.h"
#include "base/text.h"
#include "fuzz.h"
#include "nvme/tcp_pdu.h"

enum {
	ON_IO_QUEUE = 1,
	KEEP_DESCRIPTOR = 2,
	BATCHED = 4
};

static void send_pdu(int fd, struct nvme_tcp_header header, const void *data, size_t length)
{
	header.plen = to_le32((uint32_t)(header.hlen + length));
	network_deliver(fd, (const uint8_t *)&header, header.hlen);
	network_deliver(fd, data, length);
}

static void send_command(int fd, struct nvme_command command, const void *data, size_t length)
{
	send_pdu(fd,
		 (struct nvme_tcp_header){
			 .type = NVME_TCP_COMMAND, .hlen = 72, .command = command },
		 data, length);
}

static void describe(struct nvme_command *command, size_t length)
{
	command->flags = NVME_FLAGS_SGL;
	command->sgl.address = to_le64(0);
	command->sgl.type = length ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT;
	if (length)
		command->sgl.length = to_le32((uint32_t)length);
}

static int connect_queue(uint16_t id)
{
	int fd = sys->connect(NULL, 0, (struct tcp_options){ 0 });
	struct nvme_connect_data data = { .cntlid = to_le16(id ? 1 : NVME_ANY_CONTROLLER) };
	struct nvme_command command = {
		.opcode = NVME_FABRICS,
		.fctype = NVME_CONNECT,
		.connect = { .qid = to_le16(id), .sqsize = to_le16(7) },
	};

	text_copy(data.subnqn, sizeof(data.subnqn), RIG_NQN);
	text_copy(data.hostnqn, sizeof(data.hostnqn), "nqn.host");
	describe(&command, sizeof(data));
	send_pdu(fd, (struct nvme_tcp_header){ .type = NVME_TCP_IC_REQUEST, .hlen = 128 }, NULL, 0);
	send_command(fd, command, &data, sizeof(data));
	fuzz_run_target();
	return fd;
}

/* A fuzzer that no longer got through its own set-up would find nothing, and never say so. */
static void require_success(int fd, const uint8_t *bytes, size_t length)
{
	assert(all_zero(bytes + length - sizeof(le16), sizeof(le16)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct nvme_command command = {
		.opcode = NVME_FABRICS,
		.property = { .offset = to_le32(NVME_CC), .value = to_le64(NVME_CC_ENABLE) },
	};
	int fds[2];

	fuzz_protection = size % 4;
	fuzz_begin(FUZZ_NVME);
	network_tap = require_success;
	fds[0] = connect_queue(0);
	send_command(fds[0], command, NULL, 0);
	fds[1] = connect_queue(1);
	network_tap = network_deliver;

	for (size_t at = 0; at + 2 + sizeof(command) <= size;) {
		uint8_t flags = data[at];
		size_t length = (size_t)data[at + 1] * 16;

		memcpy(&command, data + at + 2, sizeof(command));
		at += 2 + sizeof(command);
		length = MIN(length, size - at);
		if (!(flags & KEEP_DESCRIPTOR))
			describe(&command, length);
		send_command(fds[flags & ON_IO_QUEUE], command, data + at, length);
		at += length;
		if (!(flags & BATCHED))
			fuzz_run_target();
	}
	sys->close(fds[0]);
	sys->close(fds[1]);
	fuzz_end();
	return 0;
}
