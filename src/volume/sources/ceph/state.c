/* What gateways keep in RADOS. An object is written only if its version is still the one read. */
#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/nexus.h"
#include "volume/sources/ceph/gateway.h"

#define STATE_VERSION 1
#define DOCUMENT_BYTES_MAX (1 * MIB)
#define REGISTER_OBJECT "ferry.gateways"
#define TRIES_MAX 20

int rbd_document_read(struct rbd_client *client, const char *object, struct rbd_document *document,
		      struct error *err)
{
	char *text = must(malloc(DOCUMENT_BYTES_MAX));
	int length = ceph.rados_read(client->pool, object, text, DOCUMENT_BYTES_MAX, 0);
	json_t *root =
		length < 0 ? NULL : json_loadb(text, (size_t)length, JSON_REJECT_DUPLICATES, NULL);
	json_int_t version = json_integer_value(json_object_get(root, "version"));

	free(text);
	json_decref(document->root);
	*document =
		(struct rbd_document){ length == -ENOENT ? json_object() : root,
				       length < 0 ? 0 : ceph.rados_get_last_version(client->pool) };
	if (length == -ENOENT || version == STATE_VERSION)
		return 0;
	if (length < 0)
		return error_set(err, length, "cannot read %s from Ceph: %s", object,
				 strerror(-length));
	return error_set(err, -EBADMSG, "the RADOS object %s is %s", object,
			 version > STATE_VERSION
				 ? "from a newer ferry; run that one"
				 : "damaged; restore it, or stop all gateways and remove it");
}

int rbd_document_write(struct rbd_client *client, const char *object,
		       const struct rbd_document *document, struct error *err)
{
	json_object_set_new(document->root, "version", json_integer(STATE_VERSION));

	char *text = must(json_dumps(document->root, JSON_COMPACT));
	rados_write_op_t change = must(ceph.rados_create_write_op());

	if (document->version)
		ceph.rados_write_op_assert_version(change, document->version);
	else
		ceph.rados_write_op_create(change, LIBRADOS_CREATE_EXCLUSIVE, NULL);
	ceph.rados_write_op_write_full(change, text, strlen(text));

	int code = ceph.rados_write_op_operate(change, client->pool, object, NULL, 0);

	ceph.rados_release_write_op(change);
	free(text);
	if (code == -ERANGE || code == -EOVERFLOW || code == -EEXIST || code == -ENOENT)
		code = -ESTALE;
	return code ? error_set(err, code, "cannot write %s to Ceph: %s", object, strerror(-code))
		    : 0;
}

int rbd_state_record(const json_t *state, struct record *record, struct error *err)
{
	char *text = json_dumps(json_object_get(state, "record"), 0);
	int code = record_parse(record, text ? text : "", text ? strlen(text) : 0, err);

	free(text);
	return code ? error_prefix(err, "its record in RADOS") : 0;
}

void rbd_state_set_record(json_t *state, const struct record *record)
{
	char *text = record_format(record);

	json_object_set_new(state, "record", must(json_loads(text, 0, NULL)));
	free(text);
}

struct remote_portal *rbd_state_portals(json_t *state, const char *but_for, size_t *count)
{
	struct remote_portal *portals = NULL;
	json_t *list, *entry;
	const char *name;
	size_t i;

	*count = 0;
	json_object_foreach (json_object_get(state, "gateways"), name, list) {
		json_array_foreach (strcmp(name, but_for) != 0 ? list : NULL, i, entry) {
			int protocol = text_choice(rbd_text(entry, "protocol"), protocol_names,
						   PROTOCOL_COUNT);

			if (protocol < 0)
				continue;
			portals = must(reallocarray(portals, *count + 1, sizeof(*portals)));
			portals[*count] = (struct remote_portal){
				protocol,
				(uint16_t)json_integer_value(json_object_get(entry, "port")),
				.group = (uint16_t)json_integer_value(
					json_object_get(entry, "group"))
			};
			text_copy(portals[(*count)++].host, sizeof(portals->host),
				  rbd_text(entry, "host"));
		}
	}
	return portals;
}

/* A gateway has one number for a whole pool and namespace, so that a subsystem's images agree. */
static int take_number(struct gateway *gateway, struct rbd_document *document, struct error *err)
{
	if (rbd_document_read(&gateway->image.client, REGISTER_OBJECT, document, err))
		return err->code;
	if (!json_is_array(json_object_get(document->root, "names")))
		json_object_set_new(document->root, "names", json_array());

	json_t *names = json_object_get(document->root, "names");

	for (gateway->number = 1; gateway->number <= SERVERS_MAX; gateway->number++) {
		const char *name = json_string_value(json_array_get(names, gateway->number - 1));

		if (name && strcmp(name, gateway->name) == 0)
			return 0;
		if (gateway->number > json_array_size(names)) {
			if (gateway->only_checks)
				return 0;
			json_array_append_new(names, json_string(gateway->name));
			return rbd_document_write(&gateway->image.client, REGISTER_OBJECT, document,
						  err);
		}
	}
	return error_set(err, -EUSERS,
			 "the pool has had %d gateways; give --gateway the name of one that has "
			 "gone, from 'rados get " REGISTER_OBJECT " -'",
			 SERVERS_MAX);
}

