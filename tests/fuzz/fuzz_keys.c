/* Login text: pairs, operational keys as offers and as answers, and CHAP's values. */
#include "fuzz.h"
#include "iscsi/challenge.h"
#include "iscsi/keys.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct chap_account account = { "user", "secret" };
	struct iscsi_challenge challenge = { .algorithm = CHAP_MD5, .sent = true };
	struct iscsi_text in = { 0 }, out = { 0 };
	struct iscsi_terms terms;
	uint8_t binary[40];

	if (!size)
		return 0;
	memcpy(iscsi_text_extend(&in, size), data, size);
	iscsi_value_binary(in.bytes, binary, sizeof(binary));
	iscsi_terms_init(&terms);
	iscsi_terms_offer(&terms, size % 2 ? ISCSI_KEY(ISCSI_KEY_COUNT) - 1 : 0, &out);
	if (iscsi_text_valid(&in)) {
		iscsi_terms_take(&terms, &in, &out);
		iscsi_challenge_met(&challenge, &in, &account);
		iscsi_challenge_answer(&challenge, &in, &account, &out);
		iscsi_challenge_choose(&challenge, &in);
	}
	assert(iscsi_text_valid(&out) && terms.agreed[ISCSI_SEGMENT] >= 512 &&
	       !terms.agreed[ISCSI_HEADER_DIGEST]);
	assert(terms.agreed[ISCSI_FIRST_BURST] <= terms.ours[ISCSI_FIRST_BURST] &&
	       terms.agreed[ISCSI_MAX_BURST] >= 512);
	iscsi_text_free(&in);
	iscsi_text_free(&out);
	return 0;
}
