#include "volume/record.h"

#include <jansson.h>
#include <stdio.h>

#include "base/text.h"

#define LAYOUT "{s:i, s:s, s:s, s:s, s:i, s:{s:s, s:s, s:s, s:s, s:s}}"

static bool take(char *out, size_t size, const char *text)
{
	text_copy(out, size, text);
	return strlen(text) < size;
}

static bool take_hex(uint8_t *out, size_t size, const char *text)
{
	if (strlen(text) != 2 * size || text[strspn(text, "0123456789abcdefABCDEF")])
		return false;
	for (size_t i = 0; i < size; i++)
		out[i] = (uint8_t)strtoul((char[]){ text[2 * i], text[2 * i + 1], 0 }, NULL, 16);
	return true;
}

static int unpack(struct record *record, json_t *root, struct error *err)
{
	const char *uuid, *nguid, *serial, *place, *inode, *birth, *generation, *file_system;
	struct identity *identity = &record->identity;
	struct fingerprint *source = &record->source;
	json_int_t stated = json_integer_value(json_object_get(root, "version"));
	int version, block_size;
	json_error_t problem;

	if (stated > RECORD_VERSION)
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
	    !take_hex(identity->nguid, sizeof(identity->nguid), nguid) ||
	    !take(identity->serial, sizeof(identity->serial), serial) ||
	    !take(source->place, sizeof(source->place), place) ||
	    !take(source->inode, FINGERPRINT_FIELD, inode) ||
	    !take(source->birth, FINGERPRINT_FIELD, birth) ||
	    !take(source->generation, FINGERPRINT_FIELD, generation) ||
	    !take(source->file_system, FINGERPRINT_FIELD, file_system))
		return error_set(err, -EBADMSG, "it is damaged (a field has an impossible value)");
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
	char uuid[UUID_STR_LEN], nguid[2 * sizeof(identity->nguid) + 1], *text;

	uuid_unparse_lower(identity->uuid, uuid);
	text_hex(nguid, identity->nguid, sizeof(identity->nguid));
	json_t *root = must(json_pack(LAYOUT, "version", RECORD_VERSION, "uuid", uuid, "nguid",
				      nguid, "serial", identity->serial, "block_size",
				      (int)record->block_size, "source", "place", source->place,
				      "inode", source->inode, "birth", source->birth, "generation",
				      source->generation, "file_system", source->file_system));
	char *body = must(json_dumps(root, JSON_INDENT(2)));
	if (asprintf(&text, "%s\n", body) < 0)
		abort();
	free(body);
	json_decref(root);
	return text;
}
