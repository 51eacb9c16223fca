/* Finding a path that serves, and making sure that it leads to the same disk. */
#include "initiator/session.h"

#include "base/log.h"
#include "base/sys.h"
#include "volume/identity.h"

#define PAUSE_FIRST_MS 50
#define PAUSE_LAST_MS 1000
/* The time for one of several routes. It doubles with each round. */
#define ATTEMPT_FIRST_MS 5000
/* How long to look for an optimized path, with another at hand. */
#define FALLBACK_MS 5000
/* While a disk moves, every path may say for a moment that it stands by. */
#define HANDOVER_MS 5000
/* By now a target has ended a connection on which it hears nothing. */
#define DEAD_HOST_MS 120000

static struct session *session_of(struct path *path)
{
	return container_of(path, struct session, path);
}

static void close_path(struct session *session, int code, const char *why)
{
	if (!session->path.error.code)
		error_format(&session->path.error, code, "%s", why);
	session->initiator->close(&session->path);
}

static bool has_name(const struct disk_info *info)
{
	return !uuid_is_null(info->uuid) || !all_zero(info->nguid, sizeof(info->nguid));
}

static bool same_disk(const struct disk_info *before, const struct disk_info *now)
{
	bool named = has_name(before);

	return uuid_compare(before->uuid, now->uuid) == 0 &&
	       memcmp(before->nguid, now->nguid, sizeof(now->nguid)) == 0 &&
	       (named || strcmp(before->serial, now->serial) == 0) &&
	       (named || *before->serial || before->size_bytes <= now->size_bytes) &&
	       before->block_size == now->block_size;
}

static uint64_t ms_since(uint64_t then_ns)
{
	return (sys->now_ns() - then_ns) / NS_PER_MS;
}

/* The round's next route, or NULL. A disk that cannot be recognized is not looked for elsewhere. */
static struct route *next_route(struct session *session)
{
	const struct initiator_options *options = &session->options;
	uint64_t limit_ms = MAX(options->reconnect_ms, session->opened ? 0 : options->timeout_ms);

	if (session->identified && !has_name(&session->info) && !*session->info.serial)
		return NULL;
	if (session->fallback && ms_since(session->fallback_ns) >= FALLBACK_MS)
		return NULL;
	/* The user's own addresses each get a try. A target's must not prolong the search. */
	if ((session->identified || session->has_offers) &&
	    ms_since(session->search_ns) >= limit_ms)
		return NULL;
	return routes_next(&session->routes);
}

/* Takes what a target says whether or not it serves: it has let us in, at least. */
static void hear_target(struct session *session)
{
	const struct path *path = &session->path;

	for (size_t i = 0; i < path->offer_count; i++)
		routes_learn(&session->routes, &path->offers[i], &path->address);
	session->has_offers = true;
	/* The new connection has replaced the one that was lost there. */
	if (session->route == session->home)
		session->unfenced_until_ns = 0;
	session->route->verdict = path->access == PATH_TRANSITIONING ? ROUTE_TRANSITIONING
				  : path->access >= PATH_STANDBY     ? ROUTE_STANDBY
				  : !path->fences && sys->now_ns() < session->unfenced_until_ns
					  ? ROUTE_UNFENCED
					  : ROUTE_SERVES;
}

static void use_path(struct session *session)
{
	const struct path *path = &session->path;

	if (session->route != session->home)
		log_limited("%s: using this path instead of %s", address_text(&path->address).text,
			    address_text(&session->home->address).text);
	timer_stop(&session->timer);
	session->reconnects += session->opened;
	session->opened = true;
	session->home = session->route;
	session->unfenced_until_ns = 0;
	session->leaving = false;
	session->info = path->info;
	for (int op = BLOCK_READ; op <= BLOCK_WRITE && path->info.carries_pi; op++)
		session->info.limit_bytes[op] = path->info.limit_bytes[op] /
						(path->info.block_size + PI_BYTES) *
						path->info.block_size;
	session->info.read_only |= session->options.access == ACCESS_MODE_READ;
	session->state = SESSION_READY;
	loop_defer(session->loop, &session->pump);
}

