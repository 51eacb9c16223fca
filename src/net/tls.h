/* TLS 1.3 with a pre-shared key, as a stream's medium. */
#pragma once

#include "net/stream.h"

#define TLS_FIRST_BYTE 0x16
#define TLS_IDENTITY_BYTES 544
#define TLS_KEYS_MAX 6

/* An identity, and the keys that a peer may mean by it, likeliest first. */
struct tls_psk {
	char identity[TLS_IDENTITY_BYTES];
	uint8_t keys[TLS_KEYS_MAX][64];
	unsigned key_count;
	size_t length; /* 32 for SHA-256, or 48 for SHA-384. */
};

/*
 * tls_accept() and tls_connect() take an open stream that has carried nothing yet. A failed
 * handshake breaks it with -EKEYREJECTED.
 */

/*
 * `find` is asked about each identity that the client offers, until it knows one. `psk` comes with
 * that identity, and `find` fills in the rest.
 */
void tls_accept(struct stream *stream,
		bool (*find)(struct stream *stream, const char *identity, struct tls_psk *psk));

/*
 * Nothing may be queued until `secured` has run. When the server refuses a key, the stream connects
 * again for the next one.
 */
void tls_connect(struct stream *stream, const struct tls_psk *psk,
		 void (*secured)(struct stream *stream));
