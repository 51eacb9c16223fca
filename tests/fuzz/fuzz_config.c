/* A configuration file, and what is imported as one. */
#include "fuzz.h"
#include "import/import.h"
#include "server/config.h"

static void read_config(const char *text, size_t length)
{
	struct server_config *config;
	struct error err;
	int code = 0;

	if (config_load(&config, &(struct serve_options){ 0 },
			&(struct config_text){ "/none/file", text, length, false }, &err))
		return;

	json_t *claims = json_object();

	for (size_t i = 0; i < config->volume_count && !code; i++)
		code = mappings_resolve(config, config->volumes[i], &err);
	for (enum claim_pass pass = 0; pass < CLAIM_PASSES; pass++)
		for (size_t i = 0; i < config->volume_count && !code; i++)
			code = mappings_claim(claims, config->volumes[i], pass, NULL, &err);
	for (size_t i = 0; i < config->volume_count && !code; i++)
		mappings_release(claims, config->volumes[i], false);
	assert(code || !json_object_size(claims));
	json_decref(claims);
	config_free(config);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct import import;
	struct error err;
	size_t length;
	char *text;

	if (!size)
		return 0;
	/* Input that could name a real file is left out. */
	if (!memmem(data, size, "file: /", 7) && !memmem(data, size, "..", 2))
		read_config((const char *)data, size);
	if (import_read(&import, NULL, (const char *)data, size, "/none", &err) == 0) {
		FILE *out = must(open_memstream(&text, &length));

		import_write_yaml(&import, out);
		fclose(out);
		read_config(text, length);
		free(text);
	}
	import_free(&import);
	return 0;
}