static void path_ready(struct path *path)
{
	struct session *session = session_of(path);

	if (session->identified && !same_disk(&session->info, &path->info)) {
		path->hopeless = true;
		close_path(session, -ESTALE,
			   "another disk answers at this URL now, so nothing more was sent to it");
		return;
	}
	if (!session->identified) {
		session->identified = true;
		session->info = path->info;
		session->home = session->route;
	}
	hear_target(session);
	if (session->route->verdict != ROUTE_SERVES) {
		close_path(session, -ENOLINK, "the disk is not served through this path");
	} else if (path->access == PATH_OPTIMIZED || !next_route(session)) {
		use_path(session);
	} else {
		if (!session->fallback) {
			session->fallback = session->route;
			session->fallback_ns = sys->now_ns();
		}
		close_path(session, -ENOLINK, "it is not optimized");
	}
}

static void path_found(struct path *path, const char *url)
{
	struct session *session = session_of(path);

	timer_start(session->loop, &session->timer, session->options.timeout_ms);
	session->found(session->found_context, url);
}

static void path_closed(struct path *path);

static void open_path(struct session *session, struct route *route)
{
	static const struct path_ops ops = { path_ready, path_found, path_closed };
	/* One silent address must not use up the time that the others need. */
	bool hurried = (session->identified || session->has_offers) && session->routes.count > 1;

	session->route = route;
	route->visited = true;
	route->verdict = ROUTE_UNTRIED;
	session->path = (struct path){
		.ops = &ops,
		.loop = session->loop,
		.fabric = session->fabric,
		.options = &session->options,
		.url = &session->url,
		.address = route->address,
		.session_id = session->id,
		.attempts = &session->attempts,
		.before = session->opened ? &session->info : NULL,
		.wants_offers = !session->has_offers,
		.discover = session->found,
	};
	session->state = SESSION_CONNECTING;
	timer_start(session->loop, &session->timer,
		    hurried ? session->attempt_ms : session->options.timeout_ms);
	session->initiator->open(&session->path);
}

static void begin_search(struct session *session)
{
	session->search_ns = sys->now_ns();
	session->pause_ms = PAUSE_FIRST_MS;
	session->attempt_ms = MIN(ATTEMPT_FIRST_MS, session->options.timeout_ms);
	for (size_t i = 0; i < session->routes.count; i++)
		session->routes.all[i].verdict = ROUTE_UNTRIED;
}

static void begin_round(struct session *session)
{
	routes_begin_round(&session->routes);
	session->fallback = NULL;
	session->has_offers = false;
	open_path(session, session->home);
}

static void end(struct session *session)
{
	timer_stop(&session->timer);
	session->state = SESSION_ENDED;
	loop_defer(session->loop, &session->pump);
}

static size_t count_resting(const struct routes *routes)
{
	return routes_with(routes, ROUTE_STANDBY) + routes_with(routes, ROUTE_TRANSITIONING);
}

static void give_up(struct session *session)
{
	const struct routes *routes = &session->routes;
	struct address_text home = address_text(&session->home->address);

	if (routes_with(routes, ROUTE_UNFENCED))
		error_format(&session->error, -ETIMEDOUT,
			     "%s: the connection was lost with a write that may still land, so no "
			     "other path was used; a longer --reconnect would wait that out",
			     home.text);
	else if (routes_with(routes, ROUTE_TRANSITIONING))
		error_format(
			&session->error, -ENOLINK,
			"%s: the disk's paths were still changing state when --reconnect ran out",
			home.text);
	else if (routes_with(routes, ROUTE_STANDBY) && !routes_with(routes, ROUTE_UNTRIED))
		error_format(
			&session->error, -ENOLINK,
			"%s: every path that leads to the disk is on standby (%zu of %zu known "
			"addresses); make one active, or name it with --path",
			home.text, count_resting(routes), routes->count);
	else
		error_format(&session->error, session->failure.code, "%s: %s%s",
			     address_text(&session->failed_address).text,
			     session->opened ? "the connection was lost and did not come back: "
					     : "",
			     session->failure.text);
	end(session);
}

