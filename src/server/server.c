#include "server/server.h"

#include <stdio.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "server/control.h"

#define NAME_ID_BYTES 6
#define DRAIN_POLL_MS 2
#define DRAIN_PATIENCE_NS (5 * NS_PER_S)

static void raise_limit(int resource)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

static void name_volume(const struct server_config *config, struct served_volume *served,
			unsigned index)
{
	char id[2 * NAME_ID_BYTES + 1];

	text_hex(id, served->volume->identity.uuid, NAME_ID_BYTES);
	text_copy(served->names[SERVICE_RNBD], SERVICE_NAME_BYTES, served->volume->name);
	for (int i = 0; i < NAMED_SERVICES; i++) {
		served->numbers[i] =
			services[i].first_number + (config->services[i].grouped ? index : 0);
		if (*config->services[i].name)
			text_copy(served->names[i], SERVICE_NAME_BYTES, config->services[i].name);
		else
			snprintf(served->names[i], SERVICE_NAME_BYTES, "%s%s-%s",
				 services[i].name_prefix, served->volume->name, id);
	}
}

static int open_volumes(struct server *server, struct error *err)
{
	const struct server_config *config = server->config;

	server->volumes = NEW_ARRAY(struct served_volume, config->volume_count);
	for (size_t i = 0; i < config->volume_count; i++) {
		struct served_volume *served = &server->volumes[i];
		struct volume_config wanted = config->each;

		text_copy(wanted.name, sizeof(wanted.name), config->volumes[i].name);
		wanted.source = served->source = config->volumes[i].source;
		if (volume_open(&served->volume, &wanted, err))
			return err->code;
		server->volume_count++;
		name_volume(config, served, (unsigned)i);
	}
	return 0;
}

static void export_volumes(struct server *server)
{
	server->catalogs[SERVICE_NVME] = nvme_target_catalog(server->nvme);
	server->catalogs[SERVICE_ISCSI] = iscsi_target_catalog(server->iscsi);
	server->catalogs[SERVICE_RNBD] = &server->rnbd.catalog;
	for (int service = 0; service < SERVICE_COUNT; service++) {
		struct export *export = NULL;

		server->catalogs[service]->listener_count = (unsigned)server->config->address_count;
		for (size_t i = 0; i < server->volume_count; i++) {
			struct served_volume *served = &server->volumes[i];

			if (!export || !server->config->services[service].grouped)
				export = served->exports[service] = catalog_add(
					server->catalogs[service], served->names[service],
					served->volume->identity.serial, NULL);
			export_add_unit(export, served->numbers[service], served->volume);
		}
	}
}

int server_start(struct server *server, const struct server_config *config, struct error *err)
{
	*server = (struct server){ .config = config };
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	if (open_volumes(server, err) || loop_create(&server->home, err))
		return err->code;
	server->crew = crew_create(server->home, config->threads);
	server->fabric = fabric_create(server->home, server->crew, &config->fabric);
	server->nvme = nvme_target_create(server->crew, server->fabric, &config->access);
	server->iscsi = iscsi_target_create(server->crew, server->fabric, &config->access);
	rnbd_server_init(&server->rnbd, server->fabric, &config->access, config->rtrs_depth);
	export_volumes(server);
	if (server_listen(server, err))
		return err->code;
	server->control = control_open(server);
	if (*config->credentials.chap.initiator.user &&
	    (config_serves(config, SERVICE_NVME) || config_serves(config, SERVICE_RNBD)))
		log_line("CHAP guards only iSER and iSCSI; to close the other ways in, add "
			 "--protocols iser,iscsi");
	ring_available(); /* So that a refusal is logged now, and not in the middle of I/O. */
	return 0;
}

static void drain(struct server *server)
{
	uint64_t complain_ns = sys->now_ns() + DRAIN_PATIENCE_NS;

	control_close(server->control);
	nvme_target_stop(server->nvme);
	iscsi_target_stop(server->iscsi);
	rtrs_server_stop(&server->rnbd.rtrs);
	for (size_t i = 0; i < server->port_count; i++)
		port_close(server->ports[i]);
	while (!nvme_target_idle(server->nvme) || !iscsi_target_idle(server->iscsi) ||
	       !roster_empty(&server->rnbd.rtrs.roster) || !fabric_idle(server->fabric)) {
		loop_turn(server->home, DRAIN_POLL_MS);
		if (server->home->now_ns > complain_ns) {
			log_line(
				"still waiting for storage to finish its I/O; a second signal ends "
				"ferry without a flush");
			complain_ns = UINT64_MAX;
		}
	}
	for (size_t i = 0; i < server->volume_count; i++)
		for (int service = 0; service < SERVICE_COUNT; service++)
			if (server->volumes[i].exports[service])
				export_remove(server->volumes[i].exports[service]);
	crew_destroy(server->crew);
	nvme_target_destroy(server->nvme);
	iscsi_target_destroy(server->iscsi);

	fabric_destroy(server->fabric);
	loop_destroy(server->home);
}

int server_stop(struct server *server)
{
	int code = 0;

	if (server->home)
		drain(server);
	for (size_t i = 0; i < server->volume_count; i++) {
		int flushed = volume_close(server->volumes[i].volume);

		code = code ? code : flushed;
	}
	free(server->volumes);
	free(server->ports);
	return code;
}
