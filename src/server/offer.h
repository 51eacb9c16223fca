/*
 * The first message of an upgrade: what a server serves, and the descriptors that it does so with.
 * The old server makes it while no change is under way, and the new one starts from it.
 */
#pragma once

#include "base/handover.h"
#include "server/plan.h"

/* It owns what it points to. */
struct offer {
	json_t *document;
	struct handover *handover;
	json_t *volumes;	   /* By name. */
	struct dictionary sockets; /* An int for each listening socket not yet taken, by address. */
};

/* Blocks. The caller has claimed every open volume. NULL after a failure. */
json_t *offer_make(struct server *server, struct handover *handover, struct error *err);

/* Refuses a version that is too new. The caller has set `document` and `handover`. */
int offer_read(struct offer *offer, struct error *err);
void offer_close(struct offer *offer);

/*
 * Blocks. The volumes and listeners are those of the old server's configuration. The settings that
 * no reload changes come from the file as it is now.
 */
int offer_configure(struct server *server, struct desired *desired, json_t *warnings,
		    struct error *err);

/* Takes the old server's name, and the ports that the kernel has chosen for it. */
int offer_recall(struct server *server, struct error *err);

/* The old server's socket on that address and port, for the caller to own. -1 if there is none. */
int offer_take_socket(struct offer *offer, const struct address *address);

/* For volume_open(). It fails with the old server's reason if that has not opened the volume. */
int offer_describe_volume(const struct offer *offer, struct volume_config *config,
			  struct error *err);
bool offer_has_open(const struct offer *offer, const char *name);

/* Refuses unless hosts find every volume of the old server where it has been. */
int offer_check_served(const struct server *server, struct error *err);
