/* The RNBD client. Each `struct path` is a whole RTRS session, which has RTRS paths of its own. */
#include "rnbd/client.h"

#include "base/log.h"
#include "base/text.h"
#include "rnbd/wire.h"
#include "rtrs/client/client.h"

#define GOODBYE_MS 1000
#define HEARTBEATS_PER_TIMEOUT 15 /* So a silent path is given up well before a request is. */
#define HEARTBEAT_MIN_MS 50
#define HEARTBEAT_MAX_MS 2000

static_assert(INITIATOR_PATHS_MAX < RTRS_CLIENT_PATHS_MAX, "the URL's host is a path too");

struct command {
	struct list link;
	struct client *client;
	struct rtrs_call call;
	struct rnbd_io message;
	struct path_io *io;
};

/* Freed when its RTRS session has closed. */
struct client {
	struct rtrs_client rtrs;
	struct path *path;
	bool is_open, leaving;
	le32 device_id;
	struct timer goodbye;

	struct rtrs_call control;
	union {
		struct rnbd_session_info info;
		struct rnbd_open open;
		struct rnbd_close close;
	} asked;
	struct rnbd_open_response answer;

	struct list spare;
	struct command commands[RTRS_CLIENT_DEPTH_MAX];
};

static struct client *client_of(struct rtrs_call *control)
{
	return container_of(control, struct client, control);
}

static void fail(struct client *client, int code, const char *why)
{
	if (!client->path->error.code && !client->rtrs.closing)
		error_format(&client->path->error, code, "%s", why);
	rtrs_client_close(&client->rtrs);
}

static void ask(struct client *client, uint16_t length, uint32_t answer_length,
		void (*done)(struct rtrs_call *call, int status))
{
	client->control = (struct rtrs_call){ .is_read = answer_length,
					      .data = &client->answer,
					      .length = answer_length,
					      .message = &client->asked,
					      .message_length = length,
					      .done = done };
	rtrs_client_call(&client->rtrs, &client->control);
}

static uint64_t limit_of(le32 sectors, uint32_t block_size)
{
	return MIN((uint64_t)from_le32(sectors) * RNBD_SECTOR_BYTES, 1024 * MIB) / block_size *
	       block_size;
}

static bool take_description(struct client *client)
{
	const struct rnbd_open_response *answer = &client->answer;
	struct disk_info *info = &client->path->info;
	uint32_t block_size = from_le16(answer->logical_block_size);

	if (from_le16(answer->type) != RNBD_OPEN_RESPONSE || block_size < RNBD_SECTOR_BYTES ||
	    (block_size & (block_size - 1)) || block_size > client->rtrs.data_bytes ||
	    from_le64(answer->sectors) > INT64_MAX / RNBD_SECTOR_BYTES)
		return false;
	*info = (struct disk_info){
		.size_bytes =
			from_le64(answer->sectors) * RNBD_SECTOR_BYTES / block_size * block_size,
		.block_size = block_size,
		.read_only = client->asked.open.mode == RNBD_READ_ONLY,
		.write_cache = answer->cache & RNBD_CACHE_WRITE_BACK,
		.limit_bytes[BLOCK_DISCARD] = limit_of(answer->max_discard_sectors, block_size),
		.limit_bytes[BLOCK_ZERO] = limit_of(answer->max_zero_sectors, block_size),
		.depth = client->rtrs.depth,
		.carrier = client->rtrs.carrier,
	};
	info->limit_bytes[BLOCK_READ] = info->limit_bytes[BLOCK_WRITE] =
		client->rtrs.data_bytes & ~(block_size - 1);
	if (memcmp(answer->mark, RNBD_IDENTITY_MARK, sizeof(answer->mark)) == 0) {
		memcpy(info->uuid, answer->uuid, sizeof(info->uuid));
		memcpy(info->nguid, answer->nguid, sizeof(info->nguid));
		text_from_field(info->serial, answer->serial, sizeof(answer->serial));
	}
	client->device_id = answer->device_id;
	return true;
}

