/* The login (RFC 7143 section 6.3), for TCP and iSER: names, authentication, stages and keys. */
#include "iscsi/target/login.h"

#include "base/log.h"
#include "base/text.h"

#define REQUESTS_MAX 32

void iscsi_login_begin(struct iscsi_conn *conn)
{
	conn->login = NEW(struct iscsi_login);
}

void iscsi_login_end(struct iscsi_conn *conn)
{
	free(conn->login);
	conn->login = NULL;
	timer_stop(&conn->base.deadline);
}

static struct iscsi_header response_to(const struct iscsi_task *task)
{
	struct iscsi_header header = { .opcode = ISCSI_LOGIN_RESPONSE };

	if (iscsi_opcode_of(&task->request) == ISCSI_LOGIN)
		header.lun = task->request.lun; /* The ISID and the TSIH. */
	return header;
}

void iscsi_login_refuse(struct iscsi_task *task, enum iscsi_login_status status, const char *why)
{
	struct iscsi_conn *conn = task->conn;
	struct iscsi_header header = response_to(task);

	log_limited("%s: refused the login of %s: %s%s%s", address_text(&conn->base.peer).text,
		    *conn->initiator ? conn->initiator : "an initiator",
		    iscsi_login_status_text(status), why ? ": " : "", why ? why : "");
	conn->inbox.shut = true;
	header.login_status = to_be16(status);
	task->left = iscsi_conn_hang_up;
	iscsi_task_reply(task, header, NULL, 0);
}

static enum iscsi_login_status because(struct iscsi_conn *conn, enum iscsi_login_status status,
				       const char *why)
{
	text_copy(conn->login->why, sizeof(conn->login->why), why);
	return status;
}

static enum iscsi_login_status identify(struct iscsi_conn *conn)
{
	static const char *const types[] = { "Normal", "Discovery" };
	struct target *target = conn->base.target;
	const char *initiator = iscsi_text_find(&conn->text_in, "InitiatorName");
	const char *name = iscsi_text_find(&conn->text_in, "TargetName");
	const char *type = iscsi_text_find(&conn->text_in, "SessionType");
	int discovery = type ? iscsi_value_choose(type, types, ARRAY_SIZE(types)) : 0;

	if (discovery < 0)
		return ISCSI_LOGIN_BAD_SESSION_TYPE;
	if (!initiator || (!discovery && !name))
		return ISCSI_LOGIN_MISSING_PARAMETER;
	if (!iscsi_take_name(conn->initiator, initiator))
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR,
			       "its name is empty, too long or not text");
	int code = catalog_admit(&target->catalog, discovery ? NULL : name, &conn->base.peer,
				 conn->initiator, &conn->node, &conn->login->credentials);

	if (code == -EACCES)
		return because(conn, ISCSI_LOGIN_FORBIDDEN, "see --allow");
	if (code)
		return because(conn, ISCSI_LOGIN_NOT_FOUND, name);
	if (!discovery)
		iscsi_text_add(&conn->text_out, "TargetPortalGroupTag=%u",
			       export_port(conn->node, conn->base.portal->config.listener));
	return ISCSI_LOGIN_OK;
}

static bool needs_chap(const struct iscsi_conn *conn)
{
	return conn->node && *conn->login->credentials.chap.initiator.user;
}

static enum iscsi_login_status choose_method(struct iscsi_conn *conn, const char *offered)
{
	const char *methods[] = { needs_chap(conn) ? NULL : "None",
				  *conn->login->credentials.chap.initiator.user ? "CHAP" : NULL };
	int chosen = iscsi_value_choose(offered, methods, ARRAY_SIZE(methods));

	if (chosen < 0)
		return because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED,
			       needs_chap(conn) ? "it has to use CHAP"
						: "it insists on a method that is not set up here");
	iscsi_text_add(&conn->text_out, "AuthMethod=%s", methods[chosen]);
	conn->login->auth = chosen ? AUTH_ALGORITHM : AUTH_DONE;
	return ISCSI_LOGIN_OK;
}

static bool wants_mutual_chap(const struct iscsi_conn *conn)
{
	return iscsi_text_find(&conn->text_in, "CHAP_C") ||
	       iscsi_text_find(&conn->text_in, "CHAP_I");
}

/* RFC 7143 section 12.1.3. */
static enum iscsi_login_status check_response(struct iscsi_conn *conn)
{
	const struct chap_config *chap = &conn->login->credentials.chap;
	struct iscsi_login *login = conn->login;

