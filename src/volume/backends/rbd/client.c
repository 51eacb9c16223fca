/* Connects to Ceph, opens the image, and fences those who had it. */
#include <limits.h>
#include <stdio.h>

#include "base/text.h"
#include "volume/backends/rbd/image.h"
#include "volume/identity.h"

#define OWNERS_MAX 8

static bool cut(char *out, char **rest, const char *stops)
{
	size_t length = strcspn(*rest, stops);

	text_copy(out, MIN(length + 1, RBD_NAME_BYTES), *rest);
	*rest += length;
	return length && length < RBD_NAME_BYTES;
}

static void take_user(struct rbd_source *source, const char *text, const char *key)
{
	char *at = text ? strstr(text, key) : NULL;

	if (!at)
		return;
	at += strlen(key);
	at += strspn(at, " =");
	at += strncmp(at, "client.", 7) == 0 ? 7 : 0;
	cut(source->user, &at, ": ");
}

int rbd_source_parse(struct rbd_source *source, const char *text, struct error *err)
{
	char *rest = (char *)text;

	*source = (struct rbd_source){ .user = "admin" };

	bool sound = cut(source->pool, &rest, "/@:") && *rest++ == '/' &&
		     cut(source->image, &rest, "/@:");

	if (sound && *rest == '/') {
		rest++;
		text_copy(source->space, sizeof(source->space), source->image);
		sound = cut(source->image, &rest, "/@:");
	}
	if (sound && *rest == '@') {
		rest++;
		sound = cut(source->snapshot, &rest, ":");
	}
	if (!sound || (*rest && *rest != ':') || strlen(rest) >= sizeof(source->options))
		return error_set(err, -EINVAL,
				 "write rbd:POOL/IMAGE, or in full "
				 "rbd:POOL/NAMESPACE/IMAGE@SNAPSHOT:id=USER:conf=FILE");
	text_copy(source->options, sizeof(source->options), rest);
	take_user(source, getenv("CEPH_ARGS"), "--id");
	take_user(source, getenv("CEPH_ARGS"), "--name");
	take_user(source, rest, ":id=");
	return 0;
}

static int read_configuration(rados_t cluster, const struct rbd_source *source, struct error *err)
{
	char options[sizeof(source->options)], *rest = strstr(source->options, ":conf="), *option,
					       monitors[256] = "";

	text_copy(options, sizeof(options), rest ? rest + strlen(":conf=") : "");
	options[strcspn(options, ":")] = '\0';
	if (ceph.rados_conf_read_file(cluster, rest ? options : NULL) && rest)
		return error_set(err, -ENOENT, "cannot read Ceph's configuration %s", options);
	ceph.rados_conf_parse_env(cluster, NULL);
	text_copy(rest = options, sizeof(options), source->options);
	while ((option = strsep(&rest, ":"))) {
		char *value = option, *key = strsep(&value, "=");

		if (*key && (!value || (strcmp(key, "id") != 0 && strcmp(key, "conf") != 0 &&
					ceph.rados_conf_set(cluster, key, value))))
			return error_set(err, -EINVAL,
					 "'%s' is not id=USER, conf=FILE or one of Ceph's options "
					 "with its value",
					 key);
	}
	if (ceph.rados_conf_get(cluster, "mon_host", monitors, sizeof(monitors)) == 0 && !*monitors)
		return error_set(err, -ENOENT,
				 "no monitor is configured; put mon_host in /etc/ceph/ceph.conf, "
				 "or set CEPH_CONF");
	return 0;
}

static void insist_on_options(rados_t cluster)
{
	char timeout[32] = "";

	/* ferry blocklists before it breaks a lock, and librbd would cut that short to an hour. */
	ceph.rados_conf_set(cluster, "rbd_blocklist_on_break_lock", "false");
	/* What a gateway has acknowledged has to be there for the next one. */
	ceph.rados_conf_set(cluster, "rbd_cache", "false");
	ceph.rados_conf_set(cluster, "rbd_persistent_cache_mode", "disabled");
	/* With a copy, a write that has timed out can end while librbd still holds its data. */
	ceph.rados_conf_set(cluster, "rbd_disable_zero_copy_writes", "true");
	/* ferry merges writes itself. librbd's scheduler would delay them again, even long ones. */
	ceph.rados_conf_set(cluster, "rbd_io_scheduler", "none");
	ceph.rados_conf_set(cluster, "rbd_non_blocking_aio", "true");
	ceph.rados_conf_set(cluster, "client_mount_timeout", "5");
	ceph.rados_conf_set(cluster, "rados_mon_op_timeout", "10");
	ceph.rados_conf_set(cluster, "err_to_stderr", "false");
	ceph.rados_conf_get(cluster, "rados_osd_op_timeout", timeout, sizeof(timeout));
	if (strtod(timeout, NULL) == 0)
		ceph.rados_conf_set(cluster, "rados_osd_op_timeout", "10");
}

static int connect_cluster(struct rbd_client *client, const struct rbd_source *source,
			   struct error *err)
{
	char *address = NULL, keyring[PATH_MAX] = "";

