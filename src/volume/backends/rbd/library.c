#include "volume/backends/rbd/library.h"

#include <dlfcn.h>
#include <pthread.h>

#define LIBRARY "librbd.so.1"
#define LOOK_UP(name) complete = complete && (ceph.name = dlsym(library, #name));

struct ceph_calls ceph;

int ceph_load(struct error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool loaded;

	pthread_mutex_lock(&lock);

	void *library = loaded ? NULL : dlopen(LIBRARY, RTLD_NOW | RTLD_NODELETE);
	bool complete = library;

	CEPH_CALLS(LOOK_UP)
	complete = loaded |= complete;
	pthread_mutex_unlock(&lock);
	return complete ? 0
			: error_set(err, -ELIBACC,
				    "cannot load " LIBRARY
				    " (%s); install librbd1, of Ceph 16 or later",
				    dlerror());
}
