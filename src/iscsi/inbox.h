/* How PDUs reach either end's core, from TCP or from iSER. */
#pragma once

#include "iscsi/wire.h"

struct iscsi_inbox;

struct iscsi_inbox_ops {
	/* Returns where the PDU's `data_bytes` go, or NULL to drop them. */
	void *(*header)(struct iscsi_inbox *inbox);
	/* Runs after every `header`, once the data is in, unless the inbox has been shut. */
	void (*data)(struct iscsi_inbox *inbox, bool digest_matches);
	/* The framing is wrong. The owner goes on to close the connection. */
	void (*broken)(struct iscsi_inbox *inbox, const char *why);
};

/* Embedded by the core. */
struct iscsi_inbox {
	const struct iscsi_inbox_ops *ops;
	uint32_t data_limit;
	bool shut; /* If set, all further PDUs are dropped. */
	struct iscsi_header in;
	uint32_t data_bytes;
};

static inline void iscsi_inbox_break(struct iscsi_inbox *inbox, const char *why)
{
	if (!inbox->shut)
		inbox->ops->broken(inbox, why);
	inbox->shut = true;
}

/* A transport calls this after filling in `in`. Returns where the data goes, or NULL. */
static inline void *iscsi_inbox_open(struct iscsi_inbox *inbox)
{
	inbox->data_bytes = (uint32_t)be_load(inbox->in.data_length, sizeof(inbox->in.data_length));
	if (inbox->data_bytes > inbox->data_limit)
		iscsi_inbox_break(inbox, "a PDU with more data than was agreed");
	return inbox->shut ? NULL : inbox->ops->header(inbox);
}
