/* CRC32C, for MPA's CRC and for the iSCSI and NVMe/TCP digests. */
#pragma once

#include <isa-l/crc.h>

#include "base/util.h"

/* Start with 0, and pass each result on to continue over further pieces. */
static inline uint32_t crc32c(uint32_t crc, const void *data, size_t length)
{
	return length ? ~crc32_iscsi((unsigned char *)data, (int)length, ~crc) : crc;
}
