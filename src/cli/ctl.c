/* ferry ctl */
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/ctl_move.h"
#include "cli/ctl_output.h"
#include "cli/ctl_remote.h"
#include "cli/serving.h"

#define DELETION "Its data is deleted. "
#define ROLLBACK "All that was written since is lost. "

enum {
	STATE_DIR,
	SERVER,
	TOKEN_FILE,
	CA_FILE,
	DRY_RUN,
	YES,
	DELETE,
	KEEP_BOOKMARK,
	GIVE_UP,
	RATE,
	OVERWRITE,
	DETACH,
	PROGRAM,
	UNSET,
};

static const struct option_spec own_options[] = {
	[STATE_DIR] = { "state-dir", "DIR",
			"the server's (default: this user's, else the system's)" },
	[SERVER] = { "server", "URL", "go through that server's API, to its pools" },
	[TOKEN_FILE] = { "token-file", "FILE", "the API's token (default: $FERRY_TOKEN)" },
	[CA_FILE] = { "ca-file", "FILE", "trust this certificate (default: the system's)" },
	[DRY_RUN] = { "dry-run", NULL, "show what a change would do, and do nothing" },
	[YES] = { "yes", NULL, "do not ask before cutting off a host, or losing data" },
	[DELETE] = { "delete", NULL, "remove: delete its file and its record too" },
	[KEEP_BOOKMARK] = { "keep-bookmark", NULL,
			    "remove-snapshot: go on tracking the changes since" },
	[GIVE_UP] = { "give-up", NULL, "rollback: serve what an unfinished one has left" },
	[RATE] = { "rate", "SIZE", "move: copy at most this much a second; 0 for no limit" },
	[OVERWRITE] = { "overwrite", NULL, "move: destroy the data that the new source holds" },
	[DETACH] = { "detach", NULL, "move: do not wait for its end" },
	[PROGRAM] = { "program", "PATH", "upgrade: the new ferry (default: the installed one)" },
	[UNSET] = { "unset", "OPTION",
		    "set: back to its default. The rest: add, create, clone, set" },
	{ 0 },
};

static struct setting_options options;

struct ctl_options {
	char state_dir[PATH_MAX], here[PATH_MAX], program[PATH_MAX];
	bool dry_run, yes, delete, keep_bookmark, give_up;
	bool has_rate, overwrite, detach;
	uint64_t rate;
	json_t *volume;
	struct api_client client; /* It has no URL for a server on this machine. */
};

static json_t *utf8(const char *text, size_t length, const char *what, struct error *err)
{
	json_t *value = json_stringn(text, length);

	if (!value)
		error_format(err, -EINVAL, "%s is not UTF-8", what);
	return value;
}

static int describe(struct ctl_options *given, int index, const char *value, struct error *err)
{
	const struct setting *setting = &settings[index];
	bool is_path = (setting->traits & IS_PATH) &&
		       !((setting->traits & MAY_HAVE_SCHEME) && volume_source_has_scheme(value));
	char path[PATH_MAX];

	if (is_path && !file_path_within(path, sizeof(path), given->here, value))
		return error_set(err, -EINVAL, "a path is empty, or too long");
	value = is_path ? path : value;

	json_t *text = utf8(value, strlen(value), value, err);

	if (!text)
		return err->code;
	if (!(setting->traits & IS_LIST))
		return json_object_set_new(given->volume, setting->name, text);
	if (!json_is_array(json_object_get(given->volume, setting->name)))
		json_object_set_new(given->volume, setting->name, json_array());
	return json_array_append_new(json_object_get(given->volume, setting->name), text);
}

