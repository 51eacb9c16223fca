/* Gives the files of a restored backup the identities that its records hold. */
#pragma once

#include "volume/record.h"

struct restore {
	const char *state_dir;
	bool dry_run;
	/* Called for each record once it is bound, or in a dry run if it would be. */
	void (*adopted)(struct restore *restore, const struct record *record);
	/* Called for each record that could not be dealt with. The others still are. */
	void (*failed)(struct restore *restore, const struct error *err);
};

/*
 * Binds each record for which volume_open() would name 'ferry adopt' to the file at its place. It
 * blocks. A server may be running. It fails only if the state directory cannot be read.
 */
int restore_adopt_all(struct restore *restore, struct error *err);
