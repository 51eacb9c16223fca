/* One volume's description. */
#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "server/config.h"

struct volume_spec *spec_create(enum origin origin)
{
	struct volume_spec *spec = NEW(struct volume_spec);

	spec->origin = origin;
	spec->config.block_size = 512;
	spec->config.grows = origin != FROM_FLAGS;
	for (int i = 0; i < SERVICE_COUNT; i++)
		spec->mappings[i].given_number = NUMBER_NONE;
	return spec;
}

struct volume_spec *spec_copy(const struct volume_spec *spec)
{
	struct volume_spec *copy = memcpy(NEW(struct volume_spec), spec, sizeof(*spec));

	copy->config.source = spec->config.source ? must(strdup(spec->config.source)) : NULL;
	access_hold(copy->access);
	visibility_hold(copy->visibility);
	for (int i = 0; i < SERVICE_COUNT; i++)
		access_hold(copy->mappings[i].access);
	return copy;
}

void spec_free(struct volume_spec *spec)
{
	if (!spec)
		return;
	for (int i = 0; i < SERVICE_COUNT; i++)
		access_drop(spec->mappings[i].access);
	access_drop(spec->access);
	visibility_drop(spec->visibility);
	free((char *)spec->config.source);
	free(spec);
}

void spec_make_name(char name[VOLUME_NAME_BYTES], const char *text, size_t length)
{
	size_t used = 0;

	for (size_t i = 0; i < length && used < VOLUME_NAME_BYTES - 1; i++) {
		uint8_t byte = (uint8_t)text[i];

		if (byte < 0x80 && isalnum(byte))
			name[used++] = (char)tolower(byte);
		else if (used && isalnum((uint8_t)name[used - 1]))
			name[used++] = byte == '.' ? '.' : '-';
	}
	while (used && !isalnum((uint8_t)name[used - 1]))
		used--;
	name[used] = '\0';
}

void spec_default_name(struct volume_spec *spec)
{
	const char *source = spec->config.source, *file = basename(source),
		   *dot = strrchr(file, '.');

	char image[PATH_MAX];

	if (volume_source_has_scheme(source) &&
	    file != source) { /* Without its options, or its pool. */
		text_copy(image, sizeof(image), strchr(source, ':') + 1);
		image[strcspn(image, ":")] = '\0';
		spec_make_name(spec->config.name, basename(image), strlen(basename(image)));
	} else if (volume_source_has_scheme(source))
		spec_make_name(spec->config.name, source, strcspn(source, ":"));
	else
		spec_make_name(spec->config.name, file,
			       dot && dot != file ? (size_t)(dot - file) : strlen(file));
	if (!*spec->config.name)
		text_copy(spec->config.name, VOLUME_NAME_BYTES, "disk");
}

const char *spec_split(const char *text, size_t *name_length)
{
	*name_length = strcspn(text, "=/");
	if (text[*name_length] == '=' && access(text, F_OK) != 0 && !volume_source_has_scheme(text))
		return *name_length ? text + *name_length + 1 : "";
	*name_length = 0;
	return text;
}

int spec_blame(const struct server_config *config, const struct volume_spec *spec,
	       struct error *err)
{
	char where[PATH_MAX];

	if (!spec->line)
		return err->code;
	snprintf(where, sizeof(where), "%s:%u", config->path, spec->line);
	return error_prefix(err, where);
}
