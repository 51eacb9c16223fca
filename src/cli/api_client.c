#include "cli/api_client.h"

#define CURL_DISABLE_TYPECHECK /* Its macros would hide the members below. */
#include <curl/curl.h>
#include <stdarg.h>

#include "base/library.h"
#include "base/text.h"
#include "server/api/secrets.h"
#include "server/refusals.h"

#define CONNECT_PATIENCE_S 30L
#define ANSWER_BYTES_MAX (256 * MIB)

#undef curl_easy_getinfo
#undef curl_easy_setopt

/* clang-format off */
#define CURL_CALLS(EACH) \
	EACH(curl_easy_cleanup) EACH(curl_easy_escape) EACH(curl_easy_getinfo) EACH(curl_easy_init) \
	EACH(curl_easy_perform) EACH(curl_easy_setopt) EACH(curl_easy_strerror) EACH(curl_free) \
	EACH(curl_url) EACH(curl_url_cleanup) EACH(curl_url_get) EACH(curl_url_set)
/* clang-format on */

static struct {
	CURL_CALLS(LIBRARY_MEMBER)
} libcurl;

#define SET(client, option, value) libcurl.curl_easy_setopt((client)->handle, option, value)

static bool is_loopback(const char *host)
{
	struct address address;

	return strcasecmp(host, "localhost") == 0 ||
	       (address_parse(&address, host) && address_is_loopback(&address));
}

/* The token would be sent before the server could refuse plain HTTP. */
static int check_url(struct api_client *client, struct error *err)
{
	CURLU *url = must(libcurl.curl_url());
	char *scheme = NULL, *host = NULL;
	bool is_url =
		!libcurl.curl_url_set(url, CURLUPART_URL, client->url, CURLU_DEFAULT_SCHEME) &&
		!libcurl.curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) &&
		!libcurl.curl_url_get(url, CURLUPART_HOST, &host, 0);
	bool is_safe = is_url && (strcmp(scheme, "https") == 0 ||
				  (strcmp(scheme, "http") == 0 && is_loopback(host)));

	if (is_safe && is_loopback(host))
		SET(client, CURLOPT_PROXY, "");
	libcurl.curl_free(scheme);
	libcurl.curl_free(host);
	libcurl.curl_url_cleanup(url);
	return is_safe ? 0
		       : error_set(err, -EINVAL,
				   "--server: '%s' is not https://HOST:PORT; http:// is only for "
				   "this machine",
				   client->url);
}

static int find_token(struct api_client *client, struct error *err)
{
	const char *given = getenv("FERRY_TOKEN") ?: "";

	if (*client->token_file)
		return (client->token = api_secrets_first_token(client->token_file, err))
			       ? 0
			       : err->code;
	client->token = must(strdup(given));
	text_trim(client->token, strlen(given) + 1, given);
	return *client->token && text_is_clean(client->token)
		       ? 0
		       : error_set(err, -EINVAL,
				   "--server needs a token; give --token-file, or set FERRY_TOKEN");
}

static size_t collect(char *data, size_t size, size_t count, void *out)
{
	return ftell(out) < (long)ANSWER_BYTES_MAX ? fwrite(data, size, count, out) : 0;
}

static int open_client(struct api_client *client, struct error *err)
{
	if (library_load(&libcurl, CURL_CALLS, "libcurl.so.4", "install libcurl4", err))
		return err->code;
	client->handle = must(libcurl.curl_easy_init());
	if (check_url(client, err) || find_token(client, err))
		return err->code;
	SET(client, CURLOPT_DEFAULT_PROTOCOL, "https");
	SET(client, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
	SET(client, CURLOPT_XOAUTH2_BEARER, client->token);
	SET(client, CURLOPT_CONNECTTIMEOUT, CONNECT_PATIENCE_S);
	SET(client, CURLOPT_TCP_KEEPALIVE, 1L);
	SET(client, CURLOPT_PATH_AS_IS, 1L);
	SET(client, CURLOPT_WRITEFUNCTION, collect);
	if (*client->ca_file)
		SET(client, CURLOPT_CAINFO, client->ca_file);
	return 0;
}

static void set_url(struct api_client *client, const char *path, va_list texts)
{
	size_t length, base = strlen(client->url);
	char *url;
	FILE *out = must(open_memstream(&url, &length));

	while (base && client->url[base - 1] == '/')
		base--;
	if (base > strlen("/v1") &&
	    strncmp(client->url + base - strlen("/v1"), "/v1", strlen("/v1")) == 0)
		base -= strlen("/v1");
	fprintf(out, "%.*s/v1/", (int)base, client->url);
	for (const char *mark; (mark = strstr(path, "%s")); path = mark + strlen("%s")) {
		char *encoded = must(
			libcurl.curl_easy_escape(client->handle, va_arg(texts, const char *), 0));

		fprintf(out, "%.*s%s", (int)(mark - path), path, encoded);
		libcurl.curl_free(encoded);
	}
	fputs(path, out);
	fclose(out);
	SET(client, CURLOPT_URL, url);
	free(url);
}

static json_t *read_answer(const struct api_client *client, const char *text, size_t length,
			   struct error *err)
{
	json_t *answer = length ? json_loadb(text, length, 0, NULL) : json_object();
	const char *sentence = json_string_value(json_object_get(answer, "error"));
	long status = 0;

	libcurl.curl_easy_getinfo(client->handle, CURLINFO_RESPONSE_CODE, &status);
	if (status / 100 == 2 && json_is_object(answer))
		return answer;
	if (sentence)
		error_format(
			err,
			refusal_of_word(json_string_value(json_object_get(answer, "code")))->code,
			"%s", sentence);
	else
		error_format(err, -EIO,
			     "%s has answered %ld, and not as ferry does; check the port",
			     client->url, status);
	json_decref(answer);
	return NULL;
}

static json_t *exchange(struct api_client *client, const char *method, const char *body,
			struct error *err)
{
	char problem[CURL_ERROR_SIZE] = "", *text;
	size_t length;
	FILE *out = must(open_memstream(&text, &length));

	SET(client, CURLOPT_POSTFIELDS, body);
	if (strcmp(method, "GET") == 0)
		SET(client, CURLOPT_HTTPGET, 1L);
	SET(client, CURLOPT_CUSTOMREQUEST, method);
	SET(client, CURLOPT_WRITEDATA, out);
	SET(client, CURLOPT_ERRORBUFFER, problem);

	CURLcode code = libcurl.curl_easy_perform(client->handle);

	SET(client, CURLOPT_ERRORBUFFER, NULL);
	fclose(out);
	if (code)
		error_format(err, -ECONNREFUSED, "%s: %s%s", client->url,
			     *problem ? problem : libcurl.curl_easy_strerror(code),
			     code == CURLE_PEER_FAILED_VERIFICATION
				     ? "; give the server's certificate, or its authority's, as "
				       "--ca-file"
				     : "");

	json_t *answer = code ? NULL : read_answer(client, text, length, err);

	free(text);
	return answer;
}

json_t *api_client_call(struct api_client *client, const char *method, json_t *body,
			struct error *err, const char *path, ...)
{
	char *text = body ? must(json_dumps(body, JSON_COMPACT)) : NULL;
	json_t *answer = NULL;
	va_list texts;

	json_decref(body);
	if (client->handle || open_client(client, err) == 0) {
		va_start(texts, path);
		set_url(client, path, texts);
		va_end(texts);
		answer = exchange(client, method, text ?: "", err);
	}
	free(text);
	return answer;
}

void api_client_close(struct api_client *client)
{
	if (client->handle)
		libcurl.curl_easy_cleanup(client->handle);
	free(client->token);
}
