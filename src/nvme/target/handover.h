/* What the parts of the target's hand-over share. target/handover.h has the order of the calls. */
#pragma once

#include "nvme/target/core.h"
#include "target/handover.h"

/* One object of the document, while it is read. */
struct nvme_reader {
	const json_t *object;
	struct handover *handover;
	bool invalid; /* Some value has been of the wrong type, or out of range. */
};

/* A transport's part. */
struct nvme_transport_handover {
	const char *(*obstacle)(struct nvme_queue *queue);
	void (*pause)(struct nvme_queue *queue);
	bool (*is_at_rest)(struct nvme_queue *queue); /* NULL: it always is. */
	void (*save)(struct nvme_queue *queue, json_t *saved, struct handover *handover);
	/* Admits a connection, and starts it paused. It returns NULL after setting `err`. */
	struct nvme_queue *(*load)(struct portal *portal, struct loop *loop,
				   struct nvme_reader *reader, struct error *err);
	void (*resume)(struct nvme_queue *queue);

	/*
	 * These are NULL if the transport can fetch a command's data anew. Otherwise `save_fetch`
	 * describes what has been fetched so far, or returns NULL for a command that has not
	 * arrived whole. `load_fetch` has a buffer, and fails the command with `status` unless that
	 * is success, once all of its data has come.
	 */
	json_t *(*save_fetch)(struct nvme_request *request, struct handover *handover);
	void (*load_fetch)(struct nvme_request *request, struct nvme_reader *reader,
			   uint16_t status);
};

extern const struct nvme_transport_handover nvme_tcp_handover, nvme_rdma_handover;
extern const struct target_handover_ops nvme_handover_ops;

/* handover_values.c. A key is left out where its value is empty or all zeros. */
void nvme_save_list(json_t *object, const char *key, json_t *list); /* It takes the reference. */
void nvme_save_hex(json_t *object, const char *key, const uint8_t *bytes, size_t length);
void nvme_save_bytes(json_t *object, const char *key, const void *data, size_t length,
		     struct handover *handover);

/* After a bad value, these give zero, false or nothing. */
uint64_t nvme_load_number(struct nvme_reader *reader, const char *key, uint64_t max);
bool nvme_load_flag(struct nvme_reader *reader, const char *key);
const json_t *nvme_load_list(struct nvme_reader *reader, const char *key, size_t max);
void nvme_load_hex(struct nvme_reader *reader, const char *key, uint8_t *bytes, size_t length);
/* Returns how many bytes there were. */
size_t nvme_load_bytes(struct nvme_reader *reader, const char *key, void *data, size_t max);
/* One of a list's numbers. */
uint64_t nvme_load_item(struct nvme_reader *reader, const json_t *list, size_t index, uint64_t max);

/* handover_controller.c */
json_t *nvme_controller_save(const struct nvme_controller *controller, struct handover *handover);
/* Makes the controller of an admin queue. */
int nvme_controller_load(struct nvme_queue *admin, struct export *subsystem, uint16_t id,
			 const json_t *saved, struct handover *handover, struct error *err);

/* handover_discovery.c */
json_t *nvme_discovery_save(struct target *target, struct handover *handover);
int nvme_discovery_load(struct target *target, const json_t *saved, struct handover *handover,
			struct error *err);

/* handover_request.c. Each is for all the commands of a queue. */
void nvme_requests_pause(struct nvme_queue *queue);
bool nvme_requests_at_rest(const struct nvme_queue *queue);
json_t *nvme_requests_save(struct nvme_queue *queue, struct handover *handover);
int nvme_requests_load(struct nvme_queue *queue, const json_t *list, struct handover *handover,
		       struct error *err);
void nvme_requests_resume(struct nvme_queue *queue);
