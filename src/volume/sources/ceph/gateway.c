/*
 * A thread for each image, which decides whether this gateway serves it.
 *
 * The active one writes a heartbeat, and serves for LEASE_NS from the start of each. A standby
 * takes over once it has seen none for longer than that. The blocklist is what keeps a late write
 * out; the lease keeps out a late read, which librbd can answer from its map of objects without
 * asking anyone.
 */
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "base/threads.h"
#include "volume/nexus.h"
#include "volume/rollback.h"
#include "volume/sources/ceph/snapshots.h"

#define TICK_MS 400
#define LEASE_NS (3 * NS_PER_S)
#define TAKEOVER_NS (4 * NS_PER_S)
#define SLOW_LOOK_NS (2 * NS_PER_S)
#define HEALTH_EVERY_NS (5 * NS_PER_S)
#define PATIENCE_MS 5000
#define MOVE_PATIENCE_MS 15000

static struct timespec in_ms(unsigned ms)
{
	return timespec_of_ns(sys->now_ns() + ms * NS_PER_MS);
}

static void show_role(struct gateway *gateway, enum path_state role, const char *holder)
{
	pthread_mutex_lock(&gateway->lock);
	if (gateway->volume)
		volume_set_role(gateway->volume, role);
	if (*holder && strcmp(holder, gateway->holder) != 0)
		log_news("%s is active on %s", gateway->label, holder);
	text_escape(gateway->holder, sizeof(gateway->holder), holder);
	pthread_mutex_unlock(&gateway->lock);
}

static void stop_serving(struct gateway *gateway)
{
	gateway->image.lease_ns = 0;
	gateway->active = false;
	show_role(gateway, PATH_TRANSITIONING, "");
	while (gateway->image.in_flight)
		usleep(1000);
}

/* Takes on what the others have stored, and the image's size. */
static int follow(struct gateway *gateway, json_t *state, struct error *err)
{
	struct record *record = NEW(struct record);
	bool has_record = json_object_size(state);
	uint64_t size_bytes;
	int code = ceph.rbd_get_size(gateway->image.client.image, &size_bytes);

	if (code)
		error_format(err, code, "cannot look at the image: %s", strerror(-code));
	else if (has_record)
		code = rbd_state_record(state, record, err);
	if (!code && record->move.role != RECORD_IN_USE && !gateway->moves) {
		stop_serving(gateway);
		code = error_set(err, -EREMCHG, "another gateway has moved a volume to or from it");
	}
	pthread_mutex_lock(&gateway->lock);
	if (!code && gateway->volume) {
		struct volume *volume = gateway->volume;
		char rollback[SNAPSHOT_NAME_BYTES];
		size_t count;
		struct remote_portal *portals = rbd_state_portals(state, gateway->name, &count);

		volume_follow_reservations(volume, &record->reservations, false);
		volume_set_portals(volume, portals, count);
		text_escape(rollback, sizeof(rollback), rbd_text(state, "rollback"));
		rollback_set_unfinished(volume, rollback);
		size_bytes -= size_bytes % volume->block_size;
		if (atomic_exchange(&volume->size_bytes, size_bytes) != size_bytes)
			volume_announce(volume, VOLUME_EVENT_RESIZED);
	}
	pthread_mutex_unlock(&gateway->lock);
	free(record);
	return code;
}

static int write_state(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	return rbd_document_write(&gateway->image.client, gateway->image.client.object, state, err);
}

static int read_state(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	return rbd_document_read(&gateway->image.client, gateway->image.client.object, state, err);
}

static bool is_ours(const struct gateway *gateway, const json_t *state)
{
	return strcmp(rbd_text(json_object_get(state, "active"), "client"),
		      gateway->image.client.address) == 0;
}

