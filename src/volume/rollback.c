#include "volume/rollback.h"

#include <stdio.h>

#include "base/text.h"
#include "volume/delta_copy.h"
#include "volume/nexus.h"
#include "volume/pause.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"

#define NAMED_HOSTS_MAX 8

struct attempt {
	struct delta_copy copy;
	const struct rollback *rollback;
	struct snapshot_view view;
	bool is_on_record;
};

bool rollback_is_unfinished(struct volume *volume, char name[SNAPSHOT_NAME_BYTES])
{
	pthread_mutex_lock(&volume->lock);
	text_copy(name, SNAPSHOT_NAME_BYTES, volume->unfinished_rollback);
	pthread_mutex_unlock(&volume->lock);
	return *name;
}

void rollback_set_unfinished(struct volume *volume, const char *name)
{
	pthread_mutex_lock(&volume->lock);
	text_copy(volume->unfinished_rollback, sizeof(volume->unfinished_rollback), name);
	volume_update_role(volume);
	pthread_mutex_unlock(&volume->lock);
}

int rollback_check_whole(struct volume *volume, struct error *err)
{
	char name[SNAPSHOT_NAME_BYTES], both[VOLUME_NAME_BYTES + SNAPSHOT_NAME_BYTES],
		word[4 * sizeof(both)];

	if (volume->is_rolling_back)
		return error_set(err, -EBUSY, "it is being rolled back");
	if (!rollback_is_unfinished(volume, name))
		return 0;
	snprintf(both, sizeof(both), "%s@%s", volume->name, name);
	text_shell_word(word, sizeof(word), both);
	return error_set(err, -EBUSY,
			 "a rollback is unfinished, so hosts are kept out; finish it with: ferry "
			 "ctl rollback %s",
			 word);
}

/* The caller holds the volume's lock. */
static int name_hosts(struct volume *volume, struct error *err)
{
	const char *labels[NAMED_HOSTS_MAX];
	char text[sizeof(err->text) - 200] = "";
	size_t count = 0;
	bool has_more = false;

	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link) {
		size_t at = 0;

		while (at < count && strcmp(labels[at], nexus->label) != 0)
			at++;
		has_more |= at == NAMED_HOSTS_MAX;
		if (at < count || has_more)
			continue;
		snprintf(text + strlen(text), sizeof(text) - strlen(text), "%s%s",
			 count ? ", " : "", nexus->label);
		labels[count++] = nexus->label;
	}
	return error_set(err, -ETXTBSY,
			 "it is in use by %s%s; unmount and disconnect it there first", text,
			 has_more ? " and more" : "");
}

/* A host that came after a rollback had begun has read nothing, so it has nothing cached. */
static int keep_hosts_out(struct volume *volume, bool dry_run, struct error *err)
{
	pthread_mutex_lock(&volume->lock);

	int code = list_empty(&volume->nexuses) || *volume->unfinished_rollback
			   ? 0
			   : name_hosts(volume, err);

	volume->is_rolling_back = !code && !dry_run;
	volume_update_role(volume);
	pthread_mutex_unlock(&volume->lock);
	return code;
}

static void let_hosts_in(struct volume *volume)
{
	pthread_mutex_lock(&volume->lock);
	volume->is_rolling_back = false;
	volume_update_role(volume);
	pthread_mutex_unlock(&volume->lock);
}

static int check(const struct volume *volume, const struct snapshot_info *snapshot,
		 struct error *err)
{
	if (volume->read_only)
		return error_set(err, -EROFS, "it is read-only");
	if (volume->availability.source_role != PATH_OPTIMIZED)
		return error_set(err, -ENOLINK,
				 "only its active gateway can roll it back; see 'ferry ctl list'");
	if (volume_flush_failed(volume))
		return error_set(err, -EIO,
				 "a flush has failed; repair the storage, and restart ferry first");
	if (snapshot->temporary)
		return error_set(err, -EINVAL, "'%s' is temporary, and would not outlive a crash",
				 snapshot->name);
	if (snapshot->size_bytes > volume->size_bytes)
		return error_set(err, -EFBIG, "it has been shrunk; resize it to %s first",
				 text_size(snapshot->size_bytes).text);
	return 0;
}

static int proceed(struct delta_copy *copy, bool writes, struct error *err)
{
	struct attempt *attempt = container_of(copy, struct attempt, copy);
	struct volume *volume = attempt->rollback->volume;

	if (*attempt->rollback->stopping || attempt->view.is_revoked)
		return error_set(err, -ECANCELED, "it is being closed");
	if (!writes || attempt->is_on_record)
		return 0;
	attempt->is_on_record = true;
	return volume->source->snapshots->record_rollback(volume, attempt->view.info.name, err);
}

static struct delta_side side_of(const struct volume *volume)
{
	return (struct delta_side){ volume->admission->below, volume->size_bytes,
				    volume->pi_backend };
}

/* The pause lets the last requests of hosts that have left land first. */
static int rewrite(struct attempt *attempt, struct error *err)
{
	struct volume *volume = attempt->rollback->volume;
	struct loop *loop = attempt->rollback->loop;
	struct bitmap *changed;
	char name[SNAPSHOT_NAME_BYTES];

	if (volumes_pause(&volume, 1, loop, err))
		return err->code;
	volumes_resume(&volume, 1, loop);
	attempt->copy = (struct delta_copy){ side_of(attempt->view.volume), side_of(volume),
					     volume->block_size, .proceed = proceed };
	if (snapshot_changes(volume, attempt->view.info.name, NULL, &changed, err))
		return err->code;
	attempt->copy.chunks = changed;

	int code = delta_copy_run(&attempt->copy, err);

	free(changed);
	if (!code)
		code = snapshot_view_verify(&attempt->view, err);
	if (!code && rollback_is_unfinished(volume, name))
		code = volume->source->snapshots->record_rollback(volume, "", err);
	return code ? error_prefix(err, volume->name) : 0;
}

static int run_claimed(struct rollback *rollback, struct error *err)
{
	struct attempt attempt = { .rollback = rollback };
	struct volume *volume = rollback->volume;
	struct error state;
	int code = 0;

	if (snapshot_view_open(&attempt.view, volume, rollback->name, err))
		return err->code;
	if (check(volume, &attempt.view.info, err) ||
	    keep_hosts_out(volume, rollback->dry_run, err)) {
		snapshot_view_close(&attempt.view);
		return error_prefix(err, volume->name);
	}
	if (!rollback->dry_run)
		code = rewrite(&attempt, err);
	let_hosts_in(volume);
	snapshot_view_close(&attempt.view);
	rollback->written_bytes = attempt.copy.written_bytes;
	rollback->zeroed_bytes = attempt.copy.zeroed_bytes;
	if (code) {
		struct error cause = *err;

		error_format(err, code, "%s; %s", cause.text,
			     rollback_check_whole(volume, &state) ? state.text
								  : "nothing has changed");
	}
	return code;
}

int rollback_run(struct rollback *rollback, struct error *err)
{
	if (volume_claim(rollback->volume, "it is being rolled back", err))
		return error_prefix(err, rollback->volume->name);

	int code = run_claimed(rollback, err);

	volume_unclaim(rollback->volume);
	return code;
}

int rollback_give_up(struct volume *volume, struct error *err)
{
	if (volume_claim(volume, "a rollback is being given up", err))
		return error_prefix(err, volume->name);

	int code = volume->source->snapshots->record_rollback(volume, "", err);

	volume_unclaim(volume);
	return code ? error_prefix(err, volume->name) : 0;
}
