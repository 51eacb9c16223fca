/* What the old server offers of a volume while it still serves it, and the opening from that. */
#include "base/text.h"
#include "volume/backend.h"
#include "volume/handover.h"
#include "volume/handover_ops.h"
#include "volume/move.h"
#include "volume/pi_store.h"
#include "volume/rollback.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"
#include "volume/storage_health.h"

#define IDENTITY_LAYOUT "{ss ss ss ss ss ss ss}"
#define GEOMETRY_LAYOUT "{si si si si si sb}"
#define MOVE_LAYOUT "{ss ss ss sI sI sI sI si so}"
#define HEX_BYTES 33

static json_t *offer_identity(const struct identity *identity)
{
	char uuid[HEX_BYTES], nguid[HEX_BYTES], eui64[HEX_BYTES], naa[HEX_BYTES];

	text_hex(uuid, identity->uuid, sizeof(identity->uuid));
	text_hex(nguid, identity->nguid, sizeof(identity->nguid));
	text_hex(eui64, identity->eui64, sizeof(identity->eui64));
	text_hex(naa, identity->naa, sizeof(identity->naa));
	return must(json_pack(IDENTITY_LAYOUT, "uuid", uuid, "nguid", nguid, "eui64", eui64, "naa",
			      naa, "serial", identity->serial, "vendor", identity->vendor,
			      "product", identity->product));
}

static bool take_identity(struct identity *identity, json_t *offered)
{
	const char *uuid, *nguid, *eui64, *naa, *serial, *vendor, *product;

	if (json_unpack(offered, IDENTITY_LAYOUT, "uuid", &uuid, "nguid", &nguid, "eui64", &eui64,
			"naa", &naa, "serial", &serial, "vendor", &vendor, "product", &product))
		return false;
	text_copy(identity->serial, sizeof(identity->serial), serial);
	text_copy(identity->vendor, sizeof(identity->vendor), vendor);
	text_copy(identity->product, sizeof(identity->product), product);
	return text_parse_hex(identity->uuid, sizeof(identity->uuid), uuid) &&
	       text_parse_hex(identity->nguid, sizeof(identity->nguid), nguid) &&
	       text_parse_hex(identity->eui64, sizeof(identity->eui64), eui64) &&
	       text_parse_hex(identity->naa, sizeof(identity->naa), naa);
}

static json_t *offer_geometry(const struct geometry *geometry)
{
	return must(json_pack(GEOMETRY_LAYOUT, "physical_block_size",
			      (int)geometry->physical_block_size, "alignment_offset",
			      (int)geometry->alignment_offset, "minimum_io",
			      (int)geometry->minimum_io, "optimal_io", (int)geometry->optimal_io,
			      "discard_granularity", (int)geometry->discard_granularity, "untorn",
			      geometry->untorn));
}

/* Hosts know it, and after a move it is not what the storage says. */
static bool take_geometry(struct volume *volume, json_t *offered)
{
	int physical, alignment, minimum, optimal, discard, untorn;

	if (json_unpack(offered, GEOMETRY_LAYOUT, "physical_block_size", &physical,
			"alignment_offset", &alignment, "minimum_io", &minimum, "optimal_io",
			&optimal, "discard_granularity", &discard, "untorn", &untorn))
		return false;
	volume->geometry = geometry_for_blocks(
		&(struct geometry){ (uint32_t)physical, (uint32_t)alignment, (uint32_t)minimum,
				    (uint32_t)optimal, (uint32_t)discard, untorn },
		volume->block_size);
	return true;
}

static json_t *offer_move(const struct move_status *move, struct handover *handover)
{
	char id[UUID_STR_LEN];

	uuid_unparse_lower(move->id, id);
	return must(json_pack(MOVE_LAYOUT, "id", id, "destination", move->destination, "state",
			      move_state_words[move->state], "done_bytes",
			      (json_int_t)move->done_bytes, "total_bytes",
			      (json_int_t)move->total_bytes, "copied_bytes",
			      (json_int_t)move->copied_bytes, "bytes_per_s",
			      (json_int_t)move->bytes_per_s, "errno", -move->problem.code,
			      "problem", handover_put_text(handover, move->problem.text)));
}

