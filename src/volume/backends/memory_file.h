/*
 * The memfd that holds a memory backend, so that the next server can map it. It begins with two
 * marks for each granule, and the data follows. An upgrade relies on that layout.
 */
#pragma once

#include <stdatomic.h>

#include "base/error.h"

#define GRANULE_BYTES (4 * KIB)
#define WORD_GRANULES 64
#define HUGE_PAGE_BYTES (2 * MIB)

/* A bit for each of 64 granules. One with neither mark is a hole. */
struct granule_marks {
	/* Any other granule is all zeros, and is not read here: that would give it memory. */
	_Atomic uint64_t written;
	_Atomic uint64_t zeroed; /* A host has zeroed it, and asked that it be no hole. */
};

struct memory_file {
	int fd;
	uint64_t size_bytes;
	/* Readers take no lock, so the data cannot move. Addresses are set aside for its growth. */
	uint64_t reserved_bytes;
	uint64_t data_offset; /* A multiple of HUGE_PAGE_BYTES if it wants huge pages. */

	/* Set by mapping it. */
	struct granule_marks *marks;
	uint8_t *data;
	bool gets_huge_pages;
};

/* Makes and maps one. */
int memory_file_create(struct memory_file *file, uint64_t size_bytes, struct error *err);

/* Checks and maps one that another server has made. After a failure, the descriptor is closed. */
int memory_file_map(struct memory_file *file, struct error *err);

/* Makes room for a larger size, which the caller may then set. */
int memory_file_extend(const struct memory_file *file, uint64_t size_bytes, struct error *err);

/* Tries to give a huge page to the stretch around `offset`, where a write is about to land. */
void memory_file_take_huge_page(const struct memory_file *file, uint64_t offset);

void memory_file_close(struct memory_file *file);
