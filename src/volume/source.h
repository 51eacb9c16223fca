/*
 * A kind of source, as the user names it: a path, mem:, null: or rbd:. It opens the backend, and
 * keeps what lies beside the stack: the volume's identity and its stored record.
 */
#pragma once

#include "volume/availability.h"
#include "volume/record.h"

typedef int source_open_fn(struct volume *volume, const char *location,
			   const struct volume_config *config, struct error *err);

/* What a source needs for a volume to move to it or from it. All but `rehome` block. */
struct move_ops {
	/*
	 * Gives the stand-in `to` a backend that has room for `from`, and makes a missing file.
	 * `found` gets the fingerprint, and the rest of the record if there is one.
	 */
	int (*open)(struct volume *to, const struct volume *from, const char *location,
		    const struct volume_config *config, struct record *found, struct error *err);
	/* Then gives it its first record, and a `pi_backend` if the tags have to move. */
	int (*take)(struct volume *to, const struct volume *from, const struct record *record,
		    const struct volume_config *config, struct error *err);
	/* Refuses unless this server alone uses the source. May be NULL. */
	int (*check)(struct volume *volume, struct error *err);
	int (*load)(struct volume *volume, struct record *record, struct error *err);
	/* Durably. What the record says of the storage is filled in by the source. */
	int (*store)(struct volume *volume, const struct record *record, struct error *err);
	/* `source_state` has come from another volume. May be NULL. */
	void (*rehome)(struct volume *volume);
};

struct source_ops {
	const char *scheme; /* With its colon; "" for whatever no other claims. */
	bool protects;	    /* It can keep protection information. */
	/*
	 * Blocks. Sets the volume's identity, and gives it its storage with volume_set_backend().
	 * If it fails, the storage is closed and `close` is called all the same. It notes in the
	 * volume's `undo` what it does to files.
	 */
	source_open_fn *open;
	/* For volume_check(), on a volume that is then closed. NULL: `open` changes nothing. */
	source_open_fn *check;
	/*
	 * Blocks until the reservations are durable. -ESTALE: another server has changed them, so
	 * the change has to be tried again. NULL: the volume does not outlive the process.
	 */
	int (*save)(struct volume *volume, const struct reservations *reservations);
	/* Blocks, and notes the files to delete, the first to go last. NULL: it has none. */
	int (*list_files)(struct volume *volume, struct undo *files, struct undo *records,
			  struct error *err);
	/* Blocks. The storage has been grown, and hosts are about to see that. May be NULL. */
	int (*grown)(struct volume *volume, uint64_t size_bytes, struct error *err);
	/* The volume has a new name. It does not block. May be NULL. */
	void (*renamed)(struct volume *volume);
	/* Frees `source_state`, after the stack has been closed. May be NULL. */
	void (*close)(struct volume *volume);
	const struct availability_ops *availability; /* NULL unless servers share it. */
	const struct snapshot_ops *snapshots;	     /* NULL if it can have none. */
	const struct move_ops *moves;		     /* NULL if it has no record. */
	const struct volume_handover_ops *handover;  /* NULL if it refuses an upgrade. */
	const struct pool_storage_ops *pools;	     /* NULL if it has none. */
};

extern const struct source_ops file_source, memory_source, null_source, ceph_source;

/* By the scheme that the text begins with. */
const struct source_ops *volume_source_kind(const char *text);

void volume_set_backend(struct volume *volume, struct block_backend *backend);

/* Puts the protection layer over the backend. `pi_backend` holds the protection information. */
void volume_protect(struct volume *volume, struct block_backend *pi_backend);

/* offer.c opens a volume on standby, from the offer in its configuration. NULL after a failure. */
struct volume *volume_open_offered(const struct volume_config *config, struct error *err);

/* NULL if its snapshots have nothing to hand over. */
const struct volume_handover_ops *snapshots_handover(const struct volume *volume);

/* The following are for a move. */

/* It has no storage yet. */
struct volume *volume_create(const struct volume_config *config);

/* Blocks, and gives it that, or only checks that it could. The caller closes it after a failure. */
int volume_open_source(struct volume *volume, const struct volume_config *config, bool only_checks,
		       struct error *err);

/* move/follow.c does both, for as many sources as moves lead to. NULL after a failure. */
struct volume *volume_open_following(const struct volume_config *config, bool only_checks,
				     struct error *err);

/* While quiesced. Returns the former backend. */
struct block_backend *volume_replace_backend(struct volume *volume, enum plane plane,
					     struct block_backend *backend);

/* While quiesced, or before any request: whether discards have to be turned into zeroings. */
void volume_zero_discards(struct volume *volume, bool wanted);
void volume_start_watches(struct volume *volume, struct volume_watcher *watcher);

/*
 * For a source's `open`: refuses a record that a move has left stale or unfinished, and notes where
 * the volume has gone. The record of the move `config->move_id` is put in use instead.
 */
int volume_check_record(struct volume *volume, const struct volume_config *config,
			struct record *record, struct error *err);
