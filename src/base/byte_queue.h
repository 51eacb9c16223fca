/*
 * A ring of bytes with one writer and one reader, who may be in different processes. Each keeps its
 * own position privately, and checks the other's before using it.
 */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <sys/types.h>

/* The state that both ends share. Positions count bytes since the start. */
struct queue_words {
	_Alignas(64) _Atomic uint64_t written;
	_Atomic uint64_t urgent; /* The position just after the latest urgent byte, or 0. */
	atomic_uint ended;	 /* Nothing more will be written. */
	_Alignas(64) _Atomic uint64_t consumed;
};

/* One end's view. */
struct byte_queue {
	struct queue_words *words;
	uint8_t *data;
	size_t size; /* A power of two. */
	/* This end's private position: `written` for the writer, `consumed` for the reader. */
	uint64_t at;
};

/* The bytes that the reader can take, or -EPROTO if the writer's position is impossible. */
static inline ssize_t queue_filled(const struct byte_queue *queue)
{
	uint64_t filled = atomic_load(&queue->words->written) - queue->at;

	return filled > queue->size ? -EPROTO : (ssize_t)filled;
}

/* The bytes that the writer can add, or -EPROTO if the reader's position is impossible. */
static inline ssize_t queue_room(const struct byte_queue *queue)
{
	uint64_t filled = queue->at - atomic_load(&queue->words->consumed);

	return filled > queue->size ? -EPROTO : (ssize_t)(queue->size - filled);
}

/* Returns the address of `position`, and shortens `*length` to stop where the ring wraps. */
static inline uint8_t *queue_span(const struct byte_queue *queue, uint64_t position, size_t *length)
{
	size_t offset = position & (queue->size - 1);

	*length = MIN(*length, queue->size - offset);
	return queue->data + offset;
}

static inline void queue_copy_in(const struct byte_queue *queue, uint64_t position,
				 const void *data, size_t length)
{
	size_t first = length;
	uint8_t *place = queue_span(queue, position, &first);

	memcpy(place, data, first);
	if (first < length)
		memcpy(queue->data, (const uint8_t *)data + first, length - first);
}

static inline void queue_copy_out(const struct byte_queue *queue, uint64_t position, void *data,
				  size_t length)
{
	size_t first = length;
	const uint8_t *place = queue_span(queue, position, &first);

	memcpy(data, place, first);
	if (first < length)
		memcpy((uint8_t *)data + first, queue->data, length - first);
}

static inline void queue_publish(struct byte_queue *queue, size_t length)
{
	atomic_store(&queue->words->written, queue->at += length);
}

static inline void queue_consume(struct byte_queue *queue, size_t length)
{
	atomic_store(&queue->words->consumed, queue->at += length);
}