static int take_option(void *context, int index, const char *value, struct error *err)
{
	struct ctl_options *given = context;

	if (index == STATE_DIR)
		return take_state_dir(given->state_dir, value, err);
	if (index == SERVER && (!text_trim(given->client.url, sizeof(given->client.url), value) ||
				!*given->client.url))
		return error_set(err, -EINVAL, "it is empty, or too long");
	if ((index == TOKEN_FILE || index == CA_FILE) &&
	    !file_clean_path(index == CA_FILE ? given->client.ca_file : given->client.token_file,
			     PATH_MAX, value))
		return error_set(err, -EINVAL, "a path is empty, or too long");
	if (index == PROGRAM && !file_path_within(given->program, PATH_MAX, given->here, value))
		return error_set(err, -EINVAL, "a path is empty, or too long");
	if (index == UNSET) {
		char key[64];

		text_trim(key, sizeof(key), value + strspn(value, "-"));
		return json_object_set_new(given->volume, key, json_null())
			       ? error_set(err, -EINVAL, "it is not UTF-8")
			       : 0;
	}
	if (index == RATE && strcmp(value, "0") != 0 && text_parse_size(value, &given->rate, err))
		return err->code;
	given->has_rate |= index == RATE;
	given->overwrite |= index == OVERWRITE;
	given->detach |= index == DETACH;
	given->dry_run |= index == DRY_RUN;
	given->yes |= index == YES;
	given->delete |= index == DELETE;
	given->keep_bookmark |= index == KEEP_BOOKMARK;
	given->give_up |= index == GIVE_UP;
	return index < UNSET ? 0
			     : describe(given, options.settings[index], value ? value : "on", err);
}

static int put_volume(struct ctl_options *given, json_t *request, const char *text,
		      struct error *err)
{
	size_t name_length;
	const char *source = spec_split(text, &name_length);
	char name[PATH_MAX];

	text_copy(name, MIN(sizeof(name), name_length + 1), text);
	if (strcmp(text_in(request, "command"), "create") == 0
		    ? describe(given, SETTING_NAME, text, err)
		    : describe(given, SETTING_SOURCE, source, err) ||
			      (name_length && describe(given, SETTING_NAME, name, err)))
		return err->code;
	json_object_set_new(request, "volume", given->volume);
	given->volume = NULL;
	return 0;
}

/* Sends the file's text, because the server may have no right to read it. */
static int put_file(struct ctl_options *given, json_t *request, const char *text, struct error *err)
{
	char path[PATH_MAX], *content;
	size_t length;

	if (!file_path_within(path, sizeof(path), given->here, text))
		return error_set(err, -EINVAL, "a path is empty, or too long");
	if (file_read_whole(path, CONFIG_BYTES_MAX, &content, &length, err))
		return err->code;

	bool sound = json_object_set_new(request, "path",
					 utf8(path, strlen(path), "the file's path", err)) == 0 &&
		     json_object_set_new(request, "text",
					 utf8(content, memchr(content, 0, length) ? 0 : length,
					      path, err)) == 0;

	if (sound && memchr(content, 0, length))
		sound = !error_set(err, -EINVAL, "%s is not UTF-8", path);
	free(content);
	return sound ? 0 : err->code;
}

static int put_operand(struct ctl_options *given, json_t *request, const char *key,
		       const char *text, struct error *err)
{
	uint64_t bytes;

	if (strcmp(key, "volume") == 0)
		return put_volume(given, request, text, err);
	if (strcmp(key, "path") == 0)
		return put_file(given, request, text, err);
	if (strcmp(key, "snapshots") == 0 || strcmp(key, "hosts") == 0) {
		if (!json_object_get(request, key))
			json_object_set_new(request, key, json_array());
		return json_array_append_new(json_object_get(request, key),
					     utf8(text, strlen(text), text, err))
			       ? err->code
			       : 0;
	}
	if (strcmp(key, "size_bytes") == 0)
		return text_parse_size(text, &bytes, err)
			       ? err->code
			       : json_object_set_new(request, key, json_integer((json_int_t)bytes));
	return json_object_set_new(request, key, utf8(text, strlen(text), text, err)) ? err->code
										      : 0;
}

/* Each operand goes into the request under its key. By its usage, the last may be left out or
 * repeated. */
