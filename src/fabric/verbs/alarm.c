#include "fabric/verbs/alarm.h"

#include <fcntl.h>
#include <unistd.h>

/* One loop's watch on one device. Whichever loop reads an event passes it to all. */
struct verbs_monitor {
	struct list link;
	struct list alarms;
	struct loop *loop;
	struct ibv_context *context;
	struct watch watch;
};

static pthread_mutex_t monitors_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list monitors = { &monitors, &monitors };

/*
 * Raises `only`, or every alarm on the device if it is NULL. `only` is never dereferenced, since
 * its owner may have stopped it.
 */
static void raise_alarms(struct ibv_context *context, const void *only, unsigned events)
{
	pthread_mutex_lock(&monitors_lock);
	list_for_each (monitor, &monitors, struct verbs_monitor, link) {
		list_for_each (alarm, &monitor->alarms, struct verbs_alarm, link) {
			if (monitor->context != context || (only && only != alarm))
				continue;
			atomic_fetch_or(&alarm->events, events);
			loop_post(monitor->loop, &alarm->task);
		}
	}
	pthread_mutex_unlock(&monitors_lock);
}

void verbs_alarm_device_failed(struct ibv_context *context)
{
	raise_alarms(context, NULL, ALARM_DEVICE_FAILED);
}

static void pass_on(struct ibv_context *context, const struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_COMM_EST:
		raise_alarms(context, event->element.qp->qp_context, ALARM_FIRST_PACKET);
		break;
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		raise_alarms(context, event->element.qp->qp_context, ALARM_LAST_RECEIVE);
		break;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		raise_alarms(context, event->element.qp->qp_context, ALARM_QUEUE_FAILED);
		break;
	case IBV_EVENT_CQ_ERR:
		raise_alarms(context, event->element.cq->cq_context, ALARM_QUEUE_FAILED);
		break;
	case IBV_EVENT_DEVICE_FATAL:
		verbs_alarm_device_failed(context);
		break;
	default:
		break;
	}
}

static void read_event(struct watch *watch, uint32_t events)
{
	struct verbs_monitor *monitor = container_of(watch, struct verbs_monitor, watch);
	struct ibv_async_event event;

	if (ibv_get_async_event(monitor->context, &event) == 0) {
		pass_on(monitor->context, &event);
		ibv_ack_async_event(&event);
	} else if (errno != EAGAIN && errno != EINTR) {
		/* The kernel has cut this context off, and the file stays readable for ever. */
		loop_watch(monitor->loop, watch, 0);
		verbs_alarm_device_failed(monitor->context);
	}
}

static void monitor_free(struct verbs_monitor *monitor)
{
	loop_watch(monitor->loop, &monitor->watch, 0);
	if (monitor->watch.fd >= 0)
		close(monitor->watch.fd);
	list_remove(&monitor->link);
	free(monitor);
}

static struct verbs_monitor *find_or_add(struct loop *loop, struct ibv_context *context)
{
	list_for_each (monitor, &monitors, struct verbs_monitor, link)
		if (monitor->loop == loop && monitor->context == context)
			return monitor;

	struct verbs_monitor *monitor = NEW(struct verbs_monitor);
	monitor->loop = loop;
	monitor->context = context;
	monitor->watch.ready = read_event;
	monitor->watch.fd = fcntl(context->async_fd, F_DUPFD_CLOEXEC, 0);
	list_init(&monitor->alarms);
	list_append(&monitors, &monitor->link);
	if (monitor->watch.fd >= 0 && loop_watch(loop, &monitor->watch, EPOLLIN) == 0)
		return monitor;
	monitor_free(monitor);
	return NULL;
}

static void deliver(struct task *task)
{
	struct verbs_alarm *alarm = container_of(task, struct verbs_alarm, task);

	alarm->raised(alarm, atomic_exchange(&alarm->events, 0));
}

int verbs_alarm_start(struct verbs_alarm *alarm, struct loop *loop, struct ibv_context *context)
{
	alarm->task.run = deliver;
	pthread_mutex_lock(&monitors_lock);
	alarm->monitor = find_or_add(loop, context);
	if (alarm->monitor)
		list_append(&alarm->monitor->alarms, &alarm->link);
	pthread_mutex_unlock(&monitors_lock);
	return alarm->monitor ? 0 : -EMFILE;
}

void verbs_alarm_stop(struct verbs_alarm *alarm)
{
	struct verbs_monitor *monitor = alarm->monitor;

	if (!monitor)
		return;
	pthread_mutex_lock(&monitors_lock);
	list_remove(&alarm->link);
	loop_unpost(monitor->loop, &alarm->task);
	if (list_empty(&monitor->alarms))
		monitor_free(monitor);
	pthread_mutex_unlock(&monitors_lock);
	alarm->monitor = NULL;
}
