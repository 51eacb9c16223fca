/* The choice of providers, and listeners across them. */
#include "base/text.h"
#include "fabric/provider.h"

#include <sys/mman.h>
#include <unistd.h>

/* Owned by the main loop. */
struct fabric_listener {
	struct fabric *fabric;
	void *states[FABRIC_PROVIDERS_MAX];
};

static const char *const mode_names[] = {
	[FABRIC_AUTO] = "auto",
	[FABRIC_VERBS] = "verbs",
	[FABRIC_IWARP] = "iwarp",
};

static const struct fabric_provider *const mode_providers[][FABRIC_PROVIDERS_MAX] = {
	[FABRIC_AUTO] = { &verbs_provider, &iwarp_provider },
	[FABRIC_VERBS] = { &verbs_provider },
	[FABRIC_IWARP] = { &iwarp_provider },
	[FABRIC_SHM] = { &shm_provider },
};

int fabric_parse_mode(const char *text, enum fabric_mode *mode, struct error *err)
{
	int index = text_choice(text, mode_names, ARRAY_SIZE(mode_names));

	if (index < 0)
		return error_set(err, -EINVAL, "'%s' is not auto, verbs or iwarp", text);
	*mode = (enum fabric_mode)index;
	return 0;
}

struct fabric *fabric_create(struct loop *main_loop, struct loop_pool *loops,
			     const struct fabric_config *config)
{
	struct fabric *fabric = NEW(struct fabric);

	fabric->main_loop = main_loop;
	fabric->loops = loops;
	fabric->config = *config;
	if (config->provider)
		fabric->providers[0] = config->provider;
	else
		memcpy(fabric->providers, mode_providers[config->mode], sizeof(mode_providers[0]));
	return fabric;
}

bool fabric_idle(struct fabric *fabric)
{
	return atomic_load(&fabric->users) == 0;
}

void fabric_destroy(struct fabric *fabric)
{
	assert(fabric_idle(fabric));
	free(fabric);
}

void fabric_stand_by(struct fabric *fabric)
{
	fabric->is_standby = true;
}

void fabric_take_over(struct fabric *fabric)
{
	fabric->is_standby = false;
	for (size_t i = 0; fabric->providers[i]; i++)
		if (fabric->providers[i]->take_over)
			fabric->providers[i]->take_over(fabric);
}

void fabric_let_go(struct fabric *fabric)
{
	for (size_t i = 0; fabric->providers[i]; i++)
		if (fabric->providers[i]->let_go)
			fabric->providers[i]->let_go(fabric);
}

int fabric_listen(struct fabric *fabric, const struct fabric_listen_params *params,
		  struct fabric_listener **out, struct error *err)
{
	struct fabric_listener *listener = NEW(struct fabric_listener);

	listener->fabric = fabric;
	atomic_fetch_add(&fabric->users, 1);
	for (size_t i = 0; fabric->providers[i]; i++) {
		int code = fabric->providers[i]->listen(fabric, params, &listener->states[i], err);

		if (code) {
			fabric_listener_close(listener);
			return code;
		}
	}
	*out = listener;
	return 0;
}

bool fabric_listener_serves(struct fabric_listener *listener, const struct address *local)
{
	for (size_t i = 0; i < FABRIC_PROVIDERS_MAX; i++)
		if (listener->states[i] &&
		    listener->fabric->providers[i]->serves(listener->states[i], local))
			return true;
	return false;
}

void fabric_listener_close(struct fabric_listener *listener)
{
	for (size_t i = 0; i < FABRIC_PROVIDERS_MAX; i++)
		if (listener->states[i])
			listener->fabric->providers[i]->unlisten(listener->states[i]);
	atomic_fetch_sub(&listener->fabric->users, 1);
	free(listener);
}

bool fabric_region_create(struct fabric_region *region, size_t bytes)
{
	void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	*region = (struct fabric_region){ data == MAP_FAILED ? NULL : data, bytes, .fd = -1 };
	return region->data;
}

void fabric_region_destroy(struct fabric_region *region)
{
	if (!region->data)
		return;
	munmap(region->data, region->bytes);
	if (region->fd >= 0)
		close(region->fd);
	region->data = NULL;
}
