/*
 * Serves the metrics over HTTP, on libmicrohttpd's own thread. A reply is made piece by piece as
 * the client takes it, and scrapes take turns, so one that stalls costs little time and memory.
 */
#include <netinet/tcp.h>

#include "server/exposition.h"
#include "server/http.h"

#define SCRAPERS_MAX 128
#define SCRAPER_PATIENCE_S 10

#define PIECE_BYTES (4 * KIB) /* One scrape's turn. */
#define UNSENT_BYTES_MAX \
	(16 * KIB) /* The kernel would otherwise take megabytes that nobody reads. */

/* One reply. libmicrohttpd says when to free it. */
struct scrape {
	struct server *server;
	struct http_peer *scraper;
	struct exposition exposition;
	char *piece;
	size_t piece_bytes, taken_bytes;
};

static struct http_peers scrapers; /* A process has one metrics thread. */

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

	if (!http_peers_touch(&scrapers, scrape->scraper, HTTP_HEARD))
		return MHD_CONTENT_READER_END_WITH_ERROR;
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
	scrape->scraper = http_peer_of(connection);
	http_peers_touch(&scrapers, scrape->scraper, HTTP_HEARD);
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
	if (!server->fixed.metrics.any.sa_family)
		return 0;

	int fd =
		http_listen(server, "--metrics", server->fixed.metrics, &server->metrics_port, err);

	if (fd < 0)
		return fd;
	usage_timed = true;
	setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){ UNSENT_BYTES_MAX }, sizeof(int));
	server->metrics_socket = fd;
	return 0;
}

int metrics_start(struct server *server, struct error *err)
{
	if (server->metrics_port == PORT_NONE)
		return 0;
	http_peers_init(&scrapers, SCRAPERS_MAX);
	server->metrics = MHD_start_daemon(
		MHD_USE_EPOLL_INTERNAL_THREAD, 0, NULL, NULL, answer, server,
		MHD_OPTION_LISTEN_SOCKET, server->metrics_socket, MHD_OPTION_CONNECTION_LIMIT,
		2 * SCRAPERS_MAX, MHD_OPTION_CONNECTION_TIMEOUT, SCRAPER_PATIENCE_S,
		MHD_OPTION_NOTIFY_CONNECTION, http_peers_track, &scrapers, MHD_OPTION_END);
	return server->metrics
		       ? 0
		       : error_set(err, -EIO, "--metrics: cannot start; check ulimit -n and -u");
}

void metrics_stop(struct server *server)
{
	if (server->metrics)
		MHD_stop_daemon(server->metrics);
}
