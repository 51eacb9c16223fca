/* The API's certificate, key and tokens. They are read with the configuration, and so at a reload.
 */
#pragma once

#include <openssl/sha.h>

#include "base/error.h"
#include "net/address.h"

#define API_CALLER_BYTES 65

struct api_token {
	uint8_t digest[SHA256_DIGEST_LENGTH];
	char name[API_CALLER_BYTES]; /* For the log. */
	bool is_read_only;
};

/* Zeroed, it has none. */
struct api_secrets {
	char *certificate, *key; /* PEM. NULL without TLS. */
	struct api_token *tokens;
	size_t token_count;
	size_t shortest_token_bytes;
};

enum api_secret {
	API_CERTIFICATE,
	API_KEY,
	API_TOKENS,
};

/* Blocks. No error shows a secret. */
int api_secrets_read(struct api_secrets *secrets, enum api_secret which, const char *path,
		     struct error *err);

/* Each line is TOKEN [read-only] [name=NAME]. */
int api_secrets_parse_tokens(struct api_secrets *secrets, const char *text, size_t length,
			     struct error *err);

/* Blocks. For a client: the first token of such a file, which the caller frees. NULL after a
 * failure. */
char *api_secrets_first_token(const char *path, struct error *err);

/* Refuses secrets that do not fit together, or are too weak for that address. */
int api_secrets_check(const struct api_secrets *secrets, const struct address *listen,
		      struct error *err);

/* Its time depends neither on which token matches, nor on how nearly. NULL if none does. */
const struct api_token *api_secrets_find(const struct api_secrets *secrets, const char *token);

bool api_secrets_equal(const struct api_secrets *a, const struct api_secrets *b);
void api_secrets_free(struct api_secrets *secrets);
