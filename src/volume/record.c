#include "volume/record.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/bytes.h"
#include "base/text.h"

#define LAYOUT "{s:i, s:s, s:s, s:s, s:i, s:{s:s, s:s, s:s, s:s, s:s}}"

#define RESERVATIONS_LAYOUT "{s:I, s:b, s:s, s:i, s:i, s:o}"
#define MOVE_LAYOUT "{s:s, s:s, s:s}"
#define MARK_LAYOUT "{s:s, s:s, s:s}"
#define REGISTRANT_LAYOUT "{s:s, s:s, s:i, s:s}"

static const char *const protocols[] = { [HOST_SCSI] = "scsi", [HOST_NVME] = "nvme" };

static const char *const roles[] = { "in-use", "arriving", "departed" };

static bool take(char *out, size_t size, const char *text)
{
	text_copy(out, size, text);
	return strlen(text) < size;
}

static bool take_mark(struct inode_mark *mark, json_t *object)
{
	const char *inode, *birth, *generation;

	return json_unpack(object, MARK_LAYOUT, "inode", &inode, "birth", &birth, "generation",
			   &generation) == 0 &&
	       take(mark->inode, FINGERPRINT_FIELD, inode) &&
	       take(mark->birth, FINGERPRINT_FIELD, birth) &&
	       take(mark->generation, FINGERPRINT_FIELD, generation);
}

static bool take_registrant(struct reservations *state, json_t *entry)
{
	struct registrant *registrant = &state->registrants[state->count];
	const char *protocol, *name, *key;
	be64 key_bytes;
	int port;

	if (json_unpack(entry, REGISTRANT_LAYOUT, "protocol", &protocol, "name", &name, "port",
			&port, "key", &key) ||
	    !take(registrant->host.name, HOST_NAME_BYTES, name) ||
	    !text_parse_hex(key_bytes.bytes, sizeof(key_bytes), key))
		return false;

	int index = text_choice(protocol, protocols, ARRAY_SIZE(protocols));
	registrant->host.protocol = index == HOST_NVME ? HOST_NVME : HOST_SCSI;
	registrant->host.port = (uint16_t)port;
	registrant->key = from_be64(key_bytes);
	bool known = reservations_find(state, &registrant->host) >= 0;
	state->count++;
	return index >= 0 && registrant->host.port == port && registrant->key && !known;
}

bool record_take_reservations(struct reservations *state, json_t *object, bool outlast_boots)
{
	char this_boot[UUID_STR_LEN];
	json_int_t generation;
	json_t *registrants;
	int persistent, type;
	const char *boot;

	if (json_unpack(object, RESERVATIONS_LAYOUT, "generation", &generation, "persistent",
			&persistent, "boot", &boot, "type", &type, "holder", &state->holder,
			"registrants", &registrants) ||
	    !json_is_array(registrants) || json_array_size(registrants) > REGISTRANTS_MAX)
		return false;
	while ((size_t)state->count < json_array_size(registrants))
		if (!take_registrant(state, json_array_get(registrants, (size_t)state->count)))
			return false;
	if (type &&
	    (!reservation_type_valid((unsigned)type) || !state->count ||
	     (!reservation_held_by_all(type) && (unsigned)state->holder >= (unsigned)state->count)))
		return false;
	state->type = type;
	state->persistent = persistent;
	if (!outlast_boots)
		identity_boot_id(this_boot);
	if (outlast_boots || strcmp(boot, this_boot) == 0)
		state->generation = (uint32_t)generation;
	else if (!persistent)
		memset(state, 0, sizeof(*state));
	return true;
}

json_t *record_pack_reservations(const struct reservations *state)
{
	json_t *registrants = json_array();
	char boot[UUID_STR_LEN], key[2 * sizeof(uint64_t) + 1];

	for (int i = 0; i < state->count; i++) {
		const struct host_id *host = &state->registrants[i].host;

		snprintf(key, sizeof(key), "%016" PRIx64, state->registrants[i].key);
		json_array_append_new(
			registrants,
			must(json_pack(REGISTRANT_LAYOUT, "protocol", protocols[host->protocol],
				       "name", host->name, "port", host->port, "key", key)));
	}
	identity_boot_id(boot);
	return json_pack(RESERVATIONS_LAYOUT, "generation", (json_int_t)state->generation,
			 "persistent", state->persistent, "boot", boot, "type", state->type,
			 "holder", state->holder, "registrants", registrants);
}

static bool take_move(struct record_move *move, json_t *object)
{
	const char *role, *id, *other;

	if (json_unpack(object, MOVE_LAYOUT, "role", &role, "id", &id, "other", &other))
		return false;

	int index = text_choice(role, roles, ARRAY_SIZE(roles));

	move->role = index == RECORD_DEPARTED ? RECORD_DEPARTED : RECORD_ARRIVING;
	return index > RECORD_IN_USE && !uuid_parse(id, move->id) && !uuid_is_null(move->id) &&
	       take(move->other, sizeof(move->other), other);
}

static json_t *pack_move(const struct record_move *move)
{
	char id[UUID_STR_LEN];

	uuid_unparse_lower(move->id, id);
	return must(
		json_pack(MOVE_LAYOUT, "role", roles[move->role], "id", id, "other", move->other));
}

