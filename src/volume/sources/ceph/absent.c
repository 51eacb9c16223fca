/* Stands in for rbd: volumes where ferry is built without Ceph's headers. */
#include "volume/source.h"

static int refuse(struct volume *volume, const char *location, const struct volume_config *config,
		  struct error *err)
{
	return error_set(
		err, -ENOTSUP,
		"this ferry was built without librbd; install librbd-dev, and build it again");
}

const struct source_ops ceph_source = { .scheme = "rbd:", .open = refuse };
