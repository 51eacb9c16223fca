/* Pauses a nexus, and carries what it and the LUNs hold beside tasks. */
#include "scsi/handover.h"

#include "base/text.h"
#include "export/handover.h"
#include "scsi/disk.h"

static const char *const copy_states[] = {
	[COPY_UNKNOWN] = "unknown",
	[COPY_RUNNING] = "running",
	[COPY_SUCCEEDED] = "succeeded",
	[COPY_FAILED] = "failed",
};

void scsi_nexus_pause(struct scsi_nexus *nexus)
{
	nexus->paused = true;
	task_cancel(&nexus->revive);
	list_for_each (task, &nexus->tasks, struct scsi_task, link)
		if (task->state == SCSI_TASK_CLAIMING)
			scsi_task_suspend(task);
}

static void revive(struct task *deferred)
{
	struct scsi_nexus *nexus = container_of(deferred, struct scsi_nexus, revive);

	list_for_each (task, &nexus->tasks, struct scsi_task, link)
		if (task->state == SCSI_TASK_SUSPENDED)
			scsi_dispatch(task);
	loop_defer(nexus->view.loop, &nexus->wake);
}

void scsi_nexus_resume(struct scsi_nexus *nexus)
{
	nexus->paused = false;
	nexus->revive.run = revive;
	if (!list_empty(&nexus->tasks))
		loop_defer(nexus->view.loop, &nexus->revive);
}

static bool is_at_rest(const struct scsi_task *task)
{
	return task->state <= SCSI_TASK_SUSPENDED ||
	       (task->state == SCSI_TASK_MOVING && !task->inbound);
}

bool scsi_nexus_is_at_rest(const struct scsi_nexus *nexus)
{
	list_for_each (task, &nexus->tasks, struct scsi_task, link)
		if (!is_at_rest(task))
			return false;
	return !nexus->view.outdated;
}

const char *scsi_nexus_long_command(const struct scsi_nexus *nexus)
{
	static const char *const names[UINT8_MAX + 1] = {
		[SCSI_EXTENDED_COPY] = "an EXTENDED COPY command",
		[SCSI_FORMAT_UNIT] = "a FORMAT UNIT command",
		[SCSI_SANITIZE] = "a SANITIZE command",
		[SCSI_UNMAP] = "an UNMAP command",
		[SCSI_WRITE_SAME_10] = "a WRITE SAME command",
		[SCSI_WRITE_SAME_16] = "a WRITE SAME command",
	};

	list_for_each (task, &nexus->tasks, struct scsi_task, link)
		if (!is_at_rest(task) && names[task->cdb[0]])
			return names[task->cdb[0]];
	return NULL;
}

json_t *scsi_save_disk(const struct volume *volume)
{
	char digits[2 * sizeof(uuid_t) + 1];

	text_hex(digits, volume->identity.uuid, sizeof(uuid_t));
	return json_string_nocheck(digits);
}

bool scsi_is_saved_disk(const struct volume *volume, const char *saved)
{
	uuid_t uuid;

	return text_parse_hex(uuid, sizeof(uuid), saved) &&
	       memcmp(uuid, volume->identity.uuid, sizeof(uuid)) == 0;
}

/* Returns NULL if there are none. */
static json_t *save_copy_results(const struct view *view)
{
	json_t *results = NULL;

	for (size_t i = 0; i < view->link_count; i++) {
		const struct view_link *link = view->links[i];
		const struct scsi_copy_status *statuses = link->own;

		for (int id = 0; statuses && id < SCSI_COPY_LIST_IDS; id++) {
			if (statuses[id].state == COPY_UNKNOWN)
				continue;
			results = results ? results : must(json_array());
			json_array_append_new(
				results,
				json_pack("{si so si ss si sI}", "lun", link->number, "disk",
					  scsi_save_disk(link->mapping->volume), "list_id", id,
					  "state", copy_states[statuses[id].state], "segments",
					  statuses[id].segments, "bytes",
					  (json_int_t)statuses[id].bytes));
		}
	}
	return results;
}

