/* NUMA nodes, as sysfs describes them. Placement is a preference, so nothing here can fail. */
#pragma once

#include <sched.h>

#include "base/util.h"

#define NUMA_ANY (-1)

/* The folder that lists the nodes. Tests point it at one of their own. */
extern const char *numa_folder;

/* The node of a device, given its folder in sysfs. NUMA_ANY if the machine has only one. */
int numa_node_of(const char *device_folder);

/* Finds the node's CPUs that this thread may use, and returns their number. */
unsigned numa_usable_cpus(int node, cpu_set_t *cpus);

/* Asks for these pages to lie on the node. Call it before they are pinned. */
void numa_place(void *base, size_t bytes, int node);