/* A first open waits only for a disk that is there, and is likely to be served soon. */
static uint64_t patience_ms(const struct session *session)
{
	const struct routes *routes = &session->routes;

	if (session->opened || routes_with(routes, ROUTE_TRANSITIONING) ||
	    (count_resting(routes) && routes_with(routes, ROUTE_FAILED)))
		return session->options.reconnect_ms;
	return count_resting(routes) ? MIN(HANDOVER_MS, session->options.reconnect_ms) : 0;
}

static void await_round(struct session *session)
{
	if (ms_since(session->search_ns) >= patience_ms(session)) {
		give_up(session);
		return;
	}
	session->state = SESSION_WAITING;
	timer_start(session->loop, &session->timer, session->pause_ms);
	session->pause_ms = MIN(2 * session->pause_ms, PAUSE_LAST_MS);
}

static void search_on(struct session *session)
{
	struct route *route = next_route(session);

	if (route) {
		open_path(session, route);
	} else if (session->fallback) {
		/* With every route visited, it is taken this time. */
		for (size_t i = 0; i < session->routes.count; i++)
			session->routes.all[i].visited = true;
		route = session->fallback;
		session->fallback = NULL;
		open_path(session, route);
	} else {
		session->attempt_ms = MIN(2 * session->attempt_ms, session->options.timeout_ms);
		await_round(session);
	}
}

static void path_lost(struct session *session)
{
	const struct path *path = &session->path;

	begin_search(session);
	session->route->verdict = path->error.code == -ENOLINK ? ROUTE_STANDBY : ROUTE_FAILED;
	if (session->options.reconnect_ms)
		log_limited("%s: %s; reconnecting", address_text(&path->address).text,
			    path->error.text);
	await_round(session);
}

static void attempt_failed(struct session *session)
{
	const struct path *path = &session->path;

	if (path->hopeless) {
		session->route->verdict = ROUTE_BARRED;
		log_limited("%s: not using this path: %s", address_text(&path->address).text,
			    path->error.code == -ESTALE ? "it leads to another disk"
							: path->error.text);
	} else if (path->error.code != -ENOLINK) {
		session->route->verdict = ROUTE_FAILED;
	} else if (session->route->verdict == ROUTE_UNTRIED) {
		hear_target(session); /* In its state, it would not even describe the disk. */
	}
	/* The server is gone, and its connections with it. */
	if (session->route == session->home && path->nobody_listens)
		session->unfenced_until_ns = 0;
	search_on(session);
}

static void path_closed(struct path *path)
{
	struct session *session = session_of(path);
	bool decisive = session->route == session->home || !session->identified;

	if (decisive) {
		session->failure = path->error;
		session->failed_address = path->address;
	}
	if (session->error.code || !path->error.code) {
		end(session);
	} else if (path->hopeless && decisive) {
		error_format(&session->error, path->error.code, "%s: %s",
			     address_text(&path->address).text, path->error.text);
		end(session);
	} else if (session->state == SESSION_READY) {
		path_lost(session);
	} else {
		attempt_failed(session);
	}
}

/* An NVMe target may take two keep-alive periods, and each is at least two time-outs long. */
void session_lost_change(struct session *session)
{
	session->unfenced_until_ns =
		sys->now_ns() + MAX(DEAD_HOST_MS, 4 * session->options.timeout_ms) * NS_PER_MS;
}