static const struct verb {
	const char *name, *usage;
	const char *keys[3];
	void (*show)(const json_t *reply);
	bool is_planned; /* It takes --dry-run, and a terminal is asked if it cuts off a host. */
} verbs[] = {
	{ "add", "[OPTION]... NAME=SOURCE", { "volume" }, show_added, true },
	{ "create", "--pool POOL --size SIZE [OPTION]... NAME", { "volume" }, show_added, false },
	{ "pools", "", { NULL }, show_pools, false },
	{ "grant", "NAME HOST...", { "name", "hosts" }, show_changes, true },
	{ "revoke", "NAME HOST...", { "name", "hosts" }, show_changes, true },
	{ "set", "OPTION... NAME", { "name" }, show_changes, true },
	{ "rename", "NAME NEW", { "name", "new_name" }, show_changes, true },
	{ "remove", "[--delete] NAME", { "name" }, NULL, true },
	{ "resize", "NAME SIZE", { "name", "size_bytes" }, NULL, true },
	{ "apply", "[--dry-run] FILE", { "path" }, show_changes, true },
	{ "reload", "[--dry-run]", { NULL }, show_changes, true },
	{ "upgrade", "[--program PATH] [--dry-run]", { NULL }, show_upgrade, true },
	{ "path", "NAME LISTENER STATE", { "name", "listener", "state" }, NULL, false },
	{ "move", "[OPTION]... NAME [NEW-SOURCE | GATEWAY]", { "name", "gateway" }, NULL, false },
	{ "cancel-move", "NAME", { "name" }, NULL, false },
	{ "snapshot", "NAME@SNAP...", { "snapshots" }, show_snapshots, false },
	{ "snapshots", "[NAME]", { "name" }, show_snapshots, false },
	{ "remove-snapshot", "[--keep-bookmark] NAME@SNAP...", { "snapshots" }, NULL, false },
	{ "rollback", "[--give-up] NAME@SNAP", { "snapshot" }, show_rollback, true },
	{ "clone", "[OPTION]... NAME@SNAP NEW=PATH", { "snapshot", "volume" }, show_added, true },
	{ "list", "", { NULL }, show_list, false },
	{ "sessions", "", { NULL }, show_sessions, false },
	{ "drop", "HOST", { "host" }, show_sessions, false },
	{ "reservations", "NAME", { "name" }, show_reservations, false },
	{ "clear-reservations", "NAME", { "name" }, NULL, false },
};

static int make_request(struct ctl_options *given, json_t *request, const struct verb *verb,
			const struct arguments *arguments, struct error *err)
{
	int count = 0;

	if (!verb)
		return error_set(err, -EINVAL, "say what to do; see 'ferry ctl --help'");
	while (count < (int)ARRAY_SIZE(verb->keys) && verb->keys[count])
		count++;

	int last = count - 1, given_count = arguments->operand_count - 1;
	int ending = count ? verb->usage[strlen(verb->usage) - 1] : 0;

	if ((ending == ']' && given_count == last) || (ending == '.' && given_count > count))
		count = given_count;

	/* A pool chooses its clone's path, so that takes only a name. */
	bool creates = strcmp(verb->name, "clone") == 0 && json_object_get(given->volume, "pool");

	json_object_set_new(request, "command", json_string(creates ? "create" : verb->name));
	for (int i = 0; i < count && given_count == count; i++)
		if (put_operand(given, request, verb->keys[MIN(i, last)],
				arguments->operands[i + 1], err))
			return err->code;
	if (strcmp(verb->name, "set") == 0) {
		json_object_set_new(request, "settings", given->volume);
		given->volume = NULL;
	}
	if (given->delete)
		json_object_set_new(request, "delete", json_true());
	if (given->keep_bookmark)
		json_object_set_new(request, "keep_bookmark", json_true());
	if (given->give_up)
		json_object_set_new(request, "give_up", json_true());
	if (given->has_rate)
		json_object_set_new(request, "rate", json_integer((json_int_t)given->rate));
	if (given->overwrite)
		json_object_set_new(request, "overwrite", json_true());
	if (given->dry_run)
		json_object_set_new(request, "dry_run", json_true());
	if (*given->program &&
	    json_object_set_new(request, "program",
				utf8(given->program, strlen(given->program), given->program, err)))
		return err->code;
	/* An option that is left over, --dry-run above all, must not be ignored. */
	if (given_count != count ||
	    (given->keep_bookmark && !strstr(verb->usage, "--keep-bookmark")) ||
	    (*given->program && !strstr(verb->usage, "--program")) ||
	    (given->give_up && !strstr(verb->usage, "--give-up")) ||
	    ((given->has_rate || given->overwrite || given->detach) &&
	     strcmp(verb->name, "move") != 0) ||
	    (given->dry_run && (!verb->is_planned || creates)) ||
	    (given->delete &&strcmp(verb->name, "remove") != 0) || json_object_size(given->volume))
		return error_set(err, -EINVAL, "usage: ferry ctl %s %s", verb->name, verb->usage);
	if (*given->client.url ? *given->state_dir
			       : *given->client.token_file || *given->client.ca_file)
		return error_set(
			err, -EINVAL,
			"give either --state-dir, or --server with its --token-file and --ca-file");
	return strcmp(verb->name, "move") == 0 && !*given->client.url
		       ? move_tell_apart(request, given->state_dir, given->here, err)
		       : 0;
}

