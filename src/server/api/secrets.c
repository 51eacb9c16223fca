#include "server/api/secrets.h"

#include <gnutls/gnutls.h>
#include <openssl/crypto.h>
#include <stdio.h>

#include "base/files.h"
#include "base/text.h"

#define FILE_BYTES_MAX (256 * KIB)
#define TOKENS_MAX 1024
#define TOKEN_BYTES_MAX 1024
#define PUBLIC_TOKEN_BYTES_MIN 16
#define BLANKS " \t\r"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static bool is_printable(const char *word)
{
	while (*word > ' ' && *word <= '~')
		word++;
	return !*word;
}

/* A word that is not known is refused, since a misspelt read-only would leave the token free to
 * write. */
static int read_remarks(struct api_token *token, char **rest, struct error *err)
{
	for (const char *word; (word = strtok_r(NULL, BLANKS, rest)) && *word != '#';) {
		const char *name = strncasecmp(word, "name=", strlen("name=")) == 0
					   ? word + strlen("name=")
					   : "";

		if (strcasecmp(word, "read-only") == 0)
			token->is_read_only = true;
		else if (*name && strlen(name) < sizeof(token->name))
			text_copy(token->name, sizeof(token->name), name);
		else
			return error_set(err, -EINVAL,
					 "only 'read-only' and 'name=NAME', of up to %d bytes, can "
					 "follow a token",
					 API_CALLER_BYTES - 1);
	}
	return 0;
}

static int add_token(struct api_secrets *secrets, const char *word, char **rest, unsigned line,
		     struct error *err)
{
	struct api_token token = { 0 };

	if (!is_printable(word) || strlen(word) > TOKEN_BYTES_MAX)
		return error_set(err, -EINVAL, "a token has up to %d characters of plain ASCII",
				 TOKEN_BYTES_MAX);
	if (strcasecmp(word, "read-only") == 0 || strncasecmp(word, "name=", strlen("name=")) == 0)
		return error_set(err, -EINVAL, "the token comes first");
	if (api_secrets_find(secrets, word))
		return error_set(err, -EINVAL, "this token is given twice");
	if (secrets->token_count == TOKENS_MAX)
		return error_set(err, -EINVAL, "there can be up to %d tokens", TOKENS_MAX);
	snprintf(token.name, sizeof(token.name), "token %u", line);
	if (read_remarks(&token, rest, err))
		return err->code;
	SHA256((const uint8_t *)word, strlen(word), token.digest);
	if (!secrets->token_count || strlen(word) < secrets->shortest_token_bytes)
		secrets->shortest_token_bytes = strlen(word);
	secrets->tokens =
		must(reallocarray(secrets->tokens, secrets->token_count + 1, sizeof(token)));
	secrets->tokens[secrets->token_count++] = token;
	return 0;
}

/* `*first`, unless NULL, gets a copy of the first token. */
static int parse_tokens(struct api_secrets *secrets, const char *text, size_t length, char **first,
			struct error *err)
{
	if (memchr(text, '\0', length))
		return error_set(err, -EINVAL,
				 "it is not plain text; save it as UTF-8, not as UTF-16");

	char *copy = must(strndup(text, length)), *lines = copy, *rest, where[32];
	unsigned number = 0;
	int code = 0;

