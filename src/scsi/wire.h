/* SCSI's numbers (SAM-5, SPC-4, SBC-3), for a disk and for its initiators. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

#define SCSI_CDB_BYTES 16
#define SCSI_SENSE_BYTES 32 /* The most that ours take. */
#define SCSI_LUN_MAX 16383

enum scsi_opcode {
	SCSI_TEST_UNIT_READY = 0x00,
	SCSI_REQUEST_SENSE = 0x03,
	SCSI_READ_6 = 0x08,
	SCSI_WRITE_6 = 0x0a,
	SCSI_INQUIRY = 0x12,
	SCSI_MODE_SELECT_6 = 0x15,
	SCSI_RESERVE_6 = 0x16,
	SCSI_RELEASE_6 = 0x17,
	SCSI_MODE_SENSE_6 = 0x1a,
	SCSI_START_STOP_UNIT = 0x1b,
	SCSI_READ_CAPACITY_10 = 0x25,
	SCSI_READ_10 = 0x28,
	SCSI_WRITE_10 = 0x2a,
	SCSI_WRITE_AND_VERIFY_10 = 0x2e,
	SCSI_VERIFY_10 = 0x2f,
	SCSI_PRE_FETCH_10 = 0x34,
	SCSI_SYNCHRONIZE_CACHE_10 = 0x35,
	SCSI_READ_DEFECT_DATA_10 = 0x37,
	SCSI_WRITE_SAME_10 = 0x41,
	SCSI_UNMAP = 0x42,
	SCSI_MODE_SELECT_10 = 0x55,
	SCSI_RESERVE_10 = 0x56,
	SCSI_RELEASE_10 = 0x57,
	SCSI_MODE_SENSE_10 = 0x5a,
	SCSI_PERSISTENT_RESERVE_IN = 0x5e,
	SCSI_PERSISTENT_RESERVE_OUT = 0x5f,
	SCSI_EXTENDED_COPY = 0x83,
	SCSI_RECEIVE_COPY_RESULTS = 0x84,
	SCSI_READ_16 = 0x88,
	SCSI_COMPARE_AND_WRITE = 0x89,
	SCSI_WRITE_16 = 0x8a,
	SCSI_ORWRITE = 0x8b,
	SCSI_WRITE_AND_VERIFY_16 = 0x8e,
	SCSI_VERIFY_16 = 0x8f,
	SCSI_PRE_FETCH_16 = 0x90,
	SCSI_SYNCHRONIZE_CACHE_16 = 0x91,
	SCSI_WRITE_SAME_16 = 0x93,
	SCSI_SERVICE_ACTION_IN = 0x9e,
	SCSI_REPORT_LUNS = 0xa0,
	SCSI_MAINTENANCE_IN = 0xa3,
	SCSI_READ_12 = 0xa8,
	SCSI_WRITE_12 = 0xaa,
	SCSI_WRITE_AND_VERIFY_12 = 0xae,
	SCSI_VERIFY_12 = 0xaf,
	SCSI_READ_DEFECT_DATA_12 = 0xb7,
};

/* In a CDB's second byte. */
enum {
	SCSI_ACTION_MASK = 0x1f,
	SCSI_ACTION_READ_CAPACITY_16 = 0x10,
	SCSI_ACTION_GET_LBA_STATUS = 0x12,
	SCSI_ACTION_REPORT_OPCODES = 0x0c,
	SCSI_FUA = 0x08,
	SCSI_WRITE_SAME_UNMAP = 0x08,
	SCSI_EVPD = 0x01,
	SCSI_NO_BLOCK_DESCRIPTOR = 0x08,
};

enum scsi_vpd_page {
	SCSI_VPD_PAGES = 0x00,
	SCSI_VPD_SERIAL = 0x80,
	SCSI_VPD_IDENTIFICATION = 0x83,
	SCSI_VPD_BLOCK_LIMITS = 0xb0,
	SCSI_VPD_CHARACTERISTICS = 0xb1,
	SCSI_VPD_PROVISIONING = 0xb2,
};