void session_watch_requests(struct session *session)
{
	uint64_t oldest_ns = session_oldest_request_ns(session);

	/* Every request has its answer, so none can land after its retry on the next path. */
	if (!oldest_ns && session->leaving)
		close_path(session, -ENOLINK, "the disk is no longer served through this path");
	if (!oldest_ns || timer_running(&session->timer))
		return;
	uint64_t age_ms = (MAX(session->loop->now_ns, oldest_ns) - oldest_ns) / NS_PER_MS;
	if (age_ms < session->options.timeout_ms)
		timer_start(session->loop, &session->timer, session->options.timeout_ms - age_ms);
	else
		close_path(session, -ETIMEDOUT, "a request got no answer in time");
}

static void timer_expired(struct timer *timer)
{
	struct session *session = container_of(timer, struct session, timer);

	if (session->state == SESSION_WAITING)
		begin_round(session);
	else if (session->state == SESSION_CONNECTING)
		close_path(session, -ETIMEDOUT, "the target did not answer in time");
	else
		session_watch_requests(session);
}

static int add_given_routes(struct session *session)
{
	const struct initiator_options *options = &session->options;
	uint16_t port = session->url.port ? session->url.port : session->initiator->default_port;
	struct address addresses[SESSION_ADDRESSES_MAX + INITIATOR_PATHS_MAX];
	int count = address_resolve(addresses, SESSION_ADDRESSES_MAX, session->url.host,
				    &session->error);

	if (count < 0)
		return count;
	for (unsigned i = 0; i < options->path_count && !session->initiator->joins_paths; i++)
		addresses[count++] = options->paths[i];
	for (int i = 0; i < count; i++) {
		if (!address_port(&addresses[i]))
			address_set_port(&addresses[i], port);
		routes_add(&session->routes, &addresses[i]);
	}
	session->home = session->routes.all;
	return 0;
}

int session_open(struct session *session, const struct initiator *initiator, const struct url *url,
		 const struct initiator_options *options, void (*found)(void *, const char *),
		 void *context)
{
	*session = (struct session){
		.initiator = initiator,
		.options = *options,
		.url = *url,
		.found = found,
		.found_context = context,
		.state = SESSION_ENDED,
		.timer.expired = timer_expired,
	};
	session_requests_init(session);
	identity_random_uuid(session->id);
	if (*url->user && !initiator->takes_account)
		return error_set(&session->error, -EINVAL,
				 "this kind of URL takes no user or secret before '@'");
	if (url->segment_count > URL_SEGMENTS_MAX && !initiator->takes_long_names)
		return error_set(&session->error, -EINVAL,
				 "the URL has too many parts; write a '/' in a name as %%2F");
	/* Ignoring the key would let the user believe that the connection is encrypted. */
	if (options->credentials.tls.length && !initiator->takes_tls)
		return error_set(&session->error, -EINVAL,
				 "only an nvme+tcp:// URL takes a TLS key");
	if (initiator->check_url(url, options, found, &session->error))
		return session->error.code;
	if (add_given_routes(session) || loop_create(&session->loop, &session->error))
		return session->error.code;
	session->loops = loop_pool_create_single(session->loop);
	session->fabric = fabric_create(session->loop, session->loops, &options->fabric);

	begin_search(session);
	begin_round(session);
	while (session->state == SESSION_CONNECTING || session->state == SESSION_WAITING)
		loop_turn(session->loop, -1);
	return session->error.code;
}

void session_close(struct session *session)
{
	if (!session->loop)
		return;
	if (!session->error.code)
		error_format(&session->error, -ECANCELED, "the disk was closed");
	if (session->state == SESSION_WAITING)
		end(session);
	else if (session->state != SESSION_ENDED)
		close_path(session, -ECANCELED, "closed");
	while (session->state != SESSION_ENDED || !fabric_idle(session->fabric))
		loop_turn(session->loop, -1);
	loop_turn(session->loop, 0);
	session_requests_free(session);
	fabric_destroy(session->fabric);
	loop_pool_destroy(session->loops);
	loop_destroy(session->loop);
}
