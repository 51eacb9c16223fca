/* Carries a target's DH-HMAC-CHAP exchange through an upgrade. */
#pragma once

#include "auth/dhchap.h"
#include "base/handover.h"

json_t *dhchap_target_save(const struct dhchap *exchange, struct handover *handover);

/* `exchange` has its keys and NQNs already. */
int dhchap_target_load(struct dhchap *exchange, const json_t *saved, struct handover *handover,
		       struct error *err);
