/* The session: paths that come and go, and its end. */
#include "base/log.h"
#include "rtrs/client/path.h"

#define PAUSE_FIRST_MS 100
#define PAUSE_LAST_MS 3200

static void finish(struct task *task)
{
	struct rtrs_client *client = container_of(task, struct rtrs_client, finish);

	for (unsigned i = 0; i < client->route_count; i++)
		if (client->routes[i].path)
			return;
	for (unsigned chunk = 0; chunk < client->depth; chunk++) {
		struct rtrs_call *call = client->calls[chunk];

		client->calls[chunk] = NULL;
		if (call)
			call->done(call, -ECONNRESET);
	}
	task_cancel(task);
	client->closed(client);
}

void rtrs_client_close(struct rtrs_client *client)
{
	client->closing = true;
	for (unsigned i = 0; i < client->route_count; i++) {
		timer_stop(&client->routes[i].retry);
		if (client->routes[i].path)
			rtrs_client_path_fail(client->routes[i].path, -ECANCELED, "closed");
	}
	loop_defer(client->loop, &client->finish);
}

static void become_ready(struct rtrs_client *client, const struct rtrs_client_path *path)
{
	client->is_ready = true;
	client->answer = path->answer;
	client->depth = path->slot_count;
	client->data_bytes = (uint32_t)MIN(from_le32(path->answer.max_io_size) & ~(4 * KIB - 1),
					   RTRS_DATA_BYTES);
	client->carrier = fabric_provider_name(path->conns[CALLS]);
	for (unsigned chunk = client->depth; chunk--;)
		client->free_chunks[client->free_count++] = chunk;
	client->ready(client);
}

void rtrs_client_path_up(struct rtrs_client_path *path)
{
	struct rtrs_client *client = path->route->client;

	path->route->pause_ms = 0;
	/* The server may still have an earlier client's paths, with requests yet to arrive. */
	if (client->had_predecessor)
		path->fences_owed = (1U << client->route_count) - 1;
	if (!client->is_ready)
		become_ready(client, path);
	else if (memcmp(&client->answer, &path->answer, offsetof(struct rtrs_answer, flags)) != 0 ||
		 path->slot_count < client->depth)
		rtrs_client_path_fail(path, -EPROTO,
				      "it leads to another server than the first path");
	else
		rtrs_client_resend(client);
}

void rtrs_client_path_down(struct rtrs_route *route, bool was_live, const struct error *error)
{
	struct rtrs_client *client = route->client;
	bool hope = false;

	route->path = NULL;
	client->had_predecessor |= was_live;
	for (struct rtrs_route *other = client->routes;
	     other < client->routes + client->route_count; other++) {
		/* Until there is a session, a path that is still joining may bring one. */
		hope |= client->is_ready ? rtrs_route_live(other) : other->path || !other->client;
		if (other->path && was_live)
			other->path->fences_owed |= 1U << (route - client->routes);
	}
	if (!client->closing && !hope)
		client->error = *error;
	if (client->closing || !hope) {
		rtrs_client_close(client);
		return;
	}
	if (!route->pause_ms)
		log_limited("%s: %s; using the other paths", address_text(&route->address).text,
			    error->text);
	route->pause_ms = CLAMP(2 * route->pause_ms, PAUSE_FIRST_MS, PAUSE_LAST_MS);
	timer_start(client->loop, &route->retry, route->pause_ms);
	rtrs_client_resend(client);
}

/* Before there is a session each route has one try, so that failing routes cannot keep it alive. */
static void retry(struct timer *timer)
{
	struct rtrs_route *route = container_of(timer, struct rtrs_route, retry);

	if (route->client->is_ready)
		rtrs_route_connect(route);
	else
		timer_start(route->client->loop, timer, route->pause_ms);
}

void rtrs_client_open(struct rtrs_client *client)
{
	client->finish.run = finish;
	client->had_predecessor = *client->reconnects;
	for (unsigned i = 0; i < client->route_count; i++) {
		client->routes[i].client = client;
		client->routes[i].retry.expired = retry;
		rtrs_route_connect(&client->routes[i]);
	}
}
