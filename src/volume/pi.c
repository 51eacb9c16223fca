#include "volume/pi.h"

#include <isa-l/crc.h>

uint16_t pi_guard(const void *block, uint32_t block_size)
{
	return crc16_t10dif(0, block, block_size);
}

static uint32_t reference_of(const struct pi_run *run, size_t index)
{
	uint32_t first = run->terms.given ? run->terms.reference : (uint32_t)run->first_block;

	return run->type == 3 ? run->terms.reference : first + (uint32_t)index;
}

struct pi_tuple pi_make(const struct pi_run *run, size_t index, uint16_t guard)
{
	return (struct pi_tuple){ to_be16(guard), to_be16(run->terms.application),
				  to_be32(reference_of(run, index)) };
}

int pi_check(const struct pi_run *run, size_t index, struct pi_tuple tag, uint16_t guard)
{
	const struct pi_params *terms = &run->terms;

	/* These values turn checking off for a block. */
	if (from_be16(tag.application) == UINT16_MAX &&
	    (run->type != 3 || from_be32(tag.reference) == UINT32_MAX))
		return 0;
	if ((terms->checks & PI_GUARD) && from_be16(tag.guard) != guard)
		return -PI_GUARD_ERROR;
	if ((terms->checks & PI_APPLICATION) &&
	    ((from_be16(tag.application) ^ terms->application) & terms->application_mask))
		return -PI_APPLICATION_ERROR;
	if ((terms->checks & PI_REFERENCE) && run->type != 3 &&
	    from_be32(tag.reference) != reference_of(run, index))
		return -PI_REFERENCE_ERROR;
	return 0;
}

void pi_add(const struct pi_run *run, uint8_t *out, const uint8_t *blocks, size_t count)
{
	for (size_t i = 0; i < count; i++, blocks += run->block_size) {
		struct pi_tuple tag = pi_make(run, i, pi_guard(blocks, run->block_size));

		out = mempcpy(mempcpy(out, blocks, run->block_size), &tag, sizeof(tag));
	}
}

int pi_strip(const struct pi_run *run, uint8_t *out, const uint8_t *tagged, size_t count,
	     struct pi_tuple *kept, size_t *bad)
{
	for (size_t i = 0; i < count;
	     i++, out += run->block_size, tagged += run->block_size + PI_BYTES) {
		struct pi_tuple tag;

		memcpy(&tag, tagged + run->block_size, sizeof(tag));
		memmove(out, tagged, run->block_size);

		uint16_t guard = pi_guard(out, run->block_size);
		int code = pi_check(run, i, tag, guard);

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
