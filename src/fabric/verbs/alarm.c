#include "fabric/verbs/alarm.h"

#include <fcntl.h>
#include <unistd.h>

/* One loop's watch on one device. Whichever loop reads an event passes it to all. */
struct verbs_ear {
	struct list link;
	struct list alarms;
	struct loop *loop;
	struct ibv_context *context;
	struct watch watch;
};

static pthread_mutex_t ears_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list ears = { &ears, &ears };

/* `only` is compared and never followed, since its owner may have stopped it. */
static void raise_alarms(struct ibv_context *context, const void *only, unsigned events)
{
	pthread_mutex_lock(&ears_lock);
	list_for_each (ear, &ears, struct verbs_ear, link) {
		list_for_each (alarm, &ear->alarms, struct verbs_alarm, link) {
			if (ear->context != context || (only && only != alarm))
				continue;
			atomic_fetch_or(&alarm->events, events);
			loop_post(ear->loop, &alarm->task);
		}
	}
	pthread_mutex_unlock(&ears_lock);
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

static void listen_once(struct watch *watch, uint32_t events)
{
	struct verbs_ear *ear = container_of(watch, struct verbs_ear, watch);
	struct ibv_async_event event;

	if (ibv_get_async_event(ear->context, &event) == 0) {
		pass_on(ear->context, &event);
		ibv_ack_async_event(&event);
	} else if (errno != EAGAIN && errno != EINTR) {
		/* The kernel has cut this context off, and the file stays readable for ever. */
		loop_watch(ear->loop, watch, 0);
		verbs_alarm_device_failed(ear->context);
	}
}

static void ear_free(struct verbs_ear *ear)
{
	loop_watch(ear->loop, &ear->watch, 0);
	if (ear->watch.fd >= 0)
		close(ear->watch.fd);
	list_remove(&ear->link);
	free(ear);
}

static struct verbs_ear *find_or_add(struct loop *loop, struct ibv_context *context)
{
	list_for_each (ear, &ears, struct verbs_ear, link)
		if (ear->loop == loop && ear->context == context)
			return ear;

	struct verbs_ear *ear = NEW(struct verbs_ear);
	ear->loop = loop;
	ear->context = context;
	ear->watch.ready = listen_once;
	ear->watch.fd = fcntl(context->async_fd, F_DUPFD_CLOEXEC, 0);
	list_init(&ear->alarms);
	list_append(&ears, &ear->link);
	if (ear->watch.fd >= 0 && loop_watch(loop, &ear->watch, EPOLLIN) == 0)
		return ear;
	ear_free(ear);
	return NULL;
}

static void sound(struct task *task)
{
	struct verbs_alarm *alarm = container_of(task, struct verbs_alarm, task);

	alarm->raised(alarm, atomic_exchange(&alarm->events, 0));
}

int verbs_alarm_start(struct verbs_alarm *alarm, struct loop *loop, struct ibv_context *context)
{
	alarm->task.run = sound;
	pthread_mutex_lock(&ears_lock);
	alarm->ear = find_or_add(loop, context);
	if (alarm->ear)
		list_append(&alarm->ear->alarms, &alarm->link);
	pthread_mutex_unlock(&ears_lock);
	return alarm->ear ? 0 : -EMFILE;
}

void verbs_alarm_stop(struct verbs_alarm *alarm)
{
	struct verbs_ear *ear = alarm->ear;

	if (!ear)
		return;
	pthread_mutex_lock(&ears_lock);
	list_remove(&alarm->link);
	loop_unpost(ear->loop, &alarm->task);
	if (list_empty(&ear->alarms))
		ear_free(ear);
	pthread_mutex_unlock(&ears_lock);
	alarm->ear = NULL;
}
