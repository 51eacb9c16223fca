/*
 * A request is charged at some moment between its submission and its arrival at the probe. So the
 * requests that did both within one span of time may cost no more than that span and the burst.
 * The dearest of them is left out, because a request is let through before it is paid for.
 */
#include <inttypes.h>

#include "sim.h"

#define BURST_NS (50 * NS_PER_MS)
#define PASSAGES_MAX 4096

/* The requests that have passed under the present limits, in the order of their submission. */
static struct passage {
	uint64_t submitted_ns, bytes;
} passages[PASSAGES_MAX];

static unsigned passage_count;
static uint64_t request_rate, byte_rate, since_ns;

void limits_expect(uint64_t requests_per_s, uint64_t bytes_per_s)
{
	request_rate = requests_per_s;
	byte_rate = bytes_per_s;
	since_ns = network_clock_ns;
	passage_count = 0;
}

static void check_rate(uint64_t per_second, bool of_bytes)
{
	uint64_t total_ns = 0, dearest_ns = 0;

	for (unsigned i = passage_count; per_second && i--;) {
		uint64_t cost_ns = (of_bytes ? passages[i].bytes : 1) * NS_PER_S / per_second;
		uint64_t span_ns = network_clock_ns - passages[i].submitted_ns;

		total_ns += cost_ns;
		dearest_ns = MAX(dearest_ns, cost_ns);
		if (total_ns - dearest_ns > span_ns + BURST_NS)
			violation("%u requests in %" PRIu64 " us exceeded the limit of %" PRIu64
				  " %s a second",
				  passage_count - i, span_ns / NS_PER_US, per_second,
				  of_bytes ? "bytes" : "requests");
	}
}

void limits_passed(uint64_t submitted_ns, uint64_t bytes)
{
	if (submitted_ns <= since_ns)
		return;

	unsigned place = passage_count++;

	assert(place < PASSAGES_MAX);
	for (; place && passages[place - 1].submitted_ns > submitted_ns; place--)
		passages[place] = passages[place - 1];
	passages[place] = (struct passage){ submitted_ns, bytes };
	check_rate(request_rate, false);
	check_rate(byte_rate, true);
}