static int take_identity(struct gateway *gateway, const struct volume_config *config,
			 struct rbd_document *state, struct error *err)
{
	struct record *record = NEW(struct record);
	bool adopting = !uuid_is_null(config->adopt);
	int code = *gateway->source.snapshot
			   ? 0
			   : rbd_document_read(&gateway->image.client, gateway->image.client.object,
					       state, err);
	bool stored = !code && !*gateway->source.snapshot && state->version;

	if (stored)
		code = rbd_state_record(state->root, record, err);
	else
		*record = (struct record){ .source.place = RECORD_SHARED_PLACE,
					   .block_size = config->block_size };

	bool renews = adopting && uuid_compare(record->identity.uuid, config->adopt) != 0;
	bool settles = record->move.role != RECORD_IN_USE && !gateway->is_destination;

	if (settles && renews)
		record->move.role = RECORD_IN_USE;
	else if (settles && !code)
		code = volume_check_record(gateway->volume, config, record, err);
	if (!code && record->block_size != config->block_size && !gateway->is_destination)
		code = error_set(err, -EINVAL, "its gateways use --block-size %u",
				 record->block_size);
	if (!code && gateway->is_successor && gateway->image.writable && (!stored || renews))
		code = error_set(err, -EINVAL, "its identity changes only with a restart");
	if (gateway->is_successor) {
		gateway->moves = settles;
	} else if (!code && settles && !renews && gateway->image.writable &&
		   !gateway->only_checks) {
		rbd_state_set_record(state->root, record);
		code = rbd_document_write(&gateway->image.client, gateway->image.client.object,
					  state, err);
	}
	if (!code && (!stored || renews)) {
		gateway->had_record = stored;
		gateway->former_identity = record->identity;
		identity_from_uuid(&record->identity,
				   adopting ? config->adopt : gateway->image.client.natural_uuid);
		if (gateway->image.writable && !gateway->only_checks) {
			rbd_state_set_record(state->root, record);
			code = rbd_document_write(&gateway->image.client,
						  gateway->image.client.object, state, err);
			gateway->wrote_record = !code;
			gateway->given_identity = record->identity;
		}
	}
	gateway->volume->identity = record->identity;
	if (!gateway->only_checks && !gateway->is_destination) {
		volume_zero_discards(gateway->volume, record->zeroes_discards);
		gateway->volume->discard_zeroes |= record->zeroes_discards;
	}
	free(record);
	return code;
}

int rbd_state_join(struct gateway *gateway, const struct volume_config *config, struct error *err)
{
	struct rbd_document document = { 0 };
	int code = -ESTALE;

	for (int tries = 0; code == -ESTALE && tries < TRIES_MAX; tries++) {
		code = gateway->is_successor ? 0 : take_number(gateway, &document, err);
		if ((code == -EPERM || code == -EACCES) &&
		    !gateway->image.writable) /* A user who may only read. */
			code = (int)(gateway->number = 0);
		if (!code)
			code = take_identity(gateway, config, &document, err);
	}
	json_decref(document.root);
	return code;
}

/* A gateway opens the image before it reads the record, so one that comes meanwhile is seen. */
static int remove_record(struct rbd_client *client, struct rbd_document *state, struct error *err)
{
	char beat[RBD_NAME_BYTES + 8];

	if (json_object_get(state->root, "active") ||
	    json_object_size(json_object_get(state->root, "gateways")) ||
	    !rbd_client_is_alone(client))
		return 0;

	rados_write_op_t change = must(ceph.rados_create_write_op());

	ceph.rados_write_op_assert_version(change, state->version);
	ceph.rados_write_op_remove(change);

	int code = ceph.rados_write_op_operate(change, client->pool, client->object, NULL, 0);

	ceph.rados_release_write_op(change);
	if (code)
		return code == -ERANGE || code == -EOVERFLOW
			       ? -ESTALE
			       : error_set(err, code, "cannot remove %s from Ceph: %s",
					   client->object, strerror(-code));
	if (!rbd_client_is_alone(client)) {
		state->version = 0;
		return rbd_document_write(client, client->object, state, err);
	}
	snprintf(beat, sizeof(beat), RBD_BEAT_OBJECT, client->object);
	ceph.rados_remove(client->pool, beat);
	return 0;
}

