/*
 * The numbers by which URLs name LUNs. Linux shows a LUN's first two bytes as one number,
 * addressing method included. So LUN 300 is 300 where a target reports it with no method, as LIO
 * does, and 16684 where it uses flat space addressing, as tgt does. A URL may give either number.
 *
 * Only a LUN that the target has reported is sent to it: tgt takes LIO's form of 300 for LUN 44.
 */
#include "iscsi/initiator/core.h"

#define FIRST_LEVEL_SHIFT 48
#define FLAT_SPACE 0x4000

be64 iscsi_lun_field(unsigned number)
{
	return to_be64((uint64_t)number << FIRST_LEVEL_SHIFT);
}

static bool is_reported(const struct iscsi_client *client, unsigned number)
{
	for (size_t i = 0; i < client->lun_count; i++)
		if (from_be64(client->luns[i]) == from_be64(iscsi_lun_field(number)))
			return true;
	return false;
}

static bool has_two_forms(unsigned number)
{
	return number < 2 * FLAT_SPACE && number % FLAT_SPACE > UINT8_MAX;
}

int iscsi_lun_resolve(const struct iscsi_client *client, unsigned number)
{
	if (is_reported(client, number))
		return (int)number;
	if (has_two_forms(number) && is_reported(client, number ^ FLAT_SPACE))
		return (int)(number ^ FLAT_SPACE);
	return -1;
}

int iscsi_lun_number(const struct iscsi_client *client, be64 lun)
{
	unsigned number = (unsigned)(from_be64(lun) >> FIRST_LEVEL_SHIFT);

	if (from_be64(lun) != from_be64(iscsi_lun_field(number)))
		return -1;
	if (has_two_forms(number) && number >= FLAT_SPACE &&
	    !is_reported(client, number - FLAT_SPACE))
		number -= FLAT_SPACE;
	return (int)number;
}
