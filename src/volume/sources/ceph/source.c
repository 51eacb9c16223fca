/* rbd: volumes: joins the image's gateways, and answers for this server's availability. */
#include <unistd.h>

#include "base/text.h"
#include "volume/pool_storage.h"
#include "volume/rollback.h"
#include "volume/sources/ceph/snapshots.h"

#define ACTIVATION_TRIES 100
#define ACTIVATION_US 100000

/* The gateway's thread may be waiting for Ceph. Once it is back, it says how things stand. */
static void interrupted(struct rbd_image *image)
{
	struct gateway *gateway = container_of(image, struct gateway, image);

	if (gateway->volume->availability.source_role == PATH_OPTIMIZED)
		volume_set_role(gateway->volume, PATH_TRANSITIONING);
	sem_post(&gateway->wake);
}

static struct gateway *gateway_create(struct volume *volume, const struct volume_config *config)
{
	struct gateway *gateway = NEW(struct gateway);

	*gateway = (struct gateway){ .image.client_lock = PTHREAD_MUTEX_INITIALIZER,
				     .image.released = PTHREAD_COND_INITIALIZER,
				     .image.interrupted = interrupted,
				     .sweep_lock = PTHREAD_MUTEX_INITIALIZER,
				     .lock = PTHREAD_MUTEX_INITIALIZER,
				     .temporaries = json_object(),
				     .volume = volume };
	sem_init(&gateway->wake, 0, 0);
	text_copy(gateway->name, sizeof(gateway->name), config->server_name);
	text_copy(gateway->label, sizeof(gateway->label), volume->name);
	return gateway;
}

static int join(struct gateway *gateway, const char *location, const struct volume_config *config,
		struct error *err)
{
	struct volume *volume = gateway->volume;

	if (rbd_source_parse(&gateway->source, location, err))
		return err->code;
	volume->read_only |= *gateway->source.snapshot != '\0';
	gateway->image.writable = !volume->read_only;
	if (rbd_client_open(&gateway->image.client, &gateway->source,
			    volume->read_only || gateway->only_checks || gateway->is_successor,
			    err))
		return err->code;
	if (gateway->is_destination && rbd_client_check_alone(&gateway->image.client, err))
		return err->code;
	return rbd_state_join(gateway, config, err);
}

static int rbd_volume_check(struct volume *volume, const char *location,
			    const struct volume_config *config, struct error *err)
{
	struct gateway *gateway = gateway_create(volume, config);

	gateway->only_checks = true;

	int code = join(gateway, location, config, err);

	rbd_client_close(&gateway->image.client);
	gateway_free(gateway);
	return code;
}

static int start(struct gateway *gateway, const char *location, const struct volume_config *config,
		 struct error *err)
{
	struct volume *volume = gateway->volume;
	struct rbd_image *image = &gateway->image;

	/* The gateway keeps the volume's size up to date, from its start on. */
	volume_set_backend(volume, rbd_backend_create(image));

	int code = join(gateway, location, config, err);

	if (code || (code = gateway_start(gateway, err))) {
		rbd_client_close(&image->client);
		gateway_free(gateway);
		return code;
	}
	volume->source_state = gateway;
	volume->server_number = gateway->number;
	return 0;
}

static int rbd_volume_open(struct volume *volume, const char *location,
			   const struct volume_config *config, struct error *err)
{
	return start(gateway_create(volume, config), location, config, err);
}

int rbd_volume_open_successor(struct volume *volume, const struct volume_config *config,
			      unsigned number, struct error *err)
{
	struct gateway *gateway = gateway_create(volume, config);

	gateway->is_successor = true;
	gateway->stage = STAGE_PREPARED;
	gateway->number = number;
	return start(gateway, config->source + strlen(ceph_source.scheme), config, err);
}

static void renamed(struct volume *volume)
{
	struct gateway *gateway = volume->source_state;

	pthread_mutex_lock(&gateway->lock);
	text_copy(gateway->label, sizeof(gateway->label), volume->name);
	pthread_mutex_unlock(&gateway->lock);
}

static void rbd_volume_close(struct volume *volume)
{
	if (volume->source_state)
		gateway_stop(volume->source_state);
}

