/* ferry top */
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "cli/serving.h"

enum {
	STATE_DIR,
	INTERVAL,
	COUNT
};

static const struct option_spec options[] = {
	[STATE_DIR] = { "state-dir", "DIR",
			"the server's (default: this user's, else the system's)" },
	[INTERVAL] = { "interval", "SECONDS", "(default: 1)" },
	[COUNT] = { "count", "N", "stop after so many reports" },
	{ 0 },
};

struct top_options {
	char state_dir[PATH_MAX];
	uint64_t interval_ms, count;
};

static int take_option(void *context, int index, const char *value, struct error *err)
{
	struct top_options *top = context;

	if (index == STATE_DIR)
		return take_state_dir(top->state_dir, value, err);
	if (index == COUNT)
		return text_parse_number(value, 1, UINT32_MAX, &top->count, err);
	if (text_parse_seconds(value, &top->interval_ms, err))
		return err->code;
	return top->interval_ms ? 0 : error_set(err, -EINVAL, "it has to be more than 0");
}

static json_t *ask(const struct top_options *top, const char *command, struct error *err)
{
	return ask_server(top->state_dir, json_pack("{s:s}", "command", command), err);
}

/* `entry` is a usage or a session. */
static json_t *key_for(const json_t *volume_name, const json_t *entry)
{
	return must(json_sprintf("%s %s %s", json_string_value(volume_name),
				 text_in(entry, "protocol"), text_in(entry, "host")));
}

/* Gives each usage the set of addresses from which its host is connected. */
static void add_addresses(json_t *usages, const json_t *sessions)
{
	json_t *session, *volume_name;
	size_t i, j;

	json_array_foreach (sessions, i, session) {
		json_array_foreach (json_object_get(session, "volumes"), j, volume_name) {
			json_t *key = key_for(volume_name, session),
			       *usage = json_object_get(usages, json_string_value(key));

			if (usage)
				json_object_set_new(json_object_get(usage, "addresses"),
						    text_in(session, "address"), json_true());
			json_decref(key);
		}
	}
}

/* Returns each host's counters and addresses on each volume, keyed by key_for(). */
static json_t *sample(const struct top_options *top, struct error *err)
{
	json_t *reply = ask(top, "usage", err), *volume, *usage;
	json_t *sessions = reply ? ask(top, "sessions", err) : NULL;
	json_t *usages = sessions ? json_object() : NULL;
	size_t i, j;

	json_array_foreach (json_object_get(reply, "volumes"), i, volume) {
		json_array_foreach (json_object_get(volume, "usage"), j, usage) {
			json_t *key = key_for(json_object_get(volume, "name"), usage);

			json_object_set_new(usage, "addresses", json_object());
			json_object_set(usage, "volume", json_object_get(volume, "name"));
			json_object_set(usages, json_string_value(key), usage);
			json_decref(key);
		}
	}
	add_addresses(usages, json_object_get(sessions, "sessions"));
	json_decref(sessions);
	json_decref(reply);
	return usages;
}

