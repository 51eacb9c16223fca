/* Touching a mapped page that the file no longer has, or has no room for, raises SIGBUS. */
#include <setjmp.h>
#include <signal.h>

#include "volume/backends/file.h"

static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction before;

/* Any other SIGBUS happens again on return, and goes where it would have gone. */
static void bus_error(int number)
{
	if (escape)
		siglongjmp(*escape, 1);
	sigaction(SIGBUS, &before, NULL);
}

static void install_handler(void)
{
	sigaction(SIGBUS, &(struct sigaction){ .sa_handler = bus_error, .sa_flags = SA_NODEFER },
		  &before);
}

void mapping_catch_faults(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, install_handler);
}

bool mapping_copy(void *to, const void *from, size_t length)
{
	sigjmp_buf here;

	if (sigsetjmp(here, 0)) {
		escape = NULL;
		return false;
	}
	escape = &here;
	atomic_signal_fence(memory_order_seq_cst);
	memcpy(to, from, length);
	atomic_signal_fence(memory_order_seq_cst);
	escape = NULL;
	return true;
}
