#include "auth/keys.h"

#include <isa-l/crc.h>
#include <openssl/hmac.h>
#include <stdio.h>

#include "base/bytes.h"

#define SIGNED_BYTES_MAX 1024

const EVP_MD *key_digest(unsigned hash)
{
	return hash == 1   ? EVP_sha256()
	       : hash == 2 ? EVP_sha384()
	       : hash == 3 ? EVP_sha512()
			   : NULL;
}

/* Decodes "PREFIX:HH:BASE64:", where the Base64 holds the key and its CRC-32. */
static bool decode(struct nvme_key *key, enum key_kind kind, const char *text)
{
	const char *prefix = kind == KEY_TLS ? "NVMeTLSkey-1:0" : "DHHC-1:0";
	uint8_t bytes[KEY_BYTES_MAX + 8];
	le32 crc;

	if (strncmp(text, prefix, strlen(prefix)) != 0)
		return false;
	text += strlen(prefix);
	if (*text < '0' || *text > (kind == KEY_TLS ? '2' : '3') || text[1] != ':')
		return false;

	size_t digits = strcspn(text + 2, ":"),
	       length = strcspn(text + 2, ":=") * 3 / 4 - sizeof(crc);

	if ((length != 32 && length != 48 && (length != 64 || kind == KEY_TLS)) ||
	    digits / 4 * 3 > sizeof(bytes) ||
	    EVP_DecodeBlock(bytes, (const uint8_t *)text + 2, (int)digits) <
		    (int)(length + sizeof(crc)))
		return false;
	*key = (struct nvme_key){ .length = (uint8_t)length, .hash = (uint8_t)(*text - '0') };
	memcpy(key->bytes, bytes, length);
	memcpy(&crc, bytes + length, sizeof(crc));
	return from_le32(crc) == crc32_gzip_refl(0, bytes, length);
}

int key_parse(struct nvme_key *key, enum key_kind kind, const char *text, struct error *err)
{
	if (decode(key, kind, text))
		return 0;
	return error_set(err, -EINVAL,
			 "it is damaged, or is not a key as 'nvme gen-%s-key' prints one",
			 kind == KEY_TLS ? "tls" : "dhchap");
}

void key_hmac(uint8_t *out, unsigned hash, const void *key, size_t length,
	      const struct key_piece *pieces)
{
	uint8_t text[SIGNED_BYTES_MAX];
	size_t used = 0;

	for (; pieces->data; used += pieces++->length) {
		assert(used + pieces->length <= sizeof(text));
		memcpy(text + used, pieces->data, pieces->length);
	}
	must(HMAC(key_digest(hash), key, (int)length, text, used, out, NULL));
}

/* What HKDF-Expand is given in place of RFC 8446 section 7.1's HkdfLabel. */
enum label_form {
	LABEL_RFC_8446,
	LABEL_LITTLE_ENDIAN, /* The length is little-endian, and the two texts have none. */
	LABEL_NO_LENGTHS,
	LABEL_CONTEXT_ONLY,
};

/* The context from which an identity of version 1 derives its TLS PSK. */
enum context_form {
	CONTEXT_HASH_AND_DIGEST,
	CONTEXT_DIGEST,
	CONTEXT_IDENTITY,
};

/*
 * The specification's derivation, and then libnvme's before 1.16. That built the label by several
 * calls of EVP_PKEY_CTX_add1_hkdf_info(), of which OpenSSL 3.0.13 and some others keep only the
 * last.
 */
static const struct derivation {
	enum label_form label;
	enum context_form context;
} derivations[] = {
	{ LABEL_RFC_8446, CONTEXT_HASH_AND_DIGEST },
	{ LABEL_LITTLE_ENDIAN, CONTEXT_HASH_AND_DIGEST }, /* 1.10 to 1.15. */
	{ LABEL_CONTEXT_ONLY, CONTEXT_DIGEST },		  /* The same, on such an OpenSSL. */
	{ LABEL_LITTLE_ENDIAN, CONTEXT_IDENTITY },	  /* 1.7 to 1.9. */
	{ LABEL_CONTEXT_ONLY, CONTEXT_IDENTITY },	  /* 1.4 to 1.9, on such an OpenSSL. */
	{ LABEL_NO_LENGTHS, CONTEXT_IDENTITY },		  /* 1.4 to 1.6. */
};