static double number_in(const json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

static double growth(const json_t *now, const json_t *before, const char *key)
{
	return MAX(number_in(now, key) - number_in(before, key), 0);
}

static double timed(const json_t *usage)
{
	double total = 0;

	for (size_t i = 0; i < USAGE_BUCKETS; i++)
		total += json_number_value(
			json_array_get(json_object_get(usage, "latency_buckets"), i));
	return total;
}

static int busiest_first(const void *a, const void *b)
{
	const json_t *left = *(json_t *const *)a, *right = *(json_t *const *)b;
	double more = number_in(right, "reads") + number_in(right, "writes") -
		      number_in(left, "reads") - number_in(left, "writes");

	return (more > 0) - (more < 0);
}

/* The host's addresses, joined by commas. One that has just left keeps those that it had. */
static json_t *address_of(const json_t *usage, const json_t *earlier)
{
	json_t *addresses = json_object_get(usage, "addresses"), *joined = NULL, *unused;
	const char *address;

	if (!json_object_size(addresses))
		addresses = json_object_get(earlier, "addresses");
	json_object_foreach (addresses, address, unused) {
		json_t *before = joined;

		joined = before ? json_sprintf("%s,%s", json_string_value(before), address)
				: json_string(address);
		json_decref(before);
	}
	return joined ? joined : json_null();
}

static json_t *rates_between(json_t *now, const json_t *before, double seconds)
{
	static const char *const keys[] = { "reads", "writes", "bytes_read", "bytes_written",
					    "errors" };
	json_t **rates = NEW_ARRAY(json_t *, json_object_size(now)), *sorted = json_array(), *usage;
	const char *key;
	size_t count = 0;

	json_object_foreach (now, key, usage) {
		const json_t *earlier = json_object_get(before, key);
		json_t *rate = rates[count++] = must(json_pack(
			"{s:s, s:s, s:s, s:o, s:f}", "volume", text_in(usage, "volume"), "protocol",
			text_in(usage, "protocol"), "host", text_in(usage, "host"), "address",
			address_of(usage, earlier), "latency_us",
			growth(usage, earlier, "latency_ns") / 1000 /
				MAX(timed(usage) - timed(earlier), 1)));

		for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
			json_object_set_new(rate, keys[i],
					    json_real(growth(usage, earlier, keys[i]) / seconds));
	}
	qsort(rates, count, sizeof(json_t *), busiest_first);
	for (size_t i = 0; i < count; i++)
		json_array_append_new(sorted, rates[i]);
	free(rates);
	return sorted;
}

static void show(const json_t *rates)
{
	json_t *rows = json_pack("[[ssssssssss]]", "VOLUME", "PROTOCOL", "READS/s", "WRITES/s",
				 "READ/s", "WRITTEN/s", "ERRORS/s", "LATENCY", "ADDRESS", "HOST"),
	       *rate;
	struct winsize window = { 0 };
	size_t i;

	if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0)
		fputs("\033[H\033[J", stdout);
	json_array_foreach (rates, i, rate)
		if (!window.ws_row || i + 2 < window.ws_row)
			json_array_append_new(
				rows,
				json_pack(
					"[ssoossooss]", text_in(rate, "volume"),
					text_in(rate, "protocol"),
					json_sprintf("%.0f", number_in(rate, "reads")),
					json_sprintf("%.0f", number_in(rate, "writes")),
					text_size((uint64_t)number_in(rate, "bytes_read")).text,
					text_size((uint64_t)number_in(rate, "bytes_written")).text,
					json_sprintf("%.0f", number_in(rate, "errors")),
					json_sprintf("%.0f us", number_in(rate, "latency_us")),
					text_in(rate, "address"), text_in(rate, "host")));
	print_table(rows);
}

static int run(const struct command *command, int argc, char **argv)
{
	struct top_options top = { .interval_ms = 1000, .count = UINT64_MAX };
	struct arguments arguments;
	struct error err;

	arguments_parse(&arguments, command, argc, argv, take_option, &top);

	json_t *before = sample(&top, &err);

	while (before && top.count-- && !ferror(stdout)) {
		uint64_t began_ns = sys->now_ns();

		nanosleep(&(struct timespec){ (time_t)(top.interval_ms / 1000),
					      (long)(top.interval_ms % 1000 * NS_PER_MS) },
			  NULL);

		json_t *now = sample(&top, &err),
		       *rates = rates_between(now, before,
					      (double)(sys->now_ns() - began_ns) / NS_PER_S);

		if (now && arguments.json)
			print_json(json_pack("{s:O}", "rates", rates));
		else if (now)
			show(rates);
		fflush(stdout);
		json_decref(rates);
		json_decref(before);
		before = now;
	}
	if (!before)
		log_line("%s", err.text);
	json_decref(before);
	return before ? EXIT_DONE : EXIT_FAILED;
}

const struct command top_command = {
	.name = "top",
	.synopsis = "[OPTION]...",
	.summary = "Show a running server's I/O, by volume and host.",
	.examples = "  ferry top\n"
		    "  ferry top --json --count 1\n",
	.options = options,
	.run = run,
};