static int restore_record(struct gateway *gateway, struct rbd_document *state,
			  struct record *record, struct error *err)
{
	struct rbd_client *client = &gateway->image.client;

	if (rbd_document_read(client, client->object, state, err) ||
	    (state->version && rbd_state_record(state->root, record, err)))
		return err->code;
	if (!state->version ||
	    uuid_compare(record->identity.uuid, gateway->given_identity.uuid) != 0)
		return 0;
	if (!gateway->had_record)
		return reservations_worth_keeping(&record->reservations)
			       ? 0
			       : remove_record(client, state, err);
	record->identity = gateway->former_identity;
	rbd_state_set_record(state->root, record);
	return rbd_document_write(client, client->object, state, err);
}

void rbd_state_undo_join(struct gateway *gateway)
{
	struct record *record = NEW(struct record);
	struct rbd_document state = { 0 };
	struct error err = { .text = "other gateways keep changing its record" };
	int code = gateway->wrote_record ? -ESTALE : 0;

	for (int tries = 0; code == -ESTALE && tries < TRIES_MAX; tries++)
		code = restore_record(gateway, &state, record, &err);
	if (code)
		log_line("%s: a refused change has left a trace: %s", gateway->label, err.text);
	json_decref(state.root);
	free(record);
}

static int replace_reservations(struct gateway *gateway, struct volume *volume,
				const struct reservations *wanted, struct rbd_document *state,
				struct error *err)
{
	struct record *record = NEW(struct record);
	int code =
		rbd_document_read(&gateway->image.client, gateway->image.client.object, state, err);

	if (!code)
		code = rbd_state_record(state->root, record, err);
	if (!code && gateway->active &&
	    strcmp(rbd_text(json_object_get(state->root, "active"), "client"),
		   gateway->image.client.address) != 0)
		code = -ENOLINK;
	/* A host has registered through another gateway, so the change starts again from that. */
	if (!code && volume_follow_reservations(volume, &record->reservations, true))
		code = -ESTALE;
	if (!code) {
		record->reservations = *wanted;
		rbd_state_set_record(state->root, record);
		code = rbd_document_write(&gateway->image.client, gateway->image.client.object,
					  state, err);
	}
	free(record);
	return code;
}

int rbd_state_save(struct volume *volume, const struct reservations *reservations)
{
	struct gateway *gateway = volume->source_state;
	struct error err = { .text = "it is read-only" };
	struct rbd_document state = { 0 };
	int code = gateway->image.writable ? rbd_image_lock_client(&gateway->image, &err) : -EROFS;

	if (!code) {
		code = replace_reservations(gateway, volume, reservations, &state, &err);
		pthread_mutex_unlock(&gateway->image.client_lock);
	}
	json_decref(state.root);
	if (code == -ETIMEDOUT || code == -ESHUTDOWN)
		code = -ENOLINK;
	if (code && code != -ESTALE && code != -ENOLINK)
		log_limited("%s: refused a change of reservations: %s", volume->name, err.text);
	return code;
}

/* Reads the record into `found`, or else replaces it with `wanted`. */
static int exchange_record(struct gateway *gateway, struct record *found,
			   const struct record *wanted, struct error *err)
{
	struct rbd_client *client = &gateway->image.client;
	struct rbd_document state = { 0 };
	int code = -ESTALE;

	if (rbd_image_lock_client(&gateway->image, err))
		return err->code;
	gateway->moves |= wanted != NULL;
	for (int tries = 0; code == -ESTALE && tries < TRIES_MAX; tries++) {
		if ((code = rbd_document_read(client, client->object, &state, err)))
			break;
		if (found) {
			code = rbd_state_record(state.root, found, err);
		} else if (strcmp(rbd_text(json_object_get(state.root, "active"), "client"),
				  client->address) != 0) {
			code = error_set(err, -ENOLINK, "another gateway has taken the image over");
		} else {
			rbd_state_set_record(state.root, wanted);
			code = rbd_document_write(client, client->object, &state, err);
		}
	}
	/* The write may still land, unless this client is fenced first. */
	if (code == -ETIMEDOUT)
		gateway->image.spoiled = true;
	pthread_mutex_unlock(&gateway->image.client_lock);
	json_decref(state.root);
	return code;
}

int rbd_state_load(struct volume *volume, struct record *record, struct error *err)
{
	return exchange_record(volume->source_state, record, NULL, err);
}

int rbd_state_store(struct volume *volume, const struct record *given, struct error *err)
{
	struct record *record = NEW(struct record);

	*record = (struct record){ given->identity,
				   .source.place = RECORD_SHARED_PLACE,
				   .block_size = given->block_size,
				   .reservations = given->reservations,
				   .zeroes_discards = given->zeroes_discards,
				   .move = given->move };

	int code = exchange_record(volume->source_state, NULL, record, err);

	free(record);
	return code;
}