static int load_copy_result(struct scsi_nexus *nexus, const json_t *saved, struct error *err)
{
	static const char what[] = "the result of a SCSI copy";
	const char *disk, *word;
	int lun, id, segments;
	json_int_t bytes;

	if (handover_unpack(saved, what, err, "{si ss si ss si sI}", "lun", &lun, "disk", &disk,
			    "list_id", &id, "state", &word, "segments", &segments, "bytes", &bytes))
		return err->code;

	struct view_link *link = scsi_nexus_find(nexus, lun);
	int state = text_choice(word, copy_states, ARRAY_SIZE(copy_states));

	if (state < 0 || id != (uint8_t)id || segments != (uint16_t)segments || bytes < 0)
		return handover_refuse(what, err);
	if (link && scsi_is_saved_disk(link->mapping->volume, disk))
		*scsi_copy_status(link, (uint8_t)id) =
			(struct scsi_copy_status){ state, (uint16_t)segments, (uint64_t)bytes };
	return 0;
}

json_t *scsi_account_save(const struct chap_account *account, struct handover *handover)
{
	struct iovec texts[] = { { (void *)account->user, strlen(account->user) + 1 },
				 { (void *)account->secret, strlen(account->secret) + 1 } };

	return *account->user ? handover_put_bytes(handover, texts, ARRAY_SIZE(texts)) : NULL;
}

bool scsi_account_load(struct chap_account *account, const json_t *saved, struct handover *handover)
{
	size_t length = 0;
	const char *user = saved ? handover_bytes(handover, saved, &length) : NULL;
	size_t user_bytes = user ? strnlen(user, length) + 1 : 0;

	*account = (struct chap_account){ 0 };
	if (!user || user_bytes >= length || user[length - 1] || user_bytes > CHAP_TEXT_BYTES ||
	    length - user_bytes > CHAP_TEXT_BYTES)
		return !saved;
	memcpy(account->user, user, user_bytes);
	memcpy(account->secret, user + user_bytes, length - user_bytes);
	return true;
}

json_t *scsi_nexus_save(const struct scsi_nexus *nexus, struct handover *handover)
{
	return must(json_pack("{so so* so*}", "luns", view_save(&nexus->view), "account",
			      scsi_account_save(&nexus->proven, handover), "copies",
			      save_copy_results(&nexus->view)));
}

int scsi_nexus_load(struct scsi_nexus *nexus, const json_t *saved, struct handover *handover,
		    struct error *err)
{
	static const char what[] = "a SCSI nexus";
	json_t *luns, *account = NULL, *copies = NULL;

	nexus->paused = true;
	if (handover_unpack(saved, what, err, "{so s?o s?o}", "luns", &luns, "account", &account,
			    "copies", &copies))
		return err->code;
	if (!scsi_account_load(&nexus->proven, account, handover))
		return handover_refuse(what, err);

	int code = view_load(&nexus->view, luns, err);

	for (size_t i = 0; !code && i < json_array_size(copies); i++)
		code = load_copy_result(nexus, json_array_get(copies, i), err);
	return code;
}

json_t *scsi_settings_save(struct catalog *catalog)
{
	json_t *saved = must(json_array());

	pthread_mutex_lock(&catalog->lock);
	list_for_each (export, &catalog->exports, struct export, link) {
		for (size_t i = 0; i < export->mapping_count; i++) {
			const struct mapping *mapping = export->mappings[i];
			unsigned settings = mapping->settings;

			if (settings)
				json_array_append_new(
					saved,
					json_pack("{ss so sb sb}", "target", export->name, "disk",
						  scsi_save_disk(mapping->volume), "d_sense",
						  settings & SCSI_SETTING_DESCRIPTOR_SENSE, "swp",
						  settings & SCSI_SETTING_WRITE_PROTECT));
		}
	}
	pthread_mutex_unlock(&catalog->lock);
	return saved;
}

int scsi_settings_load(struct catalog *catalog, const json_t *saved, struct error *err)
{
	for (size_t i = 0; i < json_array_size(saved); i++) {
		const char *name, *disk;
		int d_sense, swp;

		if (handover_unpack(json_array_get(saved, i), "a LUN's mode settings", err,
				    "{ss ss sb sb}", "target", &name, "disk", &disk, "d_sense",
				    &d_sense, "swp", &swp))
			return err->code;
		pthread_mutex_lock(&catalog->lock);

		const struct export *export = catalog_find(catalog, name);

		for (size_t j = 0; export && j < export->mapping_count; j++)
			if (scsi_is_saved_disk(export->mappings[j]->volume, disk))
				export->mappings[j]->settings =
					(d_sense ? SCSI_SETTING_DESCRIPTOR_SENSE : 0) |
					(swp ? SCSI_SETTING_WRITE_PROTECT : 0);
		pthread_mutex_unlock(&catalog->lock);
	}
	return 0;
}
