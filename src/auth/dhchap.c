#include "auth/dhchap.h"

#include <openssl/bn.h>
#include <openssl/core_names.h>

#include "base/sys.h"

#define HASHES 3
#define GROUPS 6
/* The target computes on its I/O loop, so it accepts only groups that take a few milliseconds. */
#define TARGET_GROUPS 4
#define GROUP_BYTES_MAX 1024
#define LIST_BYTES 30

enum {
	COMMON,
	OWN
};
enum {
	NEGOTIATE,
	CHALLENGE,
	REPLY,
	SUCCESS_1,
	SUCCESS_2,
	FAILURE_2 = 0xf0,
	FAILURE_1
};
enum {
	FAILED = 1,
	UNUSABLE,
	NO_CONCATENATION,
	NO_HASH,
	NO_GROUP,
	BAD_PAYLOAD,
	BAD_MESSAGE
};

struct header {
	uint8_t type, id, reserved[2];
	le16 transaction;
	uint8_t hash_bytes; /* In a Negotiate, the secure channel; in a Failure, the reason code. */
	uint8_t detail;	    /* Negotiate: the number of protocols. Failure: the explanation. */
	/* Challenge: the hash. Otherwise: whether a challenge or a response follows. */
	uint8_t choice;
	uint8_t group;
	le16 value_bytes;
	le32 sequence;
};
WIRE_SIZE(struct header, 16);

#define SHORT_HEADER_BYTES 8

/* The authentication protocol descriptor of a Negotiate message. */
struct descriptor {
	uint8_t protocol, reserved, hash_count, group_count;
	uint8_t hashes[LIST_BYTES], groups[LIST_BYTES];
};

static const unsigned group_bytes[GROUPS] = { 0, 256, 384, 512, 768, 1024 };

static size_t hash_bytes(const struct dhchap *exchange)
{
	return (size_t)EVP_MD_get_size(key_digest(exchange->hash));
}

static struct header *compose(struct dhchap *exchange, uint8_t id, size_t length)
{
	memset(exchange->message, 0, exchange->length = length);
	memcpy(exchange->message,
	       &(struct header){ id && id < FAILURE_2 ? OWN : COMMON, id,
				 .transaction = exchange->transaction },
	       SHORT_HEADER_BYTES);
	return (struct header *)exchange->message;
}

static void refuse(struct dhchap *exchange, uint8_t id, uint8_t explanation, const char *why)
{
	struct header *header = compose(exchange, id, SHORT_HEADER_BYTES);

	header->hash_bytes = FAILED;
	header->detail = explanation;
	exchange->failure = why;
	exchange->succeeded = false;
	exchange->awaited = NEGOTIATE;
}

static BIGNUM *prime_of(unsigned group)
{
	EVP_PKEY_CTX *context = must(EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL));
	EVP_PKEY *parameters = NULL;
	BIGNUM *prime = NULL;
	char name[16];

	snprintf(name, sizeof(name), "ffdhe%u", 8 * group_bytes[group]);
	if (EVP_PKEY_paramgen_init(context) > 0 && EVP_PKEY_CTX_set_group_name(context, name) > 0 &&
	    EVP_PKEY_paramgen(context, &parameters) > 0)
		EVP_PKEY_get_bn_param(parameters, OSSL_PKEY_PARAM_FFC_P, &prime);
	EVP_PKEY_free(parameters);
	EVP_PKEY_CTX_free(context);
	return must(prime);
}

/*
 * Raises `value` to our secret exponent. Returns false for a value outside 1 < value < p - 1, which
 * would make the result predictable (RFC 7919 section 5.1).
 */
static bool raise_value(const struct dhchap *exchange, uint8_t *out, const uint8_t *value,
			size_t length)
{
	BN_CTX *context = must(BN_CTX_new());
	BIGNUM *prime = prime_of(exchange->group), *limit = must(BN_dup(prime)),
	       *result = must(BN_new());
	BIGNUM *base = must(BN_bin2bn(value, (int)length, NULL));
	BIGNUM *exponent = must(BN_bin2bn(exchange->exponent, sizeof(exchange->exponent), NULL));
	bool done = BN_sub_word(limit, 1) && BN_cmp(base, BN_value_one()) > 0 &&
		    BN_cmp(base, limit) < 0 &&
		    BN_mod_exp_mont_consttime(result, base, exponent, prime, context, NULL) &&
		    BN_bn2binpad(result, out, (int)group_bytes[exchange->group]) > 0;

	BN_clear_free(exponent);
	BN_clear_free(result);
	BN_free(base);
	BN_free(limit);
	BN_free(prime);
	BN_CTX_free(context);
	return done;
}

