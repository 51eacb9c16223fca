/* DH-HMAC-CHAP, on each queue whose Connect asks for it. */
#include "nvme/host/core.h"

static void transfer(struct nvme_host *host, uint8_t type, size_t length,
		     void (*then)(struct nvme_host *host, uint64_t result))
{
	struct nvme_command command = { .opcode = NVME_FABRICS,
					.fctype = type,
					.cdw10 = to_le32(DHCHAP_PROTOCOL),
					.cdw11 = to_le32((uint32_t)length) };

	nvme_host_send(host->authenticating, "to authenticate", command, (uint32_t)length, then);
}

static void give_up(struct nvme_host *host, const char *why)
{
	host->path->hopeless = true;
	nvme_host_fail(host, -EACCES, "%s", why);
}

static void received(struct nvme_host *host, uint64_t result);

static void sent(struct nvme_host *host, uint64_t result)
{
	if (host->exchange.failure)
		give_up(host, host->exchange.failure);
	else if (host->exchange.succeeded)
		host->authenticated(host);
	else
		transfer(host, NVME_AUTHENTICATION_RECEIVE, sizeof(host->page), received);
}

static void send_next(struct nvme_host *host)
{
	memcpy(host->page.bytes, host->exchange.message, host->exchange.length);
	if (host->exchange.length)
		transfer(host, NVME_AUTHENTICATION_SEND, host->exchange.length, sent);
	else
		sent(host, 0);
}

static void received(struct nvme_host *host, uint64_t result)
{
	uint8_t message[sizeof(host->page)];

	memcpy(message, host->page.bytes, sizeof(message));
	dhchap_host_take(&host->exchange, message, sizeof(message));
	send_next(host);
}

void nvme_host_authenticate(struct nvme_host_queue *queue, uint64_t result,
			    void (*then)(struct nvme_host *host))
{
	struct nvme_host *host = queue->host;
	const struct initiator_options *options = host->path->options;
	const struct dhchap_keys *keys = &options->credentials.dhchap;
	bool asked = result & NVME_CONNECT_AUTHENTICATE;

	if (asked && !keys->host.length) {
		give_up(host, "the target wants DH-HMAC-CHAP; give --dhchap-key-file");
	} else if (!asked && keys->target.length && !queue->id && !host->path->discover) {
		give_up(host, "the target does not authenticate, so it cannot show its own key");
	} else if (!asked) {
		then(host);
	} else {
		host->exchange = (struct dhchap){ *keys, options->host_nqn,
						  .subsystem_nqn = nvme_host_subsystem_nqn(host) };
		host->authenticating = queue;
		host->authenticated = then;
		dhchap_host_begin(&host->exchange);
		send_next(host);
	}
}
