/* librbd and librados, which are large, and so are loaded only for the first rbd: volume. */
#pragma once

#include <rbd/librbd.h>

#include "base/library.h"

/* clang-format off */
#define CEPH_CALLS(EACH) \
	EACH(rados_blocklist_add) EACH(rados_buffer_free) EACH(rados_cluster_fsid) EACH(rados_conf_get) \
	EACH(rados_conf_parse_env) EACH(rados_conf_read_file) EACH(rados_conf_set) EACH(rados_connect) \
	EACH(rados_create) EACH(rados_create_write_op) EACH(rados_get_last_version) EACH(rados_getaddrs) \
	EACH(rados_ioctx_create) EACH(rados_ioctx_destroy) EACH(rados_ioctx_get_id) EACH(rados_ioctx_set_namespace) \
	EACH(rados_mon_command) EACH(rados_read) EACH(rados_release_write_op) EACH(rados_set_pool_full_try) \
	EACH(rados_shutdown) EACH(rados_wait_for_latest_osdmap) EACH(rados_write) \
	EACH(rados_write_op_assert_version) EACH(rados_write_op_create) EACH(rados_write_op_operate) \
	EACH(rados_write_op_remove) EACH(rados_remove) EACH(rbd_watchers_list) EACH(rbd_watchers_list_cleanup) \
	EACH(rados_write_op_write_full) EACH(rbd_aio_create_completion) EACH(rbd_aio_discard) \
	EACH(rbd_aio_get_return_value) EACH(rbd_aio_read) EACH(rbd_aio_release) EACH(rbd_aio_writev)  \
	EACH(rbd_aio_write_zeroes) EACH(rbd_close) EACH(rbd_diff_iterate2) EACH(rbd_get_features) EACH(rbd_get_id) \
	EACH(rbd_get_size) EACH(rbd_get_stripe_count) EACH(rbd_get_stripe_unit) EACH(rbd_lock_acquire) \
	EACH(rbd_lock_break) EACH(rbd_lock_get_owners) EACH(rbd_lock_get_owners_cleanup) EACH(rbd_lock_release) \
	EACH(rbd_open) EACH(rbd_open_read_only) EACH(rbd_resize2) EACH(rbd_snap_get_id) EACH(rbd_stat) \
	EACH(rados_exec) EACH(rbd_get_flags) EACH(rbd_open_by_id_read_only) EACH(rbd_snap_create2) \
	EACH(rbd_snap_get_timestamp) EACH(rbd_snap_list) EACH(rbd_snap_list_end) EACH(rbd_snap_remove) \
	EACH(rbd_snap_exists) EACH(rbd_snap_rename) EACH(rbd_open_by_id) EACH(rbd_create4) EACH(rbd_remove) \
	EACH(rbd_copy_with_progress3) EACH(rbd_image_options_create) EACH(rbd_image_options_destroy)
/* clang-format on */

extern struct ceph_calls {
	CEPH_CALLS(LIBRARY_MEMBER)
} ceph;

int ceph_load(struct error *err);
