#include "volume/backends/rbd/library.h"

#include <pthread.h>

struct ceph_calls ceph;

int ceph_load(struct error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool loaded;

	pthread_mutex_lock(&lock);

	int code = loaded ? 0
			  : library_load(&ceph, CEPH_CALLS, "librbd.so.1",
					 "install librbd1, of Ceph 16 or later", err);

	loaded = !code;
	pthread_mutex_unlock(&lock);
	return code;
}
