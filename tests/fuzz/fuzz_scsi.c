/*
 * SCSI commands and other requests, in two iSCSI sessions that are properly logged in.
 *
 * Input: records of { session and flags, bytes of data / 4, 32 bytes }, each followed by its data.
 * Those are a CDB and a LUN, or for a raw request the header's first 4 and last 28 bytes.
 */
#include "base/sys.h"
#include "fuzz.h"
#include "iscsi/wire.h"

enum {
	SECOND_SESSION = 1,
	RAW = 2,
	BATCHED = 4,
	ORDERED = 8,
	MORE_DATA = 16
};

#define RECORD_BYTES 34

static void send_pdu(int fd, struct iscsi_header header, const void *data, size_t length)
{
	be_store(header.data_length, sizeof(header.data_length), length);
	network_deliver(fd, (const uint8_t *)&header, sizeof(header));
	network_deliver(fd, data, length);
	network_deliver(fd, (uint8_t[3]){ 0 }, -length & 3);
}

/* A fuzzer that no longer got through its own set-up would find nothing, and never say so. */
static void require_login(int fd, const uint8_t *bytes, size_t length)
{
	const struct iscsi_header *header = (const void *)bytes;

	assert(header->opcode == ISCSI_LOGIN_RESPONSE && from_be16(header->tsih));
}

static int log_in(uint8_t isid)
{
	static const char keys[] = "InitiatorName=iqn.host\0TargetName=" RIG_IQN "\0InitialR2T=No";
	int fd = sys->connect(NULL, 0, (struct tcp_options){ 0 });

	network_tap = require_login;
	send_pdu(fd,
		 (struct iscsi_header){ .opcode = ISCSI_LOGIN, .flags = 0x87, .isid = { isid } },
		 keys, sizeof(keys));
	fuzz_run_target();
	network_tap = network_deliver;
	/* A first command takes the unit attention. */
	send_pdu(fd, (struct iscsi_header){ .opcode = ISCSI_COMMAND }, NULL, 0);
	fuzz_run_target();
	return fd;
}

static struct iscsi_header request_of(const uint8_t *record, size_t length)
{
	struct iscsi_header header = {
		.opcode = ISCSI_COMMAND | ISCSI_IMMEDIATE,
		.flags = (record[0] & MORE_DATA ? 0 : ISCSI_FINAL) |
			 (length ? ISCSI_WRITES : ISCSI_READS) |
			 (record[0] & ORDERED ? ISCSI_ORDERED : 0),
		.lun = scsi_lun_format(record[18] == UINT8_MAX),
		.task_tag = to_be32(record[0] >> 5),
		.expected_length =
			to_be32(length && !(record[0] & MORE_DATA) ? (uint32_t)length : MIB),
	};

	memcpy(header.cdb, record + 2, sizeof(header.cdb));
	if (record[0] & RAW) {
		memcpy(&header, record + 2, 4);
		memcpy(&header.transfer_tag, record + 6, 28);
	}
	return header;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_protection = size % 4;
	fuzz_begin(FUZZ_ISCSI);

	int fds[] = { log_in(1), log_in(2) };
	for (size_t at = 0; at + RECORD_BYTES <= size;) {
		const uint8_t *record = data + at;
		size_t length = MIN((size_t)record[1] * 4, size - at - RECORD_BYTES);

		send_pdu(fds[record[0] & SECOND_SESSION], request_of(record, length),
			 record + RECORD_BYTES, length);
		at += RECORD_BYTES + length;
		if (!(record[0] & BATCHED))
			fuzz_run_target();
	}
	sys->close(fds[0]);
	sys->close(fds[1]);
	fuzz_end();
	return 0;
}
