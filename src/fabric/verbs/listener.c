/*
 * Listens on each local address that a suitable device has, and follows both as they come and go.
 * A wildcard rdma_listen() would fail whole if one device failed, and take siw's TCP port too.
 */
#include <glob.h>
#include <unistd.h>

#include "base/log.h"
#include "base/rights.h"
#include "base/sys.h"
#include "fabric/pinned.h"
#include "fabric/verbs/gids.h"
#include "fabric/verbs/link.h"
#include "net/changes.h"

#define BACKLOG 1024
/* A new device or address takes a while to become usable, so one change starts several scans. */
#define SCAN_FIRST_MS 100
#define SCAN_LAST_MS 6400
/* After an upgrade, the old server's ports are tried this often, and for this long. */
#define PORT_RETRY_MS 2
#define PORT_PATIENCE_NS (10 * NS_PER_S)

struct binding {
	struct list link;
	struct listener *listener;
	struct address address;
	struct verbs_id cm;
	struct watch watch;
	struct verbs_alarm alarm;
	bool awaits_port; /* It was made on standby: it has the device, and does not listen. */
};

/* One scan of the local addresses and devices, which runs on a worker. */
struct scan {
	struct job job;
	bool is_standby;
	struct list dead;     /* Bindings for the worker to destroy. */
	struct address *have; /* The addresses that were bound when the scan began. */
	size_t have_count;
	struct address *local;
	size_t local_count;
	struct list fresh;
	struct error error;
};

/* Owned by the main loop. It frees itself once closed and its bindings are destroyed. */
struct listener {
	struct list link; /* In `listeners`, until it is closed. */
	struct fabric *fabric;
	struct fabric_listen_params params;
	pthread_mutex_t lock; /* Held to change `bindings`, and to read it from other threads. */
	struct list bindings, dead;
	struct changes changes;
	struct timer rescan;
	uint64_t rescan_ms;
	uint64_t ports_due_ns; /* When bindings give up awaiting their ports. */
	struct scan scan;
	bool started, scanning, closed;
};

static pthread_mutex_t listeners_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list listeners = { &listeners, &listeners };

static void rescan_soon(struct listener *listener)
{
	listener->rescan_ms = SCAN_FIRST_MS;
	if (!listener->scanning)
		timer_start(listener->fabric->main_loop, &listener->rescan, SCAN_FIRST_MS);
}

static void announce_change(struct listener *listener)
{
	if (listener->started && !listener->closed && listener->params.changed)
		listener->params.changed(listener->params.owner);
}

/* The next scan destroys it. */
static void retire(struct binding *binding)
{
	struct listener *listener = binding->listener;

	loop_watch(listener->fabric->main_loop, &binding->watch, 0);
	verbs_alarm_stop(&binding->alarm);
	pthread_mutex_lock(&listener->lock);
	list_remove(&binding->link);
	pthread_mutex_unlock(&listener->lock);
	list_append(&listener->dead, &binding->link);
}

static void drop(struct binding *binding, const char *why)
{
	if (why)
		log_limited("%s: no longer listening for RDMA, because %s; waiting for its return",
			    address_text(&binding->address).text, why);
	retire(binding);
	announce_change(binding->listener);
	rescan_soon(binding->listener);
}

static void binding_ready(struct watch *watch, uint32_t events)
{
	struct binding *binding = container_of(watch, struct binding, watch);
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(binding->cm.channel, &event)) {
		if (errno != EAGAIN && errno != EINTR)
			drop(binding, "its events cannot be read");
		return;
	}
	enum rdma_cm_event_type type = event->event;
	if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
		verbs_take_request(binding->listener->fabric, &binding->listener->params,
				   binding->cm.device->numa_node, event);
		return;
	}
	rdma_ack_cm_event(event);
	if (type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
		atomic_store(&binding->cm.device->removed, true);
		verbs_alarm_device_failed(binding->cm.device->context);
	} else if (type == RDMA_CM_EVENT_ADDR_CHANGE) {
		drop(binding, "the address moved to another device");
	}
}

static void alarm_raised(struct verbs_alarm *alarm, unsigned events)
{
	struct binding *binding = container_of(alarm, struct binding, alarm);

	drop(binding, verbs_device_gone(binding->cm.device) ? "the device was removed"
							    : "the device failed");
}