static bool take_move(struct volume *volume, json_t *offered, const struct handover *handover)
{
	const char *id, *destination, *word;
	json_int_t done, total, copied, rate;
	json_t *problem;
	int number, state;

	if (json_unpack(offered, MOVE_LAYOUT, "id", &id, "destination", &destination, "state",
			&word, "done_bytes", &done, "total_bytes", &total, "copied_bytes", &copied,
			"bytes_per_s", &rate, "errno", &number, "problem", &problem) ||
	    (state = text_choice(word, move_state_words, MOVE_STATE_COUNT)) < MOVE_DONE ||
	    number < 0 || !handover_text(handover, problem))
		return false;

	struct move_status move = { .state = (enum move_state)state,
				    .done_bytes = (uint64_t)done,
				    .total_bytes = (uint64_t)total,
				    .copied_bytes = (uint64_t)copied,
				    .bytes_per_s = (uint64_t)rate };

	if (uuid_parse(id, move.id))
		return false;
	text_copy(move.destination, sizeof(move.destination), destination);
	error_format(&move.problem, -number, "%s", handover_text(handover, problem));
	volume_recall_move(volume, &move);
	return true;
}

/* Sets `key` to what `ops` offers, if there are any. */
static bool offer_part(json_t *offer, const char *key, const struct volume_handover_ops *ops,
		       struct volume *volume, struct handover *handover, struct error *err)
{
	return !ops || json_object_set_new(offer, key, ops->offer(volume, handover, err)) == 0;
}

static json_t *offer_disk(struct volume *volume, struct handover *handover)
{
	char rollback[SNAPSHOT_NAME_BYTES];

	return must(json_pack(
		"{so* sb so so sI si si sb sb sb sb sb ss* so*}", "moved_to",
		handover_put_text(handover, volume->moved_to), "unsettled",
		(int)volume->is_unsettled, "identity", offer_identity(&volume->source_identity),
		"geometry", offer_geometry(&volume->geometry), "size_bytes",
		(json_int_t)volume->size_bytes, "block_size", (int)volume->block_size, "protection",
		volume->protection, "read_only", volume->read_only, "write_through",
		volume->write_through, "was_uncached", volume->was_uncached, "discard_zeroes",
		volume->discard_zeroes, "zeroes_discards", volume->zeroing != NULL,
		"unfinished_rollback", rollback_is_unfinished(volume, rollback) ? rollback : NULL,
		"health", storage_health_save(volume)));
}

json_t *volume_offer(struct volume *volume, struct handover *handover, struct error *err)
{
	struct move_status move;
	bool has_moved = volume_move_status(volume, &move);

	if (!volume->source->handover) {
		error_format(err, -ENOTSUP, "its kind of source cannot be handed over");
		return NULL;
	}
	if (has_moved && move_is_under_way(&move)) { /* A move gives up its claim before it ends. */
		error_format(err, -EBUSY, "its move is ending; try again when that is done");
		return NULL;
	}

	json_t *offer = offer_disk(volume, handover);

	if (has_moved)
		json_object_set_new(offer, "move", offer_move(&move, handover));
	if (offer_part(offer, "storage", volume->source->handover, volume, handover, err) &&
	    offer_part(offer, "snapshots", snapshots_handover(volume), volume, handover, err))
		return offer;
	json_decref(offer);
	return NULL;
}

struct offered {
	const char *moved_to, *unfinished_rollback;
	json_t *geometry, *health, *move, *storage, *snapshots;
	struct identity identity;
	json_int_t size_bytes;
	int block_size, protection;
	int is_unsettled, read_only, write_through, was_uncached, discard_zeroes, zeroes_discards;
};

