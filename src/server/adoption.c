#include "server/adoption.h"

#include <unistd.h>

#include "base/log.h"
#include "volume/restore.h"

struct adoption {
	struct restore restore;
	const char *state_dir;
	json_t *disks;
	bool failed;
};

static void adopted(struct restore *restore, const struct record *record)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(record->identity.uuid, uuid);
	json_array_append_new(
		container_of(restore, struct adoption, restore)->disks,
		json_pack("{s:s, s:s}", "source", record->source.place, "uuid", uuid));
}

static void failed(struct restore *restore, const struct error *err)
{
	struct adoption *adoption = container_of(restore, struct adoption, restore);

	adoption->failed = true;
	log_line("%s: %s", adoption->state_dir, err->text);
}

bool adoption_run(const char *state_dir, bool dry_run, json_t *disks)
{
	struct adoption adoption = { { ".", dry_run, adopted, failed }, state_dir, disks, false };
	struct error err;

	/* The records' owner may have no right to the folders above, as with DynamicUser=. */
	if (chdir(state_dir) ? error_set(&err, -errno, "%s; check --state-dir", strerror(errno))
			     : restore_adopt_all(&adoption.restore, &err))
		failed(&adoption.restore, &err);
	return !adoption.failed;
}
