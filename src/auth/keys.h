/* NVMe's keys, in the text forms that nvme-cli makes, and what TLS derives from one. */
#pragma once

#include <openssl/evp.h>

#include "net/tls.h"

#define KEY_BYTES_MAX 64

/* A `length` of 0 means that there is no key. */
struct nvme_key {
	uint8_t bytes[KEY_BYTES_MAX];
	uint8_t length;
	uint8_t hash; /* The hash that binds the key to an NQN before use; 0 for none. */
};

enum key_kind {
	KEY_DHCHAP,
	KEY_TLS
};

/* No message shows the key. */
int key_parse(struct nvme_key *key, enum key_kind kind, const char *text, struct error *err);

/* The digest for an NVMe hash identifier: 1 is SHA-256, 2 SHA-384, 3 SHA-512. Otherwise NULL. */
const EVP_MD *key_digest(unsigned hash);

/* One piece of key_hmac()'s input. A piece whose `data` is NULL ends the list. */
struct key_piece {
	const void *data;
	size_t length;
};

#define KEY_TEXT(text)             \
	{                          \
		text, strlen(text) \
	}

void key_hmac(uint8_t *out, unsigned hash, const void *key, size_t length,
	      const struct key_piece *pieces);

/*
 * Gives the keys that an identity can stand for: that of NVMe/TCP 1.1 section 3.6.1.3 first, then
 * those of libnvme before 1.16. For version 0 it writes the identity. An identity of version 1
 * depends on the derivation, so `psk` must hold the peer's, and it is emptied if none gives that.
 */
void key_derive_psk(struct tls_psk *psk, const struct nvme_key *key, unsigned version,
		    const char *host_nqn, const char *subsystem_nqn);
