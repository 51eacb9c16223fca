/* One way of keeping snapshots. snapshot.c calls these, and puts the volume's name before errors.
 */
#pragma once

#include "volume/snapshot.h"

/* All block. The volume's `snapshot_state` and `snapshot_counts` are theirs. */
struct snapshot_ops {
	/* The volume has its storage, and has had no request. May be NULL. */
	int (*open)(struct volume *volume, const struct volume_config *config, struct error *err);
	/* It has no channels left. With `deletes`, its snapshots go with it. May be NULL. */
	void (*close)(struct volume *volume, bool deletes);

	/* These three can run beside each other, and beside those below. */
	int (*list)(struct volume *volume, struct snapshot_info **list, size_t *count,
		    struct error *err);
	/* Sets bits in `changed`. `from` is the earlier; `to` may be NULL. */
	int (*changes)(struct volume *volume, const struct snapshot_info *from,
		       const struct snapshot_info *to, struct bitmap *changed, struct error *err);
	/* Gives `view` its storage, with volume_set_backend() and volume_protect(). */
	int (*open_view)(struct volume *volume, const struct snapshot_info *snapshot,
			 struct volume *view, struct error *err);

	/*
	 * The rest run with the volume claimed. Taking a snapshot has three steps, of which `cut`
	 * runs while the volume is quiesced. Once `prepare` has been called, any failure leads to
	 * `abandon`, even after `finish`.
	 */
	int (*prepare)(struct volume *volume, const struct snapshot_info *wanted,
		       struct error *err);
	int (*cut)(struct volume *volume, const struct snapshot_info *wanted, struct error *err);
	int (*finish)(struct volume *volume, const struct snapshot_info *wanted, struct error *err);
	void (*abandon)(struct volume *volume, const struct snapshot_info *wanted,
			struct loop *loop);
	int (*remove)(struct volume *volume, const struct snapshot_info *snapshot,
		      bool keep_bookmark, struct loop *loop, struct error *err);
	/*
	 * Durably notes that a rollback to that snapshot is unfinished, or with an empty name that
	 * none is. It tells rollback_set_unfinished(), as does the next opening.
	 */
	int (*record_rollback)(struct volume *volume, const char *name, struct error *err);

	/*
	 * NULL unless they outlast a move within one kind of source. The volume is quiesced. At the
	 * first call `to` holds the same bytes, durably; at the second it is the volume's backend.
	 */
	int (*moving)(struct volume *volume, struct block_backend *to, struct error *err);
	void (*moved)(struct volume *volume);
	/* While quiesced: whether `close` would leave layers behind. NULL: it has none. */
	bool (*has_layers)(struct volume *volume);

	/* NULL if there is nothing to hand over. An upgrade then calls `open`, on standby. */
	const struct volume_handover_ops *handover;
};

/* For files, devices and memory; see history.h. */
extern const struct snapshot_ops history_ops;

/* volume.c: a read-only volume like `origin`, which has no storage yet. */
struct volume *volume_create_view(const struct volume *origin, const char *name);
