/* The secrets by which a host and a target authenticate each other. Both ends use this. */
#pragma once

#include "auth/chap.h"
#include "auth/keys.h"

struct credentials {
	struct chap_config chap;
	struct dhchap_keys {
		struct nvme_key host, target;
	} dhchap;
	struct nvme_key tls;
};

enum credential {
	CREDENTIAL_CHAP_USER,
	CREDENTIAL_CHAP_SECRET,
	CREDENTIAL_MUTUAL_CHAP_USER,
	CREDENTIAL_MUTUAL_CHAP_SECRET,
	CREDENTIAL_DHCHAP_KEY,
	CREDENTIAL_MUTUAL_DHCHAP_KEY,
	CREDENTIAL_TLS_KEY,
	CREDENTIAL_COUNT,
};

/* In the order of enum credential: option, value name, whether the value is a file, help text. */
#define CREDENTIALS(EACH)                                                                    \
	EACH("chap-user", "NAME", false, "the initiator's CHAP account, for iSER and iSCSI") \
	EACH("chap-secret-file", "FILE", true, "its secret (default: $FERRY_CHAP_SECRET)")   \
	EACH("mutual-chap-user", "NAME", false, "the target's own account")                  \
	EACH("mutual-chap-secret-file", "FILE", true,                                        \
	     "its secret (default: $FERRY_MUTUAL_CHAP_SECRET)")                              \
	EACH("dhchap-key-file", "FILE", true, "the NVMe host's DH-HMAC-CHAP key")            \
	EACH("mutual-dhchap-key-file", "FILE", true, "the target's own key")                 \
	EACH("tls-key-file", "FILE", true, "a pre-shared key, for NVMe/TCP with TLS")

/* `value` is a user name or a file's path. No error message shows a secret. */
int credentials_set(struct credentials *credentials, enum credential which, const char *value,
		    struct error *err);
/* The same with the secret itself, of fewer than CHAP_TEXT_BYTES, in place of its file's path. */
int credentials_set_text(struct credentials *credentials, enum credential which, const char *text,
			 struct error *err);
int credentials_check_keys(const struct credentials *credentials, struct error *err);

/* Copies the CHAP, DH-HMAC-CHAP and TLS settings that `own` has. Does nothing if `own` is NULL. */
void credentials_override(struct credentials *credentials, const struct credentials *own);
