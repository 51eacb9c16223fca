/* Everything that is parsed from an argument, and the escaping of foreign text. */
#include <jansson.h>

#include "base/text.h"
#include "fuzz.h"
#include "lib/options.h"
#include "server/settings.h"

static void check_url(const char *text)
{
	struct url url, again;
	struct address address;
	struct error err;

	if (url_parse(&url, text, &err) || !url.segment_count || !address_parse(&address, "::1"))
		return;
	address_set_port(&address, 1);
	assert(!url_parse(&again, url_format(url.scheme, &address, url.segments[0], 1).text, &err));
	assert(strcmp(again.segments[0], url.segments[0]) == 0);
}

static void check_escaping(const char *text)
{
	char out[40];

	text_escape(out, sizeof(out), text);
	json_t *valid = json_string(out);
	assert(valid && !strpbrk(out, "\n\r\033"));
	json_decref(valid);
	text_shell_word(out, sizeof(out), text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = must(strndup(size ? (const char *)data : "", size));
	struct initiator_options options;
	struct server_config *config = NULL;
	struct nvme_key key;
	struct error err;
	uint64_t number;

	check_url(text);
	check_escaping(text);
	text_parse_size(text, &number, &err);
	text_parse_seconds(text, &number, &err);
	/* Input that would open a file or look up a host is left out. */
	if (!strcasestr(text, "-file") && !strcasestr(text, "path"))
		options_parse(&options, (const char *[]){ "host-nqn=nqn.host", text, NULL }, &err);
	key_parse(&key, KEY_DHCHAP, text, &err);
	key_parse(&key, KEY_TLS, text, &err);
	for (int i = 0; settings[i].name; i++) {
		struct serve_options command_line = {
			&(struct flag){ i, text },
			(settings[i].traits & (AS_FLAG | IS_PATH)) == AS_FLAG,
			&text,
			1,
			NULL,
			0
		};

		if (config_load(&config, &command_line, NULL, &err))
			continue;

		const char *name = config->volumes[0]->config.name;

		assert(*name && text_is_clean(name));
		for (const char *at = name; *at; at++)
			assert(*at & 0x80 || strchr("abcdefghijklmnopqrstuvwxyz0123456789.-", *at));
		config_free(config);
	}
	free(text);
	return 0;
}
