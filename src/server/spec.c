/* One volume's description. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "server/config.h"
#include "server/labels.h"
#include "server/names.h"

const char *const origin_phrases[] = {
	[FROM_FLAGS] = "on the command line",
	[FROM_FILE] = "in the configuration file",
	[FROM_CONTROL] = "added",
};

struct volume_spec *spec_create(enum origin origin)
{
	struct volume_spec *spec = NEW(struct volume_spec);

	spec->origin = origin;
	spec->config.block_size = spec->disk.block_size = 512;
	for (int i = 0; i < SERVICE_COUNT; i++)
		spec->mappings[i].given_number = NUMBER_NONE;
	return spec;
}

struct volume_spec *spec_copy(const struct volume_spec *spec)
{
	struct volume_spec *copy = memcpy(NEW(struct volume_spec), spec, sizeof(*spec));

	copy->config.source = spec->config.source ? must(strdup(spec->config.source)) : NULL;
	copy->description = spec->description ? must(strdup(spec->description)) : NULL;
	copy->cloned_from = spec->cloned_from ? must(strdup(spec->cloned_from)) : NULL;
	json_incref(copy->labels);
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
	free(spec->description);
	free(spec->cloned_from);
	json_decref(spec->labels);
	free(spec);
}

void spec_set_name(struct volume_spec *spec, const char *text, size_t length)
{
	name_make(spec->config.name, text, length);
	name_make_ascii(spec->ascii_name, text, length);
	spec->spelling = name_spelling(text, length);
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
		spec_set_name(spec, basename(image), strlen(basename(image)));
	} else if (volume_source_has_scheme(source))
		spec_set_name(spec, source, strcspn(source, ":"));
	else
		spec_set_name(spec, file, dot && dot != file ? (size_t)(dot - file) : strlen(file));
	if (!*spec->config.name)
		spec_set_name(spec, "disk", strlen("disk"));
}

bool spec_source_lasts(const struct volume_spec *spec)
{
	/* Of those with a scheme, only an image in a pool has a slash. */
	return !volume_source_has_scheme(spec->config.source) || strchr(spec->config.source, '/');
}

bool spec_same_source(const struct volume_spec *a, const struct volume_spec *b)
{
	return strcmp(a->config.source, b->config.source) == 0;
}

bool spec_same_identity(const struct volume_spec *a, const struct volume_spec *b)
{
	return memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0 &&
	       memcmp(&a->identity_mask, &b->identity_mask, sizeof(a->identity)) == 0;
}

bool spec_same(const struct volume_spec *a, const struct volume_spec *b)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (strcmp(a->mappings[i].name, b->mappings[i].name) != 0 ||
		    a->mappings[i].grouped != b->mappings[i].grouped ||
		    a->mappings[i].given_number != b->mappings[i].given_number)
			return false;
	return a->spelling == b->spelling && spec_same_source(a, b) &&
	       a->config.create_bytes == b->config.create_bytes &&
	       a->config.block_size == b->config.block_size &&
	       uuid_compare(a->config.adopt, b->config.adopt) == 0 && spec_same_identity(a, b) &&
	       a->config.write_through == b->config.write_through &&
	       a->config.read_only == b->config.read_only &&
	       a->config.protection == b->config.protection && a->iops_limit == b->iops_limit &&
	       a->bandwidth_limit == b->bandwidth_limit && a->removable == b->removable &&
	       strcmp(a->pool, b->pool) == 0 && labels_equal(a->labels, b->labels) &&
	       access_equal(a->access, b->access) && visibility_equal(a->visibility, b->visibility);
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
