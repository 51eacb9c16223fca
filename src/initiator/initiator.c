#include "initiator/initiator.h"

void path_offer(struct path *path, const struct address *address)
{
	if (path->offer_count < PATH_OFFERS_MAX)
		path->offers[path->offer_count++] = *address;
}

void path_explain_stream(struct error *err, int code, const char *unanswered)
{
	if (code == -ECONNREFUSED)
		error_format(err, code, "%s", fabric_event_text(FABRIC_EV_REFUSED));
	else if (code == -EKEYREJECTED)
		error_format(err, code,
			     "the TLS handshake failed; check that the target has this key for "
			     "this host");
	else if (stream_failure_text(code))
		error_format(err, code, "%s; check the address and the network", strerror(-code));
	else if (unanswered)
		error_format(err, -ECONNRESET,
			     "the peer hung up on our %s request; it may not serve that there",
			     unanswered);
	else
		error_format(err, -ECONNRESET, "%s", fabric_event_text(FABRIC_EV_DISCONNECTED));
}
