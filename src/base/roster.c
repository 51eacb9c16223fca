#include "base/roster.h"

#include <limits.h>

#include "base/log.h"

unsigned roster_limit = UINT_MAX;

void roster_init(struct roster *roster)
{
	*roster = (struct roster){ .lock = PTHREAD_MUTEX_INITIALIZER };
	list_init(&roster->members);
}

bool roster_join_locked(struct roster *roster, struct member *member, struct loop *loop,
			void (*evicted)(struct task *task))
{
	*member = (struct member){ .roster = roster, .loop = loop, .eviction.run = evicted };
	if (roster->count == roster_limit)
		log_limited("refused a connection, since there are %u of its kind; raise "
			    "--max-connections",
			    roster_limit);
	if (roster->stopping || roster->count == roster_limit)
		return false;
	list_append(&roster->members, &member->link);
	roster->count++;
	return true;
}

bool roster_join(struct roster *roster, struct member *member, struct loop *loop,
		 void (*evicted)(struct task *task), struct task *first)
{
	pthread_mutex_lock(&roster->lock);
	bool welcome = roster_join_locked(roster, member, loop, evicted);

	if (welcome && first)
		loop_post(loop, first);
	pthread_mutex_unlock(&roster->lock);
	return welcome;
}

void roster_leave(struct member *member)
{
	pthread_mutex_lock(&member->roster->lock);
	member->roster->count -= list_linked(&member->link);
	list_remove(&member->link);
	loop_unpost(member->loop, &member->eviction);
	pthread_mutex_unlock(&member->roster->lock);
}

void roster_stop(struct roster *roster)
{
	pthread_mutex_lock(&roster->lock);
	roster->stopping = true;
	list_for_each (member, &roster->members, struct member, link)
		roster_evict(member);
	pthread_mutex_unlock(&roster->lock);
}

bool roster_empty(struct roster *roster)
{
	pthread_mutex_lock(&roster->lock);
	bool empty = list_empty(&roster->members);
	pthread_mutex_unlock(&roster->lock);
	return empty;
}
