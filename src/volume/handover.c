#include "volume/handover.h"

json_t *volume_offer(struct volume *volume, struct handover *handover, struct error *err)
{
	return json_object();
}

bool volume_settle(struct volume *volume)
{
	return true;
}

json_t *volume_save(struct volume *volume, struct handover *handover)
{
	return json_object();
}

int volume_load(struct volume *volume, const json_t *saved, struct handover *handover,
		struct error *err)
{
	return 0;
}

void volume_take_over(struct volume *volume)
{
}

void volume_retain(struct volume *volume)
{
}
