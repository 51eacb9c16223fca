#include "server/announcer.h"

#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <systemd/sd-bus.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "base/threads.h"

#define AVAHI "org.freedesktop.Avahi"
#define SERVICE_TYPE "_nvme-disc._tcp"
#define CALL_PATIENCE_US (2 * NS_PER_S / NS_PER_US)
#define BUS_RETRY_MS 10000
#define COLLISION_PAUSE_MS 1000
#define LABEL_BYTES 64 /* Of a DNS label, with its terminator. */
#define STEM_BYTES 50

/* From avahi-common/defs.h and address.h. */
#define AVAHI_ANY (-1)
#define AVAHI_INET 0
#define AVAHI_INET6 1
#define AVAHI_NO_REVERSE 16
#define AVAHI_SERVER_RUNNING 2
#define AVAHI_GROUP_COLLISION 3

/* Where hosts reach the discovery controller. A wildcard stands for each interface's own address.
 */
struct portals {
	struct address addresses[LISTENERS_MAX];
	size_t count;
};

struct announcer {
	char name[SERVER_NAME_BYTES];
	pthread_t thread;
	int wakeup; /* An eventfd. */
	atomic_bool is_stopping;

	pthread_mutex_t lock; /* Protects `wanted`. */
	struct portals wanted;

	/* Only its thread uses these. */
	sd_bus *bus;
	char *group; /* The object that holds its records; or NULL. */
	unsigned collisions;
	bool is_due, has_complained;
};

static void complain(struct announcer *announcer, const char *what, const char *why)
{
	if (!announcer->has_complained)
		log_line("mdns: %s: %s; the server is announced once avahi-daemon runs", what, why);
	announcer->has_complained = true;
}

/* Each name is one label, which differs between servers and between the addresses of one. */
static void make_label(char label[LABEL_BYTES], const struct announcer *announcer, size_t index)
{
	int length =
		snprintf(label, LABEL_BYTES, "%.*s-%zu", STEM_BYTES, announcer->name, index + 1);

	if (announcer->collisions)
		snprintf(label + length, (size_t)(LABEL_BYTES - length), "-%u",
			 announcer->collisions + 1);
	for (char *dot = label; (dot = strchr(dot, '.'));)
		*dot = '-';
}

static int add_text(sd_bus_message *message, const char *text)
{
	return sd_bus_message_append_array(message, 'y', text, strlen(text));
}

/* The machine's own name may lead to an address on which ferry does not listen, so that gets
 * another. */
static int add_portal(struct announcer *announcer, const struct address *address, size_t index,
		      sd_bus_error *error)
{
	int protocol = address->any.sa_family == AF_INET6 ? AVAHI_INET6 : AVAHI_INET, code = 0;
	int interface = protocol == AVAHI_INET6 && address->v6.sin6_scope_id
				? (int)address->v6.sin6_scope_id
				: AVAHI_ANY;
	char label[LABEL_BYTES], host[LABEL_BYTES + sizeof(".local")] = "";
	struct address_text text = address_host_text(address);
	sd_bus_message *call = NULL;

	make_label(label, announcer, index);
	text.text[strcspn(text.text, "%")] = '\0';
	if (!address_is_wildcard(address)) {
		snprintf(host, sizeof(host), "%s.local", label);
		code = sd_bus_call_method(announcer->bus, AVAHI, announcer->group,
					  AVAHI ".EntryGroup", "AddAddress", error, NULL, "iiuss",
					  interface, protocol, AVAHI_NO_REVERSE, host, text.text);
	}
	if (code >= 0 &&
	    (code = sd_bus_message_new_method_call(announcer->bus, &call, AVAHI, announcer->group,
						   AVAHI ".EntryGroup", "AddService")) >= 0 &&
	    (code = sd_bus_message_append(call, "iiussssq", interface, protocol, 0, label,
					  SERVICE_TYPE, "", host, address_port(address))) >= 0 &&
	    (code = sd_bus_message_open_container(call, 'a', "ay")) >= 0 &&
	    (code = add_text(call, "p=tcp")) >= 0 &&
	    (code = add_text(call, "nqn=" NVME_DISCOVERY_NQN)) >= 0 &&
	    (code = sd_bus_message_close_container(call)) >= 0)
		code = sd_bus_call(announcer->bus, call, 0, error, NULL);
	sd_bus_message_unref(call);
	return code;
}

static int publish(struct announcer *announcer, const struct portals *portals, sd_bus_error *error)
{
	sd_bus_message *reply = NULL;
	const char *path;
	int code = sd_bus_call_method(announcer->bus, AVAHI, "/", AVAHI ".Server", "EntryGroupNew",
				      error, &reply, "");

	if (code >= 0 && (code = sd_bus_message_read(reply, "o", &path)) >= 0)
		announcer->group = must(strdup(path));
	sd_bus_message_unref(reply);
	for (size_t i = 0; code >= 0 && i < portals->count; i++)
		code = add_portal(announcer, &portals->addresses[i], i, error);
	return code < 0 ? code
			: sd_bus_call_method(announcer->bus, AVAHI, announcer->group,
					     AVAHI ".EntryGroup", "Commit", error, NULL, "");
}

static void announce(struct announcer *announcer)
{
	sd_bus_error error = SD_BUS_ERROR_NULL;

	pthread_mutex_lock(&announcer->lock);

	struct portals portals = announcer->wanted;

	pthread_mutex_unlock(&announcer->lock);
	if (announcer->group)
		sd_bus_call_method(announcer->bus, AVAHI, announcer->group, AVAHI ".EntryGroup",
				   "Free", NULL, NULL, "");
	free(announcer->group);
	announcer->group = NULL;

	int code = portals.count ? publish(announcer, &portals, &error) : 0;

	announcer->is_due = sd_bus_error_has_name(&error, AVAHI ".CollisionError");
	announcer->collisions += announcer->is_due;
	if (code < 0 && !announcer->is_due)
		complain(announcer, "Avahi does not take the announcement",
			 error.message ?: strerror(-code));
	else
		announcer->has_complained = false;
	sd_bus_error_free(&error);
}