static void put_own_value(struct dhchap *exchange, uint8_t *out)
{
	sys->random(exchange->exponent, sizeof(exchange->exponent));
	if (exchange->group)
		raise_value(exchange, out, (uint8_t[]){ 2 }, 1);
}

static bool take_peer_value(struct dhchap *exchange, const uint8_t *value)
{
	uint8_t secret[GROUP_BYTES_MAX];
	size_t length = group_bytes[exchange->group];

	return !length || (raise_value(exchange, secret, value, length) &&
			   EVP_Digest(secret, length, exchange->shared, NULL,
				      key_digest(exchange->hash), NULL));
}

static void ask(struct dhchap_question *question)
{
	sys->random(question, sizeof(*question));
	question->sequence.bytes[0] |= 1; /* 0 would say that no answer is wanted. */
}

static void respond(const struct dhchap *exchange, bool as_host, uint8_t *out)
{
	const struct dhchap_question *question =
		as_host ? &exchange->of_host : &exchange->of_target;
	const char *own = as_host ? exchange->host_nqn : exchange->subsystem_nqn;
	const char *other = as_host ? exchange->subsystem_nqn : exchange->host_nqn;
	const char *role = as_host ? "HostHost" : "Controller";
	struct nvme_key key = as_host ? exchange->keys.host : exchange->keys.target;
	uint8_t challenge[EVP_MAX_MD_SIZE];
	size_t length = hash_bytes(exchange);

	if (key.hash) {
		key_hmac(key.bytes, key.hash, key.bytes, key.length,
			 (struct key_piece[]){
				 KEY_TEXT(own), KEY_TEXT("NVMe-over-Fabrics"), { 0 } });
		key.length = (uint8_t)EVP_MD_get_size(key_digest(key.hash));
	}
	memcpy(challenge, question->value, length);
	if (exchange->group)
		key_hmac(challenge, exchange->hash, exchange->shared, length,
			 (struct key_piece[]){ { question->value, length }, { 0 } });
	key_hmac(out, exchange->hash, key.bytes, key.length,
		 (struct key_piece[]){ { challenge, length },
				       { &question->sequence, 4 },
				       { &exchange->transaction, 2 },
				       { "", 1 },
				       KEY_TEXT(role),
				       { own, strlen(own) + 1 },
				       KEY_TEXT(other),
				       { 0 } });
}

static bool is_right(const struct dhchap *exchange, bool from_host, const uint8_t *response)
{
	uint8_t expected[EVP_MAX_MD_SIZE];

	respond(exchange, from_host, expected);
	return CRYPTO_memcmp(expected, response, hash_bytes(exchange)) == 0;
}

static struct header header_of(const uint8_t *message, size_t length)
{
	struct header header = { 0 };

	memcpy(&header, message, MIN(length, sizeof(header)));
	return header;
}

static bool is_awaited(const struct dhchap *exchange, struct header header)
{
	return header.type == OWN && header.id && header.id == exchange->awaited &&
	       from_le16(header.transaction) == from_le16(exchange->transaction);
}

bool dhchap_begins(const uint8_t *message, size_t length)
{
	return length >= SHORT_HEADER_BYTES && message[0] == COMMON && message[1] == NEGOTIATE;
}

/* The first entry of `ours` that the host offered, or -1. */
static int choose(const uint8_t *offered, uint8_t count, const uint8_t *ours, size_t our_count)
{
	for (size_t i = 0; i < our_count; i++)
		if (memchr(offered, ours[i], MIN(count, LIST_BYTES)))
			return ours[i];
	return -1;
}

