#include "iscsi/challenge.h"

#include <openssl/crypto.h>

#include "base/sys.h"

#define CHALLENGE_BYTES_MAX 1024

bool iscsi_challenge_choose(struct iscsi_challenge *challenge, const struct iscsi_text *in)
{
	static const char *const numbers[] = {
		[CHAP_MD5] = "5", [CHAP_SHA1] = "6", [CHAP_SHA256] = "7"
	};
	int chosen =
		iscsi_value_choose(iscsi_text_find(in, "CHAP_A"), numbers, ARRAY_SIZE(numbers));

	challenge->algorithm = (enum chap_algorithm)chosen;
	return chosen >= 0;
}

void iscsi_challenge_send(struct iscsi_challenge *challenge, struct iscsi_text *out)
{
	sys->random(&challenge->id, sizeof(challenge->id));
	sys->random(challenge->bytes, sizeof(challenge->bytes));
	challenge->sent = true;
	iscsi_text_add(out, "CHAP_I=%u", challenge->id);
	iscsi_text_add_binary(out, "CHAP_C", challenge->bytes,
			      chap_response_bytes(challenge->algorithm));
}

bool iscsi_challenge_met(const struct iscsi_challenge *challenge, const struct iscsi_text *in,
			 const struct chap_account *account)
{
	uint8_t given[CHAP_RESPONSE_MAX], right[CHAP_RESPONSE_MAX];
	size_t length = chap_response_bytes(challenge->algorithm);
	const char *user = iscsi_text_find(in, "CHAP_N");

	return challenge->sent && user && strcmp(user, account->user) == 0 &&
	       iscsi_value_binary(iscsi_text_find(in, "CHAP_R"), given, sizeof(given)) == length &&
	       chap_respond(right, challenge->algorithm, challenge->id, account, challenge->bytes,
			    length) &&
	       CRYPTO_memcmp(given, right, length) == 0;
}

bool iscsi_challenge_answer(const struct iscsi_challenge *ours, const struct iscsi_text *in,
			    const struct chap_account *account, struct iscsi_text *out)
{
	uint8_t theirs[CHALLENGE_BYTES_MAX], response[CHAP_RESPONSE_MAX];
	size_t length = iscsi_value_binary(iscsi_text_find(in, "CHAP_C"), theirs, sizeof(theirs));
	size_t response_bytes = chap_response_bytes(ours->algorithm);
	uint32_t id;

	if (!length || !iscsi_value_number(iscsi_text_find(in, "CHAP_I"), 0, UINT8_MAX, &id) ||
	    (ours->sent && length == response_bytes && memcmp(theirs, ours->bytes, length) == 0) ||
	    !chap_respond(response, ours->algorithm, (uint8_t)id, account, theirs, length))
		return false;
	iscsi_text_add(out, "CHAP_N=%s", account->user);
	iscsi_text_add_binary(out, "CHAP_R", response, response_bytes);
	return true;
}
