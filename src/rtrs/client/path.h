/* One path of a session, within the client. */
#pragma once

#include "rtrs/client/client.h"

enum {
	CONTROL,
	CALLS,
	CONNECTIONS
};

/* A chunk as one path sees it. A call is done once it has been both sent and answered. */
struct rtrs_slot {
	struct rtrs_client_path *path;
	struct rtrs_signal request;
	uint64_t address;
	uint32_t key;
	bool answered;
	int status;
};

/* Freed when its connections have closed. */
struct rtrs_client_path {
	struct rtrs_route *route;
	struct rtrs_connect greeting;
	struct rtrs_answer answer;
	enum {
		PATH_JOINING,
		PATH_LIVE,
		PATH_CLOSING
	} state;
	bool was_live;
	struct error error;

	struct fabric_conn *conns[CONNECTIONS];
	unsigned conns_open;
	struct timer deadline;
	struct rtrs_heartbeat heartbeat;
	struct fabric_op info_op;

	struct fabric_region buffers; /* A chunk's worth for each slot. */
	unsigned slot_count, in_flight;
	struct rtrs_slot slots[RTRS_CLIENT_DEPTH_MAX];

	unsigned fences_owed; /* A bit for each route. */
	struct rtrs_signal fences[RTRS_CLIENT_PATHS_MAX];
};

/* path.c */
void rtrs_route_connect(struct rtrs_route *route);
void rtrs_route_id(const struct rtrs_route *route, uint8_t id[16]);
void rtrs_client_path_fail(struct rtrs_client_path *path, int code, const char *why);

/* client.c */
void rtrs_client_path_up(struct rtrs_client_path *path);
void rtrs_client_path_down(struct rtrs_route *route, bool was_live, const struct error *error);

/* calls.c */
void rtrs_client_answered(struct rtrs_client_path *path, const struct fabric_message *message,
			  uint32_t payload);

/* Sends the calls that wait for a path, if there is one. */
void rtrs_client_resend(struct rtrs_client *client);

static inline bool rtrs_route_live(const struct rtrs_route *route)
{
	return route->path && route->path->state == PATH_LIVE;
}
