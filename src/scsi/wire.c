#include "scsi/wire.h"

#include "volume/pi.h"

#include <errno.h>

#define SENSE_FIXED 0x70
#define SENSE_DESCRIPTORS 0x72
#define SENSE_HEADER_BYTES 8
#define SENSE_VALID 0x80
#define FIELD_IN_CDB 0xc0
#define LUN_FLAT 0x4000

size_t scsi_sense_format(uint8_t sense[SCSI_SENSE_BYTES], uint32_t outcome,
			 struct scsi_detail detail, bool descriptors)
{
	const uint8_t pointer[] = { FIELD_IN_CDB, 0, detail.field };
	size_t length = descriptors ? SENSE_HEADER_BYTES : 18;

	memset(sense, 0, SCSI_SENSE_BYTES);
	if (descriptors) {
		sense[0] = SENSE_DESCRIPTORS;
		be_store(sense + 1, 3, outcome);
		if (detail.has_information) {
			memcpy(sense + length, (uint8_t[]){ 0x00, 10, SENSE_VALID }, 3);
			be_store(sense + length + 4, 8, detail.information);
			length += 12;
		}
		if (detail.has_field) {
			memcpy(sense + length, (uint8_t[]){ 0x02, 6 }, 2);
			memcpy(sense + length + 4, pointer, sizeof(pointer));
			length += 8;
		}
	} else {
		sense[0] = SENSE_FIXED |
			   (detail.has_information && detail.information <= UINT32_MAX ? SENSE_VALID
										       : 0);
		sense[2] = scsi_key_of(outcome);
		be_store(sense + 3, 4, detail.information);
		be_store(sense + 12, 2, outcome);
		if (detail.has_field)
			memcpy(sense + 15, pointer, sizeof(pointer));
	}
	sense[7] = (uint8_t)(length - SENSE_HEADER_BYTES);
	return length;
}

uint32_t scsi_outcome_parse(uint8_t status, const uint8_t *sense, size_t length)
{
	uint8_t whole[SCSI_SENSE_BYTES] = { 0 };
	uint32_t outcome = SCSI_STATUS((uint32_t)status);

	if (status != scsi_status_of(SCSI_BAD_CDB))
		return outcome;
	memcpy(whole, sense, MIN(length, sizeof(whole)));
	if ((whole[0] & 0x7e) == SENSE_DESCRIPTORS)
		return outcome | (uint32_t)(be_load(whole + 1, 3) & 0x0fffff);
	return outcome | (whole[2] & 0x0fU) << 16 | (uint32_t)be_load(whole + 12, 2);
}

/* For each errno, the first row is the one that a disk answers. */
static const struct {
	int code;
	uint32_t outcome;
} outcomes[] = {
	{ 0, SCSI_GOOD },
	{ -EROFS, SCSI_WRITE_PROTECTED },
	{ -EROFS, SCSI_SOFTWARE_PROTECTED },
	{ -ERANGE, SCSI_OUT_OF_RANGE },
	{ -ENOSPC, SCSI_NO_SPACE },
	{ -EINVAL, SCSI_BAD_CDB },
	{ -ENXIO, SCSI_NO_SUCH_UNIT },
	{ -EOPNOTSUPP, SCSI_BAD_OPCODE },
	{ -EBUSY, SCSI_CONFLICT },
	{ -EILSEQ, SCSI_MISCOMPARE },
	{ -ENOLINK, SCSI_IN_TRANSITION }, /* The host tries again, and then learns the state. */
	{ -ENOLINK, SCSI_IN_STANDBY },
	{ -ENOLINK, SCSI_UNAVAILABLE },
	{ -EAGAIN, SCSI_BUSY },
	{ -PI_GUARD_ERROR, SCSI_BAD_GUARD },
	{ -PI_APPLICATION_ERROR, SCSI_BAD_APPLICATION_TAG },
	{ -PI_REFERENCE_ERROR, SCSI_BAD_REFERENCE_TAG },
};

uint32_t scsi_outcome_from_errno(int code, bool reading)
{
	for (size_t i = 0; i < ARRAY_SIZE(outcomes); i++)
		if (outcomes[i].code == code)
			return outcomes[i].outcome;
	if (code == -ECANCELED)
		return SCSI_TASK_ABORTED;
	return reading ? SCSI_READ_ERROR : SCSI_WRITE_ERROR;
}

int scsi_outcome_to_errno(uint32_t outcome)
{
	for (size_t i = 0; i < ARRAY_SIZE(outcomes); i++)
		if (outcomes[i].outcome == outcome)
			return outcomes[i].code;
	return scsi_key_of(outcome) == SCSI_KEY_RECOVERED ? 0 : -EIO;
}

int scsi_lun_parse(be64 field)
{
	uint64_t value = from_be64(field);
	unsigned level = (unsigned)(value >> 48);

	/* Linux and libiscsi write a LUN above 255 as it is, with no addressing method. */
	return value << 16 || level >= 2 * LUN_FLAT ? -1 : (int)(level & SCSI_LUN_MAX);
}

be64 scsi_lun_format(unsigned lun)
{
	return to_be64((uint64_t)(lun > UINT8_MAX ? LUN_FLAT | lun : lun) << 48);
}
