/* A Ceph pool as a pool. Each call has a client of its own. */
#include <stdio.h>

#include "volume/pool_storage.h"
#include "volume/source.h"
#include "volume/sources/ceph/gateway.h"

/* A client, with the source that it has been connected for. */
struct visit {
	struct rbd_source source;
	struct rbd_client client;
};

/* The caller closes the client, whatever this returns. */
static int begin(struct visit *visit, const char *source, struct error *err)
{
	*visit = (struct visit){ 0 };
	return rbd_source_parse(&visit->source, source + strlen(ceph_source.scheme), err) ||
			       rbd_client_connect(&visit->client, &visit->source, err)
		       ? err->code
		       : 0;
}

static int failed(int code, const char *verb, const struct visit *visit, struct error *err)
{
	return code >= 0
		       ? 0
		       : error_set(err, code, "cannot %s the image %s/%s: %s; see 'ceph status'",
				   verb, visit->source.pool, visit->source.image, strerror(-code));
}

/* `max_avail` allows for replication, and for the fullest OSD. */
static int read_space(struct visit *visit, struct pool_space *space, struct error *err)
{
	json_t *report = rbd_client_ask_monitors(&visit->client, "df", &(int){ 0 }), *pool;
	json_int_t stored = -1, available = -1;
	size_t i;

	json_array_foreach (json_object_get(report, "pools"), i, pool)
		if (strcmp(rbd_text(pool, "name"), visit->source.pool) == 0)
			json_unpack(pool, "{s{sI sI}}", "stats", "stored", &stored, "max_avail",
				    &available);
	json_decref(report);
	if (stored < 0 || available < 0)
		return error_set(err, -EIO,
				 "Ceph does not say how full '%s' is; 'ceph df' needs a manager",
				 visit->source.pool);
	*space = (struct pool_space){ (uint64_t)stored + (uint64_t)available, (uint64_t)available };
	return 0;
}

static int measure(const char *location, struct pool_space *space, struct error *err)
{
	char source[PATH_MAX];
	struct visit visit;

	pool_storage_name(source, location, "any");

	int code = begin(&visit, source, err) ? err->code : read_space(&visit, space, err);

	rbd_client_close(&visit.client);
	return code;
}

/* It gets the features that the cluster's configuration gives new images. */
static int create(const char *source, uint64_t size_bytes, struct error *err)
{
	struct visit visit;
	int code = begin(&visit, source, err);
	rbd_image_options_t options;

	if (!code) {
		ceph.rbd_image_options_create(&options);
		code = failed(ceph.rbd_create4(visit.client.pool, visit.source.image, size_bytes,
					       options),
			      "create", &visit, err);
		ceph.rbd_image_options_destroy(options);
	}
	rbd_client_close(&visit.client);
	return code;
}

static int go_on_copying(uint64_t done, uint64_t total, void *clone)
{
	return *((struct clone *)clone)->stopping ? -ECANCELED : 0;
}

static int copy(struct visit *visit, const char *origin, struct clone *clone, struct error *err)
{
	rbd_image_options_t options;
	rbd_image_t snapshot;
	int code = ceph.rbd_open_read_only(visit->client.pool, origin, &snapshot, clone->name);

	if (code)
		return failed(code, "open the snapshot for", visit, err);
	ceph.rbd_image_options_create(&options);
	code = ceph.rbd_copy_with_progress3(snapshot, visit->client.pool, visit->source.image,
					    options, go_on_copying, clone);
	ceph.rbd_image_options_destroy(options);
	ceph.rbd_close(snapshot);
	return failed(code, "fill", visit, err);
}

/*
 * It is a sparse copy, since an RBD clone would keep its parent from being deleted. The view tells
 * whether the snapshot was there to the end: the objects of one that has gone read as zeros.
 */
static int make_clone(struct clone *clone, const char *origin_source, struct error *err)
{
	struct snapshot_view view = { 0 };
	struct rbd_source origin = { 0 };
	struct visit visit;
	int code = begin(&visit, clone->path, err);

	if (pool_storage_of(origin_source) == &ceph_pool_ops)
		rbd_source_parse(&origin, origin_source + strlen(ceph_source.scheme),
				 &(struct error){ 0 });
	if (!code && (strcmp(origin.pool, visit.source.pool) != 0 ||
		      strcmp(origin.space, visit.source.space) != 0 ||
		      strcmp(origin.options, visit.source.options) != 0))
		code = error_set(err, -EINVAL, "a Ceph pool takes clones only of its own volumes");
	if (!code && !(code = snapshot_view_open(&view, clone->origin, clone->name, err))) {
		if (!(code = copy(&visit, origin.image, clone, err)))
			code = snapshot_view_verify(&view, err);
		snapshot_view_close(&view);
	}
	rbd_client_close(&visit.client);
	return code;
}

static int check_destroy(struct volume *volume, struct error *err)
{
	struct gateway *gateway = volume->source_state;

	if (!gateway->image.writable)
		return 0;
	if (rbd_image_lock_client(&gateway->image, err))
		return err->code;

	int code = rbd_client_check_alone(&gateway->image.client, err);

	pthread_mutex_unlock(&gateway->image.client_lock);
	return code;
}

static int remove_snapshots(struct visit *visit, struct error *err)
{
	rbd_snap_info_t *list = NULL;
	int count = -ERANGE, code = 0;

	for (int room = 1; count == -ERANGE;
	     count = ceph.rbd_snap_list(visit->client.image, list, &room))
		list = must(reallocarray(list, (size_t)room, sizeof(*list)));
	for (int i = 0; i < count && !code; i++)
		code = ceph.rbd_snap_remove(visit->client.image, list[i].name);
	if (count >= 0)
		ceph.rbd_snap_list_end(list);
	free(list);
	return failed(MIN(count, code), "remove the snapshots of", visit, err);
}

/* ferry's own objects are named after the image's ID, so they go before the image. */
static int empty(struct visit *visit, struct error *err)
{
	struct rbd_client *client = &visit->client;
	char beat[RBD_NAME_BYTES + 8];
	int code = rbd_client_open_image(client, &visit->source, false, err);

	if (code)
		return code == -ENOENT ? 0 : code;
	if (rbd_client_check_alone(client, err) || remove_snapshots(visit, err))
		return err->code;
	snprintf(beat, sizeof(beat), RBD_BEAT_OBJECT, client->object);
	ceph.rados_remove(client->pool, beat);
	code = ceph.rados_remove(client->pool, client->object);
	return failed(code == -ENOENT ? 0 : code, "remove the state of", visit, err);
}

static int destroy(const char *source, const char *state_dir, struct error *err)
{
	struct visit visit;
	int code = begin(&visit, source, err) ? err->code : empty(&visit, err);

	rbd_client_close_image(&visit.client);
	if (!code && (code = ceph.rbd_remove(visit.client.pool, visit.source.image)))
		code = failed(code == -ENOENT ? 0 : code, "remove", &visit, err);
	rbd_client_close(&visit.client);
	return code;
}

const struct pool_storage_ops ceph_pool_ops = { "",	    measure,	   create,
						make_clone, check_destroy, destroy };
