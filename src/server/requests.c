/* What the control socket can be asked. */
#include "base/text.h"
#include "server/server.h"

static const char *const path_words[] = { "optimized", "non-optimized", "standby", "inaccessible",
					  "unavailable" };

static struct served_volume *find_volume(struct server *server, const char *text, struct error *err)
{
	for (size_t i = 0; i < server->volume_count; i++)
		if (text_choice(text, (const char *[]){ server->volumes[i].volume->name }, 1) == 0)
			return &server->volumes[i];
	error_format(err, -ENOENT, "no volume is named '%s'", text);
	return NULL;
}

#define UNPACK(request, err, ...)                                                    \
	({                                                                           \
		json_error_t problem;                                                \
		json_unpack_ex(request, &problem, JSON_STRICT, __VA_ARGS__)          \
			? error_set(err, -EINVAL, "a bad request: %s", problem.text) \
			: 0;                                                         \
	})

static int resize(struct server *server, json_t *request, json_t *reply, struct error *err)
{
	struct served_volume *served;
	json_int_t size_bytes;
	const char *name;

	if (UNPACK(request, err, "{s:s, s:I}", "name", &name, "size_bytes", &size_bytes) ||
	    !(served = find_volume(server, name, err)))
		return err->code;
	return volume_resize(served->volume, (uint64_t)MAX(size_bytes, 0), err)
		       ? error_prefix(err, name)
		       : 0;
}

static int find_listener(const struct server_config *config, const char *text, struct error *err)
{
	struct address address;

	for (size_t i = 0; i < config->address_count && address_parse(&address, text); i++)
		if (address_same_host(&address, &config->addresses[i]))
			return (int)i;
	return error_set(err, -ENOENT,
			 "'%s' is no listener; give an address as --listen has it, like %s", text,
			 address_host_text(&config->addresses[0]).text);
}

static int set_path(struct server *server, json_t *request, json_t *reply, struct error *err)
{
	const char *name, *address, *word;
	struct served_volume *served;

	if (UNPACK(request, err, "{s:s, s:s, s:s}", "name", &name, "listener", &address, "state",
		   &word))
		return err->code;

	int state = text_choice(word, path_words, ARRAY_SIZE(path_words)), listener;

	if (state < 0)
		return error_set(err, -EINVAL,
				 "'%s' is not optimized, non-optimized, standby or inaccessible",
				 word);
	if (!(served = find_volume(server, name, err)) ||
	    (listener = find_listener(server->config, address, err)) < 0)
		return err->code;
	volume_set_path(served->volume, (unsigned)listener, MIN(state, PATH_UNAVAILABLE));
	return 0;
}

static const struct handler {
	const char *command;
	bool changes;
	int (*run)(struct server *server, json_t *request, json_t *reply, struct error *err);
} handlers[] = {
	{ "path", true, set_path },
	{ "resize", true, resize },
};

static const struct handler *handler_for(const json_t *request)
{
	const char *command = json_string_value(json_object_get(request, "command"));

	for (size_t i = 0; command && i < ARRAY_SIZE(handlers); i++)
		if (strcmp(command, handlers[i].command) == 0)
			return &handlers[i];
	return NULL;
}

bool server_request_changes(const json_t *request)
{
	return handler_for(request) && handler_for(request)->changes;
}

json_t *server_answer(struct server *server, json_t *request)
{
	const struct handler *handler = handler_for(request);
	json_t *reply = json_pack("{s:b}", "ok", true);
	struct error err = { -EINVAL,
			     "a request is a JSON object on one line, with a known \"command\"" };
	char why[sizeof(err.text)];

	json_object_del(request, "command");
	if (handler && handler->run(server, request, reply, &err) == 0)
		return reply;
	json_decref(reply);
	text_escape(why, sizeof(why), err.text);
	return must(json_pack("{s:b, s:s, s:b}", "ok", false, "error", why, "invalid",
			      err.code == -EINVAL));
}
