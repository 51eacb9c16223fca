/* The records in a state directory, and which of them is a given file's. It blocks. */
#pragma once

#include "volume/record.h"
#include "volume/undo.h"

/* The search for one source's record, and what it has found. */
struct store_search;

/*
 * Fills in the identity, protection and reservations for `record->source`: the stored ones, those
 * of `adopt` unless it is null, or else new ones. It changes nothing. Unless it fails, the caller
 * frees `*search`, which refers to the arguments. It refuses what store_find_restored() finds,
 * unless the source `is_blank`, having been made by ferry just now.
 */
int store_find(struct store_search **search, const char *state_dir, struct record *record,
	       const uuid_t adopt, bool is_blank, struct error *err);

/*
 * Whether `source` has no record, and the latest at its place is a copy of what ferry wrote. Both
 * have then been restored from a backup, and `uuid` is set to that record's.
 */
bool store_find_restored(const char *state_dir, const struct fingerprint *source, uuid_t uuid);

/* Refuses a record that store_settle() would have to write and could not. */
int store_check(const struct store_search *search, const struct record *record, struct error *err);

/* Makes the folders that the record and a device's tags go in, if the record has to be written. */
int store_make_room(const struct store_search *search, const struct record *record,
		    struct undo *undo, struct error *err);

/* Then makes the record durable. `label` names the source in the log. */
int store_settle(const struct store_search *search, const struct record *record, const char *label,
		 struct undo *undo, struct error *err);

/*
 * Gives the record that `source` has, whatever it says; or a zeroed one. Unless it fails, the
 * caller frees `*search`, which refers to the arguments.
 */
int store_peek(struct store_search **search, const char *state_dir,
	       const struct fingerprint *source, struct record *found, struct error *err);

/* Then makes `record` the source's only one, durably. */
int store_replace(struct store_search *search, const struct record *record, struct undo *undo,
		  struct error *err);

/* Where the record lies once it is settled. */
const char *store_path(const struct store_search *search);

/* Notes the record at `path`, its link and its place's folder for removal, if that is allowed. */
int store_list_files(const char *path, const struct fingerprint *source, struct undo *files,
		     struct error *err);

/* Whether `source` has a record. One that store_find() would refuse counts. */
bool store_knows_source(const char *state_dir, const struct fingerprint *source);

/* Whether a source has ever been served from `place`. */
bool store_knows_place(const char *state_dir, const char *place);

/*
 * Durably removes every record of a place that no source is going to have again, and their drafts.
 * `release` is first called for each disk that is there, and can refuse.
 */
int store_forget_place(const char *state_dir, const char *place,
		       int (*release)(const char *state_dir, const uuid_t disk, struct error *err),
		       struct error *err);

int store_load(const char *path, struct record *record, struct error *err);
int store_save(const char *path, const struct record *record, struct error *err);