static_assert(ARRAY_SIZE(derivations) <= TLS_KEYS_MAX, "one identity can stand for them all");

/* HKDF-Extract with no salt, then HKDF-Expand for one block. Returns the new length of `key`. */
static size_t derive(uint8_t *key, size_t key_length, unsigned hash, enum label_form form,
		     const char *label, const char *context)
{
	uint8_t length = (uint8_t)EVP_MD_get_size(key_digest(hash));
	uint8_t rfc_head[] = { 0, length, (uint8_t)strlen(label) }, little_head[] = { length, 0 };
	uint8_t context_length = (uint8_t)strlen(context), extracted[EVP_MAX_MD_SIZE];

	key_hmac(extracted, hash, "", 0, (struct key_piece[]){ { key, key_length }, { 0 } });
	key_hmac(key, hash, extracted, length,
		 (struct key_piece[]){
			 { rfc_head, form == LABEL_RFC_8446 ? sizeof(rfc_head) : 0 },
			 { little_head, form == LABEL_LITTLE_ENDIAN ? sizeof(little_head) : 0 },
			 { label, form == LABEL_CONTEXT_ONLY ? 0 : strlen(label) },
			 { &context_length, form == LABEL_RFC_8446 },
			 KEY_TEXT(context),
			 { "\1", 1 },
			 { 0 } });
	return length;
}

/* Fills in the identity, the length and the first key. */
static void derive_psk(struct tls_psk *psk, const struct derivation *how,
		       const struct nvme_key *key, unsigned version, const char *host_nqn,
		       const char *subsystem_nqn)
{
	uint8_t digest[EVP_MAX_MD_SIZE], *bytes = psk->keys[0];
	char hash_and_digest[2 * EVP_MAX_MD_SIZE];
	const char *context = psk->identity;

	memcpy(bytes, key->bytes, psk->length = key->length);
	if (key->hash)
		psk->length = derive(bytes, psk->length, key->hash, how->label, "tls13 HostNQN",
				     host_nqn);

	unsigned hash = psk->length == 32 ? 1 : 2;
	int used = snprintf(psk->identity, sizeof(psk->identity), "NVMe%uR0%u %s %s", version, hash,
			    host_nqn, subsystem_nqn);

	if (version) {
		key_hmac(digest, hash, bytes, psk->length,
			 (struct key_piece[]){ KEY_TEXT(host_nqn),
					       KEY_TEXT(" "),
					       KEY_TEXT(subsystem_nqn),
					       KEY_TEXT(" NVMe-over-Fabrics"),
					       { 0 } });
		snprintf(hash_and_digest, sizeof(hash_and_digest), "0%u ", hash);
		EVP_EncodeBlock((uint8_t *)hash_and_digest + 3, digest, (int)psk->length);
		snprintf(psk->identity + used, sizeof(psk->identity) - (size_t)used, "%s",
			 hash_and_digest + 2);
		if (how->context != CONTEXT_IDENTITY)
			context = hash_and_digest + (how->context == CONTEXT_DIGEST ? 3 : 0);
	}
	derive(bytes, psk->length, hash, how->label, "tls13 nvme-tls-psk", context);
}

static void add_key(struct tls_psk *psk, const struct tls_psk *derived)
{
	for (unsigned i = 0; i < psk->key_count; i++)
		if (memcmp(psk->keys[i], derived->keys[0], derived->length) == 0)
			return;
	memcpy(psk->keys[psk->key_count++], derived->keys[0], derived->length);
	psk->length = derived->length;
}

void key_derive_psk(struct tls_psk *psk, const struct nvme_key *key, unsigned version,
		    const char *host_nqn, const char *subsystem_nqn)
{
	struct tls_psk derived;

	psk->key_count = 0;
	for (size_t i = 0; i < ARRAY_SIZE(derivations); i++) {
		derive_psk(&derived, &derivations[i], key, version, host_nqn, subsystem_nqn);
		if (!version)
			memcpy(psk->identity, derived.identity, sizeof(psk->identity));
		if (strcmp(psk->identity, derived.identity) == 0)
			add_key(psk, &derived);
	}
	if (!psk->key_count)
		*psk->identity = '\0';
	OPENSSL_cleanse(&derived, sizeof(derived));
}
