/* CHAP (RFC 1994): accounts, and the answer to a challenge. */
#pragma once

#include "base/error.h"

#define CHAP_TEXT_BYTES 256
#define CHAP_RESPONSE_MAX 32

/* The values are IANA's PPP authentication algorithm numbers. */
enum chap_algorithm {
	CHAP_MD5 = 5,
	CHAP_SHA1 = 6,
	CHAP_SHA256 = 7,
};

/* An empty `user` means that there is no account. */
struct chap_account {
	char user[CHAP_TEXT_BYTES];
	char secret[CHAP_TEXT_BYTES];
};

struct chap_config {
	struct chap_account initiator;
	struct chap_account target; /* For mutual CHAP. */
};

int chap_set_user(struct chap_account *account, const char *text, struct error *err);

/* Takes missing secrets from the environment, and checks the whole. No message shows a secret. */
int chap_config_finish(struct chap_config *config, struct error *err);

/* Returns 0 for an unsupported algorithm. */
size_t chap_response_bytes(uint64_t algorithm);

/*
 * RFC 1994 section 4.1: hashes the identifier, the secret and the challenge. Returns false if the
 * system forbids the algorithm.
 */
bool chap_respond(uint8_t response[CHAP_RESPONSE_MAX], enum chap_algorithm algorithm, uint8_t id,
		  const struct chap_account *account, const uint8_t *challenge, size_t length);
