/*
 * What a source, or a way of keeping snapshots, adds to the hand-over of a volume. Each call is
 * made by its namesake in handover.h, under the same rules, and the source comes before its
 * snapshots. All but `offer` and `open` may be NULL.
 */
#pragma once

#include "base/handover.h"
#include "volume/volume.h"

struct volume_handover_ops {
	/* NULL after a failure, which refuses the upgrade. */
	json_t *(*offer)(struct volume *volume, struct handover *handover, struct error *err);
	/*
	 * Takes the place of the ordinary `open`. The volume `is_on_standby`, and has its identity,
	 * block size and protection type. If the upgrade fails, the ordinary `close` may follow,
	 * and must then write nothing either.
	 */
	int (*open)(struct volume *volume, const struct volume_config *config,
		    const json_t *offered, struct error *err);
	bool (*settle)(struct volume *volume);
	/* NULL if there is nothing to say, and then `load` gets NULL. */
	json_t *(*save)(struct volume *volume, struct handover *handover);
	/* It adds to the volume's `upgrade_events` what hosts have to hear of. */
	int (*load)(struct volume *volume, const json_t *saved, struct handover *handover,
		    struct error *err);
	void (*take_over)(struct volume *volume);
	/* It is also called if `offer` has failed, or has not been reached. */
	void (*retain)(struct volume *volume);
};

extern const struct volume_handover_ops file_handover_ops, memory_handover_ops, null_handover_ops,
	history_handover_ops;
