/*
 * Wires volumes, listeners and targets together, and takes them apart in order.
 *
 * What the server does is altered only by changes (change.h), which are planned and committed one
 * at a time on a worker. They hold `lock` only to alter what reports read, so a stuck disk holds up
 * neither a report nor a host.
 */
#pragma once

#include <semaphore.h>

#include "server/config.h"
#include "server/listeners.h"
#include "server/pool_intents.h"
#include "server/state.h"
#include "server/waiting.h"

/* An export, and how many volumes are mapped in it. */
struct served_export {
	const char *name; /* Points into `export`. */
	struct export *export;
	struct access_list *access;
	unsigned volume_count;
};

struct served_volume {
	char name[VOLUME_NAME_BYTES];
	struct list link;
	struct volume_spec *spec;
	struct volume *volume; /* NULL while it waits to be opened. */
	char *problem;	       /* Why it waits. NULL if it does not, or is being opened again. */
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
	struct target *nbd;	   /* It serves snapshots, and is none of the services. */
	struct control *control;   /* NULL if another server has the state directory's. */
	struct error uncontrolled; /* Why `control` is NULL. */
	struct MHD_Daemon *metrics;
	int metrics_socket;
	struct api *api;	     /* NULL unless it is configured. */
	struct announcer *announcer; /* NULL until there has been something to announce. */
	struct pool_sweeper sweeper;
	int port_numbers[SERVICE_COUNT], discovery_port, metrics_port,
		api_port; /* As bound, or PORT_NONE. */
	char name[SERVER_NAME_BYTES];
	char *program;	     /* The path by which the first of its line was run. */
	struct offer *offer; /* The old server's, while this one is on standby. Otherwise NULL. */

	/* Jobs of `changes` alter these under the lock, and so read them without it. */
	pthread_mutex_t lock;
	struct server_config *config; /* Its volumes have moved to the list. */
	struct listeners listeners;
	struct list volumes;
	void *by_name; /* A tsearch() tree of `volumes`. */
	size_t volume_count;

	char *config_problem; /* Why the file is not what is being served, or NULL. Under `lock`. */
	atomic_uint waiting_count; /* Of the volumes that are not open. */
	atomic_bool is_stopping;   /* Requests that take long end early. */

	/* Only jobs of `changes` touch these. */
	struct work_queue changes;
	void *exports[SERVICE_COUNT]; /* tsearch() trees of struct served_export. */
	struct state state;
	struct applied_file applied; /* What `config` has been read from. */
	struct dictionary reserved;  /* The change that is at work on each name and source. */
	struct list parked;	     /* The changes that wait for one of those. */
	uint64_t applied_sequence; /* Of the latest whole configuration that has been committed. */

	/* Only the main loop touches these. */
	uint64_t change_sequence;
	unsigned change_count, reload_count, move_count;
	struct list closings;
	struct waiting waiting;
	struct work_queue reloads;
	bool running, reload_wanted;
	bool is_upgrading; /* No change begins. */
};

/*
 * Accepts no host before every volume has been tried. Call server_stop() even if it fails. In an
 * upgrade it exits instead of failing.
 */
int server_start(struct server *server, const struct serve_options *command_line, bool *misused,
		 struct error *err);

/* On the main loop: blocks until I/O has drained and every volume is flushed, or has failed to. */
int server_stop(struct server *server);

/* For a worker: has the main loop call `begin`, and waits for server_main_call_done(). */
struct main_call {
	struct task task;
	struct server *server;
	void (*begin)(struct main_call *call);
	sem_t done;
};

void server_call_on_main_loop(struct server *server, struct main_call *call,
			      void (*begin)(struct main_call *call));
void server_main_call_done(struct main_call *call);

/* served.c. It takes the lock, and finds an open volume by its name as typed. The caller releases
 * it. */
struct volume *served_hold(struct server *server, const char *text, struct error *err);

/* Those who are no job of `changes` hold `lock` for the next five, and call no other. */
struct served_volume *served_find(const struct server *server, const char *name);
struct served_volume *served_find_typed(const struct server *server, const char *text,
					struct error *err);
struct served_volume *served_find_spelt(const struct server *server,
					const char *text); /* With no error. */
int served_require_open(const struct served_volume *served, struct error *err);
const char *served_source(const struct served_volume *served); /* Even just after a move. */

/* Refuses, and names one, while a host is connected to it. */
int served_check_unused(const struct served_volume *served, struct error *err);

/* It has no description and no volume yet. */
struct served_volume *served_create(struct server *server);

/* Takes over `spec`. The volume cannot be found from served_unname() until then. */
void served_unname(struct server *server, struct served_volume *served);
void served_describe(struct server *server, struct served_volume *served, struct volume_spec *spec);

/* Removes the mappings that `spec` lacks, and shows the others only to its hosts. */
void served_narrow(struct server *server, struct served_volume *served,
		   const struct volume_spec *spec);

/* Puts the access lists that `spec` has of its own in force. */
void served_confine(struct served_volume *served, const struct volume_spec *spec);

/* Offers the volume as its description says. `opened` is NULL if it has one already. */
void served_offer(struct server *server, struct served_volume *served, struct volume *opened);
void served_set_problem(struct server *server, struct served_volume *served, const char *problem);

/* Hosts lose the volume at once. It is returned, unless NULL, for the caller to have closed. */
struct volume *served_withdraw(struct server *server, struct served_volume *served);

/* It has been withdrawn. */
void served_destroy(struct server *server, struct served_volume *served);

/* metrics.c */
int metrics_listen(struct server *server, struct error *err);
int metrics_start(struct server *server, struct error *err);
void metrics_stop(struct server *server);