	if (ceph.rados_create(&client->cluster, source->user)) {
		client->cluster = NULL;
		return error_set(err, -EIO, "cannot start Ceph's client as client.%s",
				 source->user);
	}
	if (read_configuration(client->cluster, source, err))
		return err->code;
	insist_on_options(client->cluster);

	int code = ceph.rados_connect(client->cluster);

	ceph.rados_conf_get(client->cluster, "keyring", keyring, sizeof(keyring));
	if (code == -ETIMEDOUT)
		return error_set(err, code,
				 "Ceph's monitors do not answer; check mon_host and the network");
	if (code || (code = ceph.rados_getaddrs(client->cluster, &address)))
		return error_set(err, -EACCES,
				 "Ceph did not admit client.%s (%s); check that its key is in %s, "
				 "and that this user can read that",
				 source->user, strerror(-code), keyring);
	text_copy(client->address, sizeof(client->address), address);
	free(address);
	return 0;
}

int rbd_client_connect(struct rbd_client *client, const struct rbd_source *source,
		       struct error *err)
{
	if (ceph_load(err) || connect_cluster(client, source, err))
		return err->code;

	int code = ceph.rados_ioctx_create(client->cluster, source->pool, &client->pool);

	if (code) {
		client->pool = NULL;
		return error_set(
			err, code,
			"Ceph has no pool '%s' (%s); 'ceph osd pool ls' shows those that it has",
			source->pool, strerror(-code));
	}
	ceph.rados_ioctx_set_namespace(client->pool, source->space);
	/* Else a write to a full pool waits for ever. */
	ceph.rados_set_pool_full_try(client->pool);
	return 0;
}

static int open_image(struct rbd_client *client, const struct rbd_source *source, bool read_only,
		      struct error *err)
{
	int code = (read_only ? ceph.rbd_open_read_only
			      : ceph.rbd_open)(client->pool, source->image, &client->image,
					       *source->snapshot ? source->snapshot : NULL);
	if (!code)
		return 0;
	client->image = NULL;
	if (code == -ENOENT)
		return error_set(err, code,
				 "the pool '%s' has no image '%s%s%s%s%s'; 'rbd ls -l' shows those "
				 "that it has",
				 source->pool, source->space, *source->space ? "/" : "",
				 source->image, *source->snapshot ? "@" : "", source->snapshot);
	if (code == -EPERM || code == -EACCES)
		return error_set(err, code,
				 "client.%s may not open the image '%s'; give it 'profile rbd' for "
				 "mon and osd",
				 source->user, source->image);
	return error_set(err, code, "cannot open the image '%s': %s; see 'ceph status'",
			 source->image, strerror(-code));
}

void rbd_client_snapshot_uuid(const struct rbd_client *client, uint64_t snapshot, uuid_t uuid)
{
	char text[sizeof(client->whole_id) + 32];

	snprintf(text, sizeof(text), "rbd %s %" PRIu64, client->whole_id, snapshot);
	identity_name_uuid(uuid, text);
}

static int describe_image(struct rbd_client *client, const struct rbd_source *source,
			  struct error *err)
{
	char id[sizeof(client->image_id)], cluster[UUID_STR_LEN] = "";
	uint64_t features, stripes, snapshot = UINT64_MAX;
	rbd_image_info_t about;
	int code;

	if ((code = ceph.rbd_get_id(client->image, id, sizeof(id))) ||
	    (code = ceph.rbd_get_features(client->image, &features)) ||
	    (code = ceph.rbd_stat(client->image, &about, sizeof(about))) ||
	    (code = ceph.rbd_get_stripe_count(client->image, &stripes)) ||
	    (*source->snapshot &&
	     (code = ceph.rbd_snap_get_id(client->image, source->snapshot, &snapshot))))
		return error_set(err, code,
				 "cannot look at the image, which has to be of format 2: %s",
				 strerror(-code));
	ceph.rados_cluster_fsid(client->cluster, cluster, sizeof(cluster));
	snprintf(client->whole_id, sizeof(client->whole_id), "%s %" PRId64 " %s %s", cluster,
		 ceph.rados_ioctx_get_id(client->pool), source->space, id);
	rbd_client_snapshot_uuid(client, snapshot, client->natural_uuid);
	text_copy(client->image_id, sizeof(client->image_id), id);
	snprintf(client->object, sizeof(client->object), "ferry.%s", id);
	client->object_bytes = stripes == 1 ? about.obj_size : 0;
	client->has_lock_feature = features & RBD_FEATURE_EXCLUSIVE_LOCK;
	return 0;
}

int rbd_client_open_image(struct rbd_client *client, const struct rbd_source *source,
			  bool read_only, struct error *err)
{
	return open_image(client, source, read_only, err) ? err->code
							  : describe_image(client, source, err);
}

int rbd_client_open(struct rbd_client *client, const struct rbd_source *source, bool read_only,
		    struct error *err)
{
	if (!rbd_client_connect(client, source, err) &&
	    !rbd_client_open_image(client, source, read_only, err))
		return 0;
	rbd_client_close(client);
	return err->code;
}

