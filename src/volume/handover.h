/*
 * Carries a volume through an upgrade.
 *
 *   old server, serving:   volume_offer()
 *   new server:            volume_open() with that offer in its configuration
 *   old server, quiesced:  volume_save()
 *   new server:            volume_load(), and once it has taken over, volume_take_over()
 *
 * The old server holds the volume's claim throughout. It exits without closing the volume, or after
 * a failure calls volume_retain() and goes on. Until volume_take_over(), the new one writes
 * nothing.
 */
#pragma once

#include "base/handover.h"
#include "volume/volume.h"

/*
 * On a worker, and it may block. What lasts while the volume is claimed: its files, above all. NULL
 * refuses the upgrade. The new server has to open it with the source that describes it here.
 */
json_t *volume_offer(struct volume *volume, struct handover *handover, struct error *err);

/* Hosts are waiting from here on, and every loop is stopped. */

/* Whether its workers have left its storage and its folders alone, and will until volume_retain().
 */
bool volume_settle(struct volume *volume);
json_t *volume_save(struct volume *volume, struct handover *handover);

/* It comes before any connection is loaded. */
int volume_load(struct volume *volume, const json_t *saved, struct handover *handover,
		struct error *err);

/* Neither blocks. The second follows every volume_offer() of an upgrade that has failed. */
void volume_take_over(struct volume *volume);
void volume_retain(struct volume *volume);
