/* Who may connect, and with what proof. A list is built once, and then only read, by any thread. */
#pragma once

#include "auth/credentials.h"
#include "net/address.h"

/* A zeroed list has no entries and admits everyone; the server keeps that to loopback. */
struct access_list {
	struct access_entry *entries;
	size_t count;
	bool closed;			 /* With no entries it admits nobody. */
	struct credentials *credentials; /* For all of its hosts. May be NULL. */
	unsigned references;		 /* One thread's. */
};

enum access_name {
	ACCESS_NQN,
	ACCESS_IQN,
	ACCESS_NAMELESS, /* The protocol gives its hosts no name. */
};

struct access_list *access_create(void);

/* Both take NULL. */
struct access_list *access_hold(struct access_list *list);
void access_drop(struct access_list *list);

/*
 * "any", an address, a network in CIDR form, a host's NQN or an initiator's IQN. The list frees
 * `credentials`, which may be NULL, even after a failure.
 */
int access_add(struct access_list *list, const char *who, struct credentials *credentials,
	       struct error *err);

bool access_equal(const struct access_list *a, const struct access_list *b);

/* With a NULL name: whether a host at this address could be admitted under some name. */
bool access_admits(const struct access_list *list, const struct address *peer,
		   enum access_name kind, const char *name);

/* Overrides what `out` has with the list's own, and then with those of the host's entry. */
void access_credentials(const struct access_list *list, const struct address *peer,
			enum access_name kind, const char *name, struct credentials *out);
