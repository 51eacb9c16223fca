#include "fabric/lifecycle.h"

#define ANY_END [FABRIC_EV_CLOSE... FABRIC_EVENT_COUNT - 1] = FABRIC_DRAINING

static const enum fabric_state next_state[FABRIC_STATE_COUNT][FABRIC_EVENT_COUNT] = {
	[FABRIC_NEW] = { [FABRIC_EV_CONNECT] = FABRIC_RESOLVING_ADDRESS,
			 [FABRIC_EV_ARRIVAL] = FABRIC_ARRIVING },
	[FABRIC_RESOLVING_ADDRESS] = { [FABRIC_EV_ADDRESS_RESOLVED] = FABRIC_RESOLVING_ROUTE,
				       ANY_END },
	[FABRIC_RESOLVING_ROUTE] = { [FABRIC_EV_ROUTE_RESOLVED] = FABRIC_CONNECTING, ANY_END },
	[FABRIC_CONNECTING] = { [FABRIC_EV_ESTABLISHED] = FABRIC_LIVE, ANY_END },
	[FABRIC_ARRIVING] = { [FABRIC_EV_REQUEST] = FABRIC_REQUESTED, ANY_END },
	[FABRIC_REQUESTED] = { [FABRIC_EV_ACCEPT] = FABRIC_ACCEPTING,
			       [FABRIC_EV_MOVE] = FABRIC_MOVING,
			       ANY_END },
	[FABRIC_MOVING] = { [FABRIC_EV_ARRIVAL] = FABRIC_ARRIVING, ANY_END },
	[FABRIC_ACCEPTING] = { [FABRIC_EV_ESTABLISHED] = FABRIC_LIVE, ANY_END },
	/* Both rdma_notify() and a late ready-to-use message can report ESTABLISHED. */
	[FABRIC_LIVE] = { [FABRIC_EV_ESTABLISHED] = FABRIC_LIVE, ANY_END },
	/* Whatever was under way when the connection began to end can still report in. */
	[FABRIC_DRAINING] = { [FABRIC_EV_ADDRESS_RESOLVED] = FABRIC_DRAINING,
			      [FABRIC_EV_ROUTE_RESOLVED] = FABRIC_DRAINING,
			      [FABRIC_EV_REQUEST] = FABRIC_DRAINING,
			      [FABRIC_EV_ESTABLISHED] = FABRIC_DRAINING,
			      [FABRIC_EV_DRAINED] = FABRIC_CLOSED,
			      [FABRIC_EV_RETRY] = FABRIC_RESOLVING_ADDRESS,
			      ANY_END },
};

static const struct {
	int code;
	const char *text;
} endings[FABRIC_EVENT_COUNT] = {
	[FABRIC_EV_CLOSE] = { -ECANCELED, "closed by this side" },
	[FABRIC_EV_ADDRESS_ERROR] = { -ENETUNREACH, "no RDMA device leads to that address" },
	[FABRIC_EV_ROUTE_ERROR] = { -ENETUNREACH, "no RDMA route leads to that address" },
	[FABRIC_EV_UNREACHABLE] = { -EHOSTUNREACH, "the peer cannot be reached" },
	[FABRIC_EV_REFUSED] = { -ECONNREFUSED,
				"nothing listens there; check the address and port" },
	[FABRIC_EV_REJECTED] = { -ECONNREFUSED, "the peer rejected the connection" },
	[FABRIC_EV_CONNECT_ERROR] = { -ECONNABORTED, "the connection could not be set up" },
	[FABRIC_EV_TIMEOUT] = { -ETIMEDOUT, "the peer did not answer in time" },
	[FABRIC_EV_DISCONNECTED] = { -ECONNRESET, "the peer disconnected" },
	[FABRIC_EV_TIMEWAIT_EXIT] = { -ECONNRESET, "the connection had ended" },
	[FABRIC_EV_ADDRESS_CHANGE] = { -ENETRESET, "the local address moved to another device" },
	[FABRIC_EV_DEVICE_REMOVAL] = { -ENODEV, "the RDMA device failed or was removed" },
	[FABRIC_EV_NO_RESOURCES] = { -ENOMEM, "no resources for the connection" },
	[FABRIC_EV_FAULT] = { -EPROTO, "the connection failed" },
};

enum fabric_state fabric_next_state(enum fabric_state state, enum fabric_event event)
{
	return next_state[state][event];
}

int fabric_event_code(enum fabric_event event)
{
	return endings[event].code;
}

const char *fabric_event_text(enum fabric_event event)
{
	return endings[event].text;
}