static int unpack(struct record *record, json_t *root, struct error *err)
{
	const char *uuid, *nguid, *serial, *place, *inode, *birth, *generation, *file_system;
	struct identity *identity = &record->identity;
	struct fingerprint *source = &record->source;
	json_int_t stated = json_integer_value(json_object_get(root, "version"));
	json_t *written_to = json_object_get(root, "written_to");
	int version, block_size;
	json_error_t problem;
	bool has_moved = json_object_get(root, "move") || json_object_get(root, "limit_bytes");

	if (stated > (has_moved ? RECORD_VERSION : 1))
		return error_set(err, -ENOTSUP,
				 "it has version %" JSON_INTEGER_FORMAT
				 ", from a newer ferry; run that one",
				 stated);
	if (json_unpack_ex(root, &problem, 0, LAYOUT, "version", &version, "uuid", &uuid, "nguid",
			   &nguid, "serial", &serial, "block_size", &block_size, "source", "place",
			   &place, "inode", &inode, "birth", &birth, "generation", &generation,
			   "file_system", &file_system))
		return error_set(err, -EBADMSG, "it is damaged (%s)", problem.text);
	record->block_size = (uint32_t)block_size;
	if (stated < 1 || (block_size != 512 && block_size != 4096) ||
	    uuid_parse(uuid, identity->uuid) ||
	    !text_parse_hex(identity->nguid, sizeof(identity->nguid), nguid) ||
	    !take(identity->serial, IDENTITY_SERIAL_BYTES + 1, serial) ||
	    !take(source->place, sizeof(source->place), place) ||
	    !take_mark(&source->mark, json_object_get(root, "source")) ||
	    (written_to && !take_mark(&record->written_to, written_to)) ||
	    !take(source->file_system, FINGERPRINT_FIELD, file_system))
		return error_set(err, -EBADMSG, "it is damaged (a field has an impossible value)");

	memcpy(identity->naa, identity->nguid, sizeof(identity->naa));

	json_t *protection = json_object_get(root, "protection");

	if (protection &&
	    (json_integer_value(protection) < 1 || json_integer_value(protection) > 3))
		return error_set(err, -EBADMSG,
				 "it is damaged (its protection type is impossible)");
	record->protection = (uint8_t)json_integer_value(protection);
	record->size_bytes = (uint64_t)json_integer_value(json_object_get(root, "size_bytes"));
	record->was_uncached = json_is_true(json_object_get(root, "was_uncached"));
	record->was_put_back = json_is_true(json_object_get(root, "was_put_back"));
	record->zeroes_discards = json_is_true(json_object_get(root, "zeroes_discards"));

	json_t *move = json_object_get(root, "move"), *limit = json_object_get(root, "limit_bytes");

	record->limit_bytes = (uint64_t)json_integer_value(limit);
	if ((move && !take_move(&record->move, move)) ||
	    (limit && (json_integer_value(limit) <= 0 || record->limit_bytes % record->block_size)))
		return error_set(err, -EBADMSG,
				 "it is damaged (what it says of a move is impossible)");

	json_t *reservations = json_object_get(root, "reservations");
	if (reservations && !record_take_reservations(&record->reservations, reservations,
						      strcmp(place, RECORD_SHARED_PLACE) == 0))
		return error_set(err, -EBADMSG, "it is damaged (its reservations are impossible)");
	return 0;
}

int record_parse(struct record *record, const char *text, size_t length, struct error *err)
{
	json_error_t problem;
	json_t *root = json_loadb(text, length, JSON_REJECT_DUPLICATES, &problem);

	memset(record, 0, sizeof(*record));
	if (!root)
		return error_set(err, -EBADMSG, "it is damaged (line %d: %s)", problem.line,
				 problem.text);
	int code = unpack(record, root, err);
	json_decref(root);
	return code;
}

char *record_format(const struct record *record)
{
	const struct identity *identity = &record->identity;
	const struct fingerprint *source = &record->source;
	const struct inode_mark *mark = &record->written_to;
	char uuid[UUID_STR_LEN], nguid[2 * sizeof(identity->nguid) + 1], *text;

	uuid_unparse_lower(identity->uuid, uuid);
	text_hex(nguid, identity->nguid, sizeof(identity->nguid));
	json_t *root = must(json_pack(
		LAYOUT, "version", record->move.role || record->limit_bytes ? RECORD_VERSION : 1,
		"uuid", uuid, "nguid", nguid, "serial", identity->serial, "block_size",
		(int)record->block_size, "source", "place", source->place, "inode",
		source->mark.inode, "birth", source->mark.birth, "generation",
		source->mark.generation, "file_system", source->file_system));
	if (*mark->inode)
		json_object_set_new(root, "written_to",
				    json_pack(MARK_LAYOUT, "inode", mark->inode, "birth",
					      mark->birth, "generation", mark->generation));
	if (reservations_worth_keeping(&record->reservations))
		json_object_set_new(root, "reservations",
				    record_pack_reservations(&record->reservations));
	if (record->protection)
		json_object_set_new(root, "protection", json_integer(record->protection));
	if (record->size_bytes)
		json_object_set_new(root, "size_bytes",
				    json_integer((json_int_t)record->size_bytes));
	if (record->was_uncached)
		json_object_set_new(root, "was_uncached", json_true());
	if (record->was_put_back)
		json_object_set_new(root, "was_put_back", json_true());
	if (record->zeroes_discards)
		json_object_set_new(root, "zeroes_discards", json_true());
	if (record->limit_bytes)
		json_object_set_new(root, "limit_bytes",
				    json_integer((json_int_t)record->limit_bytes));
	if (record->move.role)
		json_object_set_new(root, "move", pack_move(&record->move));

	char *body = must(json_dumps(root, JSON_INDENT(2)));
	if (asprintf(&text, "%s\n", body) < 0)
		abort();
	free(body);
	json_decref(root);
	return text;
}