static void challenge(struct dhchap *exchange, struct header asked, const uint8_t *message,
		      size_t length)
{
	struct descriptor descriptor = { 0 };

	exchange->transaction = asked.transaction;
	for (size_t i = 0; i < asked.detail && descriptor.protocol != OWN &&
			   SHORT_HEADER_BYTES + (i + 1) * sizeof(descriptor) <= length;
	     i++)
		memcpy(&descriptor, message + SHORT_HEADER_BYTES + i * sizeof(descriptor),
		       sizeof(descriptor));

	int hash = choose(descriptor.hashes, descriptor.hash_count, (uint8_t[]){ 1, 2, 3 }, HASHES);
	int group = choose(descriptor.groups, descriptor.group_count, (uint8_t[]){ 1, 2, 3, 0 },
			   TARGET_GROUPS);
	uint8_t problem = asked.hash_bytes ? NO_CONCATENATION
			  : descriptor.protocol != OWN || !exchange->keys.host.length ? UNUSABLE
			  : hash < 0						      ? NO_HASH
			  : group < 0						      ? NO_GROUP
										      : 0;

	if (problem) {
		refuse(exchange, FAILURE_1, problem, "it offered no method that is set up here");
		return;
	}
	exchange->hash = (uint8_t)hash;
	exchange->group = (uint8_t)group;
	ask(&exchange->of_host);

	struct header *header = compose(
		exchange, CHALLENGE, sizeof(*header) + hash_bytes(exchange) + group_bytes[group]);

	header->hash_bytes = (uint8_t)hash_bytes(exchange);
	header->choice = exchange->hash;
	header->group = exchange->group;
	header->value_bytes = to_le16((uint16_t)group_bytes[group]);
	header->sequence = exchange->of_host.sequence;
	put_own_value(exchange, mempcpy(header + 1, exchange->of_host.value, header->hash_bytes));
	exchange->awaited = REPLY;
}

static void judge_reply(struct dhchap *exchange, struct header reply, const uint8_t *message,
			size_t length)
{
	size_t size = hash_bytes(exchange), value_bytes = group_bytes[exchange->group];
	bool mutual = (reply.choice & 1) && from_le32(reply.sequence);

	if (length < sizeof(reply) + 2 * size + value_bytes || reply.hash_bytes != size ||
	    from_le16(reply.value_bytes) != value_bytes ||
	    !take_peer_value(exchange, message + sizeof(reply) + 2 * size)) {
		refuse(exchange, FAILURE_1, BAD_PAYLOAD, "its reply is malformed");
		return;
	}
	memcpy(exchange->of_target.value, message + sizeof(reply) + size, size);
	exchange->of_target.sequence = reply.sequence;
	if (!is_right(exchange, true, message + sizeof(reply)) ||
	    (mutual && memcmp(exchange->of_target.value, exchange->of_host.value, size) == 0)) {
		refuse(exchange, FAILURE_1, FAILED, "its key is wrong");
	} else if (mutual && !exchange->keys.target.length) {
		refuse(exchange, FAILURE_1, FAILED,
		       "it wants the target's key too; give mutual-dhchap-key-file");
	} else {
		struct header *header =
			compose(exchange, SUCCESS_1, sizeof(*header) + mutual * size);

		header->hash_bytes = (uint8_t)size;
		header->choice = mutual;
		if (mutual)
			respond(exchange, false, (uint8_t *)(header + 1));
		/* Without mutual authentication, only some hosts send Success2. */
		exchange->awaited = SUCCESS_2;
		exchange->succeeded = true;
	}
}

void dhchap_target_take(struct dhchap *exchange, const uint8_t *message, size_t length)
{
	struct header header = header_of(message, length);

	exchange->length = 0;
	if (dhchap_begins(message, length))
		challenge(exchange, header, message, length);
	else if (header.id == FAILURE_2)
		refuse(exchange, FAILURE_1, FAILED, "it did not accept the target's key");
	else if (!is_awaited(exchange, header))
		refuse(exchange, FAILURE_1, BAD_MESSAGE, "it sent a message out of turn");
	else if (header.id == REPLY)
		judge_reply(exchange, header, message, length);
}

