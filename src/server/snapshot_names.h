/* NAME@SNAP as people type it. A snapshot keeps its spelling, and is found in any letter case. */
#pragma once

#include "server/server.h"
#include "volume/snapshot.h"

/* Splits the text, checks both halves, and returns the volume, for the caller to release; or NULL.
 */
struct volume *snapshot_name_split(struct server *server, const char *text,
				   char name[SNAPSHOT_NAME_BYTES], struct error *err);

/* Blocks. Finds a snapshot by its name as typed. -ENOENT names the nearest. */
int snapshot_name_find(struct volume *volume, const char *typed, struct snapshot_info *found,
		       struct error *err);

/* Splits NAME@SNAP without looking for either. The caller frees the volume's name. NULL after a
 * failure. */
char *snapshot_name_parse(const char *text, char name[SNAPSHOT_NAME_BYTES], struct error *err);

/* Whether NAME@SNAP as typed is the one that is listed so. `listed` may be NULL. */
bool snapshot_name_is(const char *listed, const char *typed);
