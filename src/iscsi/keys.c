#include "iscsi/keys.h"

#include "base/text.h"
#include "iscsi/wire.h"

#define LENGTH 512, 0xffffff

/* A switch is the number 0 or 1, so that AND is the lower of two and OR the higher. */
enum rule {
	LOWER,
	HIGHER,
	DECLARED,
	LIST
};

static const char *const switch_words[] = { "No", "Yes" };
static const char *const digest_words[] = { "None", "CRC32C" };

/* RFC 7143 section 13, and RFC 7145 section 6. */
static const struct key {
	const char *name;
	enum rule rule;
	uint32_t standard, ours, low, high;
	const char *const *words;
} keys[ISCSI_KEY_COUNT] = {
	[ISCSI_HEADER_DIGEST] = { "HeaderDigest", LIST, 0, 0, .words = digest_words },
	[ISCSI_DATA_DIGEST] = { "DataDigest", LIST, 0, 0, .words = digest_words },
	[ISCSI_MAX_CONNECTIONS] = { "MaxConnections", LOWER, 1, 1, 1, UINT16_MAX, NULL },
	[ISCSI_INITIAL_R2T] = { "InitialR2T", HIGHER, 1, 1, .words = switch_words },
	[ISCSI_IMMEDIATE_DATA] = { "ImmediateData", LOWER, 1, 1, .words = switch_words },
	[ISCSI_MAX_BURST] = { "MaxBurstLength", LOWER, 256 * KIB, 1 * MIB, LENGTH, NULL },
	[ISCSI_FIRST_BURST] = { "FirstBurstLength", LOWER, 64 * KIB, 64 * KIB, LENGTH, NULL },
	[ISCSI_TIME_TO_WAIT] = { "DefaultTime2Wait", HIGHER, 2, 0, 0, 3600, NULL },
	[ISCSI_TIME_TO_RETAIN] = { "DefaultTime2Retain", LOWER, 20, 0, 0, 3600, NULL },
	[ISCSI_MAX_R2T] = { "MaxOutstandingR2T", LOWER, 1, 1, 1, UINT16_MAX, NULL },
	[ISCSI_PDUS_IN_ORDER] = { "DataPDUInOrder", HIGHER, 1, 1, .words = switch_words },
	[ISCSI_SEQUENCES_IN_ORDER] = { "DataSequenceInOrder", HIGHER, 1, 1, .words = switch_words },
	[ISCSI_RECOVERY_LEVEL] = { "ErrorRecoveryLevel", LOWER, 0, 0, 0, 2, NULL },
	[ISCSI_IN_MARKER] = { "IFMarker", LOWER, 0, 0, .words = switch_words },
	[ISCSI_OUT_MARKER] = { "OFMarker", LOWER, 0, 0, .words = switch_words },
	[ISCSI_SEGMENT] = { "MaxRecvDataSegmentLength", DECLARED, 8 * KIB, 256 * KIB, LENGTH,
			    NULL },
	[ISCSI_RDMA_EXTENSIONS] = { "RDMAExtensions", LOWER, 0, 0, .words = switch_words },
	[ISCSI_INITIATOR_SEGMENT] = { "InitiatorRecvDataSegmentLength", LOWER, 8 * KIB, 8 * KIB,
				      LENGTH, NULL },
	[ISCSI_TARGET_SEGMENT] = { "TargetRecvDataSegmentLength", LOWER, 8 * KIB, 8 * KIB, LENGTH,
				   NULL },
	/* These are obsolete. No value is in their range, so they get Reject. */
	[ISCSI_IN_MARKER_INTERVAL] = { "IFMarkInt", LOWER, .low = 1 },
	[ISCSI_OUT_MARKER_INTERVAL] = { "OFMarkInt", LOWER, .low = 1 },
	[ISCSI_REINSTATE_ANYWHERE] = { "X-ferry.ReinstateAnywhere", LOWER, 0, 1,
				       .words = switch_words },
};

/* Keys that are not negotiated here, and get no NotUnderstood. */
static const char *const others[] = {
	"InitiatorName", "InitiatorAlias", "TargetName",
	"TargetAlias",	 "TargetAddress",  "TargetPortalGroupTag",
	"SessionType",	 "SendTargets",	   "AuthMethod",
	"CHAP_A",	 "CHAP_I",	   "CHAP_C",
	"CHAP_N",	 "CHAP_R",	   "MaxOutstandingUnexpectedPDUs",
	"MaxAHSLength",
};

