/* Latencies, in buckets that are under 1% wide. */
#pragma once

#include "base/util.h"

#define HISTOGRAM_FINE_BITS 7

/* A zeroed histogram is empty. */
struct histogram {
	uint64_t counts[64 << HISTOGRAM_FINE_BITS];
	uint64_t total, sum, largest;
};

void histogram_add(struct histogram *histogram, uint64_t value);

/* Returns the value that this fraction of all samples do not exceed. */
uint64_t histogram_quantile(const struct histogram *histogram, double fraction);
