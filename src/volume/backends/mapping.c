#include "volume/backends/mapping.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

_Thread_local atomic_bool *volatile mapping_fault_flag __attribute__((tls_model("initial-exec")));
static struct sigaction before;
static size_t page_bytes;

/* On return the access is made again. Any other SIGBUS then goes where it would have gone. */
static void bus_error(int number, siginfo_t *info, void *context)
{
	uint8_t *page = (uint8_t *)info->si_addr - (uintptr_t)info->si_addr % page_bytes;

	if (mapping_fault_flag)
		*mapping_fault_flag = true;
	if (!mapping_fault_flag ||
	    mmap(page, page_bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS,
		 -1, 0) == MAP_FAILED)
		sigaction(SIGBUS, &before, NULL);
}

static void install_handler(void)
{
	page_bytes = (size_t)getpagesize();
	sigaction(SIGBUS, &(struct sigaction){ .sa_sigaction = bus_error, .sa_flags = SA_SIGINFO },
		  &before);
}

void mapping_catch_faults(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, install_handler);
}
