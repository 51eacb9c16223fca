/* DH-HMAC-CHAP (NVMe 2.0 section 8.13.5) for both roles, as messages in and out. */
#pragma once

#include "auth/credentials.h"
#include "base/bytes.h"

#define DHCHAP_PROTOCOL 0xe9010100 /* Dword 10 of Authentication Send and Receive. */
#define DHCHAP_MESSAGE_MAX (16 + 2 * EVP_MAX_MD_SIZE + 1024)

/* One exchange. Its owner zeroes it, and sets `keys` and the two NQNs. */
struct dhchap {
	struct dhchap_keys keys;
	const char *host_nqn, *subsystem_nqn;

	/* Set by each call: the message to send, if `length` is not 0, and the outcome so far. */
	uint8_t message[DHCHAP_MESSAGE_MAX];
	size_t length;
	bool succeeded;
	const char *failure;

	uint8_t awaited, hash, group;
	le16 transaction;
	uint8_t exponent[64], shared[EVP_MAX_MD_SIZE];
	struct dhchap_question {
		uint8_t value[EVP_MAX_MD_SIZE];
		le32 sequence;
	} of_host, of_target;
};

/* Whether a target is to take this as the beginning of a new exchange. */
bool dhchap_begins(const uint8_t *message, size_t length);

void dhchap_target_take(struct dhchap *exchange, const uint8_t *message, size_t length);

/* Goes on from the fields that dhchap_handover.c has loaded. False if they do not fit together. */
bool dhchap_target_resume(struct dhchap *exchange);

void dhchap_host_begin(struct dhchap *exchange);
void dhchap_host_take(struct dhchap *exchange, const uint8_t *message, size_t length);