	if (!iscsi_challenge_met(&login->challenge, &conn->text_in, &chap->initiator))
		return because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED,
			       "its CHAP user or secret is wrong");
	login->auth = AUTH_DONE;
	if (!wants_mutual_chap(conn))
		return ISCSI_LOGIN_OK;
	if (!*chap->target.user)
		return because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED,
			       "it wants mutual CHAP; see --mutual-chap-user");
	if (!iscsi_challenge_answer(&login->challenge, &conn->text_in, &chap->target,
				    &conn->text_out))
		return because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED,
			       "its challenge is malformed, or our own");
	return ISCSI_LOGIN_OK;
}

static enum iscsi_login_status authenticate(struct iscsi_conn *conn, bool wants_transit)
{
	struct iscsi_login *login = conn->login;
	const char *methods = iscsi_text_find(&conn->text_in, "AuthMethod");
	bool in_security = login->stage == ISCSI_STAGE_SECURITY;

	if (login->auth == AUTH_METHOD && methods && in_security)
		return choose_method(conn, methods);
	if (login->auth == AUTH_METHOD && (wants_transit || !in_security)) {
		login->auth = AUTH_DONE;
		return needs_chap(conn)
			       ? because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED, "it has to use CHAP")
			       : ISCSI_LOGIN_OK;
	}
	if (login->auth == AUTH_RESPONSE)
		return check_response(conn);
	if (login->auth != AUTH_ALGORITHM)
		return ISCSI_LOGIN_OK;
	if (!iscsi_challenge_choose(&login->challenge, &conn->text_in))
		return because(conn, ISCSI_LOGIN_NOT_AUTHENTICATED,
			       "it offers none of MD5, SHA-1 and SHA-256");
	iscsi_text_add(&conn->text_out, "CHAP_A=%u", login->challenge.algorithm);
	iscsi_challenge_send(&login->challenge, &conn->text_out);
	login->auth = AUTH_RESPONSE;
	return ISCSI_LOGIN_OK;
}

static enum iscsi_login_status begin_exchange(struct iscsi_conn *conn)
{
	conn->text_sent = conn->text_out.length = 0;
	if (!iscsi_text_valid(&conn->text_in))
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR,
			       "its text is not KEY=VALUE pairs");
	conn->terms.terse = conn->small_receives && conn->node;
	return *conn->initiator ? ISCSI_LOGIN_OK : identify(conn);
}

static enum iscsi_login_status negotiate(struct iscsi_conn *conn,
					 const struct iscsi_header *request)
{
	struct iscsi_login *login = conn->login;
	struct iscsi_terms *terms = &conn->terms;
	enum iscsi_login_status status = authenticate(conn, request->flags & ISCSI_TRANSIT);

	if (status)
		return status;

	/* Only libiscsi offers both keys, and only it shrinks its receives in mid-login. */
	terms->terse &= iscsi_text_find(&conn->text_in, "MaxRecvDataSegmentLength") &&
			iscsi_text_find(&conn->text_in, "RDMAExtensions");
	const char *impossible = iscsi_terms_take(terms, &conn->text_in, &conn->text_out);
	if (impossible)
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR, impossible);
	if (login->stage == ISCSI_STAGE_OPERATIONAL && !login->declared &&
	    !terms->agreed[ISCSI_RDMA_EXTENSIONS]) {
		iscsi_terms_offer(terms, ISCSI_KEY(ISCSI_SEGMENT), &conn->text_out);
		login->declared = true;
	}
	login->transits = (request->flags & ISCSI_TRANSIT) && login->auth == AUTH_DONE;
	login->next = iscsi_next_stage(request);
	return ISCSI_LOGIN_OK;
}

static enum iscsi_login_status check_header(struct iscsi_conn *conn,
					    const struct iscsi_header *request)
{
	struct iscsi_login *login = conn->login;
	enum iscsi_stage stage = iscsi_current_stage(request), next = iscsi_next_stage(request);

	if (!login->requests++) {
		login->stage = stage;
		conn->exp_cmd_sn = from_be32(request->cmd_sn);
		conn->stat_sn = from_be32(request->exp_stat_sn);
	}
	if (request->status)
		return ISCSI_LOGIN_BAD_VERSION;
	if (from_be16(request->tsih))
		return ISCSI_LOGIN_NO_SUCH_SESSION;
	if (login->requests > REQUESTS_MAX)
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR, "its login does not end");
	if (conn->text_in.length > ISCSI_TEXT_MAX)
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR, "its text is longer than 32 KiB");
	if (stage != login->stage || stage > ISCSI_STAGE_OPERATIONAL ||
	    ((request->flags & ISCSI_TRANSIT) &&
	     ((request->flags & ISCSI_CONTINUE) || next <= stage || !(next & 1))))
		return because(conn, ISCSI_LOGIN_INITIATOR_ERROR, "its stages are out of order");
	return ISCSI_LOGIN_OK;
}

