#include "initiator/staging.h"

static void have_buffer(struct pool_claim *claim, void *buffer)
{
	struct staging *staging = container_of(claim, struct staging, claim);

	staging->data = buffer;
	if (staging->outbound)
		memcpy(buffer, staging->user_data, staging->length);
	staging->ready(staging);
}

void staging_begin(struct staging *staging, struct fabric_conn *conn, struct pool_account *account,
		   void *data, uint32_t length, bool outbound,
		   void (*ready)(struct staging *staging))
{
	staging->conn = conn;
	staging->account = account;
	staging->data = staging->user_data = data;
	staging->length = length;
	staging->outbound = outbound;
	staging->ready = ready;
	if (!length || conn->any_memory) {
		ready(staging);
		return;
	}
	staging->claim.length = length;
	staging->claim.granted = have_buffer;

	void *buffer = pool_take(account, length);
	if (buffer)
		have_buffer(&staging->claim, buffer);
	else
		pool_wait(account, &staging->claim);
}

void staging_expose(struct staging *staging)
{
	staging->window = (struct fabric_window){ .data = staging->data,
						  .length = staging->length,
						  .readable = staging->outbound,
						  .writable = !staging->outbound };
	fabric_expose(staging->conn, &staging->window);
}

bool staging_end(struct staging *staging, uint32_t received_bytes)
{
	if (staging->window.length && !fabric_withdraw(staging->conn, &staging->window))
		return false;
	if (staging->data != staging->user_data && !staging->outbound)
		memcpy(staging->user_data, staging->data, received_bytes);
	staging_abandon(staging);
	return true;
}

void staging_abandon(struct staging *staging)
{
	if (staging_waits(staging))
		pool_cancel(staging->account, &staging->claim);
	if (staging->data != staging->user_data)
		pool_give(staging->account, staging->data, staging->length);
	staging->data = staging->user_data;
	staging->window.length = 0;
}
