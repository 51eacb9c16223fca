/* A session and its open devices, within the RNBD server. */
#pragma once

#include "export/view.h"
#include "rtrs/server/server.h"

/* A volume that a session has open. It counts as a writer until its last request is done. */
struct device {
	struct view view;
	struct session *session;
	struct view_link *link;
	uint32_t index;
	bool writable, open;
	bool replaced; /* An upgrade has found another disk under its name. */
	unsigned references;
};

/* A device's ID is its index above a random base, so one from before a restart opens nothing. */
struct session {
	struct rtrs_session rtrs;
	struct device **devices; /* With NULL in the free places. */
	uint32_t device_count, first_id;
};

static inline struct session *session_of(struct rtrs_session *rtrs)
{
	return container_of(rtrs, struct session, rtrs);
}

/* server.c */

/* Opens an export in a free place, for reading. `link` is NULL if it shows the host no volume. */
struct device *rnbd_device_open(struct session *session, struct export *export, uint32_t index);

/* Makes it a writer, whatever other writers there are. */
void rnbd_device_keep_writing(struct device *device);

/* Does nothing if `device` is NULL or closed. */
void rnbd_device_close(struct device *device);

/* handover.c */
json_t *rnbd_session_save(struct rtrs_session *rtrs, struct handover *handover);
int rnbd_session_load(struct rtrs_session *rtrs, const json_t *saved, struct handover *handover,
		      struct error *err);
