/* Carries a login that is under way through an upgrade, between two of its exchanges. */
#include "base/text.h"
#include "iscsi/target/handover.h"
#include "iscsi/target/login.h"

static const char *const awaited[] = {
	[AUTH_METHOD] = "method",
	[AUTH_ALGORITHM] = "algorithm",
	[AUTH_RESPONSE] = "response",
	[AUTH_DONE] = "nothing",
};

/* The accounts go along, so that a host has proven what it did, whatever the new settings say. */
json_t *iscsi_login_save(const struct iscsi_conn *conn, struct handover *handover)
{
	const struct iscsi_login *login = conn->login;
	const struct iscsi_challenge *challenge = &login->challenge;
	const struct chap_config *chap = &login->credentials.chap;

	return must(json_pack(
		"{si si so* sb ss so* so* so*}", "requests", login->requests, "stage", login->stage,
		"next_stage", login->transits ? json_integer(login->next) : NULL, "declared",
		login->declared, "awaits", awaited[login->auth], "account",
		scsi_account_save(&chap->initiator, handover), "mutual_account",
		scsi_account_save(&chap->target, handover), "challenge",
		login->auth != AUTH_RESPONSE
			? NULL
			: json_pack("[iio]", challenge->algorithm, challenge->id,
				    handover_put_data(handover, challenge->bytes,
						      chap_response_bytes(challenge->algorithm)))));
}

static bool load_challenge(struct iscsi_challenge *challenge, json_t *saved,
			   struct handover *handover)
{
	int algorithm, id;
	json_t *bytes;

	if (json_unpack(saved, "[iio]", &algorithm, &id, &bytes) || id != (uint8_t)id ||
	    !chap_response_bytes((uint64_t)algorithm))
		return false;
	challenge->algorithm = (enum chap_algorithm)algorithm;
	challenge->id = (uint8_t)id;
	challenge->sent = true;
	return handover_copy(handover, bytes, challenge->bytes,
			     chap_response_bytes(challenge->algorithm));
}

int iscsi_login_load(struct iscsi_conn *conn, const json_t *saved, struct iscsi_loading *loading)
{
	static const char what[] = "an iSCSI login";
	struct iscsi_login *login = conn->login;
	struct chap_config *chap = &login->credentials.chap;
	struct handover *handover = loading->handover;
	json_t *account = NULL, *mutual_account = NULL, *challenge = NULL;
	unsigned stage, next = 0;
	const char *word;
	int declared;

	if (handover_unpack(saved, what, loading->err, "{si si s?i sb ss s?o s?o s?o}", "requests",
			    &login->requests, "stage", &stage, "next_stage", &next, "declared",
			    &declared, "awaits", &word, "account", &account, "mutual_account",
			    &mutual_account, "challenge", &challenge))
		return loading->err->code;

	int auth = text_choice(word, awaited, ARRAY_SIZE(awaited));

	if (auth < 0 || stage > ISCSI_STAGE_FULL || next > ISCSI_STAGE_FULL ||
	    !scsi_account_load(&chap->initiator, account, handover) ||
	    !scsi_account_load(&chap->target, mutual_account, handover) ||
	    (auth == AUTH_RESPONSE && !load_challenge(&login->challenge, challenge, handover)))
		return handover_refuse(what, loading->err);
	login->stage = (enum iscsi_stage)stage;
	login->next = (enum iscsi_stage)next;
	login->transits = next;
	login->declared = declared;
	login->auth = auth;
	return 0;
}