static int unpack(struct offered *it, const struct volume_config *config, struct error *err)
{
	json_t *moved_to = NULL, *identity;

	if (handover_unpack(config->offer, "a volume", err,
			    "{s?o sb so so sI si si sb sb sb sb sb s?s s?o s?o so s?o}", "moved_to",
			    &moved_to, "unsettled", &it->is_unsettled, "identity", &identity,
			    "geometry", &it->geometry, "size_bytes", &it->size_bytes, "block_size",
			    &it->block_size, "protection", &it->protection, "read_only",
			    &it->read_only, "write_through", &it->write_through, "was_uncached",
			    &it->was_uncached, "discard_zeroes", &it->discard_zeroes,
			    "zeroes_discards", &it->zeroes_discards, "unfinished_rollback",
			    &it->unfinished_rollback, "health", &it->health, "move", &it->move,
			    "storage", &it->storage, "snapshots", &it->snapshots))
		return err->code;
	it->moved_to = handover_text(config->handover, moved_to);
	if ((moved_to && !it->moved_to) || !take_identity(&it->identity, identity) ||
	    (it->block_size != 512 && it->block_size != 4096) || it->size_bytes <= 0 ||
	    it->size_bytes % it->block_size || it->protection < 0 || it->protection > 3)
		return handover_refuse("a volume", err);
	return 0;
}

/* Other servers can grow a shared source at any time, so that keeps its size up to date itself. */
static bool take_size(struct volume *volume, uint64_t size_bytes)
{
	if (volume->source->availability)
		return true;
	volume->size_bytes = size_bytes;
	return size_bytes <= volume->backend->opened_bytes &&
	       (!volume->protection ||
		(volume->pi_backend &&
		 pi_offset(size_bytes, volume->block_size) <= volume->pi_backend->opened_bytes));
}

static int open_storage(struct volume *volume, const struct volume_config *config,
			const struct offered *it, struct error *err)
{
	const struct snapshot_ops *snapshots = volume->source->snapshots;

	if (!volume->source->handover)
		return error_set(err, -ENOTSUP, "this ferry cannot take over such a source");
	volume->is_on_standby = true;
	volume->identity = it->identity;
	volume->size_bytes = (uint64_t)it->size_bytes;
	volume->block_size = (uint32_t)it->block_size;
	volume->protection = (uint8_t)it->protection;
	volume->was_uncached = it->was_uncached;
	if (volume->source->handover->open(volume, config, it->storage, err))
		return err->code;
	if (!take_size(volume, (uint64_t)it->size_bytes) || !take_geometry(volume, it->geometry) ||
	    !storage_health_load(volume, it->health) ||
	    (it->move && !take_move(volume, it->move, config->handover)))
		return handover_refuse("a volume", err);
	volume->discard_zeroes = it->discard_zeroes;
	volume_zero_discards(volume, it->zeroes_discards);
	if (it->unfinished_rollback)
		rollback_set_unfinished(volume, it->unfinished_rollback);
	if (snapshots_handover(volume))
		return snapshots_handover(volume)->open(volume, config, it->snapshots, err);
	return snapshots && snapshots->open ? snapshots->open(volume, config, err) : 0;
}

struct volume *volume_open_offered(const struct volume_config *given, struct error *err)
{
	struct volume_config config = *given;
	struct offered it = { 0 };

	if (unpack(&it, given, err)) {
		error_prefix(err, given->source);
		return NULL;
	}
	config.source = it.moved_to ? it.moved_to : given->source;
	config.read_only = it.read_only;
	config.write_through = it.write_through;

	struct volume *volume = volume_create(&config);

	if (open_storage(volume, &config, &it, err)) {
		error_prefix(err, config.source);
		volume_close(volume);
		return NULL;
	}
	if (strcmp(config.source, given->source) != 0)
		volume->moved_to = volume->followed_source = must(strdup(config.source));
	volume->is_unsettled = it.is_unsettled;
	return volume;
}
