/*
 * A call of the API, as two bytes of choices and "TARGET\nBODY", and the same bytes as a file of
 * tokens. Whatever a caller sends, the server is asked only for what is confined, and no path comes
 * from the caller.
 */
#include <stdio.h>

#include "base/text.h"
#include "fuzz.h"
#include "server/api/call.h"
#include "server/config.h"
#include "server/descriptions.h"

static void check_description(const json_t *given)
{
	json_t *description = json_deep_copy(given);
	struct volume_spec *spec;

	assert(!description_get(given, "source"));
	description_put(description, "source", json_string("/pool"));
	if (config_read_volume(&spec, description, false, &(struct error){ 0 }) == 0) {
		assert(!spec->access || !spec->access->credentials);
		for (size_t i = 0; spec->access && i < spec->access->count; i++) {
			bool has_secrets;

			access_entry_text(spec->access, i, &has_secrets);
			assert(!has_secrets);
		}
		assert(uuid_is_null(spec->config.adopt) && !*spec->mappings[SERVICE_NVME].name);
		spec_free(spec);
	}
	json_decref(description);
}

static json_t *ask(struct api_call *call, const json_t *request)
{
	static const char *const reads[] = { "pools", "volumes", "volume", "snapshots",
					     "sessions" };
	const char *command = json_string_value(json_object_get(request, "command"));
	const json_t *settings = json_object_get(request, "settings");

	assert(json_is_true(json_object_get(request, "within_pools")));
	assert(call->may_change || text_choice(command, reads, ARRAY_SIZE(reads)) >= 0);
	if (json_object_get(request, "volume"))
		check_description(json_object_get(request, "volume"));
	if (settings)
		check_description(settings);
	return must(json_loads(
		"{\"volume\": {\"granted\": [\"any\"]}, \"volumes\": [{}], \"changes\": [],"
		"\"pools\": [{\"name\": \"b\"}, {}], \"sessions\": [], \"snapshots\": [{}]}",
		0, NULL));
}

/* The choices are of a start for each, since no mutation would find a route's whole path. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const char *const methods[] = { "GET", "PUT", "PATCH", "DELETE", "POST" };
	static const char *const starts[] = { "",
					      "/v1/volumes?label=",
					      "/v1/volumes/v",
					      "/v1/volumes/v/access",
					      "/v1/volumes/v/snapshots/",
					      "/v1/pools?after=" };
	static const char *const bodies[] = { "", "{\"pool\": \"p\", \"allow\": ", "{\"labels\": ",
					      "{\"size\": " };
	struct api_secrets secrets = { 0 };

	if (api_secrets_parse_tokens(&secrets, (const char *)data, size, &(struct error){ 0 }) == 0)
		assert(secrets.token_count && !api_secrets_find(&secrets, ""));
	api_secrets_free(&secrets);
	if (size < 2)
		return 0;

	char *text = must(strndup((const char *)data + 2, size - 2)), *rest = text, *target, *body;
	const char *line = strsep(&rest, "\n"), *opening = bodies[data[1] % ARRAY_SIZE(bodies)];

	if (asprintf(&target, "%s%s", starts[data[0] % ARRAY_SIZE(starts)], line) < 0 ||
	    asprintf(&body, "%s%s%s", opening, rest ? rest : "", *opening ? "}" : "") < 0)
		abort();

	struct api_call call = { methods[data[0] / ARRAY_SIZE(starts) % ARRAY_SIZE(methods)],
				 target,
				 body,
				 strlen(body),
				 data[1] < 192,
				 .ask = ask };

	api_call_run(&call);
	assert(call.status >= 200 && call.status < 600 && !call.answer == (call.status == 204));
	free(call.answer ? must(json_dumps(call.answer, 0)) : NULL);
	api_call_end(&call);
	free(target);
	free(body);
	free(text);
	return 0;
}
