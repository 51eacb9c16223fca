/* The states of a connection, for both sides and every provider. */
#pragma once

#include "base/util.h"

enum fabric_state {
	FABRIC_INVALID, /* In the table: the event cannot happen in that state, so it is our bug. */
	FABRIC_NEW,
	FABRIC_RESOLVING_ADDRESS,
	FABRIC_RESOLVING_ROUTE,
	FABRIC_CONNECTING,
	FABRIC_ARRIVING,  /* A peer has connected, and its request is not complete yet. */
	FABRIC_REQUESTED, /* The protocol accepts, rejects or moves it. */
	FABRIC_MOVING,	  /* On its way to another loop, where it arrives again. */
	FABRIC_ACCEPTING,
	FABRIC_LIVE,
	FABRIC_DRAINING,
	FABRIC_CLOSED,
	FABRIC_STATE_COUNT,
};

enum fabric_event {
	FABRIC_EV_CONNECT,
	FABRIC_EV_ADDRESS_RESOLVED,
	FABRIC_EV_ROUTE_RESOLVED,
	FABRIC_EV_ARRIVAL,
	FABRIC_EV_REQUEST,
	FABRIC_EV_MOVE,
	FABRIC_EV_ACCEPT,
	FABRIC_EV_ESTABLISHED,
	FABRIC_EV_DRAINED,
	FABRIC_EV_RETRY, /* Drained, and another provider may reach the peer. */

	/* Each event from FABRIC_EV_CLOSE on ends a connection in any state, and is its `cause`. */
	FABRIC_EV_CLOSE, /* By this side's protocol. */
	FABRIC_EV_ADDRESS_ERROR,
	FABRIC_EV_ROUTE_ERROR,
	FABRIC_EV_UNREACHABLE,
	FABRIC_EV_REFUSED,  /* Nobody listens. */
	FABRIC_EV_REJECTED, /* By the peer's protocol, whose private data says why. */
	FABRIC_EV_CONNECT_ERROR,
	FABRIC_EV_TIMEOUT,
	FABRIC_EV_DISCONNECTED,
	FABRIC_EV_TIMEWAIT_EXIT,
	FABRIC_EV_ADDRESS_CHANGE,
	FABRIC_EV_DEVICE_REMOVAL,
	FABRIC_EV_NO_RESOURCES,
	FABRIC_EV_FAULT, /* A failed completion, or a peer that broke the transport's rules. */
	FABRIC_EVENT_COUNT,
};

enum fabric_state fabric_next_state(enum fabric_state state, enum fabric_event event);

/* For an event that ends a connection: its negative errno, and what it means in words. */
int fabric_event_code(enum fabric_event event);
const char *fabric_event_text(enum fabric_event event);
