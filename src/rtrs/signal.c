#include "rtrs/signal.h"

#include "base/sys.h"

static void finish(struct rtrs_signal *signal, int status)
{
	signal->busy = false;
	if (signal->done)
		signal->done(signal, status);
}

static void written(struct fabric_op *op, int status)
{
	finish(container_of(op, struct rtrs_signal, write), status);
}

static void sent(struct fabric_op *op, int status)
{
	finish(container_of(op, struct rtrs_signal, send), status);
}

void rtrs_signal_send(struct rtrs_signal *signal, struct fabric_conn *conn,
		      struct rtrs_transfer transfer, uint32_t immediate)
{
	bool native = conn->carries_immediates;

	assert(!signal->busy);
	signal->busy = true;
	signal->write.data = transfer.data;
	signal->write.length = transfer.length;
	signal->write.remote_address = transfer.address;
	signal->write.key = transfer.key;
	signal->write.has_immediate = native;
	signal->write.immediate = immediate;
	signal->write.done = native ? written : NULL;
	if (native || transfer.length)
		fabric_write(conn, &signal->write);
	if (native)
		return;
	signal->words[0] = to_be32(immediate);
	signal->send.header = signal->words;
	signal->send.header_length = sizeof(signal->words);
	signal->send.done = sent;
	fabric_send(conn, &signal->send);
}

bool rtrs_signal_read(const struct fabric_conn *conn, const struct fabric_message *message,
		      uint32_t *immediate)
{
	if (conn->carries_immediates) {
		*immediate = message->immediate;
		return message->has_immediate;
	}
	if (message->length != RTRS_SIGNAL_BYTES)
		return false;
	*immediate = (uint32_t)be_load(message->data, 4);
	return true;
}

void rtrs_heartbeat_probe(struct rtrs_heartbeat *heartbeat)
{
	if (heartbeat->probe.busy)
		return;
	heartbeat->probed_ns = sys->now_ns();
	rtrs_signal_send(&heartbeat->probe, heartbeat->conn, (struct rtrs_transfer){ 0 },
			 rtrs_immediate(RTRS_PROBE, 0));
}

static void tick(struct timer *timer)
{
	struct rtrs_heartbeat *heartbeat = container_of(timer, struct rtrs_heartbeat, timer);

	if (heartbeat->heard) {
		heartbeat->heard = false;
		heartbeat->missed = 0;
		rtrs_heartbeat_probe(heartbeat);
	} else if (++heartbeat->missed == RTRS_MISSED_MAX) {
		heartbeat->dead(heartbeat);
		return;
	}
	timer_start(heartbeat->conn->loop, timer, heartbeat->period_ms);
}

/* However many probes come while an answer is on its way, one more answers them all. */
static void answer_if_owed(struct rtrs_signal *signal, int status)
{
	struct rtrs_heartbeat *heartbeat = container_of(signal, struct rtrs_heartbeat, answer);

	if (status || signal->busy || !heartbeat->owes_answer)
		return;
	heartbeat->owes_answer = false;
	rtrs_signal_send(signal, heartbeat->conn, (struct rtrs_transfer){ 0 },
			 rtrs_immediate(RTRS_PROBE_ANSWER, 0));
}

void rtrs_heartbeat_start(struct rtrs_heartbeat *heartbeat, struct fabric_conn *conn,
			  uint64_t period_ms, void (*dead)(struct rtrs_heartbeat *heartbeat))
{
	*heartbeat = (struct rtrs_heartbeat){
		.heard = true,
		.conn = conn,
		.dead = dead,
		.timer.expired = tick,
		.period_ms = period_ms,
		.answer.done = answer_if_owed,
	};
	timer_start(conn->loop, &heartbeat->timer, period_ms);
}

bool rtrs_heartbeat_take(struct rtrs_heartbeat *heartbeat, uint32_t immediate)
{
	heartbeat->heard = true;
	if (immediate >> RTRS_PAYLOAD_BITS == RTRS_PROBE_ANSWER) {
		heartbeat->latency_ns = sys->now_ns() - heartbeat->probed_ns;
		return true;
	}
	if (immediate >> RTRS_PAYLOAD_BITS != RTRS_PROBE)
		return false;
	heartbeat->owes_answer = true;
	answer_if_owed(&heartbeat->answer, 0);
	return true;
}
