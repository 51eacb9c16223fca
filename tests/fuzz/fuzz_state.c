/*
 * What a server remembers: a saved export, the ports' numbers, the last good file and a mark. A
 * saved export that is accepted comes back the same when it is written again.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "fuzz.h"
#include "server/disk_mark.h"
#include "server/state.h"

static const char *const files[] = { "ports.json", "loaded.json", "applied.json",
				     EXPORTS_FOLDER "/disk" ENDING_LIVE };
static char state_dir[] = "/dev/shm/ferry-fuzz-XXXXXX";
static int folder = -1;

static void remove_state_dir(void)
{
	unlinkat(folder, EXPORTS_FOLDER, AT_REMOVEDIR);
	rmdir(state_dir);
}

static void check_round_trip(const struct saved_export *saved)
{
	char *text = saved_export_format(saved);
	json_t *document = must(json_loads(text, 0, NULL));
	struct saved_export *again = must(saved_export_parse(document));

	assert(saved_export_equal(saved, again));
	saved_export_free(again);
	json_decref(document);
	free(text);
}

static void load_all(void)
{
	struct applied_file applied;
	struct state state;
	struct error err;

	state_open(&state, state_dir, STATE_OWNED, &err);

	const struct saved_export *saved = state_find(&state, "disk");

	if (saved && !saved->problem)
		check_round_trip(saved);
	state_close(&state);
	for (int has_config = 0; has_config < 2; has_config++) {
		if (applied_file_load(&applied, state_dir, has_config, &err) == 0 && applied.path)
			assert(applied.text[applied.length] == '\0');
		applied_file_free(&applied);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (folder < 0) {
		folder = open(must(mkdtemp(state_dir)), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
		mkdirat(folder, EXPORTS_FOLDER, 0700);
		atexit(remove_state_dir);
	}
	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		int fd = openat(folder, files[i], O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
		int code = file_write_all(fd, data, size, 0);

		assert(!code);
		close(fd);
	}
	load_all();
	disk_mark_parse(&(struct disk_mark){ 0 }, data, size);
	for (size_t i = 0; i < ARRAY_SIZE(files); i++)
		unlinkat(folder, files[i], 0);
	return 0;
}
