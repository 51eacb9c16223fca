/* Asks for the list of targets, logs in to each for its disks, and reports them as URLs. */
#include "base/text.h"
#include "iscsi/initiator/core.h"

#define TARGET_NAME "TargetName"

static void report_at(struct iscsi_client *client, const struct address *address, int lun)
{
	struct path *path = client->path;

	path->ops->found(path, url_format(path->url->scheme, address, client->target, lun).text);
	client->reported = true;
}

bool iscsi_listed_portal(const struct iscsi_client *client, const char *pair,
			 struct address *address)
{
	const char *portal = iscsi_pair_value(pair, "TargetAddress");

	if (!portal || !iscsi_parse_portal(address, portal, false) || address_is_wildcard(address))
		return false;
	if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr))
		address->v6.sin6_scope_id = client->path->address.v6.sin6_scope_id;
	return true;
}

/* Reports a LUN at each portal listed for the target, or else at the address that we asked. */
static void report(struct iscsi_client *client, int lun)
{
	const char *pair = client->listed;
	struct address address;
	bool any = false;

	while ((pair = iscsi_text_next(&client->listing, pair)) &&
	       !iscsi_pair_value(pair, TARGET_NAME)) {
		if (!iscsi_listed_portal(client, pair, &address))
			continue;
		report_at(client, &address, lun);
		any = true;
	}
	if (!any)
		report_at(client, &client->path->address, lun);
}

static bool report_disk(struct iscsi_client *client)
{
	int number = iscsi_lun_number(client, client->lun);

	if (number >= 0)
		report(client, number);
	return true;
}

static void list_disks(struct iscsi_client *client)
{
	iscsi_find_disks(client, report_disk);
}

/* Logs in to the next target. One that refuses us is reported with no LUN: its first disk. */
static void visit_next(struct iscsi_client *client)
{
	const char *name = NULL;

	if (*client->target && client->error.code && !client->reported)
		report(client, -1);
	client->error.code = 0;
	client->path->hopeless = false;
	while (!name && (client->listed = iscsi_text_next(&client->listing, client->listed))) {
		name = iscsi_pair_value(client->listed, TARGET_NAME);
		if (name &&
		    !(text_trim(client->target, sizeof(client->target), name) && *client->target))
			name = NULL;
	}
	if (!name)
		return;
	client->address = client->path->address;
	client->redirects = 0;
	client->reported = false;
	client->logged_in = list_disks;
	iscsi_connect(client);
}

static void responded(struct iscsi_entry *entry);

static void request(struct iscsi_path_conn *conn, be64 lun, be32 transfer_tag)
{
	struct iscsi_header header = {
		.opcode = ISCSI_TEXT, .flags = ISCSI_FINAL, .lun = lun, .transfer_tag = transfer_tag
	};
	struct iscsi_entry *entry = iscsi_entry_take(conn, header, responded);

	entry->data = (uint8_t *)conn->text_out.bytes;
	entry->length = (uint32_t)conn->text_out.length;
	iscsi_entry_submit(entry);
}

static void responded(struct iscsi_entry *entry)
{
	struct iscsi_path_conn *conn = entry->conn;
	struct iscsi_client *client = conn->client;

	conn->text_out.length = 0;
	if (!(conn->reply.flags & ISCSI_FINAL)) {
		request(conn, conn->reply.lun, conn->reply.transfer_tag);
	} else if (!iscsi_text_valid(&conn->text_in)) {
		iscsi_inbox_break(&conn->inbox, "a list of targets that is not KEY=VALUE pairs");
	} else {
		client->listing = conn->text_in;
		conn->text_in = (struct iscsi_text){ 0 };
		client->got_listing(client);
	}
}

void iscsi_ask_targets(struct iscsi_client *client, const char *which,
		       void (*then)(struct iscsi_client *client))
{
	client->got_listing = then;
	client->conn->text_out.length = 0;
	iscsi_text_add(&client->conn->text_out, "SendTargets=%s", which);
	request(client->conn, to_be64(0), to_be32(ISCSI_NO_TAG));
}

static void visit_all(struct iscsi_client *client)
{
	client->afterwards = visit_next;
	iscsi_log_out(client);
}

void iscsi_discover(struct iscsi_client *client)
{
	iscsi_ask_targets(client, "All", visit_all);
}
