/*
 * What a server remembers between runs, apart from the volumes' records: each volume's saved
 * export, the ports' numbers, and the last configuration file that was good. docs/control.md has
 * the formats. Only jobs of server->changes use it while the server runs.
 */
#pragma once

#include "base/dictionary.h"
#include "server/saved_export.h"
#include "server/state_files.h"

/* A saved export's file ends in one of these. */
#define ENDING_LIVE ".json"
#define ENDING_REMOVED ".removed" /* The file describes it, but a request has removed it. */
#define ENDING_RETIRED ".retired" /* It is gone, and hosts may still hold its numbers. */

struct export_file {
	char name[sizeof(EXPORTS_FOLDER "/") + VOLUME_NAME_BYTES + sizeof(ENDING_RETIRED)];
};

/* The address that has, or last had, each listener's number. Empty if none ever has. */
struct port_numbers {
	struct address_text addresses[LISTENERS_MAX];
};

/* A configuration file that a server has accepted. It owns its texts. */
struct applied_file {
	char *path, *text;
	size_t length;
	/* For a server with --config: that file's path, and a hash of what it held at the time. */
	char *config_path;
	uuid_t config_hash;
};

/* A zeroed state remembers nothing, and stores nothing. */
struct state {
	struct state_files files;	    /* Its path is NULL if changes last only in memory. */
	struct dictionary exports;	    /* Each struct saved_export, by its file. */
	struct dictionary numbered;	    /* The same, by each of their numbers. */
	const struct saved_export *damaged; /* One that has a problem, or NULL. */
	struct port_numbers ports;
	bool is_new; /* Nothing was stored when the server started. */
	/* On standby, what state_store() has put off: each file's text, or null. Otherwise NULL. */
	json_t *deferred;
};

/* A change to the state. It starts zeroed. */
struct state_edit {
	struct dictionary written;  /* Each struct saved_export, by its file. It owns them. */
	struct dictionary removed;  /* The state's own, by their files. */
	struct port_numbers *ports; /* NULL if they stay. It owns them. */
	const struct applied_file *applied; /* NULL if it stays. */
};

enum state_access {
	STATE_BORROWED, /* Another server has it. It is only read, without that one's added volumes.
			 */
	STATE_OWNED,
	STATE_STANDBY, /* It is the old server's until state_take_over(). */
};

/* Blocks. Call state_close() in any case. */
int state_open(struct state *state, const char *state_dir, enum state_access mode,
	       struct error *err);

/* Blocks to store what has been put off. */
int state_take_over(struct state *state, struct error *err);
void state_close(struct state *state);

struct export_file export_file_of(const char *name, const char *ending);
bool export_file_ends(const struct saved_export *saved, const char *ending);

/* The volume's name, from the file's. */
void export_file_name(const struct saved_export *saved, char name[VOLUME_NAME_BYTES]);

/* The saved export of that name, live or removed; or NULL. */
const struct saved_export *state_find(const struct state *state, const char *name);

/* The saved export that has, or last had, that number in a subsystem or target; or NULL. */
const struct saved_export *state_numbered(const struct state *state, const char *group, int number);

/*
 * Blocks until the edit is durable. A failure, like a `rehearsal`, changes nothing. The caller then
 * passes it to state_adopt().
 */
int state_store(struct state *state, const struct state_edit *edit, bool rehearsal,
		struct error *err);

/* Makes the edit in memory. That frees the saved exports which it removes or overwrites. */
void state_adopt(struct state *state, struct state_edit *edit);
void state_edit_free(struct state_edit *edit);

/*
 * Blocks to read the last good file of a server with or without --config. Leaves `applied` zeroed
 * if there is none.
 */
int applied_file_load(struct applied_file *applied, const char *state_dir, bool has_config,
		      struct error *err);
void applied_file_free(struct applied_file *applied);
