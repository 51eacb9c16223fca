/* The state of a login that is under way. */
#pragma once

#include "export/walk.h"
#include "iscsi/challenge.h"
#include "iscsi/target/core.h"

/* Its connection frees it. */
struct iscsi_login {
	unsigned requests;
	enum iscsi_stage stage;
	bool transits; /* Once `text_out` has been sent, to `next`. */
	enum iscsi_stage next;
	bool declared;
	enum {
		AUTH_METHOD,
		AUTH_ALGORITHM,
		AUTH_RESPONSE,
		AUTH_DONE
	} auth;
	struct iscsi_challenge challenge;
	struct credentials credentials;
	struct account_search {
		struct catalog_walk walk;
		struct iscsi_task *task;
		bool found;
	} search;
	char why[ISCSI_NAME_MAX + 1]; /* For the log, beside the status. */
};
