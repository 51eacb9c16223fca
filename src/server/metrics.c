/*
 * Serves the metrics over HTTP, on libmicrohttpd's own thread. A reply is made piece by piece as
 * the client takes it, and scrapes take turns, so one that stalls costs little time and memory.
 */
#include <microhttpd.h>
#include <netinet/tcp.h>

#include "base/sys.h"
#include "server/exposition.h"
#include "server/offer.h"

/* The library's own limit is twice this, because it frees an evicted connection a little later. */
#define SCRAPERS_MAX 128
#define SCRAPER_PATIENCE_S 10

#define PIECE_BYTES (4 * KIB) /* One scrape's turn. */
#define UNSENT_BYTES_MAX \
	(16 * KIB) /* The kernel would otherwise take megabytes that nobody reads. */

/* One connection. libmicrohttpd says when to make and free it. */
struct scraper {
	struct list link; /* On no list once it has been evicted. */
	int fd;
};

/* One reply. libmicrohttpd says when to free it. */
struct scrape {
	struct server *server;
	struct scraper *scraper;
	struct exposition exposition;
	char *piece;
	size_t piece_bytes, taken_bytes;
};

/* The open connections, the longest silent first. A process has one metrics thread. */
static struct list scrapers = { &scrapers, &scrapers };

static void mark_active(struct scraper *scraper)
{
	if (!list_linked(&scraper->link))
		return;
	list_remove(&scraper->link);
	list_append(&scrapers, &scraper->link);
}

static void make_room(void)
{
	size_t count = 0;

	list_for_each (scraper, &scrapers, struct scraper, link)
		count++;
	/* The library finds the socket ended, and closes the connection. */
	if (count == SCRAPERS_MAX)
		shutdown(list_pop(&scrapers, struct scraper, link)->fd, SHUT_RDWR);
}

static void track_connection(void *unused, struct MHD_Connection *connection, void **context,
			     enum MHD_ConnectionNotificationCode event)
{
	struct scraper *scraper = *context;

	if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
		list_remove(&scraper->link);
		free(scraper);
		return;
	}
	make_room();
	*context = scraper = NEW(struct scraper);
	scraper->fd =
		MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
	list_append(&scrapers, &scraper->link);
}

static void make_piece(struct scrape *scrape)
{
	free(scrape->piece);

	FILE *out = must(open_memstream(&scrape->piece, &scrape->piece_bytes));

	while (ftell(out) < (long)PIECE_BYTES &&
	       exposition_write_next(&scrape->exposition, scrape->server, out))
		continue;
	fclose(out);
	scrape->taken_bytes = 0;
}

static ssize_t read_scrape(void *context, uint64_t position, char *buffer, size_t room)
{
	struct scrape *scrape = context;

	if (!list_linked(&scrape->scraper->link))
		return MHD_CONTENT_READER_END_WITH_ERROR;
	mark_active(scrape->scraper);
	if (scrape->taken_bytes == scrape->piece_bytes)
		make_piece(scrape);

	size_t count = MIN(room, scrape->piece_bytes - scrape->taken_bytes);

	memcpy(buffer, scrape->piece + scrape->taken_bytes, count);
	scrape->taken_bytes += count;
	return count ? (ssize_t)count : MHD_CONTENT_READER_END_OF_STREAM;
}

static void free_scrape(void *context)
{
	struct scrape *scrape = context;

	exposition_end(&scrape->exposition);
	free(scrape->piece);
	free(scrape);
}

static struct MHD_Response *begin_scrape(struct server *server, struct MHD_Connection *connection)
{
	struct scrape *scrape = NEW(struct scrape);

	scrape->server = server;
	scrape->scraper = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)
				  ->socket_context;
	mark_active(scrape->scraper);
	return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, PIECE_BYTES, read_scrape, scrape,
						 free_scrape);
}

static enum MHD_Result answer(void *server, struct MHD_Connection *connection, const char *url,
			      const char *method, const char *version, const char *upload,
			      size_t *upload_bytes, void **state)
{
	static char hint[] = "GET /metrics\n";
	bool allowed = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
	unsigned status = strcmp(url, "/metrics") != 0 ? MHD_HTTP_NOT_FOUND
			  : allowed		       ? MHD_HTTP_OK
						       : MHD_HTTP_METHOD_NOT_ALLOWED;
	struct MHD_Response *response =
		must(status == MHD_HTTP_OK ? begin_scrape(server, connection)
					   : MHD_create_response_from_buffer(
						     strlen(hint), hint, MHD_RESPMEM_PERSISTENT));

	MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
				"text/plain; version=0.0.4; charset=utf-8");

	enum MHD_Result result = MHD_queue_response(connection, status, response);

	MHD_destroy_response(response);
	return result;
}

int metrics_listen(struct server *server, struct error *err)
{
	struct address address = server->fixed.metrics, none;

	if (!address.any.sa_family)
		return 0;

	address_set_port(&address, (uint16_t)server->metrics_port);

	int fd = server->offer ? offer_take_socket(server->offer, &address) : -1;

	if (fd < 0)
		fd = sys->listen(&address.any, address_length(&address), (struct tcp_options){ 0 });
	if (fd < 0)
		return error_set(err, fd, "--metrics: cannot listen on %s: %s",
				 address_text(&address).text, strerror(-fd));
	sys->socket_names(fd, &address.any, &none.any, sizeof(none));
	server->metrics_port = address_port(&address);
	usage_timed = true;
	setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){ UNSENT_BYTES_MAX }, sizeof(int));
	server->metrics_socket = fd;
	return 0;
}

int metrics_start(struct server *server, struct error *err)
{
	if (server->metrics_port == PORT_NONE)
		return 0;
	server->metrics = MHD_start_daemon(
		MHD_USE_EPOLL_INTERNAL_THREAD, 0, NULL, NULL, answer, server,
		MHD_OPTION_LISTEN_SOCKET, server->metrics_socket, MHD_OPTION_CONNECTION_LIMIT,
		2 * SCRAPERS_MAX, MHD_OPTION_CONNECTION_TIMEOUT, SCRAPER_PATIENCE_S,
		MHD_OPTION_NOTIFY_CONNECTION, track_connection, NULL, MHD_OPTION_END);
	return server->metrics
		       ? 0
		       : error_set(err, -EIO, "--metrics: cannot start; check ulimit -n and -u");
}

void metrics_stop(struct server *server)
{
	if (server->metrics)
		MHD_stop_daemon(server->metrics);
}