static void opened(struct rtrs_call *call, int status)
{
	static const char taken[] =
		"another session has it open for writing; close that, or see --access-mode";
	struct client *client = client_of(call);
	struct path *path = client->path;
	bool unwritable = status == -EROFS || status == -EACCES || status == -EPERM;

	if (unwritable && client->asked.open.mode != RNBD_READ_ONLY &&
	    path->options->access == ACCESS_MODE_ANY && !path->before) {
		if (status == -EPERM)
			log_limited("%s is read-only here: %s", client->asked.open.name, taken);
		client->asked.open.mode = RNBD_READ_ONLY;
		ask(client, sizeof(client->asked.open), sizeof(client->answer), opened);
	} else if (status == -ENOENT) {
		fail(client, status, "the server has no device of that name");
	} else if (unwritable) {
		fail(client, status == -EPERM ? -EBUSY : -EROFS,
		     status == -EPERM ? taken : "the device is read-only");
	} else if (status || !take_description(client)) {
		fail(client, -EPROTO, "the server could not open the device; see its log");
	} else if (!client->rtrs.closing) {
		client->is_open = true;
		path->ops->ready(path);
	}
}

static void greeted(struct rtrs_call *call, int status)
{
	struct client *client = client_of(call);
	const struct path *path = client->path;
	enum access_mode access =
		path->before && path->before->read_only ? ACCESS_MODE_READ : path->options->access;

	if (status || from_le16(client->answer.type) != RNBD_SESSION_INFO_RESPONSE) {
		fail(client, -EPROTO, "the peer speaks RTRS, but not RNBD");
		return;
	}
	client->asked.open = (struct rnbd_open){
		.type = to_le16(RNBD_OPEN),
		.mode = access == ACCESS_MODE_READ	  ? RNBD_READ_ONLY
			: access == ACCESS_MODE_MIGRATION ? RNBD_MIGRATION
							  : RNBD_READ_WRITE,
	};
	text_copy(client->asked.open.name, RNBD_NAME_BYTES, path->url->whole_path);
	ask(client, sizeof(client->asked.open), sizeof(client->answer), opened);
}

static void session_ready(struct rtrs_client *rtrs)
{
	struct client *client = container_of(rtrs, struct client, rtrs);

	client->asked.info =
		(struct rnbd_session_info){ to_le16(RNBD_SESSION_INFO), .version = RNBD_VERSION };
	ask(client, sizeof(client->asked.info), sizeof(client->asked.info), greeted);
}

static void session_closed(struct rtrs_client *rtrs)
{
	struct client *client = container_of(rtrs, struct client, rtrs);
	struct path *path = client->path;

	if (!path->error.code)
		path->error = rtrs->error;
	timer_stop(&client->goodbye);
	free(client);
	path->ops->closed(path);
}

/* A session's paths all lead to one server, so there is nowhere else to take a request. */
static enum retry retry_after(int status)
{
	if (status == -EAGAIN || status == -ENOLINK || status == -ENOMEM)
		return RETRY_LATER;
	return status == -ECANCELED ? RETRY_COUNTED : RETRY_NEVER;
}

static void command_done(struct rtrs_call *call, int status)
{
	struct command *command = container_of(call, struct command, call);
	struct client *client = command->client;

	list_prepend(&client->spare, &command->link);
	if (status == -ENOTCONN)
		fail(client, -ECONNRESET,
		     "the server does not know the open device; all paths have to lead to one "
		     "server");
	if (status == -ECONNRESET || status == -ENOTCONN) {
		if (!client->path->error.code)
			client->path->error = client->rtrs.error;
		command->io->done(command->io, client->path->error.code ? -ECONNRESET : -EIO,
				  RETRY_COUNTED);
		return;
	}
	bool plain = !status || status == -EROFS || status == -ENOSPC || status == -EOPNOTSUPP ||
		     status == -ENOLINK;

	command->io->done(command->io,
			  plain			     ? status
			  : status == -RNBD_RESERVED ? -EBUSY
			  : status == -EILSEQ	     ? -EBADMSG
						     : -EIO,
			  retry_after(status));
}

