/* An RBD image as a backend, and the Ceph client that it is reached through. */
#pragma once

#include <inttypes.h>
#include <jansson.h>
#include <uuid/uuid.h>

#include "volume/backend.h"
#include "volume/backends/rbd/library.h"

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
	char address[128], image_id[64];
	char whole_id[256];	     /* Of the cluster, the pool, the namespace and the image. */
	char object[RBD_NAME_BYTES]; /* Of the image's state. */
	uuid_t natural_uuid;   /* Made from the IDs of the cluster, the image and the snapshot. */
	uint64_t object_bytes; /* 0 if the image is striped across objects. */
	bool has_lock_feature;
};

/* What the backend shares with its owner, who decides when this server may use the image. */
struct rbd_image {
	bool writable;
	pthread_mutex_t client_lock; /* Protects `client`, and is held across calls to Ceph. */
	struct rbd_client client;

	/* I/O uses the client unlocked, while it counts in `in_flight` and the lease holds. */
	_Atomic uint64_t lease_ns; /* When the lease ends. */
	atomic_uint in_flight;
	atomic_bool spoiled; /* The client has been blocklisted, or has given up on a request. */
	/*
	 * In an upgrade, requests and rbd_image_lock_client() wait. Any thread may set it, and
	 * rbd_image_release() clears it.
	 */
	atomic_bool is_held;
	pthread_cond_t released;
	/* Called on a loop, just before a request fails with -ENOLINK for want of a lease. */
	void (*interrupted)(struct rbd_image *image);
};

/* backend.c. The image outlives the backend. */
struct block_backend *rbd_backend_create(struct rbd_image *image);
bool rbd_image_usable(const struct rbd_image *image);

/* Takes `client_lock` if the client is connected. Otherwise it fails, within seconds. */
int rbd_image_lock_client(struct rbd_image *image, struct error *err);

/* Takes `client_lock`, and lets what has waited for a held image go on. */
void rbd_image_release(struct rbd_image *image);

/* client.c. All of these block. */
int rbd_source_parse(struct rbd_source *source, const char *text, struct error *err);
int rbd_client_open(struct rbd_client *client, const struct rbd_source *source, bool read_only,
		    struct error *err);
void rbd_client_close(struct rbd_client *client);

/* The two halves of rbd_client_open(). The caller closes the client after a failure. */
int rbd_client_connect(struct rbd_client *client, const struct rbd_source *source,
		       struct error *err);
int rbd_client_open_image(struct rbd_client *client, const struct rbd_source *source,
			  bool read_only, struct error *err);

/* The caller owns the answer, which is NULL after a failure. */
json_t *rbd_client_ask_monitors(struct rbd_client *client, const char *prefix, int *code);

/* Gives up the image's lock and its watch, and stays connected. */
int rbd_client_close_image(struct rbd_client *client);

/* Opens the same image for writing, in place of what is open. */
int rbd_client_reopen_image(struct rbd_client *client, struct error *err);

/* Sets `out` to a word for the cluster's health, even if it fails. */
int rbd_client_health(struct rbd_client *client, char *out, size_t size);

/* The natural UUID of the image's snapshot with that ID. It does not block. */
void rbd_client_snapshot_uuid(const struct rbd_client *client, uint64_t snapshot, uuid_t uuid);

/* Whether no other client has the image open for writing. False if Ceph does not say. */
bool rbd_client_is_alone(struct rbd_client *client);
int rbd_client_check_alone(struct rbd_client *client, struct error *err);

/* Takes the image's lock, if it has one. It is broken only if one of the addresses has it. */
int rbd_client_lock(struct rbd_client *client, const json_t *addresses, struct error *err);

/* Blocklists each of the addresses, and takes the image's lock from them. */
int rbd_client_fence(struct rbd_client *client, const json_t *addresses, struct error *err);

static inline const char *rbd_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}