	if (strncmp(lines, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
		lines += strlen(BYTE_ORDER_MARK);
	for (char *line; !code && (line = strsep(&lines, "\n"));) {
		const char *word = strtok_r(line, BLANKS, &rest);

		number++;
		if (word && *word != '#' &&
		    !(code = add_token(secrets, word, &rest, number, err)) && first && !*first)
			*first = must(strdup(word));
	}
	explicit_bzero(copy, length);
	free(copy);
	snprintf(where, sizeof(where), "line %u", number);
	if (code)
		return error_prefix(err, where);
	return secrets->token_count
		       ? 0
		       : error_set(err, -EINVAL,
				   "it has no token; make one with 'openssl rand -hex 32'");
}

int api_secrets_parse_tokens(struct api_secrets *secrets, const char *text, size_t length,
			     struct error *err)
{
	return parse_tokens(secrets, text, length, NULL, err);
}

static int read_tokens(struct api_secrets *secrets, const char *path, char **first,
		       struct error *err)
{
	size_t length;
	char *text;

	if (file_read_whole(path, FILE_BYTES_MAX, &text, &length, err))
		return err->code;

	int code = parse_tokens(secrets, text, length, first, err);

	free(text);
	return code ? error_prefix(err, path) : 0;
}

int api_secrets_read(struct api_secrets *secrets, enum api_secret which, const char *path,
		     struct error *err)
{
	if (which == API_TOKENS)
		return read_tokens(secrets, path, NULL, err);
	return file_read_whole(path, FILE_BYTES_MAX,
			       which == API_KEY ? &secrets->key : &secrets->certificate,
			       &(size_t){ 0 }, err);
}

char *api_secrets_first_token(const char *path, struct error *err)
{
	struct api_secrets secrets = { 0 };
	char *first = NULL;

	if (read_tokens(&secrets, path, &first, err)) {
		free(first);
		first = NULL;
	}
	api_secrets_free(&secrets);
	return first;
}

static int check_pair(const struct api_secrets *secrets, struct error *err)
{
	gnutls_datum_t certificate = { (uint8_t *)secrets->certificate,
				       (unsigned)strlen(secrets->certificate) };
	gnutls_datum_t key = { (uint8_t *)secrets->key, (unsigned)strlen(secrets->key) };
	gnutls_certificate_credentials_t credentials;

	if (gnutls_certificate_allocate_credentials(&credentials))
		abort();

	int code = gnutls_certificate_set_x509_key_mem(credentials, &certificate, &key,
						       GNUTLS_X509_FMT_PEM);

	gnutls_certificate_free_credentials(credentials);
	return code >= 0 ? 0
			 : error_set(err, -EINVAL,
				     "cert-file and key-file are not a certificate and its key, in "
				     "PEM and without a password: %s",
				     gnutls_strerror(code));
}

int api_secrets_check(const struct api_secrets *secrets, const struct address *listen,
		      struct error *err)
{
	if (!secrets->token_count)
		return error_set(
			err, -EINVAL,
			"the API needs a 'token-file'; make one with 'openssl rand -hex 32'");
	if (!secrets->certificate != !secrets->key)
		return error_set(err, -EINVAL, "give both 'cert-file' and 'key-file'");
	if (secrets->certificate && check_pair(secrets, err))
		return err->code;
	if (address_is_loopback(listen))
		return 0;
	if (!secrets->certificate)
		return error_set(err, -EINVAL,
				 "other machines can reach %s, so the API needs TLS; give "
				 "'cert-file' and 'key-file', or listen on 127.0.0.1",
				 address_host_text(listen).text);
	return secrets->shortest_token_bytes >= PUBLIC_TOKEN_BYTES_MIN
		       ? 0
		       : error_set(err, -EINVAL,
				   "other machines can reach %s, so each token needs %d characters "
				   "or more; make one with 'openssl rand -hex 32'",
				   address_host_text(listen).text, PUBLIC_TOKEN_BYTES_MIN);
}

const struct api_token *api_secrets_find(const struct api_secrets *secrets, const char *token)
{
	uint8_t digest[SHA256_DIGEST_LENGTH];
	const struct api_token *found = NULL;

	SHA256((const uint8_t *)token, strlen(token), digest);
	for (size_t i = 0; i < secrets->token_count; i++)
		if (CRYPTO_memcmp(digest, secrets->tokens[i].digest, sizeof(digest)) == 0)
			found = &secrets->tokens[i];
	return found;
}

bool api_secrets_equal(const struct api_secrets *a, const struct api_secrets *b)
{
	return strcmp(a->certificate ?: "", b->certificate ?: "") == 0 &&
	       strcmp(a->key ?: "", b->key ?: "") == 0 && a->token_count == b->token_count &&
	       (!a->token_count ||
		memcmp(a->tokens, b->tokens, a->token_count * sizeof(*a->tokens)) == 0);
}

void api_secrets_free(struct api_secrets *secrets)
{
	if (secrets->key)
		explicit_bzero(secrets->key, strlen(secrets->key));
	free(secrets->certificate);
	free(secrets->key);
	free(secrets->tokens);
}
