/* iSCSI's PDUs (RFC 7143). */
#pragma once

#include "base/error.h"
#include "scsi/wire.h"

#define ISCSI_PORT 3260
#define ISCSI_NAME_MAX 223
#define ISCSI_NO_TAG UINT32_MAX
#define ISCSI_LOGIN_SEGMENT_BYTES 8192 /* The most data in a PDU until more has been declared. */

enum iscsi_opcode {
	ISCSI_NOP_OUT = 0x00,
	ISCSI_COMMAND = 0x01,
	ISCSI_MANAGEMENT = 0x02,
	ISCSI_LOGIN = 0x03,
	ISCSI_TEXT = 0x04,
	ISCSI_DATA_OUT = 0x05,
	ISCSI_LOGOUT = 0x06,
	ISCSI_NOP_IN = 0x20,
	ISCSI_RESPONSE = 0x21,
	ISCSI_MANAGEMENT_RESPONSE = 0x22,
	ISCSI_LOGIN_RESPONSE = 0x23,
	ISCSI_TEXT_RESPONSE = 0x24,
	ISCSI_DATA_IN = 0x25,
	ISCSI_LOGOUT_RESPONSE = 0x26,
	ISCSI_R2T = 0x31,
	ISCSI_ASYNC = 0x32,
	ISCSI_REJECT = 0x3f,
};

/* In the `opcode` byte. */
enum {
	ISCSI_OPCODE_MASK = 0x3f,
	ISCSI_IMMEDIATE = 0x40,
};

/* In `flags`. */
enum {
	ISCSI_FINAL = 0x80,
	ISCSI_TRANSIT = 0x80,
	ISCSI_CONTINUE = 0x40,
	ISCSI_READS = 0x40,
	ISCSI_WRITES = 0x20,
	ISCSI_ATTRIBUTE_MASK = 0x07,
	ISCSI_SIMPLE = 1,
	ISCSI_ORDERED = 2,
	ISCSI_HEAD_OF_QUEUE = 3,
	ISCSI_OVERFLOW = 0x04,
	ISCSI_UNDERFLOW = 0x02,
	ISCSI_HAS_STATUS = 0x01,
};

enum iscsi_stage {
	ISCSI_STAGE_SECURITY = 0,
	ISCSI_STAGE_OPERATIONAL = 1,
	ISCSI_STAGE_FULL = 3,
};

/* RFC 7143 section 11.13.5: Status-Class in the high byte, Status-Detail in the low. */
enum iscsi_login_status {
	ISCSI_LOGIN_OK = 0,
	ISCSI_LOGIN_MOVED = 0x0100,
	ISCSI_LOGIN_INITIATOR_ERROR = 0x0200,
	ISCSI_LOGIN_NOT_AUTHENTICATED = 0x0201,
	ISCSI_LOGIN_FORBIDDEN = 0x0202,
	ISCSI_LOGIN_NOT_FOUND = 0x0203,
	ISCSI_LOGIN_REMOVED = 0x0204,
	ISCSI_LOGIN_BAD_VERSION = 0x0205,
	ISCSI_LOGIN_TOO_MANY_CONNECTIONS = 0x0206,
	ISCSI_LOGIN_MISSING_PARAMETER = 0x0207,
	ISCSI_LOGIN_BAD_SESSION_TYPE = 0x0209,
	ISCSI_LOGIN_NO_SUCH_SESSION = 0x020a,
	ISCSI_LOGIN_INVALID_REQUEST = 0x020b,
	ISCSI_LOGIN_TARGET_ERROR = 0x0300,
	ISCSI_LOGIN_UNAVAILABLE = 0x0301,
	ISCSI_LOGIN_NO_RESOURCES = 0x0302,
};

/* RFC 7143 section 11.17.1. */
enum iscsi_reject_reason {
	ISCSI_REJECT_DATA_DIGEST = 0x02,
	ISCSI_REJECT_PROTOCOL = 0x04,
	ISCSI_REJECT_UNSUPPORTED = 0x05,
	ISCSI_REJECT_FIELD = 0x09,
};

/* RFC 7143 section 11.2.1: the basic header segment (BHS). */
struct iscsi_header {
	uint8_t opcode, flags;
	uint8_t response; /* In a Reject, the reason; in a login, Version-max. */
	uint8_t status;	  /* In a login, Version-min or Version-active. */
	/* TotalAHSLength in 4-byte words, and DataSegmentLength. */
	uint8_t extra_words, data_length[3];
	union {
		be64 lun;
		struct {
			uint8_t isid[6];
			be16 tsih;
		};
	};
	be32 task_tag;
	union {
		be32 transfer_tag, expected_length, referenced_tag;
	};
	union {
		be32 cmd_sn, stat_sn;
	};
	union {
		be32 exp_stat_sn, exp_cmd_sn;
	};
	union {
		uint8_t cdb[SCSI_CDB_BYTES];
		struct {
			union {
				be32 max_cmd_sn, referenced_cmd_sn;
			};
			union {
				be32 data_sn;
				be16 login_status;
				uint8_t event;
			};
			be32 offset;
			union {
				be32 residual, desired_length;
			};
		};
	};
};
WIRE_SIZE(struct iscsi_header, 48);

static inline enum iscsi_opcode iscsi_opcode_of(const struct iscsi_header *header)
{
	return header->opcode & ISCSI_OPCODE_MASK;
}

static inline enum iscsi_stage iscsi_current_stage(const struct iscsi_header *header)
{
	return header->flags >> 2 & 3;
}

static inline enum iscsi_stage iscsi_next_stage(const struct iscsi_header *header)
{
	return header->flags & 3;
}

/* Sequence numbers wrap (RFC 1982). */
static inline bool iscsi_before(uint32_t a, uint32_t b)
{
	return (int32_t)(a - b) < 0;
}

const char *iscsi_login_status_text(unsigned status);

/* Checks a name that a user gave, and copies it in lower case, as the protocol wants it. */
int iscsi_parse_name(char out[ISCSI_NAME_MAX + 1], const char *text, struct error *err);

/*
 * Copies a peer's name in lower case, whatever its form. Returns false if it is empty, too long or
 * not text.
 */
bool iscsi_take_name(char out[ISCSI_NAME_MAX + 1], const char *text);
