#include "server/api/api.h"

#include <fcntl.h>
#include <gnutls/abstract.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "server/acceptor.h"
#include "server/api/attempts.h"
#include "server/api/call.h"
#include "server/control.h"
#include "server/http.h"
#include "server/refusals.h"

#define CONNECTIONS_MAX 256
#define PATIENCE_S 30
#define HEADER_BYTES_MAX (32 * KIB)
#define STACK_BYTES (2 * MIB) /* jansson parses by recursion, up to 2,048 levels. */
#define CHAIN_MAX 16
#define NICENESS 10
#define DRAIN_SILENCE_NS (250 * NS_PER_MS)
#define DRAIN_POLL_MS 5
#define TLS_VERSIONS "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"

struct api {
	struct server *server;
	struct acceptor acceptor;
	struct MHD_Daemon *daemon;
	struct http_peers peers;
	struct attempts attempts;
	atomic_bool is_held;
	_Atomic uint64_t accepted_ns; /* The library takes a moment to make a peer of a socket. */
};

/* One request. It belongs to its connection's thread. */
struct exchange {
	struct api_call call;
	struct api *api;
	struct address peer;
	const char *offered; /* The token. */
	struct api_token token;
	char *target, *body;
	bool has_begun;
};

/* GnuTLS gives a certificate's callback no context, and a process has one API. */
static struct server *tls_server;

/* Each handshake takes the pair that is configured then, so a reload renews it. */
static int give_certificate(gnutls_session_t session, const struct gnutls_cert_retr_st *request,
			    gnutls_pcert_st **chain, unsigned *chain_length,
			    gnutls_ocsp_data_st **ocsp, unsigned *ocsp_length,
			    gnutls_privkey_t *key, unsigned *flags)
{
	pthread_mutex_lock(&tls_server->lock);

	char *certificate_text = must(strdup(tls_server->config->api.certificate ?: "")),
	     *key_text = must(strdup(tls_server->config->api.key ?: ""));

	pthread_mutex_unlock(&tls_server->lock);
	*chain = must(gnutls_calloc(CHAIN_MAX, sizeof(**chain)));
	*chain_length = CHAIN_MAX;
	*ocsp_length = 0;
	*flags = GNUTLS_CERT_RETR_DEINIT_ALL;
	if (gnutls_privkey_init(key))
		abort();

	bool failed =
		gnutls_privkey_import_x509_raw(
			*key, &(gnutls_datum_t){ (uint8_t *)key_text, (unsigned)strlen(key_text) },
			GNUTLS_X509_FMT_PEM, NULL, 0) ||
		gnutls_pcert_list_import_x509_raw(
			*chain, chain_length,
			&(gnutls_datum_t){ (uint8_t *)certificate_text,
					   (unsigned)strlen(certificate_text) },
			GNUTLS_X509_FMT_PEM, GNUTLS_X509_CRT_LIST_SORT);

	explicit_bzero(key_text, strlen(key_text));
	free(key_text);
	free(certificate_text);
	if (!failed)
		return 0;
	gnutls_privkey_deinit(*key);
	gnutls_free(*chain);
	*key = NULL;
	*chain_length = 0;
	return -1;
}

struct attachment {
	struct main_call call;
	int fd;
};

static void attach(struct main_call *call)
{
	control_connections_add(control_clients(call->server->control),
				container_of(call, struct attachment, call)->fd);
	server_main_call_done(call);
}

static json_t *ask(struct api_call *call, const json_t *request)
{
	struct server *server = container_of(call, struct exchange, call)->api->server;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) {
		error_format(&call->err, -EAGAIN, "cannot make a socket: %s; try again later",
			     strerror(errno));
		return NULL;
	}

	struct attachment attachment = { .fd = ends[1] };

	fcntl(ends[1], F_SETFL, O_NONBLOCK);
	server_call_on_main_loop(server, &attachment.call, attach);

	json_t *reply = control_exchange(ends[0], request, &call->err);

	close(ends[0]);
	return reply;
}

static bool knows_token(void *context)
{
	struct exchange *exchange = context;
	struct server *server = exchange->api->server;

	pthread_mutex_lock(&server->lock);

	const struct api_token *token = api_secrets_find(&server->config->api, exchange->offered);

	if (token)
		exchange->token = *token;
	pthread_mutex_unlock(&server->lock);
	return token;
}

