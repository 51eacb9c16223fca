/* The two initiators, and the beginning and end of a path and of its connections. */
#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"
#include "iscsi/initiator/core.h"
#include "iscsi/initiator/initiator.h"

#define LOGOUT_MS 1000

static void end_path(struct iscsi_client *client)
{
	struct path *path = client->path;

	if (!path->error.code)
		path->error = client->error;
	iscsi_text_free(&client->listing);
	free(client->luns);
	free(client->page);
	free(client);
	path->state = NULL;
	path->ops->closed(path);
}

static void teardown(struct task *task)
{
	struct iscsi_client *client = container_of(task, struct iscsi_client, teardown);
	struct iscsi_path_conn *conn = client->conn;

	timer_stop(&conn->timer);
	if (conn->state != CONN_CLOSED) {
		client->transport->close(conn);
		return;
	}
	bool goes_on = client->afterwards && !client->closing;
	/* The requests that fail next report this error. */
	if (!goes_on && !client->path->error.code)
		client->path->error = client->error;
	iscsi_entries_destroy(conn);
	iscsi_text_free(&conn->text_in);
	iscsi_text_free(&conn->text_out);
	free(conn);
	client->conn = NULL;
	if (goes_on)
		client->afterwards(client);
	if (!client->conn)
		end_path(client);
}

void iscsi_conn_closed(struct iscsi_path_conn *conn)
{
	conn->state = CONN_CLOSED;
	loop_defer(conn->client->path->loop, &conn->client->teardown);
}

void iscsi_fail(struct iscsi_client *client, int code, const char *format, ...)
{
	struct iscsi_path_conn *conn = client->conn;
	va_list args;

	if (conn->state >= CONN_CLOSING)
		return;
	va_start(args, format);
	vsnprintf(client->error.text, sizeof(client->error.text), format, args);
	va_end(args);
	client->error.code = conn->state == CONN_LOGGING_OUT ? 0 : code;
	conn->state = CONN_CLOSING;
	conn->inbox.shut = true;
	loop_defer(client->path->loop, &client->teardown);
}

static void logged_out(struct iscsi_entry *entry)
{
	iscsi_fail(entry->conn->client, 0, "logged out");
}

static void logout_overdue(struct timer *timer)
{
	iscsi_fail(container_of(timer, struct iscsi_path_conn, timer)->client, 0, "logged out");
}

void iscsi_log_out(struct iscsi_client *client)
{
	struct iscsi_path_conn *conn = client->conn;
	struct iscsi_header logout = { .opcode = ISCSI_LOGOUT | ISCSI_IMMEDIATE,
				       .flags = ISCSI_FINAL };

	if (conn->state != CONN_LIVE || conn->busy_count) {
		iscsi_fail(client, 0, "closed");
		return;
	}
	conn->state = CONN_LOGGING_OUT;
	conn->timer.expired = logout_overdue;
	timer_start(client->path->loop, &conn->timer, LOGOUT_MS);
	iscsi_entry_submit(iscsi_entry_take(conn, logout, logged_out));
}

void iscsi_connect(struct iscsi_client *client)
{
	struct iscsi_path_conn *conn = client->conn =
		must(calloc(1, client->transport->conn_bytes));

	client->error.code = 0;
	conn->client = client;
	conn->inbox = (struct iscsi_inbox){ .ops = &iscsi_initiator_inbox,
					    .data_limit = ISCSI_LOGIN_SEGMENT_BYTES };
	iscsi_terms_init(&conn->terms);
	iscsi_entries_create(conn);
	client->transport->connect(conn);
}

static void path_close(struct path *path)
{
	struct iscsi_client *client = path->state;

	if (client->closing)
		return;
	client->closing = true;
	iscsi_log_out(client);
}

static int take_accounts(struct chap_config *chap, const struct url *url,
			 const struct initiator_options *options, struct error *err)
{
	*chap = options->credentials.chap;
	if (*url->user)
		text_copy(chap->initiator.user, sizeof(chap->initiator.user), url->user);
	if (*url->secret)
		text_copy(chap->initiator.secret, sizeof(chap->initiator.secret), url->secret);
	return chap_config_finish(chap, err);
}

static int check_url(const struct url *url, const struct initiator_options *options, bool discover,
		     struct error *err)
{
	char name[ISCSI_NAME_MAX + 1];
	struct chap_config chap;
	uint64_t lun;

	if (take_accounts(&chap, url, options, err) || discover)
		return err->code;
	if (!url->segment_count)
		return error_set(err, -EINVAL,
				 "the URL names no disk; add its /IQN/LUN, which 'ferry ls' lists");
	if (!iscsi_take_name(name, url->segments[0]))
		return error_set(err, -EINVAL, "an IQN is text of at most %d bytes",
				 ISCSI_NAME_MAX);
	if (url->segment_count > 1 && text_parse_number(url->segments[1], 0, UINT16_MAX, &lun, err))
		return error_prefix(err, "the URL's LUN");
	return 0;
}

static void open_over(struct path *path, const struct iscsi_initiator_transport *transport)
{
	struct iscsi_client *client = NEW(struct iscsi_client);

	path->state = client;
	client->path = path;
	client->transport = transport;
	client->teardown.run = teardown;
	client->address = path->address;
	client->page = must(malloc(ISCSI_PAGE_BYTES));
	client->logged_in = path->discover ? iscsi_discover : iscsi_probe;
	take_accounts(&client->chap, path->url, path->options, &client->error);
	if (!path->discover)
		text_trim(client->target, sizeof(client->target), path->url->segments[0]);
	iscsi_connect(client);
}

static void open_iser(struct path *path)
{
	open_over(path, &iscsi_over_iser);
}

static void open_tcp(struct path *path)
{
	open_over(path, &iscsi_over_tcp);
}

const struct initiator iser_initiator = {
	.scheme = "iser",
	.default_port = ISCSI_PORT,
	.takes_account = true,
	.check_url = check_url,
	.open = open_iser,
	.submit = iscsi_submit,
	.close = path_close,
};

const struct initiator iscsi_initiator = {
	.scheme = "iscsi",
	.default_port = ISCSI_PORT,
	.takes_account = true,
	.check_url = check_url,
	.open = open_tcp,
	.submit = iscsi_submit,
	.close = path_close,
};
