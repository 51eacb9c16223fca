/* Who may connect, and with what proof. A list is built once, and then only read, by any thread. */
#pragma once

#include "auth/access_index.h"
#include "auth/credentials.h"

/* A zeroed list has no entries and admits everyone; the server keeps that to loopback. */
struct access_list {
	struct access_entry *entries;
	size_t count;
	struct access_index index;	 /* Of the entries, with their credentials as values. */
	bool closed;			 /* With no entries it admits nobody. */
	struct credentials *credentials; /* For all of its hosts. May be NULL. */
	unsigned references; /* Only the thread that changes the configuration uses it. */
};

struct access_list *access_create(void);

/* Both do nothing if `list` is NULL. */
struct access_list *access_hold(struct access_list *list);
void access_drop(struct access_list *list);

/*
 * `who` is "any", an address, a network in CIDR form, a host's NQN or an initiator's IQN. The list
 * frees `credentials`, which may be NULL, even after a failure.
 */
int access_add(struct access_list *list, const char *who, struct credentials *credentials,
	       struct error *err);

/* The kind of a host's name, by its prefix; ACCESS_NAMELESS if it is neither an NQN nor an IQN. */
enum access_name access_name_kind(const char *text);

/* Whether it has entries, and every one is a host's name. */
bool access_has_only_names(const struct access_list *list);

/* An entry as it was written. */
const char *access_entry_text(const struct access_list *list, size_t index, bool *has_secrets);

/* Whether two entries, as they are written, admit the same hosts. False if either is not valid. */
bool access_same_entry(const char *a, const char *b);

bool access_equal(const struct access_list *a, const struct access_list *b);

/* With a NULL name: whether a host at this address could be admitted under some name. */
bool access_admits(const struct access_list *list, const struct address *peer,
		   enum access_name kind, const char *name);

/* Keeps an index of whom several lists admit. Both do nothing if `list` is NULL. */
void access_union_add(struct access_index *index, const struct access_list *list);
void access_union_remove(struct access_index *index, const struct access_list *list);

/* Overrides what `out` has with the list's own, and then with those of the host's entry. */
void access_credentials(const struct access_list *list, const struct address *peer,
			enum access_name kind, const char *name, struct credentials *out);

/* Whether these secrets include one that a protocol makes its hosts prove. */
typedef bool access_proof_fn(const struct credentials *credentials);

/*
 * Whether the list admits a host of that kind whose own entry has nothing that it must prove.
 * Unless `all_hosts`, only entries that have secrets, for another protocol, count.
 */
bool access_admits_unproven(const struct access_list *list, enum access_name kind,
			    access_proof_fn *proves, bool all_hosts);
