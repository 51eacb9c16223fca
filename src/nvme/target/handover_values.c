/* The values in the target's part of a hand-over. Defaults are left out, to keep it short. */
#include "base/text.h"
#include "nvme/target/handover.h"

#define HEX_BYTES_MAX 16

void nvme_save_list(json_t *object, const char *key, json_t *list)
{
	if (json_array_size(list))
		json_object_set_nocheck(object, key, list);
	json_decref(list);
}

void nvme_save_hex(json_t *object, const char *key, const uint8_t *bytes, size_t length)
{
	char text[2 * HEX_BYTES_MAX + 1];

	assert(length <= HEX_BYTES_MAX);
	if (all_zero(bytes, length))
		return;
	text_hex(text, bytes, length);
	json_object_set_new_nocheck(object, key, json_string_nocheck(text));
}

void nvme_save_bytes(json_t *object, const char *key, const void *data, size_t length,
		     struct handover *handover)
{
	if (length)
		json_object_set_new_nocheck(object, key, handover_put_data(handover, data, length));
}

static uint64_t number_of(struct nvme_reader *reader, const json_t *value, uint64_t max)
{
	json_int_t number = json_integer_value(value);

	if (json_is_integer(value) && number >= 0 && (uint64_t)number <= max)
		return (uint64_t)number;
	reader->invalid = true;
	return 0;
}

uint64_t nvme_load_number(struct nvme_reader *reader, const char *key, uint64_t max)
{
	const json_t *value = json_object_get(reader->object, key);

	return value ? number_of(reader, value, max) : 0;
}

uint64_t nvme_load_item(struct nvme_reader *reader, const json_t *list, size_t index, uint64_t max)
{
	return number_of(reader, json_array_get(list, index), max);
}

bool nvme_load_flag(struct nvme_reader *reader, const char *key)
{
	const json_t *value = json_object_get(reader->object, key);

	reader->invalid |= value && !json_is_boolean(value);
	return json_is_true(value);
}

const json_t *nvme_load_list(struct nvme_reader *reader, const char *key, size_t max)
{
	const json_t *list = json_object_get(reader->object, key);

	if (!list || (json_is_array(list) && json_array_size(list) <= max))
		return list;
	reader->invalid = true;
	return NULL;
}

void nvme_load_hex(struct nvme_reader *reader, const char *key, uint8_t *bytes, size_t length)
{
	const json_t *text = json_object_get(reader->object, key);

	memset(bytes, 0, length);
	reader->invalid |= text && !(json_is_string(text) &&
				     text_parse_hex(bytes, length, json_string_value(text)));
}

size_t nvme_load_bytes(struct nvme_reader *reader, const char *key, void *data, size_t max)
{
	const json_t *reference = json_object_get(reader->object, key);
	size_t length = 0;

	if (!reference)
		return 0;

	const void *bytes = handover_bytes(reader->handover, reference, &length);

	if (!bytes || length > max) {
		reader->invalid = true;
		return 0;
	}
	memcpy(data, bytes, length);
	return length;
}
