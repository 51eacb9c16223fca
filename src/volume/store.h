/* The records in a state directory, and which of them is a given file's. It blocks. */
#pragma once

#include "volume/record.h"

/*
 * Fills in `record->identity` for `record->source`: the stored one, that of `adopt` unless it is
 * null, or else a new one. The record is durable on return. `label` names the source in the log.
 */
int store_identify(const char *state_dir, struct record *record, const uuid_t adopt,
		   const char *label, struct error *err);
