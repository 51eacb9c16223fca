/* A session's open devices in an upgrade. They keep their IDs, and their right to write. */
#include "export/handover.h"
#include "rnbd/session.h"

#define SESSION "an RNBD session"
#define DEVICE "an RNBD device"
#define FIRST_ID_MAX (UINT32_MAX >> 2)

json_t *rnbd_session_save(struct rtrs_session *rtrs, struct handover *handover)
{
	struct session *session = session_of(rtrs);
	json_t *devices = json_array();

	for (uint32_t i = 0; i < session->device_count; i++) {
		const struct device *device = session->devices[i];

		json_array_append_new(
			devices,
			device ? must(json_pack("{s:s, s:b, s:o}", "export",
						device->view.export->name, "writable",
						device->writable, "view", view_save(&device->view)))
			       : json_null());
	}
	return json_pack("{s:I, s:o}", "first_id", (json_int_t)session->first_id, "devices",
			 devices);
}

static void disk_replaced(struct view *view, unsigned number)
{
	container_of(view, struct device, view)->replaced = true;
}

/*
 * A device whose volume has gone, or is another disk now, is closed as after a removal. If the new
 * settings shut its host out, the view evicts it.
 */
static int load_device(struct session *session, uint32_t index, const json_t *saved,
		       struct error *err)
{
	struct catalog *catalog = &session->rtrs.base.target->catalog;
	const char *name;
	json_t *view;
	int writable;

	if (handover_unpack(saved, DEVICE, err, "{s:s, s:b, s:o}", "export", &name, "writable",
			    &writable, "view", &view))
		return err->code;
	pthread_mutex_lock(&catalog->lock);

	struct export *export = catalog_find(catalog, name);

	pthread_mutex_unlock(&catalog->lock);
	if (!export)
		return 0;

	struct device *device = rnbd_device_open(session, export, index);

	device->view.changed = disk_replaced;

	int code = view_load(&device->view, view, err);

	device->view.changed = NULL;
	if (!device->link || device->replaced)
		rnbd_device_close(device);
	else if (writable)
		rnbd_device_keep_writing(device);
	return code;
}

int rnbd_session_load(struct rtrs_session *rtrs, const json_t *saved, struct handover *handover,
		      struct error *err)
{
	struct session *session = session_of(rtrs);
	json_int_t first_id;
	json_t *devices;

	if (handover_unpack(saved, SESSION, err, "{s:I, s:o}", "first_id", &first_id, "devices",
			    &devices))
		return err->code;
	if (first_id < 0 || first_id > FIRST_ID_MAX || !json_is_array(devices))
		return handover_refuse(SESSION, err);
	session->first_id = (uint32_t)first_id;
	session->device_count = (uint32_t)json_array_size(devices);
	session->devices = NEW_ARRAY(struct device *, session->device_count);
	for (uint32_t i = 0; i < session->device_count; i++)
		if (!json_is_null(json_array_get(devices, i)) &&
		    load_device(session, i, json_array_get(devices, i), err))
			return err->code;
	return 0;
}