void iscsi_terms_init(struct iscsi_terms *terms)
{
	*terms = (struct iscsi_terms){ 0 };
	for (int i = 0; i < ISCSI_KEY_COUNT; i++) {
		terms->ours[i] = keys[i].ours;
		terms->agreed[i] = keys[i].standard;
	}
}

static void add(struct iscsi_text *out, const struct key *key, uint32_t value)
{
	if (key->words)
		iscsi_text_add(out, "%s=%s", key->name, key->words[value]);
	else
		iscsi_text_add(out, "%s=%u", key->name, value);
}

void iscsi_terms_offer(struct iscsi_terms *terms, unsigned which, struct iscsi_text *out)
{
	for (int i = 0; i < ISCSI_KEY_COUNT; i++)
		if (which & ISCSI_KEY(i))
			add(out, &keys[i], terms->ours[i]);
	terms->offered |= which & ~ISCSI_KEY(ISCSI_SEGMENT);
}

static bool is_refusal(const char *value)
{
	static const char *const words[] = { "Reject", "Irrelevant", "NotUnderstood" };

	return iscsi_value_choose(value, words, ARRAY_SIZE(words)) >= 0;
}

static bool parse(const struct key *key, uint32_t ours, const char *text, uint32_t *value)
{
	if (!key->words)
		return iscsi_value_number(text, key->low, key->high, value);
	*value = (uint32_t)iscsi_value_choose(text, key->words, key->rule == LIST ? ours + 1 : 2);
	return *value <= 1;
}

static bool take(struct iscsi_terms *terms, enum iscsi_key index, const char *text,
		 struct iscsi_text *out)
{
	const struct key *key = &keys[index];
	bool is_answer = terms->offered & ISCSI_KEY(index);
	uint32_t ours = terms->ours[index], theirs;

	terms->offered &= ~ISCSI_KEY(index);
	if (is_refusal(text))
		return true;
	if (!parse(key, ours, text, &theirs)) {
		if (!is_answer)
			iscsi_text_add(out, "%s=Reject", key->name);
		return !is_answer && key->rule != DECLARED;
	}
	uint32_t result = key->rule == LOWER	? MIN(ours, theirs)
			  : key->rule == HIGHER ? MAX(ours, theirs)
						: theirs;
	terms->agreed[index] = result;
	if (!is_answer && key->rule != DECLARED &&
	    !(terms->terse && result == theirs && !strchr(text, ',')))
		add(out, key, result);
	return true;
}

static bool take_pair(struct iscsi_terms *terms, const char *pair, struct iscsi_text *out)
{
	int key_bytes = (int)strcspn(pair, "=");

	for (int i = 0; i < ISCSI_KEY_COUNT; i++)
		if (iscsi_pair_value(pair, keys[i].name))
			return take(terms, (enum iscsi_key)i, pair + key_bytes + 1, out);
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		if (iscsi_pair_value(pair, others[i]))
			return true;
	if (!is_refusal(pair + key_bytes + 1))
		iscsi_text_add(out, "%.*s=NotUnderstood", key_bytes, pair);
	return true;
}

const char *iscsi_terms_take(struct iscsi_terms *terms, const struct iscsi_text *in,
			     struct iscsi_text *out)
{
	const char *pair = NULL;

	while ((pair = iscsi_text_next(in, pair)) && take_pair(terms, pair, out))
		continue;
	return pair;
}

void iscsi_terms_list(const struct iscsi_terms *terms, struct iscsi_text *out)
{
	for (int i = 0; i < ISCSI_KEY_COUNT; i++)
		if (terms->agreed[i] != keys[i].standard)
			add(out, &keys[i], terms->agreed[i]);
}

static bool restore_pair(struct iscsi_terms *terms, const char *pair)
{
	for (int i = 0; i < ISCSI_KEY_COUNT; i++) {
		const char *text = iscsi_pair_value(pair, keys[i].name);

		if (text)
			return parse(&keys[i], terms->ours[i], text, &terms->agreed[i]) &&
			       (keys[i].rule != LOWER || terms->agreed[i] <= terms->ours[i]);
	}
	return false;
}

bool iscsi_terms_restore(struct iscsi_terms *terms, const struct iscsi_text *in)
{
	const char *pair = NULL;

	if (!iscsi_text_valid(in))
		return false;
	while ((pair = iscsi_text_next(in, pair)) && restore_pair(terms, pair))
		continue;
	return !pair;
}
