/*
 * A connection's requests. A task tag is a generation and an entry's index, so that a stale tag is
 * detected.
 */
#include "iscsi/initiator/core.h"

#define INDEX_MASK 0xff

struct iscsi_entry *iscsi_entry_at(const struct iscsi_path_conn *conn, unsigned index)
{
	return (void *)(conn->entries + index * conn->client->transport->entry_bytes);
}

void iscsi_entries_create(struct iscsi_path_conn *conn)
{
	conn->entry_count = conn->client->transport->depth + ISCSI_SPARE_ENTRIES;
	assert(conn->entry_count < INDEX_MASK); /* So no tag is ISCSI_NO_TAG. */
	conn->entries = must(calloc(conn->entry_count, conn->client->transport->entry_bytes));
	list_init(&conn->spare);
	list_init(&conn->queued);
	for (unsigned i = 0; i < conn->entry_count; i++) {
		struct iscsi_entry *entry = iscsi_entry_at(conn, i);

		entry->conn = conn;
		entry->tag = i;
		list_append(&conn->spare, &entry->link);
	}
}

void iscsi_entries_destroy(struct iscsi_path_conn *conn)
{
	for (unsigned i = 0; i < conn->entry_count; i++) {
		struct iscsi_entry *entry = iscsi_entry_at(conn, i);

		if (entry->state != ENTRY_FREE && entry->io)
			entry->io->done(entry->io, -ECONNRESET, RETRY_COUNTED);
	}
	free(conn->entries);
}

struct iscsi_entry *iscsi_entry_take(struct iscsi_path_conn *conn, struct iscsi_header header,
				     void (*done)(struct iscsi_entry *entry))
{
	struct iscsi_entry *entry = list_pop(&conn->spare, struct iscsi_entry, link);

	assert(entry);
	conn->busy_count++;
	/* All the requests of a login, and of one text exchange, have the same tag. */
	if (iscsi_opcode_of(&header) != ISCSI_LOGIN && iscsi_opcode_of(&header) != ISCSI_TEXT)
		entry->tag += INDEX_MASK + 1;
	entry->header = header;
	entry->header.task_tag = to_be32(done ? entry->tag : ISCSI_NO_TAG);
	entry->done = done;
	entry->data = NULL;
	entry->io = NULL;
	entry->inbound = false;
	entry->length = entry->moved_bytes = entry->outcome = 0;
	entry->state = ENTRY_QUEUED;
	return entry;
}

struct iscsi_entry *iscsi_command_take(struct iscsi_client *client,
				       void (*done)(struct iscsi_entry *entry))
{
	struct iscsi_header header = { .opcode = ISCSI_COMMAND,
				       .flags = ISCSI_FINAL | ISCSI_SIMPLE,
				       .lun = client->lun };

	return iscsi_entry_take(client->conn, header, done);
}

static void issue(struct iscsi_entry *entry)
{
	struct iscsi_path_conn *conn = entry->conn;
	struct iscsi_header *header = &entry->header;

	header->cmd_sn = to_be32(conn->cmd_sn);
	header->exp_stat_sn = to_be32(conn->exp_stat_sn);
	conn->cmd_sn += !(header->opcode & ISCSI_IMMEDIATE);
	if (iscsi_entry_is_command(entry) && entry->length) {
		header->flags |= entry->inbound ? ISCSI_READS : ISCSI_WRITES;
		header->expected_length = to_be32(entry->length);
	}
	entry->state = entry->done ? ENTRY_ISSUED : ENTRY_ANSWERED;
	entry->sending = true;
	conn->client->transport->submit(entry);
}

void iscsi_entries_issue(struct iscsi_path_conn *conn)
{
	while (!list_empty(&conn->queued) && conn->state < CONN_CLOSING &&
	       !iscsi_before(conn->max_cmd_sn, conn->cmd_sn))
		issue(list_pop(&conn->queued, struct iscsi_entry, link));
}

void iscsi_entry_submit(struct iscsi_entry *entry)
{
	struct iscsi_path_conn *conn = entry->conn;

	if (!(entry->header.opcode & ISCSI_IMMEDIATE)) {
		list_append(&conn->queued, &entry->link);
		iscsi_entries_issue(conn);
	} else if (conn->state < CONN_CLOSING) {
		issue(entry);
	}
}

struct iscsi_entry *iscsi_entry_find(struct iscsi_path_conn *conn, be32 tag)
{
	unsigned index = from_be32(tag) & INDEX_MASK;
	struct iscsi_entry *entry = index < conn->entry_count ? iscsi_entry_at(conn, index) : NULL;

	return entry && entry->state == ENTRY_ISSUED && entry->tag == from_be32(tag) ? entry : NULL;
}

static void finish_if_done(struct iscsi_entry *entry)
{
	struct iscsi_path_conn *conn = entry->conn;

	if (entry->state != ENTRY_ANSWERED || entry->sending || conn->state >= CONN_CLOSING ||
	    !conn->client->transport->settle(entry))
		return;
	entry->state = ENTRY_FREE;
	conn->busy_count--;
	list_prepend(&conn->spare, &entry->link);
	if (entry->done)
		entry->done(entry);
	else
		conn->pongs--;
}

void iscsi_entry_answered(struct iscsi_entry *entry)
{
	entry->state = ENTRY_ANSWERED;
	finish_if_done(entry);
}

void iscsi_entry_sent(struct iscsi_entry *entry)
{
	entry->sending = false;
	finish_if_done(entry);
}