/* Writes the heartbeat if `own`, or else reads it. Its size is fixed, so a full pool takes it. */
static int beat(struct gateway *gateway, bool own, struct error *err)
{
	char object[RBD_NAME_BYTES + 8];
	uint64_t value[2] = { 0 }, began_ns = sys->now_ns();

	snprintf(object, sizeof(object), RBD_BEAT_OBJECT, gateway->image.client.object);
	if (own)
		sys->random(value, sizeof(value));

	int code = own ? ceph.rados_write(gateway->image.client.pool, object, (char *)value,
					  sizeof(value), 0)
		       : ceph.rados_read(gateway->image.client.pool, object, (char *)value,
					 sizeof(value), 0);
	uint64_t now_ns = sys->now_ns();

	if (code < 0 && code != -ENOENT)
		return error_set(err, code, "Ceph does not take the heartbeat: %s",
				 strerror(-code));
	/* Time in which we could not look says nothing about the other gateway. */
	if (memcmp(value, gateway->beat, sizeof(value)) != 0 ||
	    now_ns - MIN(gateway->looked_ns, began_ns) > SLOW_LOOK_NS)
		gateway->quiet_since_ns = now_ns;
	memcpy(gateway->beat, value, sizeof(value));
	gateway->looked_ns = now_ns;
	return 0;
}

/* The claim lists the clients to be fenced, in case this gateway dies before it has done that. */
static int claim(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	const json_t *active = json_object_get(state->root, "active");
	json_t *fence = json_array();

	json_array_extend(fence, json_object_get(active, "fence"));
	json_array_append(fence, json_object_get(active, "client"));
	json_object_set_new(state->root, "active",
			    json_pack("{s:s, s:s, s:o}", "gateway", gateway->name, "client",
				      gateway->image.client.address, "fence", fence));
	json_object_del(state->root, "wanted");
	return write_state(gateway, state, err);
}

static int take_over(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	show_role(gateway, PATH_TRANSITIONING, "");
	if (beat(gateway, true, err) ||
	    rbd_client_fence(&gateway->image.client,
			     json_object_get(json_object_get(state->root, "active"), "fence"),
			     err) ||
	    read_state(gateway, state, err))
		return err->code;
	if (!is_ours(gateway, state->root))
		return -ESTALE;
	json_object_del(json_object_get(state->root, "active"), "fence");
	if (write_state(gateway, state, err))
		return err->code;
	gateway->active = gateway->wants_sweep = true;
	return 0;
}

/* A request that has timed out may still land, so then the next gateway has to fence this one. */
static int hand_over(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	stop_serving(gateway);
	if (gateway->image.spoiled)
		return 0;

	int code = gateway->image.client.has_lock_feature
			   ? ceph.rbd_lock_release(gateway->image.client.image)
			   : 0;

	if (code)
		return error_set(err, code, "cannot give up the image's lock: %s", strerror(-code));
	json_object_del(state->root, "active");
	return write_state(gateway, state, err);
}

static bool should_claim(const struct gateway *gateway, const json_t *state, bool starting)
{
	const json_t *active = json_object_get(state, "active");
	const char *wanted = rbd_text(state, "wanted");

	if (sys->now_ns() - gateway->quiet_since_ns > TAKEOVER_NS)
		return true;
	if (!active)
		return !*wanted || strcmp(wanted, gateway->name) == 0;
	/* Its own last client, or its own last run, is not waited for. */
	return starting ? strcmp(rbd_text(active, "gateway"), gateway->name) == 0
			: strcmp(rbd_text(active, "client"), gateway->spoiled_address) == 0;
}

static int publish_portals(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	if (!json_is_object(json_object_get(state->root, "gateways")))
		json_object_set_new(state->root, "gateways", json_object());

	json_t *all = json_object_get(state->root, "gateways");

	pthread_mutex_lock(&gateway->lock);

	bool current = !gateway->portals ||
		       json_equal(gateway->portals, json_object_get(all, gateway->name));

	if (!current)
		json_object_set_new(all, gateway->name, json_deep_copy(gateway->portals));
	pthread_mutex_unlock(&gateway->lock);
	return current ? 0 : write_state(gateway, state, err);
}

/* One step of the protocol. It returns -ESTALE to be called again at once. */
static int take_turn(struct gateway *gateway, struct rbd_document *state, bool starting,
		     struct error *err)
{
	uint64_t began_ns = sys->now_ns();

	if (beat(gateway, gateway->active, err) || read_state(gateway, state, err))
		return err->code;
	if (!state->version)
		return error_set(err, -ENOENT,
				 "the RADOS object %s has been removed; restart its gateways",
				 gateway->image.client.object);
	if (follow(gateway, state->root, err))
		return err->code;

