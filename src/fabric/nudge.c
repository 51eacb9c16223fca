#include "fabric/nudge.h"

#define NUDGE_MS 50
#define NUDGES 4

static void nudge(struct timer *timer)
{
	struct fabric_nudger *nudger = container_of(timer, struct fabric_nudger, timer);

	if (nudger->conn->state != FABRIC_LIVE)
		return;
	if (++nudger->count < NUDGES)
		timer_start(nudger->conn->loop, timer, (uint64_t)NUDGE_MS << 2 * nudger->count);
	nudger->send_empty_write(nudger->conn);
}

void fabric_nudger_start(struct fabric_nudger *nudger, struct fabric_conn *conn,
			 void (*send_empty_write)(struct fabric_conn *conn))
{
	*nudger = (struct fabric_nudger){ { .expired = nudge }, conn, send_empty_write, 0 };
	timer_start(conn->loop, &nudger->timer, NUDGE_MS);
}
