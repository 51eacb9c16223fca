/* The initiator's objects, and the seam to its transports. Everything runs on the path's loop. */
#pragma once

#include "initiator/initiator.h"
#include "iscsi/challenge.h"
#include "iscsi/inbox.h"
#include "iscsi/keys.h"

#define ISCSI_SPARE_ENTRIES 4 /* Beside the depth: for pings both ways, and the logout. */
#define ISCSI_PAGE_BYTES (8 + 8 * (SCSI_LUN_MAX + 1))

struct iscsi_client;
struct iscsi_path_conn;

/* One request PDU, until it has been both sent and answered. The transport's own begins with it. */
struct iscsi_entry {
	struct list link;
	struct iscsi_path_conn *conn;
	struct iscsi_header header;
	uint8_t *data;
	uint32_t length;
	bool inbound;
	void (*done)(struct iscsi_entry *entry); /* NULL for our answer to a ping. */
	struct path_io *io;
	struct {
		uint8_t header[SCSI_UNMAP_HEADER_BYTES];
		struct scsi_unmap_descriptor range;
	} unmap;

	enum {
		ENTRY_FREE,
		ENTRY_QUEUED,
		ENTRY_ISSUED,
		ENTRY_ANSWERED
	} state;
	bool sending; /* The transport may still read the header or the data. */
	uint32_t tag;
	uint32_t outcome, moved_bytes;
};

struct iscsi_initiator_transport {
	size_t conn_bytes, entry_bytes;
	unsigned depth;
	/* Ends with iscsi_login_start() or iscsi_fail(). Sets the terms, and which keys to offer.
	 */
	void (*connect)(struct iscsi_path_conn *conn);
	/* Sends the PDU, with a command's data in its own way, and later calls iscsi_entry_sent().
	 */
	void (*submit)(struct iscsi_entry *entry);
	/* For Data-In and R2T, as in an inbox. NULL where they do not exist. */
	void *(*data_header)(struct iscsi_entry *entry);
	/* An entry has been sent and answered. Settles `moved_bytes`; false if the connection
	 * fails. */
	bool (*settle)(struct iscsi_entry *entry);
	void (*logged_in)(struct iscsi_path_conn *conn);
	/* From a task of its own. Ends with iscsi_conn_closed(), when no buffer is in use. */
	void (*close)(struct iscsi_path_conn *conn);
};

/* One connection, which is one session. The transport's own begins with it. The client frees it. */
struct iscsi_path_conn {
	struct iscsi_client *client;
	struct iscsi_inbox inbox;
	struct iscsi_terms terms;
	unsigned transport_keys; /* To offer. */
	enum {
		CONN_LOGGING_IN,
		CONN_LIVE,
		CONN_LOGGING_OUT,
		CONN_CLOSING,
		CONN_CLOSED
	} state;

	uint8_t *entries;
	unsigned entry_count, busy_count, pongs;
	struct list spare, queued;
	struct iscsi_entry *arriving;
	uint32_t cmd_sn, max_cmd_sn, exp_stat_sn;
	uint8_t sense[2 + UINT8_MAX];

	/* The login, and then text requests. */
	struct iscsi_header reply;
	struct iscsi_text text_in, text_out;
	enum iscsi_stage stage;
	unsigned rounds;
	struct iscsi_challenge challenge;
	bool target_proven;

	struct timer timer;
	bool heard, ping_unanswered;
};

/* One path. It has one connection at a time, and frees itself as it reports `closed`. */
struct iscsi_client {
	struct path *path;
	const struct iscsi_initiator_transport *transport;
	struct chap_config chap;
	struct iscsi_path_conn *conn;
	struct task teardown;
	bool closing;
	struct error error; /* Of this connection. */

	/* What the connection is for, or the next one will be. */
	char target[ISCSI_NAME_MAX + 1]; /* Empty for discovery. */
	struct address address;
	unsigned redirects;
	void (*logged_in)(struct iscsi_client *client);
	/* Once it has closed, whatever the reason. NULL: the path ends. */
	void (*afterwards)(struct iscsi_client *client);
	void (*after_redirect)(struct iscsi_client *client);

	/* The inquiry of the moment. */
	uint8_t *page;
	uint8_t cdb[SCSI_CDB_BYTES];
	uint32_t asked_bytes, page_bytes;
	unsigned attentions;
	void (*answered)(struct iscsi_client *client, uint32_t outcome);

	be64 lun;
	be64 *luns;
	size_t lun_count, lun_at;
	bool (*found_disk)(struct iscsi_client *client); /* Whether to look for more. */
	bool can_fua, zeroes_may_unmap;

	struct iscsi_text listing; /* What SendTargets said. */
	const char *listed;	   /* The pair of the target that is being asked for its disks. */
	bool reported;
};

extern const struct iscsi_initiator_transport iscsi_over_iser, iscsi_over_tcp;

/* client.c. The first failure of a connection stands; a code of 0 is an orderly end. */
void iscsi_fail(struct iscsi_client *client, int code, const char *format, ...) PRINTF_LIKE(3, 4);
void iscsi_connect(struct iscsi_client *client);
void iscsi_conn_closed(struct iscsi_path_conn *conn);
void iscsi_log_out(struct iscsi_client *client);

/* entries.c */
void iscsi_entries_create(struct iscsi_path_conn *conn);
void iscsi_entries_destroy(struct iscsi_path_conn *conn);
struct iscsi_entry *iscsi_entry_at(const struct iscsi_path_conn *conn, unsigned index);
/* With this header. The caller keeps within the number of entries. */
struct iscsi_entry *iscsi_entry_take(struct iscsi_path_conn *conn, struct iscsi_header header,
				     void (*done)(struct iscsi_entry *entry));
struct iscsi_entry *iscsi_command_take(struct iscsi_client *client,
				       void (*done)(struct iscsi_entry *entry));
void iscsi_entry_submit(struct iscsi_entry *entry);
void iscsi_entries_issue(struct iscsi_path_conn *conn); /* The window may have opened. */
/* The entry that waits for an answer under this tag, or NULL. */
struct iscsi_entry *iscsi_entry_find(struct iscsi_path_conn *conn, be32 tag);
void iscsi_entry_answered(struct iscsi_entry *entry);
void iscsi_entry_sent(struct iscsi_entry *entry);

static inline bool iscsi_entry_is_command(const struct iscsi_entry *entry)
{
	return iscsi_opcode_of(&entry->header) == ISCSI_COMMAND;
}

/* responses.c */
extern const struct iscsi_inbox_ops iscsi_initiator_inbox;
void iscsi_start_pings(struct iscsi_path_conn *conn);

/* login.c */
void iscsi_login_start(struct iscsi_path_conn *conn);
/* "HOST[:PORT][,TAG]". Only a redirection may name a host. */
bool iscsi_parse_portal(struct address *address, const char *text, bool resolve);

/* probe.c and discovery.c: what follows a login. */
void iscsi_probe(struct iscsi_client *client);
void iscsi_find_disks(struct iscsi_client *client, bool (*found)(struct iscsi_client *client));
void iscsi_discover(struct iscsi_client *client);

/* io.c */
void iscsi_submit(struct path *path, struct path_io *io);