	bool ours = is_ours(gateway, state->root);
	const char *wanted = rbd_text(state->root, "wanted");
	int code = 0;

	if (gateway->active && !ours)
		return error_set(err, -ESHUTDOWN, "another gateway has taken over");
	if (gateway->active && *wanted && strcmp(wanted, gateway->name) != 0)
		code = hand_over(gateway, state, err);
	else if (!gateway->active && ours)
		code = take_over(gateway, state, err);
	else if (!gateway->active && should_claim(gateway, state->root, starting))
		code = claim(gateway, state, err);
	else if (gateway->active) {
		gateway->image.lease_ns = began_ns + LEASE_NS;
		show_role(gateway, PATH_OPTIMIZED, gateway->name);
		return publish_portals(gateway, state, err);
	} else {
		show_role(gateway, PATH_STANDBY,
			  rbd_text(json_object_get(state->root, "active"), "gateway"));
		return publish_portals(gateway, state, err);
	}
	return code ? code : -ESTALE;
}

static int catch_up(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	if (!*gateway->source.snapshot && read_state(gateway, state, err))
		return err->code;
	return follow(gateway, state->root, err);
}

static int look_on(struct gateway *gateway, struct rbd_document *state, struct error *err)
{
	if (catch_up(gateway, state, err))
		return err->code;
	gateway->image.lease_ns = UINT64_MAX;
	show_role(gateway, PATH_OPTIMIZED, "");
	return 0;
}

static int reconnect(struct gateway *gateway, struct error *err)
{
	stop_serving(gateway);
	if (gateway->image.client.image)
		text_copy(gateway->spoiled_address, sizeof(gateway->spoiled_address),
			  gateway->image.client.address);
	rbd_client_close(&gateway->image.client);
	if (rbd_client_open(&gateway->image.client, &gateway->source, !gateway->image.writable,
			    err))
		return err->code;
	if (uuid_compare(gateway->image_uuid, gateway->image.client.natural_uuid) != 0) {
		rbd_client_close(&gateway->image.client);
		return error_set(
			err, -ENXIO,
			"another image has its name now; remove the volume, and add it again");
	}
	gateway->image.spoiled = false;
	gateway->looked_ns = gateway->health_ns = 0;
	return 0;
}

static void note_trouble(struct gateway *gateway, const struct error *err, const char *health)
{
	pthread_mutex_lock(&gateway->lock);
	if (err && strcmp(err->text, gateway->trouble.text) != 0)
		log_limited("%s: %s", gateway->label, err->text);
	gateway->trouble = err ? *err : (struct error){ 0 };
	if (health)
		text_copy(gateway->health, sizeof(gateway->health), health);
	pthread_mutex_unlock(&gateway->lock);
}

static int tick(struct gateway *gateway, bool starting, struct error *err)
{
	struct rbd_document state = { 0 };
	char health[sizeof(gateway->health)] = "unreachable";

	pthread_mutex_lock(&gateway->image.client_lock);

	int code = gateway->image.spoiled && reconnect(gateway, err) ? err->code : -ESTALE;

	for (int turns = 0; code == -ESTALE && turns < 8 && !gateway->image.spoiled; turns++)
		code = gateway->image.writable ? take_turn(gateway, &state, starting, err)
					       : look_on(gateway, &state, err);
	code = code == -ESTALE ? 0 : code;

	bool lost = code == -ETIMEDOUT || code == -ESHUTDOWN || !gateway->image.client.image;
	/* Asking shortens the time-out for the monitors, which a snapshot may be waiting for. */
	bool asks = !lost && !gateway->borrowers && sys->now_ns() > gateway->health_ns;

	if (lost)
		gateway->image.spoiled = true;
	if (asks) {
		rbd_client_health(&gateway->image.client, health, sizeof(health));
		gateway->health_ns = sys->now_ns() + HEALTH_EVERY_NS;
	}
	if (!starting || !code)
		note_trouble(gateway, code ? err : NULL, lost || asks ? health : NULL);
	pthread_mutex_unlock(&gateway->image.client_lock);
	json_decref(state.root);
	return code;
}

