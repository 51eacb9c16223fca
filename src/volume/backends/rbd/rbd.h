/* An RBD image, served by one of several gateways. docs/ceph.md says how they take turns. */
#pragma once

#include <inttypes.h>
#include <semaphore.h>

#include "volume/backend.h"
#include "volume/backends/rbd/library.h"
#include "volume/record.h"

#define RBD_NAME_BYTES 128
#define RBD_BLOCKLIST_S (365 * 24 * 3600)

/* POOL[/NAMESPACE]/IMAGE[@SNAPSHOT][:KEY=VALUE]... */
struct rbd_source {
	char pool[RBD_NAME_BYTES], space[RBD_NAME_BYTES], image[RBD_NAME_BYTES],
		snapshot[RBD_NAME_BYTES];
	char user[RBD_NAME_BYTES], options[1024];
};

/* A client of its own for each image, since a blocklisting takes a whole client. */
struct rbd_client {
	rados_t cluster;
	rados_ioctx_t pool;
	rbd_image_t image;
	char address[128];
	char object[RBD_NAME_BYTES]; /* Of the image's state. */
	uuid_t natural_uuid;   /* Made from the IDs of the cluster, the image and the snapshot. */
	uint64_t object_bytes; /* 0 if the image is striped across objects. */
	bool has_lock_feature;
};

/* A JSON object in RADOS, as it was read. */
struct rbd_document {
	json_t *root; /* Empty if there is no such object. */
	uint64_t version;
};

/* Its thread frees it, if its volume has not waited for that. */
struct gateway {
	struct rbd_source source;
	char name[SERVER_NAME_BYTES], label[VOLUME_NAME_BYTES];
	bool takes_turns; /* Else it only reads, and every gateway serves. */
	unsigned number;
	uuid_t image_uuid; /* The natural one of its first client. */
	pthread_t thread;
	sem_t wake;

	/* For I/O, which may use the client's image while it is counted and `lease_ns` has not
	 * come. */
	_Atomic uint64_t lease_ns;
	atomic_uint in_flight;
	atomic_bool spoiled; /* The client has been blocklisted, or has given up on a request. */
	struct work_queue work_queue;

	pthread_mutex_t client_lock; /* Held across calls to Ceph. For the next group. */
	struct rbd_client client;
	bool active;
	char spoiled_address[128]; /* Of this gateway's last client. */
	uint64_t beat[2], quiet_since_ns, looked_ns, health_ns;

	pthread_mutex_t lock;  /* Never held across one. For the rest. */
	struct volume *volume; /* NULL once it is closed. */
	bool abandoned, ended;
	json_t *portals;
	char holder[SERVER_NAME_BYTES], health[32];
	struct error trouble;
};

/* client.c. All of these block. */
int rbd_source_parse(struct rbd_source *source, const char *text, struct error *err);
int rbd_client_open(struct rbd_client *client, const struct rbd_source *source, bool read_only,
		    struct error *err);
void rbd_client_close(struct rbd_client *client);
void rbd_client_health(struct rbd_client *client, char *out, size_t size);

/* Blocklists each of the addresses, and takes the image's lock from them. */
int rbd_client_fence(struct rbd_client *client, const json_t *addresses, struct error *err);

/* state.c. A write gives -ESTALE if another came first. */
int rbd_document_read(struct rbd_client *client, const char *object, struct rbd_document *document,
		      struct error *err);
int rbd_document_write(struct rbd_client *client, const char *object,
		       const struct rbd_document *document, struct error *err);
int rbd_state_record(const json_t *state, struct record *record, struct error *err);
void rbd_state_set_record(json_t *state, const struct record *record);

/* The caller frees the array. */
struct remote_portal *rbd_state_portals(json_t *state, const char *but_for, size_t *count);

/* Gives the volume its identity, and the gateway its number. */
int rbd_state_join(struct gateway *gateway, const struct volume_config *config, struct error *err);
int rbd_state_save(struct volume *volume, const struct reservations *reservations);

static inline const char *rbd_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

/* gateway.c */
int gateway_start(struct gateway *gateway, struct error *err);
void gateway_stop(struct gateway *gateway); /* It frees it. */
void gateway_free(struct gateway *gateway);
int gateway_move(struct volume *volume, const char *name, struct error *err);

/* With a connected client; else an error, within seconds. */
int gateway_lock_client(struct gateway *gateway, struct error *err);
