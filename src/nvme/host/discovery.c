/* Reads the discovery log, again if it changed meanwhile, and reports it as URLs. */
#include "base/text.h"
#include "nvme/host/core.h"

#define RECORDS_MAX 65536
#define RESTARTS_MAX 8

static void read_log(struct nvme_host *host, uint64_t first, uint64_t count,
		     void (*then)(struct nvme_host *host, uint64_t result))
{
	uint32_t length = (uint32_t)(count * sizeof(union nvme_discovery_record));
	struct nvme_command command = {
		.opcode = NVME_GET_LOG_PAGE,
		.log = { .lid = NVME_LOG_DISCOVERY,
			 .numd = to_le32(length / 4 - 1),
			 .offset = to_le64(first * sizeof(union nvme_discovery_record)) },
	};

	nvme_host_admin(host, "to list its subsystems", command, length, then);
}

static void got_header_again(struct nvme_host *host, uint64_t result)
{
	/* A scout makes do with what it saw, since every address is checked before it is used. */
	if (!host->scouts_for &&
	    from_le64(host->page.records[0].header.genctr) != host->discovery.generation) {
		if (++host->discovery.restarts < RESTARTS_MAX)
			nvme_host_discover(host);
		else
			nvme_host_fail(host, -EAGAIN,
				       "the target's list keeps changing; try again");
		return;
	}
	for (size_t at = 0; at < host->discovery.urls_bytes;
	     at += strlen(host->discovery.urls + at) + 1)
		host->path->ops->found(host->path, host->discovery.urls + at);
	nvme_host_fail(host, 0, "finished");
}

static void keep(struct nvme_host *host, const union nvme_discovery_record *record)
{
	const char *scheme = nvme_transport_scheme(record->trtype);
	char nqn[sizeof(record->subnqn) + 1], text[sizeof(record->traddr) + 1];
	struct address address;
	struct error ignored;
	uint64_t port;

	text_from_field(nqn, record->subnqn, sizeof(record->subnqn));
	text_from_field(text, record->traddr, sizeof(record->traddr));
	if (!scheme || record->subtype != NVME_SUBTYPE_NVM || !address_parse(&address, text))
		return;
	text_from_field(text, record->trsvcid, sizeof(record->trsvcid));
	if (text_parse_number(text, 1, UINT16_MAX, &port, &ignored))
		return;
	if (address_is_wildcard(&address))
		address = host->path->address;
	else if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
		address.v6.sin6_scope_id = host->path->address.v6.sin6_scope_id;
	address_set_port(&address, (uint16_t)port);

	if (host->scouts_for) {
		if (record->trtype == host->transport->trtype &&
		    strcmp(nqn, host->path->url->segments[0]) == 0)
			path_offer(host->scouts_for, &address);
		return;
	}

	struct url_text url = url_format(scheme, &address, nqn, -1);
	size_t bytes = strlen(url.text) + 1;
	host->discovery.urls =
		must(realloc(host->discovery.urls, host->discovery.urls_bytes + bytes));
	memcpy(host->discovery.urls + host->discovery.urls_bytes, url.text, bytes);
	host->discovery.urls_bytes += bytes;
}

static uint64_t batch(const struct nvme_host *host)
{
	return MIN(host->discovery.count - host->discovery.read, ARRAY_SIZE(host->page.records));
}

static void got_records(struct nvme_host *host, uint64_t result);

static void read_on(struct nvme_host *host)
{
	if (batch(host))
		read_log(host, 1 + host->discovery.read, batch(host), got_records);
	else
		read_log(host, 0, 1, got_header_again);
}

static void got_records(struct nvme_host *host, uint64_t result)
{
	for (uint64_t i = 0; i < batch(host); i++)
		keep(host, &host->page.records[i]);
	host->discovery.read += batch(host);
	read_on(host);
}

static void got_header(struct nvme_host *host, uint64_t result)
{
	host->discovery.generation = from_le64(host->page.records[0].header.genctr);
	host->discovery.count = from_le64(host->page.records[0].header.numrec);
	host->discovery.read = host->discovery.urls_bytes = 0;
	if (host->discovery.count > RECORDS_MAX)
		nvme_host_fail(host, -E2BIG, "the target lists more than %d entries", RECORDS_MAX);
	else
		read_on(host);
}

void nvme_host_discover(struct nvme_host *host)
{
	read_log(host, 0, 1, got_header);
}
