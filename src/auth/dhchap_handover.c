#include "auth/dhchap_handover.h"

#define WHAT "a DH-HMAC-CHAP exchange"
#define LAYOUT "{si si so so sb sb}"

json_t *dhchap_target_save(const struct dhchap *exchange, struct handover *handover)
{
	return must(json_pack(
		LAYOUT, "t_id", from_le16(exchange->transaction), "awaits", exchange->awaited,
		"message", handover_put_data(handover, exchange->message, exchange->length),
		"exponent",
		handover_put_data(handover, exchange->exponent, sizeof(exchange->exponent)),
		"succeeded", exchange->succeeded, "failed", exchange->failure != NULL));
}

int dhchap_target_load(struct dhchap *exchange, const json_t *saved, struct handover *handover,
		       struct error *err)
{
	int transaction, awaited, succeeded, failed;
	json_t *reference, *exponent;
	size_t length;

	if (handover_unpack(saved, WHAT, err, LAYOUT, "t_id", &transaction, "awaits", &awaited,
			    "message", &reference, "exponent", &exponent, "succeeded", &succeeded,
			    "failed", &failed))
		return err->code;

	const void *message = handover_bytes(handover, reference, &length);

	if (!message || length > sizeof(exchange->message) ||
	    transaction != (uint16_t)transaction || awaited != (uint8_t)awaited ||
	    !handover_copy(handover, exponent, exchange->exponent, sizeof(exchange->exponent)))
		return handover_refuse(WHAT, err);
	memcpy(exchange->message, message, exchange->length = length);
	exchange->transaction = to_le16((uint16_t)transaction);
	exchange->awaited = (uint8_t)awaited;
	exchange->succeeded = succeeded;
	exchange->failure = failed ? "it had been refused before the upgrade" : NULL;
	return dhchap_target_resume(exchange) ? 0 : handover_refuse(WHAT, err);
}
