/*
 * What one server hands to the next in an upgrade: a JSON document, with the descriptors and the
 * bytes that it refers to. Each module writes and reads its own part. docs/upgrade.md has the
 * format.
 *
 * The old server only reads its state, so it can go on after a failure. The new one changes nothing
 * outside itself until it has taken over. It exits after a failure, so a loader need not unwind.
 */
#pragma once

#include <jansson.h>
#include <sys/uio.h>

#include "base/error.h"

#define HANDOVER_VERSION 1

/* Any thread may put into it or take from it. */
struct handover;

struct handover *handover_create(void);

/* Closes the descriptors that have been received and not taken. Does nothing if it is NULL. */
void handover_destroy(struct handover *handover);

/* These two return a reference, for the document. `fd` has to stay open until it has been sent. */
json_t *handover_put_fd(struct handover *handover, int fd);
json_t *handover_put_bytes(struct handover *handover, const struct iovec *iov, size_t count);

static inline json_t *handover_put_data(struct handover *handover, const void *data, size_t length)
{
	return handover_put_bytes(handover, &(struct iovec){ (void *)data, length }, 1);
}

/* The caller owns the descriptor. -EBADF if the reference is bad, or has been taken already. */
int handover_take_fd(struct handover *handover, const json_t *reference);

/* The bytes last as long as `handover`. NULL if the reference is bad. */
const void *handover_bytes(const struct handover *handover, const json_t *reference,
			   size_t *length);

/* For text that need not be UTF-8, such as a path. Each gives NULL for NULL, or a bad reference. */
static inline json_t *handover_put_text(struct handover *handover, const char *text)
{
	return text ? handover_put_data(handover, text, strlen(text) + 1) : NULL;
}

static inline const char *handover_text(const struct handover *handover, const json_t *reference)
{
	size_t length;
	const char *text = handover_bytes(handover, reference, &length);

	return text && length && !text[length - 1] ? text : NULL;
}

/* Copies bytes that have to be just so many. Returns false if they are not. */
bool handover_copy(const struct handover *handover, const json_t *reference, void *data,
		   size_t length);

/* These two leave out false and 0, which a loader assumes for a key that is absent. */
static inline void handover_set_flag(json_t *part, const char *key, bool set)
{
	if (set)
		json_object_set_new_nocheck(part, key, json_true());
}

static inline void handover_set_number(json_t *part, const char *key, uint64_t number)
{
	if (number)
		json_object_set_new_nocheck(part, key, json_integer((json_int_t)number));
}

/* Reads a part as json_unpack() does. `what` names it in the error, as in "an NVMe queue". */
int handover_unpack(const json_t *part, const char *what, struct error *err, const char *format,
		    ...);

/* Refuses a part whose values are out of range, or do not fit together. */
int handover_refuse(const char *what, struct error *err);

/*
 * These block, on a Unix stream socket, and fail with -ETIMEDOUT or, if the other end has gone,
 * with -EPIPE. Sending drops the reference to `document`. `handover` may be NULL for one that
 * refers to nothing.
 */
int handover_send(int socket, json_t *document, struct handover *handover, unsigned patience_ms);
int handover_receive(int socket, json_t **document, struct handover **handover,
		     unsigned patience_ms);
