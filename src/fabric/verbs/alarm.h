/* A device's asynchronous events, passed to whoever they concern on their own loop. */
#pragma once

#include "fabric/verbs/device.h"

enum {
	ALARM_DEVICE_FAILED = 1 << 0,
	ALARM_QUEUE_FAILED = 1 << 1,
	ALARM_FIRST_PACKET = 1 << 2, /* Data came before the connection manager's last message. */
	ALARM_LAST_RECEIVE =
		1 << 3, /* A failed queue pair is done with its shared receive queue. */
};

/*
 * Embedded by its owner, who sets `raised`. It receives the events of the whole device, and those
 * of the queue pairs and completion queues whose context pointer is this alarm.
 */
struct verbs_alarm {
	void (*raised)(struct verbs_alarm *alarm, unsigned events);

	struct list link;
	struct verbs_monitor *monitor;
	struct task task;
	atomic_uint events;
};

int verbs_alarm_start(struct verbs_alarm *alarm, struct loop *loop, struct ibv_context *context);

/* Tells every alarm on the device that the device has failed. Any thread may call it. */
void verbs_alarm_device_failed(struct ibv_context *context);

/* Does nothing to an alarm that was not started. */
void verbs_alarm_stop(struct verbs_alarm *alarm);
