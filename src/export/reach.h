/*
 * The disks that one command names by NAA, in any export of its host's catalog. The host reaches
 * another export as if it had logged in there, through the same listener and with the same proof.
 */
#pragma once

#include "export/view.h"
#include "export/walk.h"

#define REACH_DISKS_MAX 16
#define REACH_NAA_BYTES sizeof(((struct identity *)NULL)->naa)

/* Belongs to its home view's loop. The caller embeds it zeroed, and sets `count` and each `naa`. */
struct reach {
	size_t count;
	struct reach_disk {
		const uint8_t *naa; /* It lasts until reach_close(). NULL names no disk. */
		bool sought;	    /* It is not in the home view, and has not been found yet. */
		struct export *export;
		struct view view; /* Open if the disk is in another export. */
	} disks[REACH_DISKS_MAX];

	struct view *home;
	const struct chap_account *proven;
	struct catalog_walk walk;
	void (*done)(struct reach *reach);
};

/* `proven` is the account that the host has logged in with. `done` may run inside this call. */
void reach_open(struct reach *reach, struct view *home, const struct chap_account *proven,
		void (*done)(struct reach *reach));

/* NULL if there is no such disk, or if the host may not see it any longer. */
struct view_link *reach_find(const struct reach *reach, size_t index);

/* After `done`, when none of its links is held. */
void reach_close(struct reach *reach);
