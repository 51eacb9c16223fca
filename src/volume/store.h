/* The records in a state directory, and which of them is a given file's. It blocks. */
#pragma once

#include "volume/record.h"

/*
 * Fills in the identity and the reservations for `record->source`: the stored one, that of `adopt`
 * unless it is null, or else a new one. The record is durable on return. `label` names the source
 * in the log. The caller frees `*path`.
 */
int store_identify(const char *state_dir, struct record *record, const uuid_t adopt,
		   const char *label, char **path, struct error *err);

/* Whether `source` has a record. One that cannot be read counts, for store_identify() to report. */
bool store_knows_source(const char *state_dir, const struct fingerprint *source);

/* Whether a source has ever been served from `place`. */
bool store_knows_place(const char *state_dir, const char *place);

int store_save(const char *path, const struct record *record, struct error *err);
