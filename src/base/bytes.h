/* Wire integers. They are byte arrays, so they need no packing and cannot be read unconverted. */
#pragma once

#include <endian.h>

#include "base/util.h"

#define WIRE_INTEGER(order, bits)                                         \
	typedef struct {                                                  \
		uint8_t bytes[(bits) / 8];                                \
	} order##bits;                                                    \
	static inline uint##bits##_t from_##order##bits(order##bits wire) \
	{                                                                 \
		uint##bits##_t value;                                     \
		memcpy(&value, &wire, sizeof(value));                     \
		return order##bits##toh(value);                           \
	}                                                                 \
	static inline order##bits to_##order##bits(uint##bits##_t value)  \
	{                                                                 \
		order##bits wire;                                         \
		value = hto##order##bits(value);                          \
		memcpy(&wire, &value, sizeof(value));                     \
		return wire;                                              \
	}

WIRE_INTEGER(le, 16)
WIRE_INTEGER(le, 32)
WIRE_INTEGER(le, 64)
WIRE_INTEGER(be, 16)
WIRE_INTEGER(be, 32)
WIRE_INTEGER(be, 64)

/* Big-endian integers of 1 to 8 bytes at any offset, as SCSI commands have them. */
static inline uint64_t be_load(const uint8_t *bytes, size_t width)
{
	be64 wire = { 0 };

	memcpy(wire.bytes + sizeof(wire) - width, bytes, width);
	return from_be64(wire);
}

static inline void be_store(uint8_t *bytes, size_t width, uint64_t value)
{
	be64 wire = to_be64(value);

	memcpy(bytes, wire.bytes + sizeof(wire) - width, width);
}

#define WIRE_SIZE(type, bytes) static_assert(sizeof(type) == (bytes), #type " has the wrong size")
#define WIRE_OFFSET(type, field, bytes) \
	static_assert(offsetof(type, field) == (bytes), #field " is at the wrong offset")
