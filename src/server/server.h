/*
 * Wires volumes, listeners and targets together, and takes them apart in order.
 *
 * Changes block, so they are made one at a time on a worker. They hold `lock` only to alter what
 * reports read, so a stuck disk holds up neither a report nor a host.
 */
#pragma once

#include <semaphore.h>

#include "server/config.h"
#include "server/listeners.h"
#include "server/saved_exports.h"

#define REMOVAL_PATIENCE_MS 10000

/* An export, and how many volumes are mapped in it. */
struct served_export {
	const char *name; /* Points into `export`. */
	struct export *export;
	struct access_list *access;
	unsigned volume_count;
	bool grouped;
};

struct served_volume {
	char name[VOLUME_NAME_BYTES];
	struct list link;
	struct volume_spec *spec;
	struct volume *volume; /* NULL while it waits to be opened. */
	char *problem;	       /* Why it waits, or NULL. */
	struct served_export *exports[SERVICE_COUNT];
};

/* Embedded by its caller, whose thread turns `main_loop`. */
struct server {
	const struct serve_options *command_line;
	struct fixed_config fixed;
	struct loop *main_loop;
	struct loop_pool *loops;
	struct fabric *fabric;
	struct volume_watcher *watcher;
	struct target *targets[SERVICE_COUNT];
	struct catalog *catalogs[SERVICE_COUNT]; /* Each target's. */
	struct control *control;   /* NULL if another server has the state directory's. */
	struct error uncontrolled; /* Why `control` is NULL. */
	struct MHD_Daemon *metrics;
	int port_numbers[SERVICE_COUNT], discovery_port, metrics_port; /* As bound, or PORT_NONE. */
	char name[SERVER_NAME_BYTES];
	bool running;

	pthread_mutex_t lock;
	struct server_config *config; /* Its volumes have moved to the list. */
	struct listeners listeners;
	struct list volumes;
	void *by_name; /* A tsearch() tree of `volumes`. */

	/* Only the change that is running touches these. */
	struct work_queue changes;
	void *exports[SERVICE_COUNT]; /* tsearch() trees of struct served_export. */
	json_t *claims;
	struct saved_exports saved_exports;
	size_t volume_count;
	struct list removed;   /* Removed, while their storage has yet to finish some I/O. */
	atomic_uint unsettled; /* Counts `removed`, and the volumes that wait. */

	/* Only the main loop touches these. */
	struct job maintenance;
	struct timer retry;
	bool maintenance_running, reload_wanted;
};

/* Accepts no host before every volume has been tried. Call server_stop() even if it fails. */
int server_start(struct server *server, const struct serve_options *command_line, bool *misused,
		 struct error *err);

/* On the main loop: begins to load the configuration that a restart would. */
void server_reload(struct server *server);

/* On the main loop, after a change: starts a reload that is waiting, or schedules a retry. */
void server_changed(struct server *server);

/* On the main loop: blocks until I/O has drained and every volume is flushed, or has failed to. */
int server_stop(struct server *server);

/* For a change: has the main loop call `begin`, and waits for server_main_call_done(). */
struct main_call {
	struct task task;
	struct server *server;
	void (*begin)(struct main_call *call);
	sem_t done;
};

void server_call_on_main_loop(struct server *server, struct main_call *call,
			      void (*begin)(struct main_call *call));
void server_main_call_done(struct main_call *call);

/* volumes.c. Except for served_find(), these block, and only a change calls them. */
extern const char *const path_words[PATH_UNAVAILABLE + 1];

struct served_volume *served_find(const struct server *server, const char *name);

/* Refuses a spec that would put a blank disk, or a second one, in a known disk's place. */
int served_check_spec(const struct server *server, const struct volume_spec *spec,
		      struct error *err);
int served_open(struct server *server, const struct volume_spec *spec, bool fresh,
		struct volume **volume, struct error *err);

/* Takes over `spec` and `volume`. If `volume` is NULL, it opens one, or leaves it waiting. */
struct served_volume *served_add(struct server *server, struct volume_spec *spec,
				 struct volume *volume, bool fresh);

/*
 * For a spec that does not need the volume to be opened again. served_unmap_changed() removes the
 * mappings that differ, for every volume before any gets a new one. served_change() then takes over
 * the spec.
 */
void served_unmap_changed(struct server *server, struct served_volume *served,
			  const struct volume_spec *spec);
int served_change(struct server *server, struct served_volume *served, struct volume_spec *spec,
		  struct error *err);
int served_resize(struct server *server, struct served_volume *served, uint64_t size_bytes,
		  struct error *err);
void served_restore_paths(struct server *server, struct served_volume *served);

/* Hosts lose the volume at once, and served_close_removed() closes it. */
void served_remove(struct server *server, struct served_volume *served);
int served_close_removed(struct server *server, unsigned patience_ms, struct error *err);
void served_retry(struct server *server);

/* apply.c */

struct application {
	const struct config_text *file; /* To be stored once it is known to be good; or NULL. */
	bool dry_run;
	json_t *changes, *warnings; /* Arrays to add to, or NULL. */
	bool *misused;		    /* Set if the configuration itself is at fault. May be NULL. */
};

/* Takes over `config`. A failure leaves everything as it was. */
int server_apply(struct server *server, struct server_config *config, const struct application *how,
		 struct error *err);

/* metrics.c */
int metrics_start(struct server *server, struct error *err);
void metrics_stop(struct server *server);