/* Returns -ENODEV if no suitable device has this address. */
static int binding_open(struct binding *binding, bool is_gid)
{
	const struct fabric_listen_params *params = &binding->listener->params;
	const struct fabric_config *config = &binding->listener->fabric->config;
	bool iwarp_too = params->devices == FABRIC_ALL_DEVICES;
	struct address address = binding->address;
	int on = 1;

	if (binding->awaits_port)
		address_set_port(&address, 0);
	if (verbs_id_open(&binding->cm, is_gid || config->ib_ports ? RDMA_PS_IB : RDMA_PS_TCP, true,
			  config->socket.tos))
		return -ENODEV;
	struct rdma_cm_id *id = binding->cm.id;
	rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof(on));
	if (is_gid ? verbs_bind_gid(id, &address) : rdma_bind_addr(id, &address.any))
		return errno == EADDRINUSE || errno == EACCES ? verbs_errno() : -ENODEV;
	if (!id->verbs || (verbs_is_iwarp(id->verbs) && !iwarp_too))
		return -ENODEV;
	int code = verbs_id_attach(&binding->cm);
	/* A device that is being removed keeps its address for a while. */
	if (!code && verbs_device_gone(binding->cm.device))
		return -ENODEV;
	return !code && !binding->awaits_port && rdma_listen(id, BACKLOG) ? verbs_errno() : code;
}

static void binding_destroy(struct binding *binding)
{
	verbs_id_close(&binding->cm);
	free(binding);
}

static bool among(const struct address *address, const struct address *set, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (address_same_host(address, &set[i]))
			return true;
	return false;
}

static void try_address(struct listener *listener, const struct address *address, bool is_gid)
{
	struct binding *binding = NEW(struct binding);

	binding->listener = listener;
	binding->address = *address;
	binding->awaits_port = listener->scan.is_standby;
	address_set_port(&binding->address, address_port(&listener->params.address));
	int code = binding_open(binding, is_gid);
	if (!code) {
		list_append(&listener->scan.fresh, &binding->link);
		return;
	}
	if (code != -ENODEV)
		error_format(
			&listener->scan.error, code,
			"cannot listen for RDMA on %s: %s; stop what listens there, or move the "
			"port (an iWARP device needs a TCP port of its own)",
			address_text(&binding->address).text, strerror(-code));
	binding_destroy(binding);
}

static void scan_work(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, scan.job);
	struct scan *scan = &listener->scan;
	struct binding *binding;

	while ((binding = list_pop(&scan->dead, struct binding, link)))
		binding_destroy(binding);
	if (!scan->have)
		return;
	scan->local = address_list_local(&scan->local_count);
	size_t ip_count = scan->local_count;

	if (listener->params.by_gid)
		verbs_list_gids(&scan->local, &scan->local_count);
	for (size_t i = 0; i < scan->local_count; i++) {
		const struct address *address = &scan->local[i];

		/* To the connection manager, a loopback address is a wildcard. */
		if (address_covers(&listener->params.address, address) &&
		    !address_is_loopback(address) && !among(address, scan->local, i) &&
		    !among(address, scan->have, scan->have_count))
			try_address(listener, address, i >= ip_count);
	}
}

static void scan_prepare(struct listener *listener)
{
	struct scan *scan = &listener->scan;
	struct binding *dead;
	size_t count = 0;

	*scan = (struct scan){ .is_standby = listener->fabric->is_standby };
	list_init(&scan->dead);
	list_init(&scan->fresh);
	while ((dead = list_pop(&listener->dead, struct binding, link)))
		list_append(&scan->dead, &dead->link);
	if (listener->closed)
		return;
	list_for_each (binding, &listener->bindings, struct binding, link)
		count++;
	scan->have = NEW_ARRAY(struct address, count);
	list_for_each (binding, &listener->bindings, struct binding, link)
		if (!binding->awaits_port || scan->is_standby)
			scan->have[scan->have_count++] = binding->address;
}

/* A binding that awaits its port at this address, or with NULL at any; or NULL. */
static struct binding *find_awaiting(struct listener *listener, const struct address *address)
{
	list_for_each (binding, &listener->bindings, struct binding, link)
		if (binding->awaits_port &&
		    (!address || address_same_host(&binding->address, address)))
			return binding;
	return NULL;
}

