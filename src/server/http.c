#include "server/http.h"

#include "base/log.h"
#include "base/sys.h"
#include "server/offer.h"

int http_listen(struct server *server, const char *what, struct address address, int *port,
		struct error *err)
{
	struct address none;

	address_set_port(&address, (uint16_t)*port);

	int fd = server->offer ? offer_take_socket(server->offer, &address) : -1;

	if (fd < 0)
		fd = sys->listen(&address.any, address_length(&address), (struct tcp_options){ 0 });
	/* At a boot the address can come later, and the disks must not wait for it. */
	if (fd == -EADDRNOTAVAIL && !server->offer) {
		log_line("%s: this machine has no address %s; it answers once that has come", what,
			 address_host_text(&address).text);
		fd = sys->listen(&address.any, address_length(&address),
				 (struct tcp_options){ .address_may_follow = true });
	}
	if (fd < 0)
		return error_set(err, fd, "%s: cannot listen on %s: %s", what,
				 address_text(&address).text, strerror(-fd));
	sys->socket_names(fd, &address.any, &none.any, sizeof(none));
	*port = address_port(&address);
	return fd;
}

void http_peers_init(struct http_peers *peers, size_t limit)
{
	*peers = (struct http_peers){ PTHREAD_MUTEX_INITIALIZER, .limit = limit };
	list_init(&peers->list);
}

/* The library finds the socket ended, and closes the connection. */
static void evict(struct http_peer *peer)
{
	list_remove(&peer->link);
	shutdown(peer->fd, SHUT_RDWR);
}

/* The newcomer is on the list, and goes itself only if all the others are busy. */
static void make_room(struct http_peers *peers, struct http_peer *newcomer)
{
	struct http_peer *victim = newcomer;
	size_t count = 0;

	list_for_each (peer, &peers->list, struct http_peer, link) {
		count++;
		if (!peer->is_busy && peer != newcomer &&
		    (victim == newcomer || (victim->is_trusted && !peer->is_trusted)))
			victim = peer;
	}
	if (count > peers->limit)
		evict(victim);
}

void http_peers_track(void *all, struct MHD_Connection *connection, void **context,
		      enum MHD_ConnectionNotificationCode event)
{
	struct http_peers *peers = all;
	struct http_peer *peer = *context;

	pthread_mutex_lock(&peers->lock);
	if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
		list_remove(&peer->link);
		free(peer);
		peers->open_count--;
	} else {
		*context = peer = NEW(struct http_peer);
		peer->fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)
				   ->connect_fd;
		peer->active_ns = sys->now_ns();
		list_append(&peers->list, &peer->link);
		peers->open_count++;
		make_room(peers, peer);
	}
	pthread_mutex_unlock(&peers->lock);
}

struct http_peer *http_peer_of(struct MHD_Connection *connection)
{
	return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)
		->socket_context;
}

bool http_peers_touch(struct http_peers *peers, struct http_peer *peer, enum http_activity activity)
{
	pthread_mutex_lock(&peers->lock);

	bool is_there = list_linked(&peer->link);

	if (is_there) {
		list_remove(&peer->link);
		list_append(&peers->list, &peer->link);
		peer->active_ns = sys->now_ns();
		if (activity == HTTP_TRUSTED || activity == HTTP_DISTRUSTED)
			peer->is_trusted = activity == HTTP_TRUSTED;
		peer->is_busy = activity == HTTP_BUSY;
	}
	pthread_mutex_unlock(&peers->lock);
	return is_there;
}

void http_peers_evict(struct http_peers *peers, uint64_t silent_ns)
{
	pthread_mutex_lock(&peers->lock);
	list_for_each (peer, &peers->list, struct http_peer, link)
		if (!peer->is_busy && sys->now_ns() - peer->active_ns >= silent_ns)
			evict(peer);
	pthread_mutex_unlock(&peers->lock);
}
