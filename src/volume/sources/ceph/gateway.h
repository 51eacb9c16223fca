/* An RBD image that one of several gateways serves. docs/ceph.md says how they take turns. */
#pragma once

#include <semaphore.h>

#include "volume/backends/rbd/image.h"
#include "volume/record.h"
#include "volume/source.h"

/* A JSON object in RADOS, as it was read. */
struct rbd_document {
	json_t *root; /* Empty if there is no such object. */
	uint64_t version;
};

/* How far an upgrade has come. The image is held from the hosts' pause to the end. */
enum gateway_stage {
	STAGE_NONE,
	STAGE_PREPARED, /* The new server has the image open for reading, and takes no turns. */
	STAGE_SETTLING, /* The old server's thread is to close the image. */
	STAGE_SETTLED,	/* Neither server has it open for writing. */
	STAGE_RESUMING, /* The thread of the server that goes on is to open it. */
};

/* This server as one image's gateway. Its thread frees it if it outlives the volume. */
struct gateway {
	/* Set at open and constant afterwards. Gateways take turns only at a writable image. */
	struct rbd_source source;
	char name[SERVER_NAME_BYTES];
	bool only_checks;    /* It writes nothing, and is never started. */
	bool is_destination; /* Of a move. It joins whatever the record says. */
	bool is_successor;   /* In an upgrade, it joins without a write. */
	unsigned number;
	uuid_t image_uuid; /* The natural UUID that its first client found. */
	/* The record that joining wrote, if any, and the identity that this replaced, if any. */
	bool wrote_record, had_record;
	struct identity given_identity, former_identity;
	pthread_t thread;
	sem_t wake;

	_Atomic enum gateway_stage stage; /* Its thread ends SETTLING and RESUMING. */

	/* Only its thread uses these. `sweeper` removes temporary snapshots after a takeover. */
	pthread_t sweeper;
	bool wants_sweep, has_sweeper;
	pthread_mutex_t sweep_lock; /* Held for each sweep, by any thread. */
	atomic_uint borrowers;	    /* Calls about snapshots that use the client unlocked. */

	/* Only whoever has claimed the volume uses these. */
	struct rbd_taking *taking; /* NULL unless a snapshot is being taken. */
	uuid_t finished_id; /* Of the last request for a snapshot that has got its own name. */

	/* `image.client_lock` also protects the fields from here to `health_ns`. */
	struct rbd_image image;
	bool active;
	bool moves;		   /* This server is moving a volume to or from the image. */
	char spoiled_address[128]; /* Of this gateway's last client. */
	bool must_reopen;	   /* In an upgrade: the image is closed, or open for reading. */
	char former_address[128];  /* In an upgrade: of the client that the state calls active. */
	uint64_t beat[2], quiet_since_ns, looked_ns, health_ns;

	pthread_mutex_t lock; /* Protects the following fields. Never held across a call to Ceph. */
	struct volume *volume; /* NULL once it is closed. */
	char label[VOLUME_NAME_BYTES];
	bool undoes; /* When it leaves, it takes back what joining wrote. */
	bool abandoned, ended;
	json_t *portals;
	json_t *temporaries; /* The set of the temporary snapshots that are in use, by name. */
	char holder[SERVER_NAME_BYTES], health[32];
	struct error trouble;
};

/* state.c. A write gives -ESTALE if another gateway's came first. */
int rbd_document_read(struct rbd_client *client, const char *object, struct rbd_document *document,
		      struct error *err);
int rbd_document_write(struct rbd_client *client, const char *object,
		       const struct rbd_document *document, struct error *err);
int rbd_state_record(const json_t *state, struct record *record, struct error *err);
void rbd_state_set_record(json_t *state, const struct record *record);

/* The portals of all gateways but the one named. The caller frees the array. */
struct remote_portal *rbd_state_portals(json_t *state, const char *but_for, size_t *count);

/* The name of the object that holds the heartbeat. */
#define RBD_BEAT_OBJECT "%s.beat"

/* Gives the volume its identity, and the gateway its number. */
int rbd_state_join(struct gateway *gateway, const struct volume_config *config, struct error *err);
/* Takes back what that wrote for the image, as far as no other gateway can be relying on it. */
void rbd_state_undo_join(struct gateway *gateway);
int rbd_state_save(struct volume *volume, const struct reservations *reservations);
int rbd_state_load(struct volume *volume, struct record *record, struct error *err);
int rbd_state_store(struct volume *volume, const struct record *record, struct error *err);

/* gateway.c */
int gateway_start(struct gateway *gateway, struct error *err);
/* Hands the image over if it can within seconds, and sees that the gateway is freed. */
void gateway_stop(struct gateway *gateway);
/* For a gateway that has not started. */
void gateway_free(struct gateway *gateway);
int gateway_move(struct volume *volume, const char *name, struct error *err);

/* source.c. Opens the volume in an upgrade, as the gateway that has this number already. */
int rbd_volume_open_successor(struct volume *volume, const struct volume_config *config,
			      unsigned number, struct error *err);

/* handover.c. The two calls are for the gateway's thread, with `image.client_lock` held. */
extern const struct volume_handover_ops rbd_handover_ops;
void gateway_step_back(struct gateway *gateway);
void gateway_step_in(struct gateway *gateway);
