/* A configuration file, and what is imported as one. */
#include "fuzz.h"
#include "import/import.h"
#include "server/plan.h"

/* As 'ferry check' does. */
static int check_config(const char *text, size_t length)
{
	struct error err;

	return MIN(plan_check(&(struct config_text){ "/none/file", text, .length = length }, &err),
		   0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct import_options options = { "/none", (unsigned)(size % 3 * 50) };
	struct import import;
	struct error err;
	size_t length;
	char *text;

	if (!size)
		return 0;
	/* Input that could name a real file is left out. */
	if (!memmem(data, size, "file: /", 7) && !memmem(data, size, "..", 2))
		check_config((const char *)data, size);
	if (import_read(&import, NULL, (const char *)data, size, &options, &err) == 0) {
		FILE *out = must(open_memstream(&text, &length));

		import_write_yaml(&import, out);
		fclose(out);
		/* The files of secrets are not written here. test_import.py checks with those. */
		assert(json_object_size(import.secrets) || check_config(text, length) == 0);
		free(text);
	}
	import_free(&import);
	return 0;
}