static uint16_t complete(struct iscsi_conn *conn, const struct iscsi_header *request)
{
	if (conn->login->declared)
		conn->inbox.data_limit = conn->terms.ours[ISCSI_SEGMENT];

	uint16_t tsih = iscsi_session_begin(conn, request->isid);

	conn->nexus.proven = conn->login->credentials.chap.initiator;
	iscsi_login_end(conn);
	return tsih;
}

static void respond(struct iscsi_task *task, enum iscsi_login_status status)
{
	struct iscsi_conn *conn = task->conn;
	struct iscsi_login *login = conn->login;
	struct iscsi_header header = response_to(task);
	const void *data;

	if (status) {
		iscsi_login_refuse(task, status, *login->why ? login->why : NULL);
		return;
	}

	uint32_t length = iscsi_text_piece(task, ISCSI_LOGIN_SEGMENT_BYTES, &data);
	header.flags = (uint8_t)(login->stage << 2);
	if (conn->text_sent < conn->text_out.length) {
		header.flags |= ISCSI_CONTINUE;
	} else if (login->transits) {
		header.flags |= ISCSI_TRANSIT | login->next;
		login->stage = login->next;
		login->transits = false;
	}
	if (login->stage == ISCSI_STAGE_FULL)
		header.tsih = to_be16(complete(conn, &task->request));
	iscsi_task_reply(task, header, data, length);
}

static void finish_exchange(struct iscsi_task *task)
{
	enum iscsi_login_status status = negotiate(task->conn, &task->request);

	task->conn->text_in.length = 0;
	respond(task, status);
}

/* Any account is a reason to agree to CHAP. Only the response shows which one the host uses. */
static bool account_suits(const struct iscsi_conn *conn, const struct chap_config *chap)
{
	return *chap->initiator.user &&
	       (conn->login->auth == AUTH_METHOD ||
		(iscsi_challenge_met(&conn->login->challenge, &conn->text_in, &chap->initiator) &&
		 (*chap->target.user || !wants_mutual_chap(conn))));
}

static void try_account(struct catalog_walk *walk, struct export *node)
{
	struct account_search *search = container_of(walk, struct account_search, walk);
	struct iscsi_conn *conn = search->task->conn;
	struct credentials credentials;

	if (search->found)
		return;
	export_credentials(node->catalog, node, walk->peer, walk->host, &credentials);
	search->found = account_suits(conn, &credentials.chap);
	if (search->found)
		conn->login->credentials = credentials;
}

static void searched(struct catalog_walk *walk)
{
	struct iscsi_task *task = container_of(walk, struct account_search, walk)->task;

	task->state = ISCSI_TASK_IDLE;
	task->conn->text_reply = NULL;
	if (task->conn->base.closing)
		iscsi_task_end(task);
	else
		finish_exchange(task);
}

static bool needs_account_search(const struct iscsi_conn *conn)
{
	static const char *const chap[] = { "CHAP" };
	const struct iscsi_login *login = conn->login;
	bool offers_chap =
		iscsi_value_choose(iscsi_text_find(&conn->text_in, "AuthMethod"), chap, 1) == 0;

	return !conn->node && login->stage == ISCSI_STAGE_SECURITY &&
	       (login->auth == AUTH_RESPONSE || (login->auth == AUTH_METHOD && offers_chap)) &&
	       !account_suits(conn, &login->credentials.chap);
}

/* Discovery names no target, so it takes the account that the host has on any that admits it. */
static void search_accounts(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	struct account_search *search = &conn->login->search;

	*search = (struct account_search){ { conn->base.loop, &conn->base.peer, conn->initiator,
					     try_account, .done = searched },
					   .task = task };
	task->state = ISCSI_TASK_LISTING;
	conn->text_reply = task;
	catalog_walk_start(&search->walk, &conn->base.target->catalog);
}

void iscsi_login_received(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	enum iscsi_login_status status = check_header(conn, &task->request);
	bool has_keys = !status && !(task->request.flags & ISCSI_CONTINUE) &&
			conn->text_sent == conn->text_out.length;

	if (has_keys)
		status = begin_exchange(conn);
	if (status || !has_keys)
		respond(task, status);
	else if (needs_account_search(conn))
		search_accounts(task);
	else
		finish_exchange(task);
}