/* While a reply is awaited, the message is the challenge, which has all but our exponent. */
bool dhchap_target_resume(struct dhchap *exchange)
{
	struct header asked = header_of(exchange->message, exchange->length);

	if (exchange->awaited != REPLY)
		return exchange->awaited == NEGOTIATE || exchange->awaited == SUCCESS_2;
	exchange->hash = asked.choice;
	exchange->group = asked.group;
	if (asked.id != CHALLENGE || !key_digest(asked.choice) || asked.group >= GROUPS ||
	    exchange->length < sizeof(asked) + hash_bytes(exchange))
		return false;
	memcpy(exchange->of_host.value, exchange->message + sizeof(asked), hash_bytes(exchange));
	exchange->of_host.sequence = asked.sequence;
	/* Without this, a host could answer for a key that the new configuration has dropped. */
	if (!exchange->keys.host.length)
		refuse(exchange, FAILURE_1, FAILED, "it has no key here any longer");
	return true;
}

void dhchap_host_begin(struct dhchap *exchange)
{
	static const struct descriptor descriptor = { OWN,    0,	   HASHES,
						      GROUPS, { 1, 2, 3 }, { 0, 1, 2, 3, 4, 5 } };

	sys->random(&exchange->transaction, sizeof(exchange->transaction));
	compose(exchange, NEGOTIATE, SHORT_HEADER_BYTES + sizeof(descriptor))->detail = 1;
	memcpy(exchange->message + SHORT_HEADER_BYTES, &descriptor, sizeof(descriptor));
	exchange->awaited = CHALLENGE;
}

static void reply_to(struct dhchap *exchange, struct header asked, const uint8_t *message,
		     size_t length)
{
	exchange->hash = asked.choice;
	exchange->group = asked.group;
	if (!key_digest(asked.choice) || asked.group >= GROUPS ||
	    asked.hash_bytes != hash_bytes(exchange) ||
	    from_le16(asked.value_bytes) != group_bytes[asked.group] ||
	    length < sizeof(asked) + asked.hash_bytes + group_bytes[asked.group]) {
		refuse(exchange, FAILURE_2, BAD_PAYLOAD, "the target's challenge is malformed");
		return;
	}

	size_t size = asked.hash_bytes;
	struct header *header =
		compose(exchange, REPLY, sizeof(*header) + 2 * size + group_bytes[asked.group]);
	uint8_t *body = (uint8_t *)(header + 1);

	memcpy(exchange->of_host.value, message + sizeof(asked), size);
	exchange->of_host.sequence = asked.sequence;
	put_own_value(exchange, body + 2 * size);
	if (!take_peer_value(exchange, message + sizeof(asked) + size)) {
		refuse(exchange, FAILURE_2, BAD_PAYLOAD,
		       "the target's Diffie-Hellman value is unsafe");
		return;
	}
	respond(exchange, true, body);
	header->hash_bytes = asked.hash_bytes;
	header->value_bytes = asked.value_bytes;
	if (exchange->keys.target.length) {
		ask(&exchange->of_target);
		header->choice = 1;
		header->sequence = exchange->of_target.sequence;
		memcpy(body + size, exchange->of_target.value, size);
	}
	exchange->awaited = SUCCESS_1;
}

void dhchap_host_take(struct dhchap *exchange, const uint8_t *message, size_t length)
{
	struct header header = header_of(message, length);
	bool mutual = exchange->keys.target.length;

	exchange->length = 0;
	if (header.id == FAILURE_1) {
		exchange->failure =
			header.detail == FAILED
				? "the target did not accept the key, or has none of its own to "
				  "show"
				: "the target cannot use DH-HMAC-CHAP as it was offered";
	} else if (!is_awaited(exchange, header)) {
		refuse(exchange, FAILURE_2, BAD_MESSAGE, "the target sent a message out of turn");
	} else if (header.id == CHALLENGE) {
		reply_to(exchange, header, message, length);
	} else if (mutual &&
		   (!(header.choice & 1) || length < sizeof(header) + hash_bytes(exchange) ||
		    !is_right(exchange, false, message + sizeof(header)))) {
		refuse(exchange, FAILURE_2, FAILED,
		       "the target's own key is not the one that was given");
	} else {
		if (mutual)
			compose(exchange, SUCCESS_2, sizeof(header));
		exchange->succeeded = true;
	}
}