static bool cuts_off_hosts(const json_t *plan)
{
	const json_t *change;
	size_t i;

	json_array_foreach (json_object_get(plan, "changes"), i, change)
		if (json_array_size(json_object_get(change, "hosts")))
			return true;
	return json_array_size(json_object_get(plan, "reconnecting"));
}

/* What the change would cost in data, as a sentence; or else nothing. */
static const char *loss_in(const struct ctl_options *given, const struct verb *verb,
			   const json_t *plan)
{
	if (given->delete &&json_is_true(json_object_get(plan, "removed")))
		return DELETION;
	if (strcmp(verb->name, "rollback") != 0 ||
	    !json_array_size(json_object_get(plan, "changes")))
		return "";
	return given->give_up ? "Hosts get a disk that is half rolled back. " : ROLLBACK;
}

static int ask_user(const char *loss, struct error *err)
{
	char answer[64] = "";

	fprintf(stderr, "%sGo ahead? [y/N] ", loss);
	if (fgets(answer, sizeof(answer), stdin) && is_agreement(answer))
		return 0;
	return error_set(err, -ECANCELED,
			 "nothing has changed; answer y, or give --yes, to go ahead");
}

/* On a terminal, shows the plan of a change that would cut off a host or lose data, and asks. */
static int confirm(const struct ctl_options *given, const struct verb *verb, const json_t *request,
		   struct error *err)
{
	if (!verb->is_planned || given->dry_run || given->yes || !isatty(STDIN_FILENO) ||
	    !isatty(STDERR_FILENO) || strcmp(text_in(request, "command"), "create") == 0)
		return 0;
	/* The API shows no plan. */
	if (*given->client.url && (given->delete || strcmp(verb->name, "rollback") == 0))
		return ask_user(given->delete ? DELETION : ROLLBACK, err);
	if (*given->client.url)
		return 0;

	json_t *trial = must(json_deep_copy(request));

	json_object_set_new(trial, "dry_run", json_true());

	json_t *plan = ask_server(given->state_dir, trial, err);
	const char *loss = loss_in(given, verb, plan);
	bool asks = cuts_off_hosts(plan) || *loss;

	if (!plan)
		return err->code;
	if (asks)
		(verb->show == show_upgrade ? print_upgrade : print_changes)(stderr, plan);
	json_decref(plan);
	return asks ? ask_user(loss, err) : 0;
}

