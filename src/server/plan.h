/*
 * The planner. It compares a desired state with what runs and what is remembered, and yields the
 * steps from one to the other, or a refusal. It does no I/O, and changes nothing of the server's.
 */
#pragma once

#include "server/disk_mark.h"
#include "server/server.h"

/* The state of a whole server, or of one volume with all else as it is. It owns what it points to.
 */
struct desired {
	struct server_config *config; /* NULL for one volume. */
	struct applied_file file;     /* To be stored with it, unless it is zeroed. */
	bool is_start;		      /* A volume that cannot be opened may wait. */
	bool keeps_requests; /* The file is as it was, so what was added or removed since holds. */

	struct desired_volume {
		enum volume_wish {
			WISH_ADD,     /* `spec`. */
			WISH_REWRITE, /* An added volume gets `spec` for its description. */
			WISH_RESIZE,
			WISH_PATH,
			WISH_OPEN,   /* If it is waiting. */
			WISH_FOLLOW, /* Its description names the source that it has been moved to.
				      */
			WISH_REMOVE,
			WISH_DELETE,
		} wish;
		char name[VOLUME_NAME_BYTES];
		struct volume_spec *spec;
		char *rewritten;  /* The description that `spec` was made from. */
		bool spares_used; /* A removal is refused while a host is connected. */
		uint64_t size_bytes;
		struct address listener;
		enum path_state path;
	} volume;
};

/* What has been learnt from a volume's storage on the way to a change. */
struct disk_facts {
	struct volume *opened; /* Not yet served. NULL if it has not been opened. */
	uuid_t record_uuid;    /* Its UUID before the description's, if any, took its place. */
	struct disk_mark mark;
	int code; /* Of a failure, which `problem` describes. */
	char *problem;
};

struct step {
	struct served_volume *served; /* NULL if the volume is new. */
	struct volume_spec *spec;     /* NULL if it is removed. */
	struct volume_spec **owner;   /* What points to `spec` and frees it. */
	struct volume_spec *copy; /* The owner of a spec that the desired state does not have. */

	bool replaces;	     /* What is served under it is closed, and its hosts lose it. */
	bool opens;	     /* It needs a newly opened volume. */
	bool follows;	     /* It has another source, on which the served volume is already. */
	bool may_create;     /* Even where a file has been served before. */
	bool deletes;	     /* Its file and record go too. */
	bool is_pooled;	     /* It is a pool's volume. */
	uint64_t size_bytes; /* What it grows to, unless it is that large. */
	const char
		*former_source; /* If set, a missing file is more likely a typo than a new disk. */

	const struct disk_facts *facts;	  /* NULL if there are none yet. */
	const struct saved_export *saved; /* What is remembered of this disk, or NULL. */
	bool is_remembered_anew;
	char *problem; /* Why it has to wait, or NULL. */
};

struct plan {
	const struct server *server;
	struct desired *desired;
	struct server_config *config; /* As it is to be. */
	struct step *steps;
	size_t step_count;
	struct state_edit edit;
	json_t *warnings;
	bool misused; /* After a refusal: the desired state itself is at fault. */

	/* For the parts of the planner. */
	struct dictionary claims; /* The spec that is to have each name and number. */
	struct dictionary files;  /* The spec that is to lock each source. */
	struct dictionary in_use; /* The step of each saved export that belongs to one, by file. */
};

/*
 * `facts` has struct disk_facts by the volumes' new names. Once a step's volume has been opened, a
 * plan has to be made again. Call plan_free() even after a refusal.
 */
int plan_make(struct plan *plan, const struct server *server, struct desired *desired,
	      const struct dictionary *facts, struct error *err);
void plan_free(struct plan *plan);
void desired_free(struct desired *desired);

/* Plans a start from the file with no state and no storage. Returns how many volumes it has. */
int plan_check(const struct config_text *file, struct error *err);

/* The volume that a step is to serve, as far as one is open. */
struct volume *step_volume(const struct step *step);

/* Prefixes the error with what describes the step's volume. */
int step_blame(const struct plan *plan, const struct step *step, struct error *err);

/* plan_report.c. The changes with their old and new values, and the hosts that they cut off. */
json_t *plan_report(const struct plan *plan);

/* Whether a volume has to be closed and opened again to go from one description to the other. */
bool spec_needs_reopening(const struct volume_spec *old, const struct volume_spec *new);

/* plan_moves.c. Whether the volume is open, and not on the source that its description names. */
bool served_has_moved(const struct served_volume *served);

/* The rest is for the parts of the planner. */

/* Lets the step's volume wait if it may, and returns 0. Otherwise it refuses the plan. */
int step_fail(const struct plan *plan, struct step *step, struct error *err);

/* plan_storage.c: decides which steps open, replace or grow a volume. */
int plan_steps(struct plan *plan, const struct dictionary *facts, struct error *err);

/* plan_pools.c: refuses a volume that is not in the pool it names, or has no room there. */
int plan_check_pools(struct plan *plan, struct error *err);

/* plan_claims.c: gives each volume its names and numbers, and refuses any that two would have. */
int plan_claim(struct plan *plan, struct error *err);
const struct volume_spec *plan_number_holder(const struct plan *plan, const char *group,
					     int number);

/* The key under which a number that `visible-to` has given some host in a target is remembered. */
struct export_name plan_hosts_number_key(const char *target, int number);

/* plan_moves.c: the first is for a desired volume, and the second for one that has just moved. */
void plan_redirect(struct plan *plan, struct volume_spec *spec);
void plan_follow(struct plan *plan, struct step *step);
void plan_remember_moves(const struct step *step, struct saved_export *saved);

/* plan_state.c: finds each step's saved export, and later fills in `edit`. */
void plan_recall(struct plan *plan);
int plan_check_same_disk(const struct plan *plan, const struct step *step, struct error *err);
void plan_remember(struct plan *plan);
void plan_number_ports(struct plan *plan);