static void adopt(struct listener *listener, struct binding *binding)
{
	struct loop *main_loop = listener->fabric->main_loop;
	struct binding *replaced = find_awaiting(listener, &binding->address);

	binding->watch = (struct watch){ .ready = binding_ready, .fd = binding->cm.channel->fd };
	binding->alarm.raised = alarm_raised;
	if (listener->closed || loop_watch(main_loop, &binding->watch, EPOLLIN) ||
	    verbs_alarm_start(&binding->alarm, main_loop, binding->cm.id->verbs)) {
		drop(binding, NULL);
		return;
	}
	pthread_mutex_lock(&listener->lock);
	list_append(&listener->bindings, &binding->link);
	pthread_mutex_unlock(&listener->lock);
	loop_pool_expect_node(listener->fabric->loops, binding->cm.device->numa_node);
	if (!binding->awaits_port)
		log_news("%s: listening for RDMA on %s", address_text(&binding->address).text,
			 ibv_get_device_name(binding->cm.id->verbs->device));
	if (replaced)
		retire(replaced);
	else
		announce_change(listener);
}

static void scan_apply(struct listener *listener)
{
	struct scan *scan = &listener->scan;
	struct binding *fresh, *late;

	list_for_each (binding, &listener->bindings, struct binding, link) {
		if (verbs_device_gone(binding->cm.device))
			verbs_alarm_device_failed(binding->cm.device->context);
		else if (!among(&binding->address, scan->local, scan->local_count))
			drop(binding, "the address is gone");
	}
	while ((fresh = list_pop(&scan->fresh, struct binding, link)))
		adopt(listener, fresh);
	while (!listener->fabric->is_standby &&
	       listener->fabric->main_loop->now_ns > listener->ports_due_ns &&
	       (late = find_awaiting(listener, NULL)))
		drop(late, "another program has the port");
	free(scan->have);
	free(scan->local);
}

static void rescan(struct timer *timer);

static void scan_done(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, scan.job);
	bool failed = listener->scan.error.code;

	scan_apply(listener);
	listener->scanning = false;
	if (listener->closed && list_empty(&listener->dead)) {
		listener->fabric->closing_listeners--;
		atomic_fetch_sub(&listener->fabric->users, 1);
		free(listener);
	} else if (listener->closed) {
		rescan(&listener->rescan);
	} else if (!listener->fabric->is_standby && find_awaiting(listener, NULL)) {
		listener->rescan_ms = SCAN_FIRST_MS;
		timer_start(listener->fabric->main_loop, &listener->rescan, PORT_RETRY_MS);
	} else if (failed || listener->rescan_ms <= SCAN_LAST_MS) {
		if (failed && listener->rescan_ms == SCAN_LAST_MS)
			log_limited("%s", listener->scan.error.text);
		timer_start(listener->fabric->main_loop, &listener->rescan,
			    MIN(listener->rescan_ms, SCAN_LAST_MS));
	}
}

static void rescan(struct timer *timer)
{
	struct listener *listener = container_of(timer, struct listener, rescan);

	timer_stop(timer);
	listener->scanning = true;
	if (listener->rescan_ms <= SCAN_LAST_MS)
		listener->rescan_ms *= 2;
	scan_prepare(listener);
	job_submit(&listener->scan.job, &verbs_work_queue, listener->fabric->main_loop, scan_work,
		   scan_done);
}

static void something_changed(struct changes *changes)
{
	rescan_soon(container_of(changes, struct listener, changes));
}

/* Reads sysfs, because libibverbs prints a warning under a small locked-memory limit. */
bool fabric_has_devices(void)
{
	glob_t found;

	if (glob("/sys/class/infiniband_verbs/uverbs*", GLOB_NOSORT, NULL, &found))
		return false;
	globfree(&found);
	return true;
}

/* To librdmacm, a device that may not be opened is one that is not there. */
static void log_denied_nodes(void)
{
	glob_t nodes = { 0 };
	struct error err;

	glob("/dev/infiniband/{rdma_cm,uverbs*}", GLOB_BRACE, NULL, &nodes);
	for (size_t i = 0; i < nodes.gl_pathc; i++)
		if (access(nodes.gl_pathv[i], R_OK | W_OK) &&
		    rights_explain(&err, -errno, nodes.gl_pathv[i], RIGHT_WRITE))
			log_line("an RDMA device is left out: %s", err.text);
	globfree(&nodes);
}

static int no_device(const struct fabric_listen_params *params, struct error *err)
{
	return error_set(err, -ENODEV,
			 "no RDMA device has the address %s (rdma link lists them); listen on "
			 "another, or use the embedded iWARP with --fabric auto",
			 address_host_text(&params->address).text);
}