/* RFC 6750 section 2.1. */
static int authenticate(struct exchange *exchange, struct MHD_Connection *connection)
{
	const char *header = MHD_lookup_connection_value(connection, MHD_HEADER_KIND,
							 MHD_HTTP_HEADER_AUTHORIZATION);
	struct http_peer *peer = http_peer_of(connection);
	struct error *err = &exchange->call.err;

	if (!header && api_call_is_public(exchange->call.method, exchange->target))
		return 0;
	if (!header || strncasecmp(header, "Bearer ", strlen("Bearer ")) != 0)
		return error_set(err, REFUSED_TOKEN,
				 "send a token, as 'Authorization: Bearer TOKEN'");

	/* A token that a shell has read from a file with CRLF still has its CR. */
	const char *start = header + strlen("Bearer") + strspn(header + strlen("Bearer"), " \t");
	size_t length = strlen(start);

	while (length && strchr(" \t\r", start[length - 1]))
		length--;

	char *offered = must(strndup(start, length));

	exchange->offered = offered;

	int code = attempts_try(&exchange->api->attempts, &exchange->peer, peer->is_trusted,
				knows_token, exchange);

	free(offered);
	http_peers_touch(&exchange->api->peers, peer, code ? HTTP_DISTRUSTED : HTTP_TRUSTED);
	if (code) {
		log_limited("api: %s has sent a wrong token",
			    address_host_text(&exchange->peer).text);
		return error_set(err, code,
				 code == REFUSED_TOKEN ? "the token is wrong"
						       : "too many wrong tokens have come from "
							 "this address; wait, and check the token");
	}
	exchange->call.may_change = !exchange->token.is_read_only;
	return 0;
}

static int refuse_length(struct exchange *exchange)
{
	return error_set(&exchange->call.err, REFUSED_TOO_LARGE, "a body has up to %zu KiB",
			 API_BODY_BYTES_MAX / KIB);
}

/* Looks at the headers, so that no body is taken from a stranger. */
static int begin(struct exchange *exchange, struct MHD_Connection *connection, const char *method)
{
	const char *length = MHD_lookup_connection_value(connection, MHD_HEADER_KIND,
							 MHD_HTTP_HEADER_CONTENT_LENGTH);

	exchange->has_begun = true;
	exchange->call = (struct api_call){ method, exchange->target, .ask = ask };
	if (authenticate(exchange, connection))
		return exchange->call.err.code;
	return length && strtoull(length, NULL, 10) > API_BODY_BYTES_MAX ? refuse_length(exchange)
									 : 0;
}

static enum MHD_Result respond(struct exchange *exchange, struct MHD_Connection *connection)
{
	const struct api_call *call = &exchange->call;
	size_t length = 0;
	char *text = call->answer ? control_line(json_incref(call->answer), &length) : NULL;
	struct MHD_Response *response =
		must(MHD_create_response_from_buffer(length, text, MHD_RESPMEM_MUST_FREE));

	if (text)
		MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, "application/json");
	MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
	if (call->status == MHD_HTTP_UNAUTHORIZED)
		MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
	if (call->status == MHD_HTTP_METHOD_NOT_ALLOWED)
		MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, call->allowed);
	if (call->status == MHD_HTTP_TOO_MANY_REQUESTS ||
	    call->status == MHD_HTTP_SERVICE_UNAVAILABLE)
		MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "2");
	if (exchange->api->is_held)
		MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");

	enum MHD_Result result = MHD_queue_response(connection, call->status, response);

	MHD_destroy_response(response);
	return result;
}

/* A caller can repeat a refusal as fast as it likes, so those are limited. */
static void log_change(const struct exchange *exchange)
{
	const struct api_call *call = &exchange->call;
	char *fields = json_object_size(call->fields) ? must(json_dumps(call->fields, JSON_COMPACT))
						      : NULL;
	struct address_text peer = address_host_text(&exchange->peer);

	if (call->status < MHD_HTTP_BAD_REQUEST)
		log_news("api: %s at %s: %s %.400s%s%.400s: %u", exchange->token.name, peer.text,
			 call->method, call->target, fields ? " " : "", fields ?: "", call->status);
	else
		log_limited("api: %s at %s: %.20s %.400s: %u, %s", exchange->token.name, peer.text,
			    call->method, call->target, call->status, call->err.text);
	free(fields);
}

/* A chunked body states no length. The library cannot answer amid one, so a little more is let
 * pass. */
static bool take_body(struct exchange *exchange, const char *upload, size_t upload_bytes)
{
	struct api_call *call = &exchange->call;
	size_t before = call->body_bytes;

	call->body_bytes += upload_bytes;
	if (call->body_bytes > API_BODY_BYTES_MAX) {
		refuse_length(exchange);
		return call->body_bytes <= 16 * API_BODY_BYTES_MAX;
	}
	call->body = exchange->body = must(realloc(exchange->body, call->body_bytes));
	memcpy(exchange->body + before, upload, upload_bytes);
	return true;
}

static enum MHD_Result serve(void *context, struct MHD_Connection *connection, const char *url,
			     const char *method, const char *version, const char *upload,
			     size_t *upload_bytes, void **state)
{
	struct exchange *exchange = *state;
	struct http_peers *peers = &exchange->api->peers;
	struct api_call *call = &exchange->call;
	size_t taken = *upload_bytes;

	*upload_bytes = 0;
	if (!exchange->has_begun && begin(exchange, connection, method) == 0)
		return MHD_YES;
	if (taken)
		return take_body(exchange, upload, taken) ? MHD_YES : MHD_NO;
	if (call->err.code) {
		api_call_refuse(call);
		return respond(exchange, connection);
	}
	if (!http_peers_touch(peers, http_peer_of(connection), HTTP_BUSY))
		return MHD_NO;
	api_call_run(call);
	if (api_call_changes(method))
		log_change(exchange);
	http_peers_touch(peers, http_peer_of(connection), HTTP_HEARD);
	return respond(exchange, connection);
}