/* A designator's association and type. */
enum {
	SCSI_DESIGNATOR_MASK = 0x3f,
	SCSI_DESIGNATOR_VENDOR = 0x01,
	SCSI_DESIGNATOR_EUI = 0x02,
	SCSI_DESIGNATOR_NAA = 0x03,
	SCSI_DESIGNATOR_UUID = 0x0a,
	SCSI_DESIGNATOR_PORT_NUMBER = 0x14,
	SCSI_DESIGNATOR_PORT_NAME = 0x18,
	SCSI_DESIGNATOR_DEVICE_NAME = 0x28,
};

enum {
	SCSI_PAGE_CACHING = 0x08,
	SCSI_CACHING_WCE = 0x04,
	SCSI_MODE_WRITE_PROTECTED = 0x80,
	SCSI_MODE_DPO_AND_FUA = 0x10,
	SCSI_CAPACITY_THIN = 0x80,
	SCSI_CAPACITY_READS_ZEROS = 0x40,
	SCSI_PROVISIONING_UNMAP = 0x80,
	SCSI_PROVISIONING_WRITE_SAME_16 = 0x40,
};

struct scsi_block_limits {
	uint8_t header[4];
	uint8_t wsnz;
	uint8_t compare_and_write_max;
	be16 transfer_granularity;
	be32 transfer_max, transfer_optimal, prefetch_max;
	be32 unmap_max, unmap_descriptors_max, unmap_granularity, unmap_alignment;
	be64 write_same_max;
	uint8_t atomic[20];
};
WIRE_SIZE(struct scsi_block_limits, 64);

struct scsi_unmap_descriptor {
	be64 lba;
	be32 blocks;
	uint8_t reserved[4];
};
#define SCSI_UNMAP_HEADER_BYTES 8

enum scsi_sense_key {
	SCSI_KEY_RECOVERED = 0x1,
	SCSI_KEY_NOT_READY = 0x2,
	SCSI_KEY_MEDIUM = 0x3,
	SCSI_KEY_HARDWARE = 0x4,
	SCSI_KEY_ILLEGAL = 0x5,
	SCSI_KEY_ATTENTION = 0x6,
	SCSI_KEY_PROTECT = 0x7,
	SCSI_KEY_COPY_ABORTED = 0xa,
	SCSI_KEY_ABORTED = 0xb,
	SCSI_KEY_MISCOMPARE = 0xe,
};

/* How a command ended, in one number: the status, the sense key, the code and its qualifier. */
#define SCSI_STATUS(status) ((status) << 24)
#define SCSI_CHECK(key, code) (SCSI_STATUS(2) | SCSI_KEY_##key << 16 | (code))

enum scsi_outcome {
	SCSI_GOOD = 0,
	SCSI_BUSY = SCSI_STATUS(0x08),
	SCSI_CONFLICT = SCSI_STATUS(0x18),
	SCSI_TASK_SET_FULL = SCSI_STATUS(0x28),
	SCSI_TASK_ABORTED = SCSI_STATUS(0x40),