/* The first scan blocks, so that a port that cannot be bound stops the server from starting. */
static int first_scan(struct listener *listener, bool required, struct error *err)
{
	const struct fabric_listen_params *params = &listener->params;

	scan_prepare(listener);
	scan_work(&listener->scan.job);
	scan_apply(listener);
	listener->started = true;
	if (params->device_may_follow)
		rescan_soon(listener);
	/* A wildcard that replaces one of its addresses, or the reverse, finds the port held. */
	if (listener->scan.error.code == -EADDRINUSE && listener->fabric->closing_listeners) {
		rescan_soon(listener);
		return 0;
	}
	if (listener->scan.error.code) {
		*err = listener->scan.error;
		return err->code;
	}
	if (required && !params->device_may_follow && list_empty(&listener->bindings) &&
	    !(address_is_wildcard(&params->address) && fabric_has_devices()))
		return no_device(params, err);
	return 0;
}

int verbs_listen(struct fabric *fabric, const struct fabric_listen_params *params, void **state,
		 struct error *err)
{
	bool required =
		fabric->config.mode == FABRIC_VERBS && params->devices == FABRIC_ALL_DEVICES;

	if (params->devices == FABRIC_NO_DEVICES || address_is_loopback(&params->address))
		return required ? no_device(params, err) : 0;
	if (pinned_limit() < PINNED_LIMIT_MIN) {
		if (fabric_has_devices())
			log_line("%s: not listening on RDMA devices: they need a locked-memory "
				 "limit "
				 "of at least %zu KiB, and it is %zu KiB; raise LimitMEMLOCK= "
				 "(ulimit -l)",
				 address_text(&params->address).text, PINNED_LIMIT_MIN / KIB,
				 pinned_limit() / KIB);
		return 0;
	}

	static pthread_once_t nodes_checked = PTHREAD_ONCE_INIT;

	pthread_once(&nodes_checked, log_denied_nodes);

	struct listener *listener = NEW(struct listener);
	listener->fabric = fabric;
	listener->params = *params;
	listener->rescan.expired = rescan;
	pthread_mutex_init(&listener->lock, NULL);
	list_init(&listener->bindings);
	list_init(&listener->dead);
	atomic_fetch_add(&fabric->users, 1);
	changes_start(&listener->changes, fabric->main_loop, something_changed);
	pthread_mutex_lock(&listeners_lock);
	list_append(&listeners, &listener->link);
	pthread_mutex_unlock(&listeners_lock);
	*state = listener;
	return first_scan(listener, required, err);
}

bool verbs_serves(void *state, const struct address *local)
{
	struct listener *listener = state;
	bool found = false;

	pthread_mutex_lock(&listener->lock);
	list_for_each (binding, &listener->bindings, struct binding, link)
		found |= address_same_host(&binding->address, local);
	pthread_mutex_unlock(&listener->lock);
	return found;
}

void verbs_unlisten(void *state)
{
	struct listener *listener = state;

	pthread_mutex_lock(&listeners_lock);
	list_remove(&listener->link);
	pthread_mutex_unlock(&listeners_lock);
	listener->closed = true;
	listener->fabric->closing_listeners++;
	changes_stop(&listener->changes);
	list_for_each (binding, &listener->bindings, struct binding, link)
		drop(binding, NULL);
	if (!listener->scanning)
		rescan(&listener->rescan);
}

void verbs_take_over(struct fabric *fabric)
{
	pthread_mutex_lock(&listeners_lock);
	list_for_each (listener, &listeners, struct listener, link) {
		if (listener->fabric != fabric)
			continue;
		listener->ports_due_ns = sys->now_ns() + PORT_PATIENCE_NS;
		listener->rescan_ms = SCAN_FIRST_MS;
		if (!listener->scanning && find_awaiting(listener, NULL))
			timer_start(fabric->main_loop, &listener->rescan, 0);
	}
	pthread_mutex_unlock(&listeners_lock);
}

/* Linux's NVMe host waits out its whole reconnect delay after a refusal, so the ports go first. */
void verbs_let_go(struct fabric *fabric)
{
	pthread_mutex_lock(&listeners_lock);
	list_for_each (listener, &listeners, struct listener, link)
		list_for_each (binding, &listener->bindings, struct binding, link)
			verbs_close_behind(binding->cm.channel->fd);
	pthread_mutex_unlock(&listeners_lock);
	verbs_channels_let_go();
}
