#include "server/storage_work.h"

#include <unistd.h>

#include "base/log.h"
#include "server/offer.h"
#include "volume/pool_storage.h"

struct storage_work *storage_work_create(const struct server *server, const struct step *step,
					 enum storage_op op)
{
	struct storage_work *work = NEW(struct storage_work);

	work->server = server;
	work->spec = spec_copy(step->spec ? step->spec : step->served->spec);
	work->former_source = step->former_source ? must(strdup(step->former_source)) : NULL;
	work->may_create = step->may_create;
	work->is_remembered = step->saved;
	work->is_pooled = step->is_pooled;
	work->size_bytes = server->offer ? 0 : step->size_bytes;
	if (!step->opens && op != STORAGE_CHECK && (work->held = step->served->volume))
		volume_hold(work->held);
	return work;
}

void storage_work_free(void *pointer)
{
	struct storage_work *work = pointer;

	assert(!storage_work_needs_undoing(work));
	if (work->held)
		volume_release(work->held);
	spec_free(work->spec);
	saved_export_free(work->mark);
	free(work->facts.problem);
	free(work->former_source);
	free(work);
}

bool storage_work_fits(const struct storage_work *work, const struct step *step)
{
	return step->opens || work->op == STORAGE_CHECK
		       ? !work->held && step->spec && !spec_needs_reopening(work->spec, step->spec)
		       : work->held == step->served->volume;
}

static int describe_opening(const struct storage_work *work, struct volume_config *config,
			    struct error *err)
{
	const struct server *server = work->server;

	*config = work->spec->config;
	config->state_dir = *server->fixed.state_dir ? server->fixed.state_dir : NULL;
	config->server_name = server->name;
	config->watcher = server->watcher;
	config->grown_bytes = work->size_bytes;
	config->follows_moves = work->is_remembered;
	config->create_once = !work->may_create;
	if (server->offer)
		return offer_describe_volume(server->offer, config, err);
	if (work->former_source && config->create_bytes && access(config->source, F_OK))
		return error_set(err, -EINVAL,
				 "%s is missing, and '%s' had the source %s; correct the path, or "
				 "for a blank disk create the file first",
				 config->source, config->name, work->former_source);
	return 0;
}

static void give_identity(struct volume *volume, const struct volume_spec *spec)
{
	uint8_t *identity = (uint8_t *)&volume->identity;
	const uint8_t *given = (const uint8_t *)&spec->identity,
		      *mask = (const uint8_t *)&spec->identity_mask;

	for (size_t i = 0; i < sizeof(struct identity); i++)
		identity[i] = mask[i] ? given[i] : identity[i];
}

static struct volume *volume_of(const struct storage_work *work)
{
	return work->held ? work->held : work->facts.opened;
}

static int grow(struct storage_work *work, struct error *err)
{
	if (work->size_bytes <= volume_of(work)->size_bytes)
		return 0;
	if (volume_prepare_resize(volume_of(work), work->size_bytes, err))
		return error_prefix(err, work->spec->config.name);
	work->is_growing = true;
	return 0;
}

/* A link in a pool would let the API's callers read whatever it leads to. A move may leave the
 * pool. */
static int check_member(const struct storage_work *work, const struct volume *opened,
			struct error *err)
{
	return work->is_pooled && !work->server->offer && !(opened && opened->moved_to)
		       ? pool_storage_check_member(work->spec->config.source, opened, err)
		       : 0;
}

static int open_volume(struct storage_work *work, struct error *err)
{
	struct disk_mark *mark = &work->facts.mark;
	struct volume_config config;

	if (work->watches_path)
		waiting_watch_path(&work->server->waiting, work->spec->config.source);
	if (describe_opening(work, &config, err))
		return err->code;
	if (!work->is_remembered && !config.offer)
		disk_mark_read(mark, config.source, config.state_dir);
	/* Readers may be many, each with a state directory and an identity of its own. */
	if (mark->is_original && mark->is_unknown && !config.read_only &&
	    uuid_is_null(config.adopt))
		uuid_copy(config.adopt, mark->uuid);
	if (check_member(work, NULL, err) || volume_open(&work->facts.opened, &config, err) ||
	    check_member(work, work->facts.opened, err))
		return err->code;
	uuid_copy(work->facts.record_uuid, work->facts.opened->identity.uuid);
	give_identity(work->facts.opened, work->spec);
	return grow(work, err);
}

static int check_delete(struct storage_work *work, struct error *err)
{
	if (!work->is_pooled)
		return volume_check_delete(work->held, err);

	const struct pool_storage_ops *storage = pool_storage_of(work->spec->config.source);

	return storage->check_destroy ? storage->check_destroy(work->held, err) : 0;
}

/* A full state directory must not keep a volume from being deleted, since that makes room. */
static int intend_delete(struct storage_work *work, struct error *err)
{
	if (check_delete(work, err))
		return err->code;
	work->has_intent = true;

	int code = pool_intent_note(work->server, work->spec->config.source, err);

	return code == -ENOSPC || code == -EDQUOT ? 0 : code;
}

static void undo(struct storage_work *work)
{
	struct error err;

	if (work->has_intent && pool_intent_drop(work->server, work->spec->config.source, &err))
		log_line("%s", err.text);
	work->has_intent = false;
	if (work->is_growing)
		volume_abort_resize(volume_of(work));
	if (work->facts.opened)
		volume_abandon(work->facts.opened);
	work->is_growing = false;
	work->facts.opened = NULL;
}

static int run(struct storage_work *work, struct error *err)
{
	struct volume_config config;

	switch (work->op) {
	case STORAGE_CHECK:
		return describe_opening(work, &config, err) ? err->code
							    : volume_check(&config, err);
	case STORAGE_OPEN:
		return open_volume(work, err);
	case STORAGE_GROW:
		return grow(work, err);
	case STORAGE_CHECK_DELETE:
		return check_delete(work, err);
	case STORAGE_INTEND_DELETE:
		return intend_delete(work, err);
	case STORAGE_UNDO:
		undo(work);
		break;
	case STORAGE_MARK:
		disk_mark_write(work->spec->config.source, work->mark);
		break;
	}
	return 0;
}

void storage_work_run(struct storage_work *work)
{
	struct error err;

	work->facts.code = run(work, &err);
	work->done |= 1U << work->op;
	if (!work->facts.code)
		return;
	undo(work);
	work->facts.problem = must(strdup(err.text));
}

struct volume *storage_work_commit(struct storage_work *work)
{
	struct volume *opened = work->facts.opened;

	if (work->is_growing)
		volume_commit_resize(volume_of(work));
	if (opened)
		volume_keep(opened);
	if (work->held)
		volume_release(work->held);
	work->is_growing = work->has_intent = false;
	work->held = work->facts.opened = NULL;
	return opened;
}
