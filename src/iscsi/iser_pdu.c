#include "iscsi/iser_pdu.h"

void iser_send(struct fabric_conn *conn, struct iser_send *send, const struct iscsi_header *header,
	       const void *data, uint32_t length)
{
	uint32_t small = length <= sizeof(send->small_data) ? length : 0;

	send->iser.flags |= ISER_CONTROL;
	send->iscsi = *header;
	be_store(send->iscsi.data_length, sizeof(header->data_length), length);
	if (small)
		memcpy(send->small_data, data, small);
	send->op.header = &send->iser;
	send->op.header_length = (uint32_t)ISER_HEADERS_BYTES + small;
	send->op.data = (void *)data;
	send->op.length = length - small;
	fabric_send(conn, &send->op);
}

static void take(const struct fabric_message *message, struct iscsi_inbox *inbox,
		 struct iser_header *keys)
{
	if (message->length < ISER_HEADERS_BYTES ||
	    (message->data[0] & ISER_KIND_MASK) != ISER_CONTROL) {
		iscsi_inbox_break(inbox, "a message that holds no iSCSI PDU");
		return;
	}
	memcpy(keys, message->data, sizeof(*keys));
	memcpy(&inbox->in, message->data + sizeof(*keys), sizeof(inbox->in));

	size_t front = ISER_HEADERS_BYTES + (size_t)4 * inbox->in.extra_words;
	if (!range_within(front, be_load(inbox->in.data_length, sizeof(inbox->in.data_length)),
			  message->length))
		iscsi_inbox_break(inbox, "a PDU without the data that it declares");

	void *place = iscsi_inbox_open(inbox);
	if (place)
		memcpy(place, message->data + front, inbox->data_bytes);
}

void iser_deliver(struct fabric_conn *conn, struct fabric_message *message,
		  struct iscsi_inbox *inbox, struct iser_header *keys)
{
	take(message, inbox, keys);
	/* Repost the receive before any answer, which lets the peer send again. */
	fabric_release(conn, message);
	if (!inbox->shut)
		inbox->ops->data(inbox, true);
}
