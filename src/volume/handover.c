/* What can change until hosts are paused. offer.c has what lasts for as long as the claim. */
#include "volume/handover.h"

#include "base/bytes.h"
#include "base/text.h"
#include "volume/handover_ops.h"
#include "volume/nexus.h"
#include "volume/source.h"
#include "volume/storage_health.h"

#define PART_COUNT 2

static const char *const part_keys[PART_COUNT] = { "storage", "snapshots" };

/* A part that is absent has no calls. */
struct parts {
	const struct volume_handover_ops *ops[PART_COUNT];
};

static struct parts parts_of(const struct volume *volume)
{
	static const struct volume_handover_ops none;

	return (struct parts){ { volume->source->handover ?: &none,
				 snapshots_handover(volume) ?: &none } };
}

bool volume_settle(struct volume *volume)
{
	struct parts parts = parts_of(volume);
	bool is_settled = true;

	for (int i = 0; i < PART_COUNT; i++)
		if (parts.ops[i]->settle)
			is_settled &= parts.ops[i]->settle(volume);
	return is_settled;
}

/* Each host has its protocol and its name, both terminated, and then its counters. */
static json_t *save_usage(struct volume *volume, struct handover *handover)
{
	size_t count;
	struct host_usage *hosts = volume_usage(volume, &count);
	le64 *counters = NEW_ARRAY(le64, count * COUNTERS);
	struct iovec *iov = NEW_ARRAY(struct iovec, 3 * count);

	for (size_t i = 0; i < count; i++) {
		const char *protocol = protocol_names[hosts[i].protocol];

		for (size_t j = 0; j < COUNTERS; j++)
			counters[i * COUNTERS + j] = to_le64(hosts[i].usage.counts[j]);
		iov[3 * i] = (struct iovec){ (char *)protocol, strlen(protocol) + 1 };
		iov[3 * i + 1] = (struct iovec){ hosts[i].host, strlen(hosts[i].host) + 1 };
		iov[3 * i + 2] = (struct iovec){ &counters[i * COUNTERS], COUNTERS * sizeof(le64) };
	}

	json_t *saved = count ? handover_put_bytes(handover, iov, 3 * count) : NULL;

	free(iov);
	free(counters);
	free(hosts);
	return saved;
}

static_assert(COUNTERS == 21, "other counters need another key in the hand-over");

static bool load_usage(struct usage_table *table, const json_t *saved,
		       const struct handover *handover)
{
	size_t length;
	const char *at = handover_bytes(handover, saved, &length);

	if (!at)
		return false;
	for (const char *end = at + length; at < end;) {
		const char *protocol_end = memchr(at, '\0', (size_t)(end - at));
		const char *host = protocol_end ? protocol_end + 1 : end;
		const char *host_end = memchr(host, '\0', (size_t)(end - host));
		int protocol = host_end ? text_choice(at, protocol_names, PROTOCOL_COUNT) : -1;
		le64 counters[COUNTERS];

		if (protocol < 0 || (size_t)(end - host_end) <= sizeof(counters))
			return false;
		memcpy(counters, host_end + 1, sizeof(counters));
		at = host_end + 1 + sizeof(counters);

		struct usage *usage = &usage_table_entry(table, protocol, host)->usage;

		for (size_t i = 0; i < COUNTERS; i++)
			usage->counts[i] += from_le64(counters[i]);
	}
	return true;
}

/* Does nothing if `value` is NULL. */
static void put(json_t *saved, const char *key, json_t *value)
{
	if (value)
		json_object_set_new_nocheck(saved, key, value);
}

json_t *volume_save(struct volume *volume, struct handover *handover)
{
	struct parts parts = parts_of(volume);
	json_t *saved = must(json_object());

	put(saved, "usage", save_usage(volume, handover));
	put(saved, "health", storage_health_save(volume));
	pthread_mutex_lock(&volume->lock);
	if (reservations_worth_keeping(reservation_state_current(&volume->reservations)))
		put(saved, "reservations",
		    record_pack_reservations(volume->reservations.persistent));
	pthread_mutex_unlock(&volume->lock);
	if (volume->removable)
		put(saved, "ejected", json_boolean(volume->ejected));
	if (volume->source->availability) {
		put(saved, "size_bytes", json_integer((json_int_t)volume->size_bytes));
		put(saved, "role", json_integer(volume->availability.role));
	}
	for (int i = 0; i < PART_COUNT; i++)
		if (parts.ops[i]->save)
			put(saved, part_keys[i], parts.ops[i]->save(volume, handover));
	return saved;
}

static bool load_reservations(struct volume *volume, json_t *saved)
{
	struct reservations *reservations = NEW(struct reservations);
	bool is_valid = record_take_reservations(reservations, saved, true);

	if (is_valid)
		volume_restore_reservations(volume, reservations);
	free(reservations);
	return is_valid;
}

/* The new configuration can differ, and so can what a shared source has told the two servers. */
static unsigned find_events(const struct volume *volume, const json_t *saved)
{
	const json_t *ejected = json_object_get(saved, "ejected");
	const json_t *size_bytes = json_object_get(saved, "size_bytes");
	const json_t *role = json_object_get(saved, "role");
	unsigned events = 0;

	if (volume->removable != (ejected != NULL))
		events |=
			VOLUME_EVENT_REMOVABLE | (json_is_true(ejected) ? VOLUME_EVENT_LOADED : 0);
	if (size_bytes && (uint64_t)json_integer_value(size_bytes) != volume->size_bytes)
		events |= VOLUME_EVENT_RESIZED;
	if (role && json_integer_value(role) != volume->availability.role)
		events |= VOLUME_EVENT_PATH;
	return events;
}

static int load_own(struct volume *volume, const json_t *saved, struct handover *handover,
		    struct error *err)
{
	json_t *usage = json_object_get(saved, "usage");
	json_t *reservations = json_object_get(saved, "reservations");

	pthread_mutex_lock(&volume->lock);

	bool has_usage = !usage || load_usage(&volume->past_usage, usage, handover);

	volume->ejected = volume->removable && json_is_true(json_object_get(saved, "ejected"));
	pthread_mutex_unlock(&volume->lock);
	if (!json_is_object(saved) || !has_usage ||
	    !storage_health_load(volume, json_object_get(saved, "health")) ||
	    (reservations && !load_reservations(volume, reservations)))
		return handover_refuse("a volume", err);
	return 0;
}

int volume_load(struct volume *volume, const json_t *saved, struct handover *handover,
		struct error *err)
{
	struct parts parts = parts_of(volume);
	int code = volume->is_on_standby
			   ? load_own(volume, saved, handover, err)
			   : error_set(err, -EINVAL, "it has not been opened from its offer");

	for (int i = 0; i < PART_COUNT && !code; i++)
		if (parts.ops[i]->load)
			code = parts.ops[i]->load(volume, json_object_get(saved, part_keys[i]),
						  handover, err);
	volume->upgrade_events |= find_events(volume, saved);
	return code;
}

void volume_take_over(struct volume *volume)
{
	struct parts parts = parts_of(volume);

	if (!atomic_exchange(&volume->is_on_standby, false))
		return;
	for (int i = 0; i < PART_COUNT; i++)
		if (parts.ops[i]->take_over)
			parts.ops[i]->take_over(volume);
}

void volume_retain(struct volume *volume)
{
	struct parts parts = parts_of(volume);

	for (int i = 0; i < PART_COUNT; i++)
		if (parts.ops[i]->retain)
			parts.ops[i]->retain(volume);
}
