/*
 * A real exchange, in which one message is damaged. The first byte of the input chooses the message
 * and the second the keys. Each further pair of bytes gives a position and the bits to change.
 */
#include "auth/dhchap.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < 2)
		return 0;

	struct dhchap host = { { { { 1 }, 32, data[1] & 3 }, { { 2 }, data[1] & 4 ? 64 : 0, 0 } },
			       "nqn.host",
			       .subsystem_nqn = RIG_NQN };
	struct dhchap target = host;
	bool wrong = data[1] & 8;

	target.keys.host.bytes[9] = wrong;
	dhchap_host_begin(&host);
	for (int turn = 0; turn < 6; turn++) {
		struct dhchap *from = turn % 2 ? &target : &host;
		size_t length = turn == data[0] % 5 && size % 2 ? MIN(from->length, data[size - 1])
								: from->length;
		uint8_t *message = memcpy(must(malloc(length + !length)), from->message, length);

		for (size_t i = 2; turn == data[0] % 5 && length && i + 1 < size; i += 2)
			message[data[i] % length] ^= data[i + 1];
		if (from->length)
			(turn % 2 ? dhchap_host_take : dhchap_target_take)(
				turn % 2 ? &host : &target, message, length);
		from->length = 0;
		free(message);
	}
	assert(!wrong || !target.succeeded);
	assert(size > 2 || (target.succeeded == !wrong && host.succeeded == !wrong));
	return 0;
}