/* Only this callback sees the target before the library has decoded it. */
static void *open_exchange(void *api, const char *target, struct MHD_Connection *connection)
{
	struct exchange *exchange = NEW(struct exchange);

	exchange->api = api;
	exchange->target = must(strdup(target ?: ""));
	address_from(&exchange->peer,
		     MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)
			     ->client_addr);
	http_peers_touch(&exchange->api->peers, http_peer_of(connection), HTTP_HEARD);
	return exchange;
}

static void close_exchange(void *unused, struct MHD_Connection *connection, void **state,
			   enum MHD_RequestTerminationCode how)
{
	struct exchange *exchange = *state;

	if (!exchange)
		return;
	api_call_end(&exchange->call);
	free(exchange->target);
	free(exchange->body);
	free(exchange);
	*state = NULL;
}

/* It runs on the library's own thread, whose priority each connection's inherits. */
static void track_connection(void *peers, struct MHD_Connection *connection, void **context,
			     enum MHD_ConnectionNotificationCode event)
{
	if (event == MHD_CONNECTION_NOTIFY_STARTED && gettid() != getpid())
		setpriority(PRIO_PROCESS, (id_t)gettid(), NICENESS);
	http_peers_track(peers, connection, context, event);
}

/* The library closes the socket if it fails. */
static void accepted(struct acceptor *acceptor, int fd)
{
	struct api *api = container_of(acceptor, struct api, acceptor);
	struct address own, peer = { 0 };

	sys->socket_names(fd, &own.any, &peer.any, sizeof(peer));
	api->accepted_ns = sys->now_ns();
	if (peer.any.sa_family)
		MHD_add_connection(api->daemon, fd, &peer.any, address_length(&peer));
	else
		close(fd);
}

static struct MHD_Daemon *start_daemon(struct api *api)
{
	struct MHD_OptionItem tls[] = { { MHD_OPTION_HTTPS_CERT_CALLBACK2, 0,
					  (void *)give_certificate },
					{ MHD_OPTION_HTTPS_PRIORITIES, 0, TLS_VERSIONS },
					{ MHD_OPTION_END, 0, NULL } };
	bool has_tls = api->server->fixed.api_has_tls;

	tls_server = api->server;
	return MHD_start_daemon(
		MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD |
			MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC | (has_tls ? MHD_USE_TLS : 0),
		0, NULL, NULL, serve, NULL, MHD_OPTION_URI_LOG_CALLBACK, open_exchange, api,
		MHD_OPTION_NOTIFY_COMPLETED, close_exchange, NULL, MHD_OPTION_NOTIFY_CONNECTION,
		track_connection, &api->peers, MHD_OPTION_CONNECTION_LIMIT, 2 * CONNECTIONS_MAX,
		MHD_OPTION_CONNECTION_TIMEOUT, PATIENCE_S, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
		HEADER_BYTES_MAX, MHD_OPTION_THREAD_STACK_SIZE, STACK_BYTES, MHD_OPTION_ARRAY,
		has_tls ? tls : tls + 2, MHD_OPTION_END);
}

int api_open(struct server *server, struct error *err)
{
	if (!server->fixed.api.any.sa_family)
		return 0;
	if (!server->control)
		return error_set(err, -EBUSY, "api: %s; give this server a state-dir of its own",
				 server->uncontrolled.text);

	int fd = http_listen(server, "api", server->fixed.api, &server->api_port, err);

	if (fd < 0)
		return fd;

	struct api *api = NEW(struct api);

	*api = (struct api){ server, .acceptor = { server->main_loop, .accepted = accepted } };
	acceptor_init(&api->acceptor, fd);
	http_peers_init(&api->peers, CONNECTIONS_MAX);
	attempts_init(&api->attempts);
	if ((api->daemon = start_daemon(api))) {
		server->api = api;
		return 0;
	}
	close(fd);
	free(api);
	return error_set(err, -EIO, "api: cannot start; check ulimit -n and -u");
}

void api_release(struct api *api)
{
	if (!api)
		return;
	api->is_held = false;
	acceptor_start(&api->acceptor);
}

void api_hold(struct api *api)
{
	if (!api)
		return;
	api->is_held = true;
	acceptor_stop(&api->acceptor);
}

bool api_drain(struct api *api)
{
	if (!api)
		return true;
	http_peers_evict(&api->peers, DRAIN_SILENCE_NS);
	return !api->peers.open_count && sys->now_ns() - api->accepted_ns > DRAIN_SILENCE_NS;
}

int api_socket(const struct api *api)
{
	return api->acceptor.listener.fd;
}

void api_close(struct api *api)
{
	if (!api)
		return;
	while (!api_drain(api))
		loop_turn(api->server->main_loop, DRAIN_POLL_MS);
	MHD_stop_daemon(api->daemon);
	close(api_socket(api));
	free(api);
}