static void submit(struct path *path, struct path_io *io)
{
	static const uint32_t operations[] = { [BLOCK_READ] = RNBD_READ,
					       [BLOCK_WRITE] = RNBD_WRITE,
					       [BLOCK_FLUSH] = RNBD_FLUSH,
					       [BLOCK_DISCARD] = RNBD_DISCARD,
					       [BLOCK_ZERO] = RNBD_WRITE_ZEROES };
	struct client *client = path->state;
	struct command *command = list_pop(&client->spare, struct command, link);
	const struct block_request *request = &io->request;

	command->io = io;
	command->message = (struct rnbd_io){
		.type = to_le16(RNBD_IO),
		.device_id = client->device_id,
		.sector = to_le64(request->offset / RNBD_SECTOR_BYTES),
		.operation = to_le32(operations[request->op] | (request->fua ? RNBD_FUA : 0)),
		.length = to_le32((uint32_t)request->length),
	};
	command->call = (struct rtrs_call){
		.is_read = !block_op_changes_data(request->op),
		.data = request->data,
		.length = request->op <= BLOCK_WRITE ? (uint32_t)request->length : 0,
		.message = &command->message,
		.message_length = sizeof(command->message),
		.done = command_done,
	};
	rtrs_client_call(&client->rtrs, &command->call);
}

static void said_goodbye(struct rtrs_call *call, int status)
{
	rtrs_client_close(&client_of(call)->rtrs);
}

static void goodbye_ignored(struct timer *timer)
{
	rtrs_client_close(&container_of(timer, struct client, goodbye)->rtrs);
}

/* Closes the device first if it can, so that the next writer finds it free. */
static void client_close(struct path *path)
{
	struct client *client = path->state;

	if (client->leaving)
		return;
	client->leaving = true;
	if (!client->is_open || client->rtrs.closing || !rtrs_client_idle(&client->rtrs)) {
		rtrs_client_close(&client->rtrs);
		return;
	}
	client->asked.close =
		(struct rnbd_close){ to_le16(RNBD_CLOSE), .device_id = client->device_id };
	ask(client, sizeof(client->asked.close), 0, said_goodbye);
	client->goodbye.expired = goodbye_ignored;
	timer_start(path->loop, &client->goodbye, GOODBYE_MS);
}

static void client_open(struct path *path)
{
	const struct initiator_options *options = path->options;
	struct client *client = NEW(struct client);
	struct rtrs_client *rtrs = &client->rtrs;

	*rtrs = (struct rtrs_client){
		.loop = path->loop,
		.fabric = path->fabric,
		.session_id = path->session_id,
		.reconnects = path->attempts,
		.policy = options->policy == POLICY_ROUND_ROBIN	     ? RTRS_ROUND_ROBIN
			  : options->policy == POLICY_LOWEST_LATENCY ? RTRS_LOWEST_LATENCY
								     : RTRS_FEWEST_IN_FLIGHT,
		.heartbeat_ms = CLAMP(options->timeout_ms / HEARTBEATS_PER_TIMEOUT,
				      HEARTBEAT_MIN_MS, HEARTBEAT_MAX_MS),
		.ready = session_ready,
		.closed = session_closed,
		.route_count = 1 + options->path_count,
		.routes[0].address = path->address,
	};
	for (unsigned i = 0; i < options->path_count; i++) {
		struct address *address = &rtrs->routes[1 + i].address;

		*address = options->paths[i];
		if (!address_port(address))
			address_set_port(address, address_port(&path->address));
	}
	client->path = path;
	path->fences = true; /* RTRS replaces the session's paths by their IDs. */
	list_init(&client->spare);
	for (size_t i = 0; i < ARRAY_SIZE(client->commands); i++) {
		client->commands[i].client = client;
		list_append(&client->spare, &client->commands[i].link);
	}
	path->state = client;
	rtrs_client_open(rtrs);
}

static int check_url(const struct url *url, const struct initiator_options *options, bool discover,
		     struct error *err)
{
	if (discover)
		return error_set(err, -EINVAL,
				 "RNBD has no discovery; a ferry server prints its volumes' names "
				 "when it starts");
	if (!url->segment_count || strlen(url->whole_path) >= RNBD_NAME_BYTES)
		return error_set(
			err, -EINVAL,
			"the URL needs a device's name of up to %d bytes: rnbd://HOST/NAME",
			RNBD_NAME_BYTES - 1);
	return 0;
}

const struct initiator rnbd_initiator = {
	.scheme = "rnbd",
	.default_port = RTRS_PORT,
	.joins_paths = true,
	.takes_long_names = true, /* Linux's server opens a path, such as dev/mapper/disk. */
	.check_url = check_url,
	.open = client_open,
	.submit = submit,
	.close = client_close,
};