/* A successor's first look, which changes nothing in Ceph. */
static int prepare(struct gateway *gateway, struct error *err)
{
	struct rbd_document state = { 0 };
	int code = catch_up(gateway, &state, err);

	json_decref(state.root);
	if (!code)
		rbd_client_health(&gateway->image.client, gateway->health, sizeof(gateway->health));
	return code;
}

/* The heartbeat goes on, so that the other gateways notice nothing however long this lasts. */
static void stand_aside(struct gateway *gateway)
{
	pthread_mutex_lock(&gateway->image.client_lock);
	gateway_step_back(gateway);
	if (gateway->image.writable && !gateway->image.spoiled &&
	    sys->now_ns() - gateway->looked_ns >= TICK_MS * NS_PER_MS)
		beat(gateway, gateway->active, &(struct error){ 0 });
	pthread_mutex_unlock(&gateway->image.client_lock);
}

/* Hosts wait for this turn, so it does not ask the monitors. What is not its own, it fences. */
static void resume(struct gateway *gateway)
{
	pthread_mutex_lock(&gateway->image.client_lock);
	gateway_step_in(gateway);
	gateway->health_ns = sys->now_ns() + HEALTH_EVERY_NS;
	pthread_mutex_unlock(&gateway->image.client_lock);
	tick(gateway, true, &(struct error){ 0 });
	rbd_image_release(&gateway->image);
	gateway->stage = STAGE_NONE;
}

static void leave(struct gateway *gateway)
{
	/* The place among the gateways is still the old server's. */
	if (gateway->stage == STAGE_PREPARED || gateway->stage == STAGE_SETTLED) {
		rbd_client_close(&gateway->image.client);
		return;
	}

	struct rbd_document state = { 0 };
	bool was_active = gateway->active;
	struct error err;
	int code = -ESTALE;

	for (int tries = 0; gateway->image.writable && !gateway->image.spoiled && code == -ESTALE &&
			    tries < 8 && read_state(gateway, &state, &err) == 0 && state.version;
	     tries++) {
		json_t *active = json_object_get(state.root, "active");

		json_object_del(json_object_get(state.root, "gateways"), gateway->name);
		if (was_active && !tries && is_ours(gateway, state.root)) {
			code = hand_over(gateway, &state, &err);
			continue;
		}
		if (is_ours(gateway, state.root) &&
		    !json_array_size(json_object_get(active, "fence")))
			json_object_del(state.root, "active");
		code = write_state(gateway, &state, &err);
	}
	json_decref(state.root);
	if (gateway->undoes && !gateway->image.spoiled)
		rbd_state_undo_join(gateway);
	rbd_client_close(&gateway->image.client);
}

void gateway_free(struct gateway *gateway)
{
	json_decref(gateway->portals);
	json_decref(gateway->temporaries);
	free(gateway);
}

static bool is_closed(struct gateway *gateway)
{
	pthread_mutex_lock(&gateway->lock);

	bool closed = !gateway->volume;

	pthread_mutex_unlock(&gateway->lock);
	return closed;
}

static void *sweeper_main(void *gateway)
{
	rbd_snapshots_sweep(gateway);
	return NULL;
}

/* A removal can take longer than a lease, so it has a thread of its own. */
static void start_sweep(struct gateway *gateway)
{
	if (!gateway->wants_sweep ||
	    (gateway->has_sweeper && pthread_tryjoin_np(gateway->sweeper, NULL)))
		return;
	gateway->has_sweeper =
		!thread_start(&gateway->sweeper, "ferry-sweeper", sweeper_main, gateway);
	gateway->wants_sweep = !gateway->has_sweeper;
}

static void *gateway_main(void *argument)
{
	struct gateway *gateway = argument;
	struct error err;

	for (;;) {
		struct timespec until = in_ms(TICK_MS);

		sem_clockwait(&gateway->wake, CLOCK_MONOTONIC, &until);
		while (sem_trywait(&gateway->wake) == 0)
			continue;
		if (gateway->stage == STAGE_RESUMING)
			resume(gateway);
		else if (gateway->stage == STAGE_NONE && !is_closed(gateway))
			tick(gateway, false, &err);
		else if (gateway->stage == STAGE_SETTLING || gateway->stage == STAGE_SETTLED)
			stand_aside(gateway);
		if (is_closed(gateway))
			break;
		if (gateway->stage == STAGE_NONE)
			start_sweep(gateway);
	}
	if (gateway->has_sweeper)
		pthread_join(gateway->sweeper, NULL);
	leave(gateway);
	pthread_mutex_lock(&gateway->lock);

	bool abandoned = gateway->abandoned;

	gateway->ended = true;
	pthread_mutex_unlock(&gateway->lock);
	if (abandoned)
		gateway_free(gateway);
	return NULL;
}

