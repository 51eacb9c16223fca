#include "volume/tags.h"

#include <isa-l/crc.h>

uint16_t tag_guard(const void *block, uint32_t block_size)
{
	return crc16_t10dif(0, block, block_size);
}

static uint32_t reference_of(const struct tag_run *run, size_t index)
{
	uint32_t first = run->terms.given ? run->terms.reference : (uint32_t)run->first_block;

	return run->type == 3 ? run->terms.reference : first + (uint32_t)index;
}

struct block_tag tag_make(const struct tag_run *run, size_t index, uint16_t guard)
{
	return (struct block_tag){ to_be16(guard), to_be16(run->terms.application),
				   to_be32(reference_of(run, index)) };
}

int tag_check(const struct tag_run *run, size_t index, struct block_tag tag, uint16_t guard)
{
	const struct tag_terms *terms = &run->terms;

	/* These values turn checking off for a block. */
	if (from_be16(tag.application) == UINT16_MAX &&
	    (run->type != 3 || from_be32(tag.reference) == UINT32_MAX))
		return 0;
	if ((terms->checks & TAG_GUARD) && from_be16(tag.guard) != guard)
		return -TAG_GUARD_ERROR;
	if ((terms->checks & TAG_APPLICATION) &&
	    ((from_be16(tag.application) ^ terms->application) & terms->application_mask))
		return -TAG_APPLICATION_ERROR;
	if ((terms->checks & TAG_REFERENCE) && run->type != 3 &&
	    from_be32(tag.reference) != reference_of(run, index))
		return -TAG_REFERENCE_ERROR;
	return 0;
}

void tags_add(const struct tag_run *run, uint8_t *out, const uint8_t *blocks, size_t count)
{
	for (size_t i = 0; i < count; i++, blocks += run->block_size) {
		struct block_tag tag = tag_make(run, i, tag_guard(blocks, run->block_size));

		out = mempcpy(mempcpy(out, blocks, run->block_size), &tag, sizeof(tag));
	}
}

int tags_strip(const struct tag_run *run, uint8_t *out, const uint8_t *tagged, size_t count,
	       struct block_tag *kept, size_t *bad)
{
	for (size_t i = 0; i < count;
	     i++, out += run->block_size, tagged += run->block_size + TAG_BYTES) {
		struct block_tag tag;

		memcpy(&tag, tagged + run->block_size, sizeof(tag));
		memmove(out, tagged, run->block_size);

		uint16_t guard = tag_guard(out, run->block_size);
		int code = tag_check(run, i, tag, guard);

		if (code) {
			*bad = i;
			return code;
		}
		tag.guard = to_be16(guard);
		if (kept)
			kept[i] = tag;
	}
	return 0;
}
