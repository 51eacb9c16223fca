#include "fabric/verbs/channel.h"

static pthread_mutex_t channels_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list channels = { &channels, &channels };

static struct verbs_channel *find_or_add(struct loop *loop, struct ibv_context *context)
{
	list_for_each (channel, &channels, struct verbs_channel, link)
		if (channel->loop == loop && channel->context == context)
			return channel;

	struct verbs_channel *channel = NEW(struct verbs_channel);

	channel->loop = loop;
	channel->context = context;
	list_append(&channels, &channel->link);
	return channel;
}

static int start(struct verbs_channel *channel)
{
	if (channel->context)
		channel->completions = ibv_create_comp_channel(channel->context);
	else
		channel->events = rdma_create_event_channel();
	if (!channel->completions && !channel->events)
		return verbs_errno();
	channel->watch.fd = channel->events ? channel->events->fd : channel->completions->fd;

	int code = verbs_set_nonblocking(channel->watch.fd);

	return code ? code : loop_watch(channel->loop, &channel->watch, EPOLLIN);
}

int verbs_channel_get(struct verbs_channel **out, struct loop *loop, struct ibv_context *context,
		      void (*ready)(struct watch *, uint32_t))
{
	pthread_mutex_lock(&channels_lock);
	struct verbs_channel *channel = find_or_add(loop, context);
	pthread_mutex_unlock(&channels_lock);

	channel->watch.ready = ready;
	int code = channel->users++ ? 0 : start(channel);

	if (code)
		verbs_channel_put(channel);
	else
		*out = channel;
	return code;
}

int verbs_channel_take_id(struct verbs_channel *channel, struct rdma_cm_id *id)
{
	if (rdma_migrate_id(id, channel->events))
		return verbs_errno();
	/* Linux (6.12) wakes nobody for the events that it has moved, so epoll has to look anew. */
	loop_watch(channel->loop, &channel->watch, 0);
	return loop_watch(channel->loop, &channel->watch, EPOLLIN);
}

void verbs_channel_put(struct verbs_channel *channel)
{
	if (!channel || --channel->users)
		return;
	loop_watch(channel->loop, &channel->watch, 0);
	if (channel->events)
		rdma_destroy_event_channel(channel->events);
	if (channel->completions)
		ibv_destroy_comp_channel(channel->completions);
	pthread_mutex_lock(&channels_lock);
	list_remove(&channel->link);
	pthread_mutex_unlock(&channels_lock);
	free(channel);
}

/* Linux destroys a channel's ids with it, and tells their peers. */
void verbs_channels_let_go(void)
{
	pthread_mutex_lock(&channels_lock);
	list_for_each (channel, &channels, struct verbs_channel, link)
		if (channel->events)
			verbs_close_behind(channel->events->fd);
	pthread_mutex_unlock(&channels_lock);
}
