/*
 * A passive siw (Linux 6.12) can overlook what arrives just behind its MPA reply until more
 * follows. So the active side of an iWARP connection repeats an empty Write until the peer speaks.
 */
#pragma once

#include "fabric/fabric.h"

/* Embedded by a provider, who stops `timer` when the peer speaks and when the connection ends. */
struct fabric_nudger {
	struct timer timer;
	struct fabric_conn *conn;
	void (*send_empty_write)(struct fabric_conn *conn);
	unsigned count;
};

void fabric_nudger_start(struct fabric_nudger *nudger, struct fabric_conn *conn,
			 void (*send_empty_write)(struct fabric_conn *conn));