static int report_failure(const struct verb *verb, const struct error *err)
{
	if (verb && verb->show == show_upgrade && strstr(err->text, "with a known \"command\"")) {
		log_line("the running server is too old to be upgraded in place; restart it this "
			 "once");
		return EXIT_TOO_OLD;
	}
	log_line("%s", err->text);
	return err->code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct ctl_options given = { .volume = json_object() };
	json_t *request = json_object(), *reply = NULL;
	const struct verb *verb = NULL;
	struct arguments arguments;
	struct error err;

	if (!getcwd(given.here, sizeof(given.here)))
		*given.here = '\0';
	setting_options_make(&options, own_options, IN_VOLUME);
	arguments_parse(&arguments, command, argc, argv, take_option, &given);
	for (size_t i = 0; i < ARRAY_SIZE(verbs) && arguments.operand_count; i++)
		if (text_choice(arguments.operands[0], &verbs[i].name, 1) == 0)
			verb = &verbs[i];
	if (make_request(&given, request, verb, &arguments, &err) == 0 &&
	    confirm(&given, verb, request, &err) == 0)
		reply = *given.client.url ? ctl_ask_remote(&given.client, request, given.yes, &err)
					  : ask_server(given.state_dir, json_incref(request), &err);
	api_client_close(&given.client);
	json_decref(request);
	json_decref(given.volume);
	print_warnings(reply);
	if (!reply || (!given.detach && !*given.client.url &&
		       move_await(reply, given.state_dir,
				  strcmp(verb->name, "move") == 0 ? "done" : "cancelled", &err))) {
		json_decref(reply);
		return report_failure(verb, &err);
	}
	if (arguments.json)
		print_json(json_incref(reply));
	else if (given.dry_run && verb->show != show_upgrade)
		show_changes(reply);
	else if (verb->show && (verb->show != show_changes || json_object_get(reply, "changes")) &&
		 (verb->show != show_sessions || json_object_get(reply, "sessions")))
		verb->show(reply);
	json_decref(reply);
	return EXIT_DONE;
}

const struct command ctl_command = {
	.name = "ctl",
	.synopsis = "[OPTION]... VERB [ARGUMENT]...",
	.summary =
		"Show or change a running server.\n\n"
		"  list                       its volumes\n"
		"  add NAME=SOURCE            serve a volume, now and after every start\n"
		"  create NAME                make a volume of --size in a --pool, and add that\n"
		"  pools                      their capacity, quota and overcommitment\n"
		"  set NAME                   change an added volume's access, limits and labels\n"
		"  grant NAME HOST...         add hosts to its own access list\n"
		"  revoke NAME HOST...        take them off, and disconnect them\n"
		"  rename NAME NEW            rename an added volume; NQN, IQN and numbers stay\n"
		"  remove NAME                stop serving it; its data stays, unless --delete\n"
		"  resize NAME SIZE           grow a volume\n"
		"  path NAME LISTENER STATE   optimized, non-optimized, standby or inaccessible\n"
		"  move NAME NEW-SOURCE       move it to a file, device or Ceph image while in "
		"use\n"
		"  cancel-move NAME           stop that, and stay on the old source\n"
		"  move NAME [GATEWAY]        make a gateway the active one; by default this one\n"
		"  snapshot NAME@SNAP...      take one instant of all those volumes\n"
		"  snapshots [NAME]           list them, with the space that they use\n"
		"  remove-snapshot NAME@SNAP  remove it; so does 'remove NAME@SNAP'\n"
		"  rollback NAME@SNAP         give the volume that snapshot's contents again\n"
		"  clone NAME@SNAP NEW=PATH   make a new disk from it; with --pool, just NEW\n"
		"  sessions                   the hosts that are connected\n"
		"  drop HOST                  end the sessions of an NQN, an IQN or an address\n"
		"  reservations NAME          who has registered, and who holds the volume\n"
		"  clear-reservations NAME    end its registrations and its reservation\n"
		"  apply FILE                 change what differs from a configuration file\n"
		"  reload                     the same for the server's own file and secrets\n"
		"  upgrade                    replace its program, and keep its hosts connected",
	.examples = "  ferry ctl add --size 10G vm=/srv/vm.img\n"
		    "  ferry ctl set --allow 192.0.2.7 --iops-limit 5000 vm\n"
		    "  ferry ctl path vm 192.0.2.1 standby\n"
		    "  ferry ctl --server https://store:8443 create --pool tank --size 10G vm\n"
		    "  ferry ctl apply --dry-run ferry.yaml\n",
	.options = options.specs,
	.operands = -1,
	.run = run,
};
