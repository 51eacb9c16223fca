/* A message of a hand-over, and the references in it. test_upgrade_samples.py damages the parts. */
#include <sys/socket.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/handover.h"
#include "fuzz.h"

#define INPUT_BYTES_MAX (64 * KIB)

static void follow_references(json_t *document, struct handover *handover)
{
	json_t *reference;
	size_t i, length;

	json_array_foreach (document, i, reference) {
		const void *bytes = handover_bytes(handover, reference, &length);
		const char *text = handover_text(handover, reference);

		assert(!bytes || hash_bytes(HASH_START, bytes, length));
		assert(!text || strlen(text) < length);
		assert(handover_take_fd(handover, reference) == -EBADF);
	}
}

/* The first byte is the length of the bytes, the second what the header adds to the document's. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct handover *handover = NULL;
	json_t *document;
	int ends[2];

	if (size < 2 || size > INPUT_BYTES_MAX || socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
		return 0;

	size_t data_bytes = MIN((size_t)data[0], size - 2);
	struct {
		char magic[8];
		le32 document_bytes, fd_count;
		le64 data_bytes;
	} header = { "ferry-up", to_le32((uint32_t)(size - 2 - data_bytes + data[1] / 128)),
		     to_le32(data[1] % 128 == 1), to_le64(data_bytes) };

	send(ends[0], &header, sizeof(header), 0);
	send(ends[0], data + 2, size - 2, 0);
	close(ends[0]);
	if (handover_receive(ends[1], &document, &handover, 0) == 0)
		follow_references(document, handover);
	json_decref(document);
	handover_destroy(handover);
	close(ends[1]);
	return 0;
}
