/* The memory that one connection's peer may reach. */
#include "base/sys.h"
#include "fabric/iwarp/link.h"

#define GENERATION_BITS 16
#define GENERATION_MASK ((1U << GENERATION_BITS) - 1)

static void add_slot(struct iwarp_stags *stags)
{
	uint16_t generation;

	assert(stags->count + 1 < IWARP_SINK_STAG >> GENERATION_BITS);
	stags->slots = must(reallocarray(stags->slots, stags->count + 1, sizeof(*stags->slots)));
	sys->random(&generation, sizeof(generation));
	stags->slots[stags->count] = (struct iwarp_slot){ .window.key = generation };
	stags->first_free = ++stags->count;
}

void iwarp_expose(struct fabric_conn *conn, struct fabric_window *window)
{
	struct iwarp_stags *stags = &((struct iwarp_link *)conn->link)->stags;

	if (!stags->first_free)
		add_slot(stags);
	uint32_t number = stags->first_free;
	struct iwarp_slot *slot = &stags->slots[number - 1];
	stags->first_free = slot->next_free;
	window->key = number << GENERATION_BITS | ((slot->window.key + 1) & GENERATION_MASK);
	window->address = (uint64_t)number << 32; /* The peer need not learn our addresses. */
	slot->window = *window;
	slot->valid = true;
}

/* A region takes the first slot of each of its connections, so they all share one STag. */
void iwarp_expose_region(struct fabric_conn *conn)
{
	struct fabric_region *region = conn->params.region;
	struct fabric_window window = { region->data, (uint32_t)region->bytes, .writable = true };

	iwarp_expose(conn, &window);
	if (!region->key)
		region->key = window.key;
	region->address = window.address;
	((struct iwarp_link *)conn->link)->stags.slots[0].window.key = region->key;
}

struct iwarp_slot *iwarp_slot(struct iwarp_link *link, uint32_t stag)
{
	uint32_t index = (stag >> GENERATION_BITS) - 1;

	if (index >= link->stags.count || link->stags.slots[index].window.key != stag)
		return NULL;
	return &link->stags.slots[index];
}

bool iwarp_withdraw(struct fabric_conn *conn, struct fabric_window *window)
{
	struct iwarp_link *link = conn->link;
	struct iwarp_slot *slot = iwarp_slot(link, window->key);

	assert(slot);
	slot->valid = false;
	if (slot->users)
		return false;
	slot->next_free = link->stags.first_free;
	link->stags.first_free = window->key >> GENERATION_BITS;
	return true;
}