static json_t *describe(struct volume *volume)
{
	struct gateway *gateway = volume->source_state;
	enum path_state role = volume->availability.source_role;
	bool serves = role == PATH_OPTIMIZED &&
		      (gateway->image.is_held || rbd_image_usable(&gateway->image));
	char trouble[sizeof(gateway->trouble.text)];

	pthread_mutex_lock(&gateway->lock);
	text_escape(trouble, sizeof(trouble), gateway->trouble.text);

	json_t *facts =
		must(json_pack("{s:s, s:s, s:s?, s:s, s:s?}", "role",
			       serves		      ? "active"
			       : role == PATH_STANDBY ? "standby"
						      : "transitioning",
			       "gateway", gateway->name, "active_gateway",
			       *gateway->holder ? gateway->holder : NULL, "cluster_health",
			       gateway->health, "cluster_problem", *trouble ? trouble : NULL));

	pthread_mutex_unlock(&gateway->lock);
	return facts;
}

static void announce(struct volume *volume, const struct remote_portal *portals, size_t count)
{
	struct gateway *gateway = volume->source_state;
	json_t *list = json_array();

	for (size_t i = 0; i < count; i++)
		json_array_append_new(list, json_pack("{s:s, s:s, s:i, s:i}", "protocol",
						      protocol_names[portals[i].protocol], "host",
						      portals[i].host, "port", portals[i].port,
						      "group", portals[i].group));
	pthread_mutex_lock(&gateway->lock);
	json_decref(gateway->portals);
	gateway->portals = list;
	pthread_mutex_unlock(&gateway->lock);
	sem_post(&gateway->wake);
}

static int check_sole_user(struct volume *volume, struct error *err)
{
	struct gateway *gateway = volume->source_state;

	if (!gateway->image.writable)
		return error_set(err, -EINVAL, "a read-only volume cannot move to or from Ceph");
	if (rbd_image_lock_client(&gateway->image, err))
		return err->code;

	int code = rbd_client_check_alone(&gateway->image.client, err);

	pthread_mutex_unlock(&gateway->image.client_lock);
	if (!code && !rbd_image_usable(&gateway->image))
		code = error_set(err, -ENOLINK, "this gateway is not the image's active one");
	return code;
}

/* Gateways follow an image's size, so it has to be the volume's. */
static int open_destination(struct volume *to, const struct volume *from, const char *location,
			    const struct volume_config *config, struct record *found,
			    struct error *err)
{
	struct gateway *gateway = gateway_create(to, config);
	struct snapshot_info *snapshots;
	size_t count;

	gateway->is_destination = gateway->moves = true;
	if (start(gateway, location, config, err))
		return err->code;
	if (to->size_bytes != from->size_bytes)
		return error_set(err, -ENOSPC,
				 "it has %s; give it the volume's %" PRIu64
				 " bytes with 'rbd resize'",
				 text_size(to->size_bytes).text, (uint64_t)from->size_bytes);
	/* A gateway that has died with it is waited out. */
	for (int tries = 0; gateway->image.writable && !rbd_image_usable(&gateway->image) &&
			    tries < ACTIVATION_TRIES;
	     tries++)
		usleep(ACTIVATION_US);
	if (check_sole_user(to, err) || snapshots_list(to, &snapshots, &count, err))
		return err->code;
	free(snapshots);
	if (count)
		return error_set(err, -EEXIST,
				 "it has snapshots, which would pass for the volume's; see 'rbd "
				 "snap purge'");
	if (rollback_check_whole(to, err))
		return err->code;
	return gateway->wrote_record ? 0 : rbd_state_load(to, found, err);
}

static int take_destination(struct volume *to, const struct volume *from,
			    const struct record *record, const struct volume_config *config,
			    struct error *err)
{
	return rbd_state_store(to, record, err);
}

static void rehome(struct volume *volume)
{
	struct gateway *gateway = volume->source_state;

	pthread_mutex_lock(&gateway->lock);
	gateway->volume = volume;
	pthread_mutex_unlock(&gateway->lock);
	renamed(volume);
}

static const struct move_ops moves = { open_destination, take_destination, check_sole_user,
				       rbd_state_load,	 rbd_state_store,  rehome };
static const struct availability_ops availability = { describe, announce, gateway_move };

const struct source_ops ceph_source = {
	.scheme = "rbd:",
	.open = rbd_volume_open,
	.check = rbd_volume_check,
	.save = rbd_state_save,
	.renamed = renamed,
	.close = rbd_volume_close,
	.availability = &availability,
	.snapshots = &rbd_snapshot_ops,
	.moves = &moves,
	.handover = &rbd_handover_ops,
	.pools = &ceph_pool_ops,
};
