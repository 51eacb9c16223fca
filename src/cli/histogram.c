#include "cli/histogram.h"

#define FINE (1U << HISTOGRAM_FINE_BITS)

void histogram_add(struct histogram *histogram, uint64_t value)
{
	unsigned shift = 63 - HISTOGRAM_FINE_BITS - (unsigned)__builtin_clzll(value | FINE);

	histogram->counts[(size_t)shift * FINE + (value >> shift)]++;
	histogram->total++;
	histogram->sum += value;
	histogram->largest = MAX(histogram->largest, value);
}

uint64_t histogram_quantile(const struct histogram *histogram, double fraction)
{
	uint64_t seen = 0;

	for (size_t bucket = 0; bucket < ARRAY_SIZE(histogram->counts); bucket++) {
		seen += histogram->counts[bucket];
		if (!seen || (double)seen < fraction * (double)histogram->total)
			continue;
		size_t shift = MAX(bucket / FINE, 1) - 1;
		return MIN(((bucket - shift * FINE + 1) << shift) - 1, histogram->largest);
	}
	return 0;
}
