/* Connecting, reconnecting, and making sure that it is still the same disk. */
#include "initiator/session.h"

#include "base/log.h"
#include "base/sys.h"
#include "volume/identity.h"

#define PAUSE_FIRST_MS 50
#define PAUSE_LAST_MS 1000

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

static bool same_disk(const struct disk_info *before, const struct disk_info *now)
{
	bool named = !uuid_is_null(before->uuid) || !all_zero(before->nguid, sizeof(before->nguid));

	return uuid_compare(before->uuid, now->uuid) == 0 &&
	       memcmp(before->nguid, now->nguid, sizeof(now->nguid)) == 0 &&
	       (named || strcmp(before->serial, now->serial) == 0) &&
	       (named || *before->serial || before->size_bytes <= now->size_bytes) &&
	       before->block_size == now->block_size;
}

static void path_ready(struct path *path)
{
	struct session *session = session_of(path);

	if (session->opened && !same_disk(&session->info, &path->info)) {
		path->hopeless = true;
		close_path(session, -ESTALE,
			   "another disk answers at this URL now, so nothing more was sent to it");
		return;
	}
	timer_stop(&session->timer);
	session->reconnects += session->opened;
	session->opened = true;
	session->info = path->info;
	for (int op = BLOCK_READ; op <= BLOCK_WRITE && path->info.carries_pi; op++)
		session->info.limit_bytes[op] = path->info.limit_bytes[op] /
						(path->info.block_size + PI_BYTES) *
						path->info.block_size;
	session->info.read_only |= session->options.access == ACCESS_MODE_READ;
	session->state = SESSION_READY;
	loop_defer(session->loop, &session->pump);
}

static void path_found(struct path *path, const char *url)
{
	struct session *session = session_of(path);

	timer_start(session->loop, &session->timer, session->options.timeout_ms);
	session->found(session->found_context, url);
}

static void path_closed(struct path *path);

static void open_path(struct session *session)
{
	static const struct path_ops ops = { path_ready, path_found, path_closed };

	session->path = (struct path){
		.ops = &ops,
		.loop = session->loop,
		.fabric = session->fabric,
		.options = &session->options,
		.url = &session->url,
		.address = session->addresses[session->address_at],
		.session_id = session->id,
		.attempts = &session->attempts,
		.before = session->opened ? &session->info : NULL,
		.discover = session->found,
	};
	session->state = SESSION_CONNECTING;
	timer_start(session->loop, &session->timer, session->options.timeout_ms);
	session->initiator->open(&session->path);
}

static void end(struct session *session)
{
	const struct path *path = &session->path;
	bool gave_up = session->opened && !path->hopeless;

	timer_stop(&session->timer);
	session->state = SESSION_ENDED;
	if (path->error.code && !session->error.code)
		error_format(&session->error, path->error.code, "%s: %s%s",
			     address_text(&path->address).text,
			     gave_up ? "the connection was lost and did not come back: " : "",
			     path->error.text);
	loop_defer(session->loop, &session->pump);
}

static void path_closed(struct path *path)
{
	struct session *session = session_of(path);
	uint64_t now_ns = sys->now_ns();

	if (session->state == SESSION_READY) {
		session->give_up_ns = now_ns + session->options.reconnect_ms * NS_PER_MS;
		session->pause_ms = PAUSE_FIRST_MS;
		if (!session->error.code && session->options.reconnect_ms)
			log_limited("%s: %s; reconnecting", address_text(&path->address).text,
				    path->error.text);
	}
	bool retry = !session->error.code && path->error.code && !path->hopeless;
	if (retry && !session->opened && session->address_at + 1 < session->address_count) {
		session->address_at++;
		open_path(session);
	} else if (retry && session->opened && now_ns < session->give_up_ns) {
		session->state = SESSION_WAITING;
		timer_start(session->loop, &session->timer, session->pause_ms);
		session->pause_ms = MIN(2 * session->pause_ms, PAUSE_LAST_MS);
	} else {
		end(session);
	}
}

void session_watch_requests(struct session *session)
{
	uint64_t oldest_ns = session_oldest_request_ns(session);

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
		open_path(session);
	else if (session->state == SESSION_CONNECTING)
		close_path(session, -ETIMEDOUT, "the target did not answer in time");
	else
		session_watch_requests(session);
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
	if (options->path_count && !initiator->takes_paths)
		return error_set(&session->error, -EINVAL,
				 "only an rnbd:// URL takes further paths");
	if (initiator->check_url(url, options, found, &session->error))
		return session->error.code;
	int count = address_resolve(session->addresses, SESSION_ADDRESSES_MAX, url->host,
				    &session->error);
	if (count < 0 || loop_create(&session->loop, &session->error))
		return session->error.code;
	session->address_count = (size_t)count;
	for (int i = 0; i < count; i++)
		address_set_port(&session->addresses[i],
				 url->port ? url->port : initiator->default_port);
	session->loops = loop_pool_create_single(session->loop);
	session->fabric = fabric_create(session->loop, session->loops, &options->fabric);

	open_path(session);
	while (session->state == SESSION_CONNECTING)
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