/* The daemon says that it is running when it has started, and when the machine's name has changed.
 */
static int state_changed(sd_bus_message *message, void *context, sd_bus_error *error)
{
	struct announcer *announcer = context;
	bool is_of_group =
		announcer->group && strcmp(sd_bus_message_get_path(message), announcer->group) == 0;
	int state;

	if (sd_bus_message_read(message, "i", &state) <= 0)
		return 0;
	if (is_of_group && state == AVAHI_GROUP_COLLISION)
		announcer->collisions++;
	if (is_of_group ? state == AVAHI_GROUP_COLLISION
			: sd_bus_message_is_signal(message, AVAHI ".Server", NULL) &&
				  state == AVAHI_SERVER_RUNNING)
		announcer->is_due = true;
	return 0;
}

static void disconnect(struct announcer *announcer)
{
	announcer->bus = sd_bus_close_unref(announcer->bus);
	free(announcer->group);
	announcer->group = NULL;
}

static void connect_to_bus(struct announcer *announcer)
{
	int code = sd_bus_open_system(&announcer->bus);

	if (code >= 0 &&
	    (code = sd_bus_set_method_call_timeout(announcer->bus, CALL_PATIENCE_US)) >= 0)
		code = sd_bus_match_signal_async(announcer->bus, NULL, AVAHI, NULL, NULL,
						 "StateChanged", state_changed, NULL, announcer);
	announcer->is_due = true;
	if (code >= 0)
		return;
	complain(announcer, "cannot reach the system's D-Bus", strerror(-code));
	disconnect(announcer);
}

static void take_turn(struct announcer *announcer)
{
	struct pollfd watched[] = { { announcer->wakeup, POLLIN, 0 }, { -1, 0, 0 } };
	int code = 0;

	if (!announcer->bus)
		connect_to_bus(announcer);
	if (announcer->bus && announcer->is_due)
		announce(announcer);
	while (announcer->bus && (code = sd_bus_process(announcer->bus, NULL)) > 0)
		continue;
	if (code < 0)
		disconnect(announcer);
	if (announcer->bus)
		watched[1] = (struct pollfd){ sd_bus_get_fd(announcer->bus),
					      (short)sd_bus_get_events(announcer->bus), 0 };
	poll(watched, ARRAY_SIZE(watched),
	     !announcer->bus	 ? BUS_RETRY_MS
	     : announcer->is_due ? COLLISION_PAUSE_MS
				 : -1);
	announcer->is_due |= eventfd_read(announcer->wakeup, &(eventfd_t){ 0 }) == 0;
}

/* Avahi withdraws the records of a client that has gone. */
static void *run(void *context)
{
	struct announcer *announcer = context;

	while (!announcer->is_stopping)
		take_turn(announcer);
	disconnect(announcer);
	return NULL;
}

/* NVMe's own port answers discovery too. */
static void list_portals(const struct server *server, struct portals *portals)
{
	const struct server_config *config = server->config;
	int port = server->discovery_port != PORT_NONE ? server->discovery_port
						       : server->port_numbers[SERVICE_NVME];

	memset(portals, 0, sizeof(*portals));
	if (!config->mdns || !server->fixed.services[SERVICE_NVME].carried[OVER_TCP])
		return;
	for (size_t i = 0; i < config->address_count; i++) {
		struct address address = config->addresses[i];

		address_set_port(&address, (uint16_t)port);
		address = advertised_for(&server->fixed.advertised, &address);
		if (!address_is_loopback(&address) &&
		    !(portals->count && advertised_has_address(&server->fixed.advertised)))
			portals->addresses[portals->count++] = address;
	}
}

static struct announcer *create(const char *name)
{
	struct announcer *announcer = NEW(struct announcer);

	*announcer = (struct announcer){ .wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
					 .lock = PTHREAD_MUTEX_INITIALIZER };
	text_copy(announcer->name, sizeof(announcer->name), name);
	if (announcer->wakeup >= 0 &&
	    thread_start(&announcer->thread, "ferry-mdns", run, announcer) == 0)
		return announcer;
	log_line("mdns: cannot start; check ulimit -n and -u");
	if (announcer->wakeup >= 0)
		close(announcer->wakeup);
	free(announcer);
	return NULL;
}

void announcer_update(struct server *server)
{
	struct portals portals;

	list_portals(server, &portals);
	if (server->config->mdns && !portals.count)
		log_line("mdns: nothing is announced, since no other machine can reach NVMe/TCP "
			 "here; see 'listen' and 'protocols'");
	if (!server->announcer && portals.count)
		server->announcer = create(server->name);

	struct announcer *announcer = server->announcer;

	if (!announcer)
		return;
	pthread_mutex_lock(&announcer->lock);

	bool is_same = portals.count == announcer->wanted.count;

	for (size_t i = 0; i < portals.count; i++)
		is_same = is_same &&
			  address_equal(&portals.addresses[i], &announcer->wanted.addresses[i]);
	announcer->wanted = portals;
	pthread_mutex_unlock(&announcer->lock);
	if (!is_same)
		eventfd_write(announcer->wakeup, 1);
}

void announcer_close(struct announcer *announcer)
{
	if (!announcer)
		return;
	announcer->is_stopping = true;
	eventfd_write(announcer->wakeup, 1);
	pthread_join(announcer->thread, NULL);
	close(announcer->wakeup);
	free(announcer);
}