bool rbd_client_is_alone(struct rbd_client *client)
{
	rbd_image_watcher_t watcher;
	size_t count = 1; /* With more, the call fails. */

	if (ceph.rbd_watchers_list(client->image, &watcher, &count))
		return false;
	ceph.rbd_watchers_list_cleanup(&watcher, count);
	return true;
}

int rbd_client_check_alone(struct rbd_client *client, struct error *err)
{
	return rbd_client_is_alone(client)
		       ? 0
		       : error_set(err, -EBUSY,
				   "another gateway or client has the image open; stop that first "
				   "('rbd status' shows it, and a dead one for 30 s)");
}

int rbd_client_close_image(struct rbd_client *client)
{
	int code = client->image ? ceph.rbd_close(client->image) : 0;

	client->image = NULL;
	return code;
}

int rbd_client_reopen_image(struct rbd_client *client, struct error *err)
{
	rbd_client_close_image(client);

	int code = ceph.rbd_open_by_id(client->pool, client->image_id, &client->image, NULL);

	if (!code)
		return 0;
	client->image = NULL;
	return error_set(err, code, "cannot open the image again: %s; see 'ceph status'",
			 strerror(-code));
}

void rbd_client_close(struct rbd_client *client)
{
	rbd_client_close_image(client);
	if (client->pool)
		ceph.rados_ioctx_destroy(client->pool);
	if (client->cluster)
		ceph.rados_shutdown(client->cluster);
	*client = (struct rbd_client){ 0 };
}

json_t *rbd_client_ask_monitors(struct rbd_client *client, const char *prefix, int *code)
{
	char command[64], *text = NULL;
	size_t length = 0;

	snprintf(command, sizeof(command), "{\"prefix\": \"%s\", \"format\": \"json\"}", prefix);
	*code = ceph.rados_mon_command(client->cluster, (const char *[]){ command }, 1, NULL, 0,
				       &text, &length, NULL, NULL);

	json_t *answer = *code ? NULL : json_loadb(text, length, 0, NULL);

	ceph.rados_buffer_free(text);
	return answer;
}

/* With little patience, since the heartbeat waits meanwhile. */
int rbd_client_health(struct rbd_client *client, char *out, size_t size)
{
	int code;

	ceph.rados_conf_set(client->cluster, "rados_mon_op_timeout", "1");

	json_t *answer = rbd_client_ask_monitors(client, "health", &code);

	ceph.rados_conf_set(client->cluster, "rados_mon_op_timeout", "10");
	text_escape(out, size,
		    *rbd_text(answer, "status") ? rbd_text(answer, "status") : "unknown");
	json_decref(answer);
	return code;
}

static bool is_among(const json_t *addresses, const char *owner)
{
	for (size_t i = 0; i < json_array_size(addresses); i++) {
		const char *address = json_string_value(json_array_get(addresses, i));

		if (address && *address && (strstr(address, owner) || strstr(owner, address)))
			return true;
	}
	return false;
}

/* Asking for the lock would take it from under a virtual machine, so only a gateway's is broken. */
int rbd_client_lock(struct rbd_client *client, const json_t *addresses, struct error *err)
{
	if (!client->has_lock_feature)
		return 0;

	char *owners[OWNERS_MAX];
	size_t count = OWNERS_MAX;
	rbd_lock_mode_t mode;
	int code = ceph.rbd_lock_get_owners(client->image, &mode, owners, &count);

	if (!code && count) {
		bool ours = strstr(client->address, owners[0]);

		if (!ours && !is_among(addresses, owners[0]))
			code = error_set(err, -EBUSY,
					 "the client at %s has the image's lock; stop it, or if it "
					 "has gone use 'rbd lock rm'",
					 owners[0]);
		else if (!ours)
			ceph.rbd_lock_break(client->image, mode, owners[0]);
		ceph.rbd_lock_get_owners_cleanup(owners, count);
		if (code)
			return code;
	}
	if (!code || code == -ENOENT)
		code = ceph.rbd_lock_acquire(client->image, RBD_LOCK_MODE_EXCLUSIVE);
	return code ? error_set(err, code, "cannot lock the image: %s", strerror(-code)) : 0;
}

int rbd_client_fence(struct rbd_client *client, const json_t *addresses, struct error *err)
{
	int code = 0;

	for (size_t i = 0; i < json_array_size(addresses) && !code; i++) {
		const char *address = json_string_value(json_array_get(addresses, i));

		if (address && strcmp(address, client->address) != 0)
			code = ceph.rados_blocklist_add(client->cluster, (char *)address,
							RBD_BLOCKLIST_S);
	}
	if (code || (code = ceph.rados_wait_for_latest_osdmap(client->cluster)))
		return error_set(err, code,
				 "cannot blocklist the last gateway: %s; the user needs 'profile "
				 "rbd' for mon",
				 strerror(-code));
	return rbd_client_lock(client, addresses, err);
}
