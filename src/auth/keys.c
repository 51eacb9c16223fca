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

/* HKDF-Extract with no salt, then HKDF-Expand-Label (RFC 8446 section 7.1) for one block. */
static void derive(struct tls_psk *psk, unsigned hash, const char *label, const char *context)
{
	size_t length = (size_t)EVP_MD_get_size(key_digest(hash));
	uint8_t head[] = { 0, (uint8_t)length, (uint8_t)strlen(label) },
		context_length = (uint8_t)strlen(context);
	uint8_t extracted[EVP_MAX_MD_SIZE];

	key_hmac(extracted, hash, "", 0, (struct key_piece[]){ { psk->key, psk->length }, { 0 } });
	key_hmac(psk->key, hash, extracted, length,
		 (struct key_piece[]){ { head, sizeof(head) },
				       KEY_TEXT(label),
				       { &context_length, 1 },
				       KEY_TEXT(context),
				       { "\1", 1 },
				       { 0 } });
	psk->length = length;
}

void key_derive_psk(struct tls_psk *psk, const struct nvme_key *key, unsigned version,
		    const char *host_nqn, const char *subsystem_nqn)
{
	uint8_t digest[EVP_MAX_MD_SIZE];
	char context[2 * EVP_MAX_MD_SIZE];

	memcpy(psk->key, key->bytes, psk->length = key->length);
	if (key->hash)
		derive(psk, key->hash, "tls13 HostNQN", host_nqn);

	unsigned hash = psk->length == 32 ? 1 : 2;
	int used = snprintf(psk->identity, sizeof(psk->identity), "NVMe%uR0%u %s %s", version, hash,
			    host_nqn, subsystem_nqn);

	if (version) {
		key_hmac(digest, hash, psk->key, psk->length,
			 (struct key_piece[]){ KEY_TEXT(host_nqn),
					       KEY_TEXT(" "),
					       KEY_TEXT(subsystem_nqn),
					       KEY_TEXT(" NVMe-over-Fabrics"),
					       { 0 } });
		snprintf(context, sizeof(context), "0%u ", hash);
		EVP_EncodeBlock((uint8_t *)context + 3, digest, (int)psk->length);
		snprintf(psk->identity + used, sizeof(psk->identity) - (size_t)used, "%s",
			 context + 2);
	}
	derive(psk, hash, "tls13 nvme-tls-psk", version ? context : psk->identity);
}
