/* The operational keys of a login, for either end. One table has their rules. */
#pragma once

#include "iscsi/text.h"

enum iscsi_key {
	ISCSI_HEADER_DIGEST,
	ISCSI_DATA_DIGEST,
	ISCSI_MAX_CONNECTIONS,
	ISCSI_INITIAL_R2T,
	ISCSI_IMMEDIATE_DATA,
	ISCSI_MAX_BURST,
	ISCSI_FIRST_BURST,
	ISCSI_TIME_TO_WAIT,
	ISCSI_TIME_TO_RETAIN,
	ISCSI_MAX_R2T,
	ISCSI_PDUS_IN_ORDER,
	ISCSI_SEQUENCES_IN_ORDER,
	ISCSI_RECOVERY_LEVEL,
	ISCSI_IN_MARKER,
	ISCSI_OUT_MARKER,
	/*
	 * MaxRecvDataSegmentLength is declared, not negotiated: `ours` is what we accept in a PDU,
	 * and `agreed` what the peer accepts.
	 */
	ISCSI_SEGMENT,
	ISCSI_RDMA_EXTENSIONS,
	ISCSI_INITIATOR_SEGMENT,
	ISCSI_TARGET_SEGMENT,
	ISCSI_IN_MARKER_INTERVAL,
	ISCSI_OUT_MARKER_INTERVAL,
	/* ferry's own: the login reinstates the session whichever portal group it was on. */
	ISCSI_REINSTATE_ANYWHERE,
	ISCSI_KEY_COUNT,
};

#define ISCSI_KEY(key) (1U << (key))

/* The state of a login's key negotiation (RFC 7143 section 6.2). */
struct iscsi_terms {
	/* Our offer, or our limit. For a digest: whether we support it. */
	uint32_t ours[ISCSI_KEY_COUNT];
	uint32_t agreed[ISCSI_KEY_COUNT];
	unsigned offered; /* The keys that wait for an answer. */
	bool terse;	  /* Leave out answers that only repeat the offer. */
};

/* Sets `agreed` to the standard's defaults, and `ours` to what both of ferry's ends want. */
void iscsi_terms_init(struct iscsi_terms *terms);

void iscsi_terms_offer(struct iscsi_terms *terms, unsigned keys, struct iscsi_text *out);

/*
 * Takes the peer's answers from `in`, a valid text, and answers its offers in `out`. Names and
 * authentication keys are left to the caller. Returns NULL, or a pair with an impossible answer.
 */
const char *iscsi_terms_take(struct iscsi_terms *terms, const struct iscsi_text *in,
			     struct iscsi_text *out);

/* Adds a pair for each key that is not at the standard's default. */
void iscsi_terms_list(const struct iscsi_terms *terms, struct iscsi_text *out);

/* Sets `agreed` from such pairs. Returns false if one is unknown, or is more than we can do. */
bool iscsi_terms_restore(struct iscsi_terms *terms, const struct iscsi_text *in);
