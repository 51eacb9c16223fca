/* Parses a call, and finds its route. */
#include "server/api/call.h"

#include <microhttpd.h>
#include <stdio.h>

#include "base/text.h"
#include "server/api/resources.h"
#include "server/names.h"
#include "server/refusals.h"
#include "server/reports.h"

#define PARAMETERS_MAX 80

bool api_call_changes(const char *method)
{
	return strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0;
}

bool api_call_is_public(const char *method, const char *target)
{
	return !api_call_changes(method) && strcmp(target, API_DOCUMENT_PATH) == 0;
}

/* Decodes %XX. The caller frees it. NULL unless the result is text. */
static char *decode(const char *start, size_t length, bool plus_is_space)
{
	char *text = must(strndup(start, length));

	for (char *plus = text; plus_is_space && (plus = strchr(plus, '+'));)
		*plus = ' ';
	length = MHD_http_unescape(text);

	json_t *utf8 = length == strlen(text) && text_is_clean(text) ? json_string(text) : NULL;

	json_decref(utf8);
	if (utf8)
		return text;
	free(text);
	return NULL;
}

struct span {
	const char *start;
	size_t length;
};

/* The path is split before it is decoded, so %2F separates nothing. */
static bool path_matches(const char *pattern, struct span path, struct span names[API_NAMES_MAX])
{
	const char *at = path.start, *end = at + path.length;

	for (; *pattern && at < end; pattern++) {
		if (*pattern != '*') {
			if (*at++ != *pattern)
				return false;
			continue;
		}

		bool takes_rest = pattern[1] == '*';
		const char *stop = takes_rest ? end : memchr(at, '/', (size_t)(end - at)) ?: end;

		if (stop == at)
			return false;
		*names++ = (struct span){ at, (size_t)(stop - at) };
		at = stop;
		pattern += takes_rest;
	}
	return !*pattern && at == end;
}

static const struct api_route *find_route(struct api_call *call, struct span names[API_NAMES_MAX])
{
	const char *method = api_call_changes(call->method) ? call->method : "GET";
	struct span path = { call->target, strcspn(call->target, "?") };
	char allowed[sizeof(call->allowed)] = "";

	path.length -= path.length && path.start[path.length - 1] == '/';
	for (const struct api_route *route = api_routes; route->method; route++) {
		memset(names, 0, API_NAMES_MAX * sizeof(*names));
		if (!path_matches(route->path, path, names))
			continue;
		if (strcmp(route->method, method) == 0)
			return route;
		snprintf(allowed + strlen(allowed), sizeof(allowed) - strlen(allowed), "%s%s",
			 *allowed ? ", " : "", route->method);
	}
	text_copy(call->allowed, sizeof(call->allowed), allowed);
	if (*allowed)
		error_format(&call->err, REFUSED_METHOD, "this path takes %s", allowed);
	else
		error_format(&call->err, REFUSED_UNKNOWN,
			     "there is no such path; " API_DOCUMENT_PATH " lists them");
	return NULL;
}

/* A slip in a key must not be ignored: a filter that is lost selects every volume. */
static int check_known(struct api_call *call, const char *what, const char *key, const char *known)
{
	char *words = must(strdup(known)), *rest;
	struct nearest_name search = { .typed = key };

	for (const char *word = strtok_r(words, " ", &rest); word;
	     word = strtok_r(NULL, " ", &rest))
		nearest_name_offer(&search, word);

	int code = 0;

	if (!search.nearest)
		code = error_set(&call->err, -EINVAL, "this call takes no %s, and has '%.80s'",
				 what, key);
	else if (strcmp(search.nearest, key) != 0)
		code = error_set(&call->err, -EINVAL, "'%.80s' is no %s here; the nearest is '%s'",
				 key, what, search.nearest);
	free(words);
	return code;
}

static int add_parameter(struct api_call *call, const struct api_route *route, struct span pair)
{
	size_t key_bytes = MIN(strcspn(pair.start, "="), pair.length),
	       skipped = MIN(key_bytes + 1, pair.length);
	char *key = decode(pair.start, key_bytes, true),
	     *value = decode(pair.start + skipped, pair.length - skipped, true);
	int code = key && value ? check_known(call, "parameter", key, route->parameters)
				: error_set(&call->err, -EINVAL, "the query is not text in UTF-8");

	if (!code && !json_object_get(call->query, key))
		json_object_set_new(call->query, key, json_array());
	else if (!code && strcmp(key, "label") != 0)
		code = error_set(&call->err, -EINVAL, "'%s' is given twice", key);
	if (!code)
		json_array_append_new(json_object_get(call->query, key), json_string(value));
	free(key);
	free(value);
	return code;
}

static int parse_query(struct api_call *call, const struct api_route *route)
{
	size_t count = 0;

	call->query = json_object();
	for (const char *at = strchrnul(call->target, '?'); *at; at = strchrnul(at, '&')) {
		size_t length = strcspn(++at, "&");

		if (++count > PARAMETERS_MAX)
			return error_set(&call->err, -EINVAL, "a query has up to %d parameters",
					 PARAMETERS_MAX);
		if (length && add_parameter(call, route, (struct span){ at, length }))
			return call->err.code;
	}
	return 0;
}

const char *api_call_parameter(const struct api_call *call, const char *key)
{
	return json_string_value(json_array_get(json_object_get(call->query, key), 0));
}

static int parse_body(struct api_call *call, const struct api_route *route)
{
	static const char byte_order_mark[] = "\xef\xbb\xbf"; /* PowerShell writes one. */
	size_t skipped =
		call->body_bytes >= 3 && memcmp(call->body, byte_order_mark, 3) == 0 ? 3 : 0;
	json_error_t problem;
	const char *key;
	json_t *value;

	call->fields = call->body_bytes
			       ? json_loadb(call->body + skipped, call->body_bytes - skipped,
					    JSON_REJECT_DUPLICATES, &problem)
			       : json_object();
	if (!json_is_object(call->fields))
		return error_set(&call->err, -EINVAL, "the body is not a JSON object: %s",
				 call->fields ? "it is a list" : problem.text);
	json_object_foreach (call->fields, key, value)
		if (check_known(call, "key", key, route->keys))
			return call->err.code;
	return 0;
}

static int run(struct api_call *call)
{
	struct span names[API_NAMES_MAX];
	const struct api_route *route = find_route(call, names);

	if (!route)
		return call->err.code;
	if (api_call_changes(call->method) && !call->may_change)
		return error_set(&call->err, REFUSED_READ_ONLY_TOKEN, "this token is read-only");
	for (size_t i = 0; i < API_NAMES_MAX && names[i].start; i++)
		if (!(call->names[i] = decode(names[i].start, names[i].length, false)))
			return error_set(&call->err, -EINVAL,
					 "a name in the path is not text in UTF-8");
	return parse_query(call, route) || parse_body(call, route) ? call->err.code
								   : route->run(call);
}

void api_call_refuse(struct api_call *call)
{
	const struct refusal *refusal = refusal_of_code(call->err.code);

	json_decref(call->answer);
	call->status = refusal->http_status;
	call->answer = must(json_pack("{s:s, s:o}", "code", refusal->word, "error",
				      report_text(call->err.text)));
}

void api_call_run(struct api_call *call)
{
	if (run(call))
		api_call_refuse(call);
}

void api_call_end(struct api_call *call)
{
	for (size_t i = 0; i < API_NAMES_MAX; i++)
		free(call->names[i]);
	json_decref(call->query);
	json_decref(call->fields);
	json_decref(call->answer);
}
