#include <ferry/ferry.h>
#include <poll.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "cli/checks.h"
#include "net/socket_options.h"
#include "net/url.h"
#include "server/config.h"

#define CONNECT_MS 5000
#define ADDRESSES_MAX 8

/* The library's messages end with their remedy, which a finding shows separately. */
static bool fail_as(json_t *checks, const char *name, const char *message, const char *otherwise)
{
	const char *remedy = strstr(message, "; ");

	check_add(checks, name, VERDICT_FAILED, remedy ? remedy + 2 : otherwise, "%.*s",
		  (int)(remedy ? (size_t)(remedy - message) : strlen(message)), message);
	return false;
}

static bool check_route(json_t *checks, const struct address *peer)
{
	int fd = socket(peer->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	struct address local;
	socklen_t length = sizeof(local);
	bool found = fd >= 0 && connect(fd, &peer->any, address_length(peer)) == 0 &&
		     getsockname(fd, &local.any, &length) == 0;

	if (found)
		check_add(checks, "route", VERDICT_OK, NULL, "the target sees this host as %s",
			  address_host_text(&local).text);
	else
		fail_as(checks, "route", strerror(errno),
			"see 'ip route', and that the interface is up");
	if (fd >= 0)
		close(fd);
	return found;
}

static int try_port(const struct address *peer)
{
	struct pollfd attempt = { socket_connect(peer, &(struct socket_options){ 0 }), POLLOUT, 0 };
	int code = attempt.fd < 0		       ? attempt.fd
		   : poll(&attempt, 1, CONNECT_MS) > 0 ? sys->socket_error(attempt.fd)
						       : -ETIMEDOUT;

	if (attempt.fd >= 0)
		close(attempt.fd);
	return code;
}

/* RoCE and InfiniBand have ports of their own, so for RDMA a silent TCP port proves nothing. */
static bool check_port(json_t *checks, const struct address *peers, int count, bool rdma)
{
	int code = -1, tried = 0;

	while (code && tried < count)
		code = try_port(&peers[tried++]);
	check_add(checks, "tcp port",
		  !code	 ? VERDICT_OK
		  : rdma ? VERDICT_WARNING
			 : VERDICT_FAILED,
		  code == -ECONNREFUSED
			  ? "start the target, and give it --listen with this address"
			  : "open the port in the firewalls, and check that the machine is up",
		  "%s: %s%s", address_text(&peers[tried - 1]).text,
		  code ? strerror(-code) : "it answers",
		  code && rdma ? ", so only RoCE or InfiniBand can work" : "");
	return !code || rdma;
}

static void count_disk(void *count, const char *url)
{
	++*(int *)count;
}

static void read_done(void *outcome, int status)
{
	*(int *)outcome = status;
}

static void check_disk(json_t *checks, const char *url, const char *const *options)
{
	struct ferry_disk *disk;
	int code = ferry_open(url, options, &disk), outcome = 1;

	if (code) {
		fail_as(checks,
			code == -EACCES || code == -EKEYREJECTED ? "access"
			: code == -ENOENT || code == -ENXIO	 ? "name"
								 : "connection",
			ferry_error(), "see the target's log");
		return;
	}
	check_add(checks, "connection", VERDICT_OK, NULL, "the target admits this host, over %s",
		  ferry_property(disk, "carrier"));

	void *block = must(malloc(ferry_block_size(disk)));

	code = ferry_read(disk, block, ferry_block_size(disk), 0, read_done, &outcome);
	while (code >= 0 && outcome > 0)
		code = ferry_poll(disk, -1);
	code = outcome > 0 ? code : outcome;
	check_add(checks, "read", code ? VERDICT_FAILED : VERDICT_OK,
		  code == -EBUSY ? "another host holds a reservation; see 'ferry ctl reservations'"
		  : code == -ENOLINK ? "this path is on standby; see 'ferry ctl list'"
				     : "see the target's log",
		  "the first block of %s: %s", text_size(ferry_size(disk)).text,
		  code ? strerror(-code) : "it came");
	ferry_close(disk);
	free(block);
}

static bool reach(json_t *checks, const struct url *url)
{
	struct address peers[ADDRESSES_MAX];
	int service = 0, carrier = -1;
	struct error err;

	while (service < SERVICE_COUNT &&
	       (carrier = text_choice(url->scheme, services[service].schemes, 2)) < 0)
		service++;
	if (carrier < 0)
		return fail_as(checks, "url", "ferry does not speak that",
			       "use nvme+rdma://, nvme+tcp://, iser://, iscsi:// or rnbd://");

	int count = address_resolve(peers, ADDRESSES_MAX, url->host, &err);

	if (count < 0)
		return fail_as(checks, "address", err.text, "check the name, or give an address");
	for (int i = 0; i < count; i++)
		address_set_port(&peers[i],
				 url->port ? url->port : (uint16_t)services[service].default_port);
	check_add(checks, "address", VERDICT_OK, NULL, "%s", address_text(peers).text);
	if (carrier == OVER_RDMA)
		check_rdma(checks, "", NULL);
	return check_route(checks, peers) && check_port(checks, peers, count, carrier == OVER_RDMA);
}

void check_url(json_t *checks, const char *text, const char *const *options)
{
	struct error err;
	struct url url;
	int count = 0;

	if (url_parse(&url, text, &err) ? !fail_as(checks, "url", err.text, "see URLS in ferry(1)")
					: !reach(checks, &url))
		return;
	if (url.segment_count)
		check_disk(checks, text, options);
	else if (ferry_discover(text, options, count_disk, &count))
		fail_as(checks, "discovery", ferry_error(), "see the target's log");
	else
		check_add(checks, "discovery", count ? VERDICT_OK : VERDICT_WARNING,
			  "add a volume, or admit this host to one",
			  "disks offered to this host: %d", count);
}
