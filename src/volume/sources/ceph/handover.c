/*
 * Passes a gateway's place to the next server, which has a Ceph client of its own.
 *
 * The old server closes the image once it is idle, which gives up the lock, and stays the active
 * gateway in the image's state. The new one puts its own client there in one write, and takes the
 * lock. So no other gateway finds the place empty, and nobody has to be blocklisted. Hosts'
 * requests wait meanwhile. A client that may still have a request out is fenced, as after a crash.
 */
#include "base/log.h"
#include "base/text.h"
#include "volume/handover_ops.h"
#include "volume/sources/ceph/gateway.h"

#define TRIES_MAX 8

static json_t *offer(struct volume *volume, struct handover *handover, struct error *err)
{
	const struct gateway *gateway = volume->source_state;

	return must(json_pack("{s:s, s:i}", "gateway", gateway->name, "number", gateway->number));
}

static int open_offered(struct volume *volume, const struct volume_config *config,
			const json_t *offered, struct error *err)
{
	const char *name;
	unsigned number;

	if (handover_unpack(offered, "a gateway", err, "{s:s, s:i}", "gateway", &name, "number",
			    &number))
		return err->code;
	if (number > SERVERS_MAX)
		return handover_refuse("a gateway", err);
	if (strcmp(name, config->server_name) != 0)
		return error_set(err, -EINVAL,
				 "a gateway's name changes only with a restart; give --gateway %s",
				 name);
	return rbd_volume_open_successor(volume, config, number, err);
}

static bool settle(struct volume *volume)
{
	struct gateway *gateway = volume->source_state;

	if (gateway->stage == STAGE_NONE) {
		gateway->image.is_held = true;
		gateway->stage = STAGE_SETTLING;
	}
	if (gateway->stage == STAGE_SETTLED)
		return true;
	sem_post(&gateway->wake);
	return false;
}

void gateway_step_back(struct gateway *gateway)
{
	struct rbd_image *image = &gateway->image;
	enum gateway_stage settling = STAGE_SETTLING;

	if (gateway->stage != STAGE_SETTLING || image->in_flight)
		return;
	if (image->writable && !image->spoiled) {
		text_copy(gateway->former_address, sizeof(gateway->former_address),
			  image->client.address);
		gateway->must_reopen = true;
		if (rbd_client_close_image(&image->client))
			image->spoiled = true;
	}
	atomic_compare_exchange_strong(&gateway->stage, &settling, STAGE_SETTLED);
}

/* While the gateway is settled, its thread changes none of this. */
static json_t *save(struct volume *volume, struct handover *handover)
{
	const struct gateway *gateway = volume->source_state;

	return must(json_pack("{s:i, s:I, s:s*}", "access_state", volume->availability.source_role,
			      "size", (json_int_t)volume->size_bytes, "client",
			      gateway->active && !gateway->image.spoiled ? gateway->former_address
									 : NULL));
}

static int load(struct volume *volume, const json_t *saved, struct handover *handover,
		struct error *err)
{
	struct gateway *gateway = volume->source_state;
	const char *client = "";
	json_int_t size_bytes;
	int role;

	if (handover_unpack(saved, "a gateway", err, "{s:i, s:I, s?s}", "access_state", &role,
			    "size", &size_bytes, "client", &client))
		return err->code;
	if ((role != PATH_OPTIMIZED && role != PATH_STANDBY && role != PATH_TRANSITIONING) ||
	    size_bytes < 0 || size_bytes % volume->block_size ||
	    strlen(client) >= sizeof(gateway->former_address))
		return handover_refuse("a gateway", err);
	/* Hosts find what they were last told, and hear of any change from the first turn. */
	volume_set_role(volume, (enum path_state)role);
	volume->size_bytes = (uint64_t)size_bytes;
	text_copy(gateway->former_address, sizeof(gateway->former_address), client);
	gateway->active = *client && gateway->image.writable;
	if (gateway->active) {
		pthread_mutex_lock(&gateway->lock);
		text_escape(gateway->holder, sizeof(gateway->holder), gateway->name);
		pthread_mutex_unlock(&gateway->lock);
	}
	gateway->must_reopen = gateway->image.writable;
	gateway->image.is_held = true;
	return 0;
}

/* Both servers go on in the same way. */
static void go_on(struct volume *volume)
{
	struct gateway *gateway = volume->source_state;
	enum gateway_stage stage = gateway->stage;

	if (stage == STAGE_NONE || stage == STAGE_RESUMING)
		return;
	gateway->stage = STAGE_RESUMING;
	sem_post(&gateway->wake);
}

/* Names this client in place of the former one, unless another gateway has claimed the image. */
static int inherit(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	struct rbd_client *client = &gateway->image.client;

	if (rbd_document_read(client, client->object, state, err))
		return err->code;

	json_t *active = json_object_get(state->root, "active");

	if (strcmp(rbd_text(active, "client"), gateway->former_address) != 0)
		return error_set(err, -ESHUTDOWN, "another gateway has taken over");
	if (strcmp(client->address, gateway->former_address) == 0)
		return 0;
	json_object_set_new(active, "client", json_string(client->address));
	return rbd_document_write(client, client->object, state, err);
}

static int become_active(struct gateway *gateway, struct error *err)
{
	struct rbd_document state = { 0 };
	json_t *former = must(json_pack("[s]", gateway->former_address));
	int code = -ESTALE;

	for (int tries = 0; code == -ESTALE && tries < TRIES_MAX; tries++)
		code = inherit(gateway, &state, err);
	if (!code)
		code = rbd_client_lock(&gateway->image.client, former, err);
	gateway->wants_sweep = !code;
	json_decref(former);
	json_decref(state.root);
	return code;
}

/* After a failure, the next turn begins with a new client. */
void gateway_step_in(struct gateway *gateway)
{
	struct error err;

	if (gateway->must_reopen && !gateway->image.spoiled &&
	    (rbd_client_reopen_image(&gateway->image.client, &err) ||
	     (gateway->active && become_active(gateway, &err)))) {
		log_line("%s: %s", gateway->label, err.text);
		gateway->image.spoiled = true;
	}
	gateway->must_reopen = false;
}

const struct volume_handover_ops rbd_handover_ops = {
	.offer = offer,
	.open = open_offered,
	.settle = settle,
	.save = save,
	.load = load,
	.take_over = go_on,
	.retain = go_on,
};
