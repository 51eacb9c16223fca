#include "base/numa.h"

#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files.h"

#define NODES_MAX 1024

const char *numa_folder = "/sys/devices/system/node";

/* Reads a list such as "0-3,8". A file that is missing, or that holds -1, gives an empty set. */
static void read_list(const char *folder, const char *name, cpu_set_t *set)
{
	char path[PATH_MAX], text[4 * KIB];

	CPU_ZERO(set);
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	if (!file_read_line(path, text, sizeof(text)))
		return;
	for (char *at = text; *at >= '0' && *at <= '9'; at += *at == ',') {
		unsigned long first = strtoul(at, &at, 10);
		unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;

		for (; first <= last && first < CPU_SETSIZE; first++)
			CPU_SET(first, set);
	}
}

int numa_node_of(const char *device_folder)
{
	cpu_set_t online, own;

	read_list(numa_folder, "online", &online);
	read_list(device_folder, "device/numa_node", &own);
	for (int node = 0; node < NODES_MAX && CPU_COUNT(&online) > 1; node++)
		if (CPU_ISSET(node, &own))
			return node;
	return NUMA_ANY;
}

unsigned numa_usable_cpus(int node, cpu_set_t *cpus)
{
	char name[32];
	cpu_set_t allowed;

	snprintf(name, sizeof(name), "node%d/cpulist", node);
	read_list(numa_folder, name, cpus);
	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		return 0;
	CPU_AND(cpus, cpus, &allowed);
	return (unsigned)CPU_COUNT(cpus);
}

void numa_place(void *base, size_t bytes, int node)
{
	unsigned long nodes[NODES_MAX / LONG_BIT] = { 0 };

	if (node == NUMA_ANY)
		return;
	nodes[node / LONG_BIT] = 1UL << node % LONG_BIT;
	syscall(SYS_mbind, base, bytes, MPOL_PREFERRED, nodes, NODES_MAX + 1, MPOL_MF_MOVE);
}
