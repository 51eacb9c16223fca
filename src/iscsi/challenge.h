/* CHAP in login keys (RFC 7143 section 12.1.3). Either end may challenge, and either answer. */
#pragma once

#include "auth/chap.h"
#include "iscsi/text.h"

/* SHA-256 comes last, because tgt 1.0.85 agrees to its number and means SHA-1 by it. */
#define ISCSI_CHAP_ALGORITHMS "6,5,7"

struct iscsi_challenge {
	enum chap_algorithm algorithm;
	uint8_t id, bytes[CHAP_RESPONSE_MAX];
	bool sent;
};

/* Chooses the first algorithm in the peer's CHAP_A that we support. */
bool iscsi_challenge_choose(struct iscsi_challenge *challenge, const struct iscsi_text *in);

void iscsi_challenge_send(struct iscsi_challenge *challenge, struct iscsi_text *out);

/* Whether the peer has answered our challenge as `account`. */
bool iscsi_challenge_met(const struct iscsi_challenge *challenge, const struct iscsi_text *in,
			 const struct chap_account *account);

/* Answers the peer's challenge. Returns false if it is malformed, or is our own reflected. */
bool iscsi_challenge_answer(const struct iscsi_challenge *ours, const struct iscsi_text *in,
			    const struct chap_account *account, struct iscsi_text *out);
