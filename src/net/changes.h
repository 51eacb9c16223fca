/* Tells when the kernel announces a change of addresses, links or RDMA devices. */
#pragma once

#include "base/loop.h"
#include "net/address.h"

/* Embedded by its owner. */
struct changes {
	struct loop *loop;
	void (*changed)(struct changes *changes);
	struct watch routes, devices;
};

/* Where netlink is forbidden, logs that and never calls `changed`. */
void changes_start(struct changes *changes, struct loop *loop, void (*changed)(struct changes *));
void changes_stop(struct changes *changes);

/* Whether a bind would fail because the machine lacks the address, or it is still tentative. */
bool changes_address_absent(const struct address *address);