	SCSI_WRITE_ERROR = SCSI_CHECK(MEDIUM, 0x0c00),
	SCSI_READ_ERROR = SCSI_CHECK(MEDIUM, 0x1100),
	SCSI_INTERNAL_FAILURE = SCSI_CHECK(HARDWARE, 0x4400),
	SCSI_BAD_COMMAND_UNIT = SCSI_CHECK(ILLEGAL, 0x0e03),
	SCSI_BAD_LIST_LENGTH = SCSI_CHECK(ILLEGAL, 0x1a00),
	SCSI_BAD_OPCODE = SCSI_CHECK(ILLEGAL, 0x2000),
	SCSI_OUT_OF_RANGE = SCSI_CHECK(ILLEGAL, 0x2100),
	SCSI_BAD_CDB = SCSI_CHECK(ILLEGAL, 0x2400),
	SCSI_NO_SUCH_UNIT = SCSI_CHECK(ILLEGAL, 0x2500),
	SCSI_BAD_LIST = SCSI_CHECK(ILLEGAL, 0x2600),
	SCSI_BAD_RELEASE = SCSI_CHECK(ILLEGAL, 0x2604),
	SCSI_TOO_MANY_COPY_TARGETS = SCSI_CHECK(ILLEGAL, 0x2606),
	SCSI_BAD_COPY_TARGET_TYPE = SCSI_CHECK(ILLEGAL, 0x2607),
	SCSI_TOO_MANY_SEGMENTS = SCSI_CHECK(ILLEGAL, 0x2608),
	SCSI_BAD_SEGMENT_TYPE = SCSI_CHECK(ILLEGAL, 0x2609),
	SCSI_INLINE_DATA_TOO_LONG = SCSI_CHECK(ILLEGAL, 0x260b),
	SCSI_CANNOT_SAVE = SCSI_CHECK(ILLEGAL, 0x3900),
	SCSI_TOO_MANY_REGISTRANTS = SCSI_CHECK(ILLEGAL, 0x5504),
	SCSI_POWERED_ON = SCSI_CHECK(ATTENTION, 0x2900),
	SCSI_TARGET_WAS_RESET = SCSI_CHECK(ATTENTION, 0x2902),
	SCSI_UNIT_WAS_RESET = SCSI_CHECK(ATTENTION, 0x2903),
	SCSI_MODE_CHANGED = SCSI_CHECK(ATTENTION, 0x2a01),
	SCSI_RESERVATIONS_PREEMPTED = SCSI_CHECK(ATTENTION, 0x2a03),
	SCSI_RESERVATIONS_RELEASED = SCSI_CHECK(ATTENTION, 0x2a04),
	SCSI_REGISTRATIONS_PREEMPTED = SCSI_CHECK(ATTENTION, 0x2a05),
	SCSI_WRITE_PROTECTED = SCSI_CHECK(PROTECT, 0x2700),
	SCSI_SOFTWARE_PROTECTED = SCSI_CHECK(PROTECT, 0x2702),
	SCSI_NO_SPACE = SCSI_CHECK(PROTECT, 0x2707),
	SCSI_COPY_FAILED = SCSI_CHECK(COPY_ABORTED, 0x0000),
	SCSI_COPY_UNREACHABLE = SCSI_CHECK(COPY_ABORTED, 0x0d02),
	SCSI_COPY_INEXACT = SCSI_CHECK(COPY_ABORTED, 0x260a),
	SCSI_UNEXPECTED_DATA = SCSI_CHECK(ABORTED, 0x0c0c),
	SCSI_BAD_DIGEST = SCSI_CHECK(ABORTED, 0x4705),
	SCSI_DATA_PHASE_ERROR = SCSI_CHECK(ABORTED, 0x4b00),
	SCSI_MISCOMPARE = SCSI_CHECK(MISCOMPARE, 0x1d00),
};

static inline uint8_t scsi_status_of(uint32_t outcome)
{
	return (uint8_t)(outcome >> 24);
}

static inline enum scsi_sense_key scsi_key_of(uint32_t outcome)
{
	return outcome >> 16 & 0x0f;
}

/* The code's group says how long its CDB is; 0 for those that we never take. */
static inline size_t scsi_cdb_bytes(uint8_t opcode)
{
	return (size_t[]){ 6, 10, 10, 0, 16, 12, 0, 0 }[opcode >> 5];
}

/* What sense data can say beyond the outcome. */
struct scsi_detail {
	bool has_information, has_field;
	uint8_t field; /* The byte of the CDB that is wrong. */
	uint32_t information;
};

size_t scsi_sense_format(uint8_t sense[SCSI_SENSE_BYTES], uint32_t outcome,
			 struct scsi_detail detail, bool descriptors);
uint32_t scsi_outcome_parse(uint8_t status, const uint8_t *sense, size_t length);

uint32_t scsi_outcome_from_errno(int code, bool reading);
int scsi_outcome_to_errno(uint32_t outcome);

/* Single-level LUNs, by peripheral or flat addressing. -1 for any other. */
int scsi_lun_parse(be64 field);
be64 scsi_lun_format(unsigned lun);
