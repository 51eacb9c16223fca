/*
 * What hosts may see. Each block is a register: a read may give any write that had begun, unless a
 * binding write came wholly between the two. Every block of a write says which write it is.
 */
#include <inttypes.h>

#include "sim.h"

#define OPS_MAX 400
#define OPS_KEPT_BACK (HOSTS * 8) /* Room for the reads at the end of a run. */
#define NEVER UINT64_MAX
#define WORDS (BLOCK_BYTES / sizeof(uint32_t))

bool model_excuses_errors;

static struct op ops[OPS_MAX]; /* The first stands for the empty disk. */
static unsigned op_count;
static uint64_t events;
static int holder;
static bool fence_unsure;

static bool is_change(const struct op *op)
{
	return op->request.op == BLOCK_WRITE || op->request.op == BLOCK_ZERO;
}

static bool covers(const struct op *op, uint64_t offset)
{
	return is_change(op) && offset - op->request.offset < op->request.length;
}

static bool fenced(int host)
{
	return !fence_unsure && holder != NOBODY && holder != host;
}

void model_reset(void)
{
	ops[0] = (struct op){ .request = { BLOCK_ZERO,
					   .length = (uint64_t)DISK_BLOCKS * BLOCK_BYTES } };
	op_count = 1;
	events = 0;
	holder = NOBODY;
	fence_unsure = model_excuses_errors = false;
}

static void stamp(uint32_t block[WORDS], uint32_t number, uint64_t offset)
{
	for (uint32_t i = 0; i < WORDS; i++)
		block[i] = i ? number * 2654435761U + (uint32_t)offset + i : number;
}

static struct op *begin(int host, struct block_request request)
{
	static const char *const verbs[] = { "reads", "writes", "flushes", "", "zeroes" };
	struct op *op = &ops[op_count];

	assert(op_count < OPS_MAX);
	request.data = request.op <= BLOCK_WRITE ? must(malloc(request.length ?: 1)) : NULL;
	for (uint64_t at = 0; request.op == BLOCK_WRITE && at < request.length; at += BLOCK_BYTES)
		stamp((uint32_t *)request.data + at / sizeof(uint32_t), op_count,
		      request.offset + at);
	*op = (struct op){ host,
			   request,
			   ++events,
			   NEVER,
			   .may_conflict = fence_unsure || fenced(host),
			   .must_conflict = fenced(host) };
	trace("%u: %s %s %" PRIu64 "+%" PRIu64 "%s", op_count++, protocol_names[host],
	      verbs[request.op], request.offset / BLOCK_BYTES, request.length / BLOCK_BYTES,
	      request.fua ? " FUA" : "");
	return op;
}

struct op *model_begin_read(int host, unsigned block, unsigned count)
{
	return begin(host,
		     (struct block_request){ BLOCK_READ, .offset = (uint64_t)block * BLOCK_BYTES,
					     .length = (uint64_t)count * BLOCK_BYTES });
}

struct op *model_begin(int host)
{
	static const enum block_op mix[] = { BLOCK_READ,  BLOCK_READ,  BLOCK_READ,
					     BLOCK_WRITE, BLOCK_WRITE, BLOCK_WRITE,
					     BLOCK_WRITE, BLOCK_ZERO,  BLOCK_FLUSH };
	uint64_t count = 1 + draw(one_in(6) ? OP_BLOCKS_MAX : 8);
	uint64_t first = draw(one_in(2) ? 8 : (uint32_t)(DISK_BLOCKS - count + 1));
	struct block_request request = { .op = mix[draw(ARRAY_SIZE(mix))] };

	if (op_count >= OPS_MAX - OPS_KEPT_BACK)
		return NULL;
	if (request.op != BLOCK_FLUSH) {
		request.offset = first * BLOCK_BYTES;
		request.length = count * BLOCK_BYTES;
	}
	request.fua = request.op == BLOCK_WRITE && one_in(4);
	request.may_deallocate = request.op == BLOCK_ZERO && one_in(2);
	return begin(host, request);
}

static bool could_be_seen(const struct op *change, const struct op *read, uint64_t offset)
{
	if (!covers(change, offset))
		return false;
	for (const struct op *later = change + 1; later < ops + op_count; later++)
		if (later->binding && covers(later, offset) && later->began > change->ended &&
		    later->ended < read->began)
			return false;
	return true;
}

static void check_block(const struct op *read, const uint32_t *block, uint64_t offset)
{
	uint32_t expected[WORDS] = { 0 }, number = block[0];
	bool possible = false;

	if (number)
		stamp(expected, number, offset);
	if (number >= op_count || memcmp(block, expected, BLOCK_BYTES) != 0)
		violation("read %td gave block %" PRIu64 " as nobody wrote it", read - ops,
			  offset / BLOCK_BYTES);
	for (uint32_t i = number; !possible && i < (number ? number + 1 : op_count); i++)
		possible = (number || ops[i].request.op == BLOCK_ZERO) &&
			   could_be_seen(&ops[i], read, offset);
	if (!possible)
		violation("read %td gave block %" PRIu64
			  " from write %u, though a later one was acknowledged",
			  read - ops, offset / BLOCK_BYTES, number);
}

static void succeeded(struct op *op)
{
	if (is_change(op) && op->must_conflict)
		violation("change %td was acknowledged to a fenced host", op - ops);
	op->durable = op->request.fua;
	op->binding = op->durable || !op->crashed;
	for (struct op *earlier = ops; op->request.op == BLOCK_FLUSH && earlier < op; earlier++)
		earlier->durable |= earlier->binding && earlier->ended < op->began;
	for (uint64_t at = 0; op->request.op == BLOCK_READ && at < op->request.length;
	     at += BLOCK_BYTES)
		check_block(op, (uint32_t *)op->request.data + at / sizeof(uint32_t),
			    op->request.offset + at);
}

void model_end(struct op *op, int status)
{
	trace("%td: ends with %d", op - ops, status);
	/* A change that failed for want of an answer can still be on its way. */
	op->ended = status && status != -EBUSY ? NEVER - 1 : ++events;
	if (!status)
		succeeded(op);
	else if (status == -EBUSY ? !op->may_conflict : status == -EBADMSG || !model_excuses_errors)
		violation("request %td failed for no reason: %s", op - ops, strerror(-status));
	free(op->request.data);
}

void model_landing(const uint8_t *data, size_t length)
{
	uint32_t number;

	memcpy(&number, data, sizeof(number));
	if (number && number < op_count && fenced(ops[number].host))
		violation("write %u landed after its host was fenced", number);
}

void model_flushed(void)
{
	for (struct op *op = ops; op < ops + op_count; op++)
		op->durable |= op->binding;
}

void model_crash(void)
{
	for (struct op *op = ops; op < ops + op_count; op++) {
		op->binding &= op->durable;
		op->crashed = true;
	}
}

void model_fence_changing(void)
{
	fence_unsure = true;
	for (struct op *op = ops; op < ops + op_count; op++) {
		op->may_conflict = true;
		op->must_conflict = false;
	}
}

void model_fence_settled(int new_holder)
{
	trace("the reservation is with %s",
	      new_holder == NOBODY ? "nobody" : protocol_names[new_holder]);
	holder = new_holder;
	fence_unsure = false;
}
