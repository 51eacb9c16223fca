/* What systemd says of ferry.service. */
#include <stdio.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-journal.h>

#include "base/text.h"
#include "cli/checks.h"

#define UNIT "ferry.service"

/* systemctl also works where no D-Bus daemon runs, which sd-bus does not. */
json_t *service_properties(void)
{
	if (sd_booted() <= 0)
		return NULL;

	// NOLINTNEXTLINE(cert-env33-c): the command is a constant.
	FILE *shown = popen("systemctl show --property=LoadState,ActiveState,SubState,Result,"
			    "ExecMainStatus,InvocationID,NRestarts,User " UNIT " 2>/dev/null",
			    "re");
	json_t *properties = json_object();
	char line[256], *value;

	while (shown && fgets(line, sizeof(line), shown)) {
		line[strcspn(line, "\n")] = '\0';
		if ((value = strchr(line, '='))) {
			*value++ = '\0';
			json_object_set_new(properties, line, json_string(value));
		}
	}
	if (shown && pclose(shown) == 0 && strcmp(text_in(properties, "LoadState"), "loaded") == 0)
		return properties;
	json_decref(properties);
	return NULL;
}

/* The last line that one run of the service logged, if this user may read the journal. */
static void last_words(char *out, size_t size, const char *invocation)
{
	static const char field[] = "MESSAGE=";
	sd_journal *journal = NULL;
	const void *data;
	char match[128];
	size_t length;

	snprintf(match, sizeof(match), "_SYSTEMD_INVOCATION_ID=%s", invocation);
	if (sd_journal_open(&journal, SD_JOURNAL_LOCAL_ONLY | SD_JOURNAL_SYSTEM) >= 0 &&
	    sd_journal_add_match(journal, match, 0) >= 0 && sd_journal_seek_tail(journal) >= 0 &&
	    sd_journal_previous(journal) > 0 &&
	    sd_journal_get_data(journal, "MESSAGE", &data, &length) >= 0)
		snprintf(out, size, "; it last said: %.*s", (int)(length - strlen(field)),
			 (const char *)data + strlen(field));
	sd_journal_close(journal);
}

static bool is(const json_t *service, const char *property, const char *value)
{
	return strcmp(text_in(service, property), value) == 0;
}

bool check_service(json_t *checks, const json_t *service, const struct error *unanswered)
{
	bool starting = is(service, "ActiveState", "activating"),
	     running = is(service, "ActiveState", "active") ||
		       is(service, "ActiveState", "reloading");
	char said[1200] = "";

	if (is(service, "ActiveState", "failed") || is(service, "SubState", "auto-restart")) {
		last_words(said, sizeof(said), text_in(service, "InvocationID"));
		check_add(checks, "service", VERDICT_FAILED,
			  "mend that, and run 'systemctl restart ferry'; 'journalctl -u ferry' has "
			  "its whole log",
			  UNIT " has failed (%s %s)%s", text_in(service, "Result"),
			  text_in(service, "ExecMainStatus"), said);
	} else if (starting && !is(service, "NRestarts", "0")) {
		check_add(checks, "service", VERDICT_FAILED, "'journalctl -u ferry' says why",
			  UNIT " has failed, and is starting again");
	} else if (running && unanswered) {
		check_add(checks, "service", VERDICT_WARNING,
			  "run this as root, with --state-dir if the service has its own",
			  UNIT " is running, but was not checked: %s", unanswered->text);
	} else {
		check_add(checks, "service", running ? VERDICT_OK : VERDICT_WARNING,
			  "'systemctl start ferry' starts it, and waits until it serves",
			  UNIT " is %s", text_in(service, "ActiveState"));
	}
	return running || starting;
}