int gateway_start(struct gateway *gateway, struct error *err)
{
	uuid_copy(gateway->image_uuid, gateway->image.client.natural_uuid);

	int code = gateway->is_successor ? prepare(gateway, err) : tick(gateway, true, err);

	if (!code &&
	    (code = thread_start(&gateway->thread, "ferry-gateway", gateway_main, gateway)))
		error_format(err, code, "cannot start a thread: %s; check ulimit -u",
			     strerror(-code));
	if (code) {
		gateway->undoes = true;
		leave(gateway);
	}
	return code;
}

/* Ceph's destructors must not run under a thread that is still inside it. */
static void exit_at_once(int status, void *unused)
{
	_exit(status);
}

void gateway_stop(struct gateway *gateway)
{
	struct timespec until = in_ms(PATIENCE_MS);
	pthread_t thread = gateway->thread;

	pthread_mutex_lock(&gateway->lock);
	gateway->undoes = gateway->volume->abandoned;
	gateway->volume = NULL;
	pthread_mutex_unlock(&gateway->lock);
	sem_post(&gateway->wake);
	if (pthread_clockjoin_np(thread, NULL, CLOCK_MONOTONIC, &until) == 0) {
		gateway_free(gateway);
		return;
	}
	pthread_detach(thread);
	on_exit(exit_at_once, NULL);
	pthread_mutex_lock(&gateway->lock);

	bool ended = gateway->ended;

	gateway->abandoned = true;
	pthread_mutex_unlock(&gateway->lock);
	if (ended)
		gateway_free(gateway);
}

/* Returns 0 once the image has moved to that gateway, and -EAGAIN until then. */
static int ask_for_move(struct gateway *gateway, const char *name, struct rbd_document *state,
			struct error *err)
{
	if (read_state(gateway, state, err))
		return err->code;

	const json_t *active = json_object_get(state->root, "active");
	bool there = strcmp(rbd_text(active, "gateway"), name) == 0,
	     is_own = strcmp(name, gateway->name) == 0;

	if (there && !json_object_get(active, "fence") && (!is_own || gateway->image.lease_ns))
		return 0;
	if (!is_own && !json_object_get(json_object_get(state->root, "gateways"), name))
		return error_set(
			err, -ENOENT,
			"it has no gateway '%s'; 'ferry ctl list' on a gateway shows its name",
			name);
	if (there || strcmp(rbd_text(state->root, "wanted"), name) == 0)
		return -EAGAIN;
	json_object_set_new(state->root, "wanted", json_string(name));
	return write_state(gateway, state, err) && err->code != -ESTALE ? err->code : -EAGAIN;
}

int gateway_move(struct volume *volume, const char *name, struct error *err)
{
	struct gateway *gateway = volume->source_state;
	uint64_t give_up_ns = sys->now_ns() + MOVE_PATIENCE_MS * NS_PER_MS;
	struct rbd_document state = { 0 };
	int code = gateway->image.writable
			   ? -EAGAIN
			   : error_set(err, -EINVAL, "it is read-only, so every gateway serves it");

	while (code == -EAGAIN && sys->now_ns() < give_up_ns &&
	       !(code = rbd_image_lock_client(&gateway->image, err))) {
		code = ask_for_move(gateway, name ? name : gateway->name, &state, err);
		pthread_mutex_unlock(&gateway->image.client_lock);
		sem_post(&gateway->wake);
		if (code == -EAGAIN)
			usleep(TICK_MS * 1000 / 4);
	}
	json_decref(state.root);
	return code == -EAGAIN ? error_set(err, code, "that gateway has not taken it; see its log")
			       : code;
}
