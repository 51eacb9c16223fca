/* DH-HMAC-CHAP on each queue, and the key for a TLS identity. */
#include <stdio.h>

#include "auth/dhchap.h"
#include "base/log.h"

#include "nvme/target/core.h"

#define PARTING_MS 2000 /* For a refused host to fetch the refusal. */

static int find_credentials(const struct nvme_queue *queue, const char *host_nqn,
			    const char *subsystem_nqn, struct credentials *credentials)
{
	struct export *subsystem = NULL;
	int code =
		catalog_admit(&queue->base.target->catalog,
			      strcmp(subsystem_nqn, NVME_DISCOVERY_NQN) == 0 ? NULL : subsystem_nqn,
			      &queue->base.peer, host_nqn, &subsystem, credentials);

	export_drop(subsystem);
	return code;
}

bool nvme_find_psk(struct nvme_queue *queue, const char *identity, struct tls_psk *psk)
{
	char host_nqn[NVME_NQN_MAX + 1], subsystem_nqn[NVME_NQN_MAX + 1], version;
	struct credentials credentials;

	static_assert(NVME_NQN_MAX == 223, "the widths below");
	bool known = sscanf(identity, "NVMe%cR%*2s %223s %223s", &version, host_nqn,
			    subsystem_nqn) == 3 &&
		     find_credentials(queue, host_nqn, subsystem_nqn, &credentials) == 0 &&
		     credentials.tls.length;

	if (known)
		key_derive_psk(psk, &credentials.tls, version != '0', host_nqn, subsystem_nqn);
	if (!known || strcmp(psk->identity, identity) != 0) {
		log_limited("%s: has no TLS key here under the identity '%s'",
			    address_text(&queue->base.peer).text, identity);
		return false;
	}
	free(queue->secured_for);
	if (asprintf(&queue->secured_for, "%s%c%s", host_nqn, '\0', subsystem_nqn) < 0)
		abort();
	return true;
}

bool nvme_queue_secured_for(const struct nvme_queue *queue, const char *host_nqn,
			    const char *subsystem_nqn)
{
	return queue->secured_for && strcmp(queue->secured_for, host_nqn) == 0 &&
	       strcmp(queue->secured_for + strlen(host_nqn) + 1, subsystem_nqn) == 0;
}

static uint16_t prepare(struct nvme_request *request)
{
	request->length = from_le32(request->command.cdw11);
	return (from_le32(request->command.cdw10) & ~0xffU) != DHCHAP_PROTOCOL ||
			       !request->length || request->length > NVME_PAGE_BYTES
		       ? nvme_final(NVME_INVALID_FIELD)
		       : NVME_SUCCESS;
}

/* With the keys of the moment, so that a host can authenticate again after a rotation. */
void nvme_authentication_begin(struct nvme_queue *queue)
{
	const struct nvme_controller *controller = queue->controller;
	const char *subsystem_nqn =
		controller->subsystem ? controller->subsystem->name : NVME_DISCOVERY_NQN;
	struct credentials credentials = { 0 };

	find_credentials(queue, controller->hostnqn, subsystem_nqn, &credentials);
	free(queue->exchange);
	queue->exchange = NEW(struct dhchap);
	*queue->exchange = (struct dhchap){ credentials.dhchap, controller->hostnqn,
					    .subsystem_nqn = subsystem_nqn };
}

static void execute_send(struct nvme_request *request)
{
	struct nvme_queue *queue = request->queue;
	uint8_t message[NVME_PAGE_BYTES];

	/* A host has one guess for each connection. */
	if (queue->exchange && queue->exchange->failure) {
		nvme_request_complete(request, nvme_final(NVME_AUTHENTICATION_REQUIRED));
		return;
	}
	memcpy(message, request->data, request->length);
	if (!queue->exchange || dhchap_begins(message, request->length))
		nvme_authentication_begin(queue);
	dhchap_target_take(queue->exchange, message, request->length);
	if (queue->exchange->failure) {
		log_limited("%s: refused the host %s: %s", address_text(&queue->base.peer).text,
			    queue->controller->hostnqn, queue->exchange->failure);
		queue->must_authenticate = true;
		timer_start(queue->base.loop, &queue->base.deadline, PARTING_MS);
	} else if (queue->exchange->succeeded) {
		queue->must_authenticate = false;
		timer_stop(&queue->base.deadline);
	}
	nvme_request_complete(request, NVME_SUCCESS);
}

static void execute_receive(struct nvme_request *request)
{
	const struct dhchap *exchange = request->queue->exchange;

	if (!exchange || !exchange->length) {
		nvme_request_complete(request, nvme_final(NVME_SEQUENCE_ERROR));
		return;
	}
	memset(request->data, 0, request->length);
	memcpy(request->data, exchange->message, MIN(exchange->length, request->length));
	nvme_request_complete(request, NVME_SUCCESS);
}

const struct nvme_handler nvme_authentication_send_handler = { .prepare = prepare,
							       .execute = execute_send };
const struct nvme_handler nvme_authentication_receive_handler = { .prepare = prepare,
								  .execute = execute_receive };
