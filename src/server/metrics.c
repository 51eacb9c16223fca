/* Prometheus metrics, made from the reports on libmicrohttpd's own thread. */
#include <microhttpd.h>
#include <stdio.h>

#include "base/sys.h"
#include "base/text.h"
#include "server/reports.h"

#define SCRAPERS_MAX 32
#define SCRAPER_PATIENCE_S 10

static void begin_family(FILE *out, const char *name, const char *type, const char *help)
{
	fprintf(out, "# HELP ferry_%s %s\n# TYPE ferry_%s %s\n", name, help, name, type);
}

static void put_label(FILE *out, const char *before, const char *name, const json_t *object,
		      const char *key)
{
	fprintf(out, "%s%s=\"", before, name);
	for (const char *at = json_string_value(json_object_get(object, key)); *at; at++)
		fprintf(out, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
	fputc('"', out);
}

/* It leaves the braces open. */
static void begin_sample(FILE *out, const char *name, const json_t *volume,
			 const json_t *host_usage)
{
	fprintf(out, "ferry_%s", name);
	put_label(out, "{", "volume", volume, "name");
	if (host_usage) {
		put_label(out, ",", "protocol", host_usage, "protocol");
		put_label(out, ",", "host", host_usage, "host");
	}
}

static json_int_t number_in(const json_t *object, const char *key)
{
	const json_t *value = json_object_get(object, key);

	return json_is_true(value) + json_integer_value(value);
}

static void put_gauges(FILE *out, const json_t *volumes)
{
	static const struct {
		const char *name, *key, *help;
		const char *good; /* For a word: the one that counts as 1. */
	} gauges[] = {
		{ "volume_up", "state", "Whether the volume is being served.", "serving" },
		{ "volume_size_bytes", "size_bytes", "The volume's size.", NULL },
		{ "volume_active", "role",
		  "Whether this gateway is the one that serves the Ceph image.", "active" },
		{ "volume_cluster_healthy", "cluster_health",
		  "Whether the image's Ceph cluster answers with HEALTH_OK.", "HEALTH_OK" },
		{ "volume_reserved", "reserved", "Whether a reservation keeps some hosts out.",
		  NULL },
		{ "volume_flush_failed", "flush_failed",
		  "Whether a flush has failed, so that writes may be lost.", NULL },
	};
	const json_t *volume;
	size_t at;

	for (size_t i = 0; i < ARRAY_SIZE(gauges); i++) {
		begin_family(out, gauges[i].name, "gauge", gauges[i].help);
		json_array_foreach (volumes, at, volume) {
			const json_t *value = json_object_get(volume, gauges[i].key);

			if (!value)
				continue;
			begin_sample(out, gauges[i].name, volume, NULL);
			fprintf(out, "} %" JSON_INTEGER_FORMAT "\n",
				gauges[i].good
					? strcmp(json_string_value(value), gauges[i].good) == 0
					: number_in(volume, gauges[i].key));
		}
	}
}

static void put_histogram(FILE *out, const json_t *volume, const json_t *host_usage)
{
	json_int_t total = 0;

	for (unsigned i = 0; i < USAGE_BUCKETS; i++) {
		total += json_integer_value(
			json_array_get(json_object_get(host_usage, "latency_buckets"), i));
		begin_sample(out, "request_duration_seconds_bucket", volume, host_usage);
		if (i < USAGE_BUCKETS - 1)
			fprintf(out, ",le=\"%.9g\"} %" JSON_INTEGER_FORMAT "\n",
				(double)usage_bucket_ns(i) / NS_PER_S, total);
		else
			fprintf(out, ",le=\"+Inf\"} %" JSON_INTEGER_FORMAT "\n", total);
	}
	begin_sample(out, "request_duration_seconds_sum", volume, host_usage);
	fprintf(out, "} %.9f\n", (double)number_in(host_usage, "latency_ns") / NS_PER_S);
	begin_sample(out, "request_duration_seconds_count", volume, host_usage);
	fprintf(out, "} %" JSON_INTEGER_FORMAT "\n", total);
}

static void put_usage(FILE *out, const json_t *volumes)
{
	static const struct {
		const char *name, *key, *labels, *help;
	} series[] = {
		{ "requests_total", "reads", ",op=\"read\"",
		  "Requests that storage has completed." },
		{ "requests_total", "writes", ",op=\"write\"", NULL },
		{ "requests_total", "flushes", ",op=\"flush\"", NULL },
		{ "requests_total", "discards", ",op=\"discard\"", NULL },
		{ "requests_total", "zeroings", ",op=\"zero\"", NULL },
		{ "bytes_total", "bytes_read", ",op=\"read\"", "Bytes read and written." },
		{ "bytes_total", "bytes_written", ",op=\"write\"", NULL },
		{ "errors_total", "errors", "", "Requests that a volume has failed or refused." },
		{ "request_duration_seconds", NULL, "",
		  "From a request's reaching the volume to its completion." },
	};
	const json_t *volume, *host_usage;
	size_t at, within;

	for (size_t i = 0; i < ARRAY_SIZE(series); i++) {
		if (series[i].help)
			begin_family(out, series[i].name, series[i].key ? "counter" : "histogram",
				     series[i].help);
		json_array_foreach (volumes, at, volume) {
			json_array_foreach (json_object_get(volume, "usage"), within, host_usage) {
				if (!series[i].key) {
					put_histogram(out, volume, host_usage);
					continue;
				}
				begin_sample(out, series[i].name, volume, host_usage);
				fprintf(out, "%s} %" JSON_INTEGER_FORMAT "\n", series[i].labels,
					number_in(host_usage, series[i].key));
			}
		}
	}
}

static void put_sessions(FILE *out, const json_t *sessions)
{
	const json_t *session;
	size_t at;

	begin_family(out, "connections", "gauge",
		     "A host's connections to a subsystem, a target or an RNBD device.");
	json_array_foreach (sessions, at, session) {
		put_label(out, "ferry_connections{", "export", session, "export");
		put_label(out, ",", "protocol", session, "protocol");
		put_label(out, ",", "host", session, "host");
		put_label(out, ",", "address", session, "address");
		fprintf(out, "} %" JSON_INTEGER_FORMAT "\n", number_in(session, "connections"));
	}
}

static void put_all(FILE *out, struct server *server)
{
	json_t *volumes = report_usage(server), *sessions = report_sessions(server, NULL);

	begin_family(out, "build_info", "gauge", "The version.");
	fputs("ferry_build_info{version=\"" FERRY_VERSION "\"} 1\n", out);
	put_gauges(out, volumes);
	put_usage(out, volumes);
	put_sessions(out, sessions);
	json_decref(volumes);
	json_decref(sessions);
}

static enum MHD_Result asked(void *server, struct MHD_Connection *connection, const char *url,
			     const char *method, const char *version, const char *upload,
			     size_t *upload_bytes, void **state)
{
	bool found = strcmp(url, "/metrics") == 0,
	     allowed = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
	size_t length;
	char *text;
	FILE *out = must(open_memstream(&text, &length));

	if (found && allowed)
		put_all(out, server);
	else
		fputs("GET /metrics\n", out);
	fclose(out);

	struct MHD_Response *response =
		must(MHD_create_response_from_buffer(length, text, MHD_RESPMEM_MUST_FREE));

	MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
				"text/plain; version=0.0.4; charset=utf-8");

	enum MHD_Result result = MHD_queue_response(connection,
						    !found    ? MHD_HTTP_NOT_FOUND
						    : allowed ? MHD_HTTP_OK
							      : MHD_HTTP_METHOD_NOT_ALLOWED,
						    response);

	MHD_destroy_response(response);
	return result;
}

int metrics_start(struct server *server, struct error *err)
{
	struct address address = server->fixed.metrics, none;

	if (!address.any.sa_family)
		return 0;

	int fd = sys->listen(&address.any, address_length(&address));

	if (fd < 0)
		return error_set(err, fd, "--metrics: cannot listen on %s: %s",
				 address_text(&address).text, strerror(-fd));
	sys->socket_names(fd, &address.any, &none.any, sizeof(none));
	server->metrics_port = address_port(&address);
	usage_timed = true;
	server->metrics = MHD_start_daemon(
		MHD_USE_EPOLL_INTERNAL_THREAD, 0, NULL, NULL, asked, server,
		MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, SCRAPERS_MAX,
		MHD_OPTION_CONNECTION_TIMEOUT, SCRAPER_PATIENCE_S, MHD_OPTION_END);
	return server->metrics
		       ? 0
		       : error_set(err, -EIO, "--metrics: cannot start; check ulimit -n and -u");
}

void metrics_stop(struct server *server)
{
	if (server->metrics)
		MHD_stop_daemon(server->metrics);
}
