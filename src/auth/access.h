/* Who may connect. A list is built once, and then only read, by any thread. */
#pragma once

#include "auth/chap.h"
#include "net/address.h"

/* A zeroed list has no entries and admits everyone; the server keeps that to loopback. */
struct access_list {
	struct access_entry *entries;
	size_t count;
	const struct credentials *credentials; /* For hosts whose entry has none. May be NULL. */
};

/* What a host has to prove, and what it may ask the target to. */
struct credentials {
	struct chap_config chap;
};

enum access_name {
	ACCESS_NQN,
	ACCESS_IQN,
	ACCESS_NAMELESS, /* The protocol gives its hosts no name. */
};

/* "any", an address, a network in CIDR form, a host's NQN or an initiator's IQN. */
int access_add(struct access_list *list, const char *who, struct error *err);
void access_free(struct access_list *list);

/* With a NULL name: whether a host at this address could be admitted under some name. */
bool access_admits(const struct access_list *list, const struct address *peer,
		   enum access_name kind, const char *name);

/* For a host that is admitted. */
void access_credentials(const struct access_list *list, const struct address *peer,
			enum access_name kind, const char *name, struct credentials *out);
