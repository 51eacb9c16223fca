/* Opening, checking, growing, renaming and deleting a volume, and that a refusal leaves no trace.
 */
#include <fcntl.h>
#include <fts.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "support.h"
#include "volume/backend.h"
#include "volume/volume.h"
#include "volume/watcher.h"

#define THREADS 8

static const struct volume_config plain = { .name = "vm",
					    .source = "disk.img",
					    .state_dir = "state",
					    .create_bytes = MIB,
					    .block_size = 512 };
static struct error err;
static char folder[32];
static atomic_int calls_left; /* Every write and sync after these fails. Negative: none does. */

static bool may_write(void)
{
	return calls_left < 0 || (calls_left && calls_left--);
}

static ssize_t failing_write(int fd, const void *data, size_t length, uint64_t offset)
{
	return may_write() ? sys_linux.file_write(fd, data, length, offset) : -ENOSPC;
}

static int failing_sync(int fd)
{
	return may_write() ? 0 : -ENOSPC;
}

/* It takes the place of the C library's, which ferry calls for folders and for lengths. */
int fsync(int fd)
{
	errno = ENOSPC;
	return may_write() ? 0 : -1;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
	return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* Every name under the test's folder, with each file's inode, length and content. */
static char *snapshot(void)
{
	FTS *walk = fts_open((char *[]){ ".", NULL }, FTS_PHYSICAL | FTS_NOCHDIR, by_name);
	char *text;
	size_t length;
	FILE *out = open_memstream(&text, &length);

	for (const FTSENT *entry; (entry = fts_read(walk));) {
		char content[2048] = "";

		fprintf(out, "%s\n", entry->fts_path);
		if (entry->fts_info == FTS_SL)
			assert_true(readlink(entry->fts_path, content, sizeof(content) - 1) > 0);
		if (entry->fts_info == FTS_F) {
			int fd = open(entry->fts_path, O_RDONLY);

			assert_true(read(fd, content, sizeof(content) - 1) >= 0);
			close(fd);
			fprintf(out, "%lu %ld ", entry->fts_statp->st_ino,
				entry->fts_statp->st_size);
		}
		fprintf(out, "%s\n", content);
	}
	fclose(out);
	fts_close(walk);
	return text;
}

static void assert_as_in(const char *before)
{
	char *now = snapshot();

	assert_string_equal(now, before);
	free(now);
}

static int begin(void **state)
{
	test_begin(state);
	text_copy(folder, sizeof(folder), "changes-XXXXXX");
	assert_non_null(mkdtemp(folder));
	assert_int_equal(chdir(folder) + mkdir("state", 0700), 0);
	calls_left = -1;
	test_sys.file_write = failing_write;
	test_sys.file_sync = failing_sync;
	test_sys.offload = job_execute;
	return 0;
}

static int finish(void **state)
{
	assert_int_equal(chdir(".."), 0);
	return test_end(state);
}

static struct volume *open_kept(const struct volume_config *config)
{
	struct volume *volume;

	if (volume_open(&volume, config, &err))
		fail_msg("%s", err.text);
	volume_keep(volume);
	return volume;
}

static struct identity serve_once(const struct volume_config *config)
{
	struct volume *volume = open_kept(config);
	struct identity identity = volume->identity;

	assert_int_equal(volume_close(volume), 0);
	return identity;
}

static struct volume_config with_tags(void)
{
	struct volume_config config = plain;

	config.protection = 1;
	return config;
}

static off_t length_of(const char *path)
{
	struct stat about;

	return stat(path, &about) ? -1 : about.st_size;
}

static size_t count_of(const char *pattern)
{
	glob_t found = { 0 };

	glob(pattern, 0, NULL, &found);

	size_t count = found.gl_pathc;

	globfree(&found);
	return count;
}

/* The storage fails from each write on in turn, and stays so while the opening is undone. */
static void assert_undoable(const struct volume_config *config)
{
	char *before = snapshot();
	struct volume *volume;
	int allowed = 0;

	assert_int_equal(volume_check(config, &err), 0);
	assert_as_in(before);
	for (calls_left = allowed; volume_open(&volume, config, &err); calls_left = ++allowed) {
		assert_int_equal(err.code, -ENOSPC);
		assert_as_in(before);
	}
	assert_true(allowed > 0);

	char *opened = snapshot();

	assert_string_not_equal(opened, before);
	calls_left = 0;
	volume_abandon(volume);
	assert_as_in(before);
	calls_left = -1;
	free(before);
	free(opened);
	serve_once(config);
	assert_int_equal(count_of("*.new-*") + count_of("state/volumes/*/*.new-*"), 0);
}

static void a_new_file_with_tags_is_undone(void **state)
{
	struct volume_config config = with_tags();

	assert_undoable(&config);
}

static void a_changed_record_is_undone(void **state)
{
	struct volume_config config = plain;

	serve_once(&config);
	config.write_through = true;
	assert_undoable(&config);
}

static void new_tags_in_place_of_others_are_undone(void **state)
{
	struct volume_config config = with_tags();

	serve_once(&plain);
	assert_int_equal(file_replace("disk.img.tags", "of an earlier disk", &err), 0);
	assert_undoable(&config);
}

static void tags_that_followed_a_grown_file_are_undone(void **state)
{
	struct volume_config config = with_tags();

	serve_once(&config);
	assert_int_equal(truncate("disk.img", 2 * MIB), 0);
	assert_undoable(&config);
}

static void following_a_renamed_file_is_undone(void **state)
{
	struct volume_config config = plain;

	serve_once(&config);
	config.source = "other.img";
	assert_int_equal(rename("disk.img", "other.img"), 0);
	assert_undoable(&config);
}

static void an_adoption_is_undone(void **state)
{
	struct volume_config config = plain;
	struct identity first = serve_once(&config);

	config.source = "copy.img";
	serve_once(&config);
	uuid_copy(config.adopt, first.uuid);
	assert_undoable(&config);
	assert_int_equal(count_of("state/volumes/*/*.json"), 1);
}

static void a_copied_record_is_rewritten_only_if_it_can_be(void **state)
{
	struct volume *volume;
	glob_t record;
	size_t length;
	char *text;

	serve_once(&plain);
	assert_int_equal(glob("state/volumes/*/*.json", 0, NULL, &record), 0);
	assert_int_equal(file_read_whole(record.gl_pathv[0], MIB, &text, &length, &err), 0);
	assert_int_equal(file_replace(record.gl_pathv[0], text, &err), 0);
	globfree(&record);
	free(text);

	char *before = snapshot();

	assert_int_equal(volume_open(&volume, &plain, &err), 0);
	assert_int_equal(count_of("state/volumes/*/*.new-undo"), 1);
	volume_abandon(volume);
	assert_as_in(before);
	calls_left = 0;
	volume_close(open_kept(&plain));
	assert_as_in(before);
	free(before);
}

static void only_the_file_that_was_made_is_removed(void **state)
{
	struct volume *volume;

	assert_int_equal(volume_open(&volume, &plain, &err), 0);
	assert_true(volume->created);
	assert_int_equal(file_replace("disk.img", "another", &err), 0);
	volume_abandon(volume);
	assert_int_equal(length_of("disk.img"), 7);
	assert_int_equal(truncate("disk.img", MIB), 0);
	assert_int_equal(volume_open(&volume, &plain, &err), 0);
	assert_false(volume->created);
	volume_abandon(volume);
	assert_int_equal(length_of("disk.img"), MIB);
}

static void *open_and_abandon(void *argument)
{
	struct volume_config *config = argument;
	struct volume *volume;
	struct error own;

	for (int i = 0; i < 30; i++) {
		if (volume_open(&volume, config, &own))
			return config;
		volume_abandon(volume);
	}
	return NULL;
}

static void threads_open_different_sources_at_once(void **state)
{
	struct volume_watcher *watcher = volume_watcher_create(test_loop);
	struct volume_config configs[THREADS];
	pthread_t threads[THREADS];
	char names[THREADS][16];
	void *failed;

	test_sys.random = sys_linux.random;
	for (int i = 0; i < THREADS; i++) {
		snprintf(names[i], sizeof(names[i]), "%d.img", i);
		configs[i] = plain;
		configs[i].source = names[i];
		configs[i].state_dir = "state/not/there/yet";
		configs[i].watcher = watcher;
		assert_int_equal(pthread_create(&threads[i], NULL, open_and_abandon, &configs[i]),
				 0);
	}
	for (int i = 0; i < THREADS; i++) {
		pthread_join(threads[i], &failed);
		assert_null(failed);
	}
	volume_watcher_destroy(watcher);
	assert_int_equal(count_of("*.img") + count_of("state/not/there/yet/volumes/*"), 0);
}

static void assert_both_refuse(struct volume_config config, const char *words)
{
	char *before = snapshot();
	struct volume *volume;
	struct error checked;

	config.state_dir = config.state_dir ? config.state_dir : "state";
	config.block_size = config.block_size ? config.block_size : 512;
	assert_int_not_equal(volume_check(&config, &checked), 0);
	assert_int_equal(volume_open(&volume, &config, &err), checked.code);
	if (!strstr(err.text, words) || !strstr(checked.text, words))
		fail_msg("'%s' and '%s' lack '%s'", err.text, checked.text, words);
	assert_as_in(before);
	free(before);
}

#define REFUSED(words, ...) assert_both_refuse((struct volume_config){ __VA_ARGS__ }, words)

static void a_check_refuses_what_opening_does(void **state)
{
	struct volume_config config = with_tags();
	glob_t record;

	serve_once(&config);
	assert_int_equal(file_replace("odd.img", "x", &err), 0);
	assert_int_equal(file_replace("vm.qcow2", "QFI\xfb", &err) + truncate("vm.qcow2", MIB), 0);
	REFUSED("create it with --size", .source = "missing.img");
	REFUSED("a folder", .source = "state");
	REFUSED("no multiple", .source = "odd.img");
	REFUSED("qemu-img", .source = "vm.qcow2");
	REFUSED("try --size", .source = "new.img", .create_bytes = 1000);
	REFUSED("check its folder", .source = "nowhere/new.img", .create_bytes = MIB);
	REFUSED("no tags yet", .source = "new.img", .create_bytes = MIB, .protection = 1,
		.read_only = true);
	REFUSED("--state-dir", .source = "new.img", .create_bytes = MIB, .state_dir = "odd.img");
	REFUSED("cannot be changed", .source = "disk.img", .protection = 2);
	REFUSED("--block-size 512", .source = "disk.img", .block_size = 4096,
		.insists_on_block_size = true);
	REFUSED("no multiple", .source = "mem:1000");
	REFUSED("can be protected", .source = "null:1M", .protection = 1);
	assert_int_equal(truncate("disk.img", 2 * MIB), 0);
	REFUSED("too short", .source = "disk.img", .read_only = true);
	assert_int_equal(unlink("disk.img.tags"), 0);
	REFUSED("tags belong there", .source = "disk.img");
	assert_int_equal(glob("state/volumes/*/*.json", 0, NULL, &record), 0);
	assert_int_equal(truncate(record.gl_pathv[0], 10), 0);
	globfree(&record);
	REFUSED("damaged", .source = "disk.img");
	assert_int_equal(unlink("disk.img"), 0);
	REFUSED("damaged", .source = "disk.img", .create_bytes = MIB);
	REFUSED("in its place", .source = "disk.img", .create_bytes = MIB, .create_once = true);
}

static void a_check_neither_heeds_nor_ends_a_lock(void **state)
{
	struct volume_config config = with_tags();
	struct volume *volume = open_kept(&config), *second;

	assert_int_equal(volume_check(&config, &err), 0);
	assert_int_equal(volume_open(&second, &config, &err), -EBUSY);
	assert_int_equal(volume_close(volume), 0);
}

static int io_status;

static void io_done(struct block_io *io, int status)
{
	io_status = status;
}

static int run(struct volume *volume, enum block_op op, uint64_t offset)
{
	static uint8_t data[64 * KIB];
	struct block_io io = { .request = { op, .offset = offset, .length = sizeof(data),
					    .data = data },
			       .done = io_done };

	seeded_fill(data, sizeof(data));
	io_status = 1;
	volume_submit(volume, test_loop, &io);
	turn_until(io_status != 1);
	return io_status;
}

static void a_resize_shows_only_once_it_is_committed(void **state)
{
	static const char *const sources[] = { "disk.img", "mem:1M" };
	struct volume_config config = with_tags();

	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		config.source = sources[i];

		struct volume *volume = open_kept(&config);
		char *before = snapshot();

		assert_int_equal(volume_check_resize(volume, MIB / 2, &err), -EINVAL);
		assert_int_equal(volume_prepare_resize(volume, MIB + 1, &err), -EINVAL);
		assert_int_equal(volume_prepare_resize(volume, MIB, &err), 0);
		volume_commit_resize(volume);
		assert_int_equal(volume_prepare_resize(volume, 4 * MIB, &err), 0);
		assert_int_equal(run(volume, BLOCK_READ, MIB), -ERANGE);
		volume_abort_resize(volume);
		assert_as_in(before);
		free(before);
		assert_int_equal(run(volume, BLOCK_WRITE, MIB - 64 * KIB), 0);
		assert_int_equal(volume_prepare_resize(volume, 2 * MIB, &err), 0);
		volume_commit_resize(volume);
		assert_int_equal(run(volume, BLOCK_WRITE, 2 * MIB - 64 * KIB), 0);
		assert_int_equal(volume_close(volume), 0);
	}
	assert_int_equal(length_of("disk.img"), 2 * MIB);
}

static void an_aborted_resize_spares_what_the_owner_added(void **state)
{
	struct volume *volume = open_kept(&plain);

	assert_int_equal(truncate("disk.img", 3 * MIB), 0);
	for (uint64_t size_bytes = 2 * MIB; size_bytes <= 4 * MIB; size_bytes += MIB) {
		assert_int_equal(volume_prepare_resize(volume, size_bytes, &err), 0);
		volume_abort_resize(volume);
		assert_int_equal(length_of("disk.img"), 3 * MIB);
	}
	assert_int_equal(volume_close(volume), 0);
}

static void a_cut_between_prepare_and_commit_is_seen(void **state)
{
	struct volume *volume = open_kept(&plain);

	assert_int_equal(volume_prepare_resize(volume, 2 * MIB, &err), 0);
	assert_int_equal(truncate("disk.img", 0) + truncate("disk.img", 2 * MIB), 0);
	volume_commit_resize(volume);
	assert_int_equal(run(volume, BLOCK_READ, 0), -EIO);
	volume_close(volume);
}

static void a_failed_resize_changes_nothing(void **state)
{
	struct volume_config config = with_tags();
	struct volume *volume = open_kept(&config);
	char *before = snapshot();
	int allowed = 0;

	for (calls_left = allowed; volume_prepare_resize(volume, 2 * MIB, &err);
	     calls_left = ++allowed)
		assert_as_in(before);
	assert_int_equal(allowed, 2);
	calls_left = -1;
	volume_abort_resize(volume);
	assert_as_in(before);
	free(before);
	assert_int_equal(run(volume, BLOCK_READ, 0), 0);
	assert_int_equal(volume_close(volume), 0);
}

static void a_former_name_stays_readable(void **state)
{
	struct volume_config config = with_tags();
	struct volume *volume = open_kept(&config);
	const char *former = volume->name;

	volume_rename(volume, "web");
	assert_string_equal(former, "vm");
	assert_string_equal(volume->name, "web");
	assert_string_equal(volume->backend->name, "web");
	assert_string_equal(volume->pi_backend->name, "web's tags");
	assert_int_equal(volume_close(volume), 0);
}

static void deleting_removes_the_real_file_and_all_about_it(void **state)
{
	struct volume_config config = with_tags();

	serve_once(&config);
	assert_int_equal(symlink("disk.img", "link"), 0);
	config.source = "link";

	struct volume *volume = open_kept(&config);

	assert_true(volume_can_delete(volume));
	assert_int_equal(volume_check_delete(volume, &err), 0);
	assert_int_equal(count_of("disk.img*"), 2);
	assert_int_equal(volume_delete(volume, &err), 0);
	assert_int_equal(count_of("disk.img*") + count_of("state/volumes/*"), 0);
	config.source = "mem:1M";
	assert_int_equal(volume_delete(open_kept(&config), &err), 0);
}

static void deleting_spares_a_replaced_or_read_only_file(void **state)
{
	struct volume_config config = plain;
	struct volume *volume = open_kept(&config);

	assert_int_equal(file_replace("disk.img", "", &err) + truncate("disk.img", MIB), 0);
	config.read_only = true;

	struct volume *reader = open_kept(&config);
	char *before = snapshot();

	assert_int_equal(volume_check_delete(volume, &err), -ESTALE);
	assert_int_equal(volume_delete(volume, &err), -ESTALE);
	assert_false(volume_can_delete(reader));
	assert_int_equal(volume_delete(reader, &err), -EINVAL);
	assert_as_in(before);
	free(before);
}

static void the_space_used_follows_flushes(void **state)
{
	struct volume_config config = plain;
	struct volume *volume = open_kept(&config);
	int64_t at_first = volume_used_bytes(volume);
	struct stat about;

	assert_in_range(at_first, 0, 16 * KIB);
	assert_int_equal(run(volume, BLOCK_WRITE, 0) + run(volume, BLOCK_FLUSH, 0), 0);
	assert_int_equal(stat("disk.img", &about), 0);
	assert_int_equal(volume_used_bytes(volume), about.st_blocks * 512);
	assert_true(volume_used_bytes(volume) > at_first);
	assert_int_equal(volume_close(volume), 0);
	config.source = "null:1M";
	volume = open_kept(&config);
	assert_int_equal(volume_used_bytes(volume), 0);
	assert_int_equal(volume_close(volume), 0);
}

#define CHANGE(function) cmocka_unit_test_setup_teardown(function, begin, finish)

TEST_MAIN(CHANGE(a_new_file_with_tags_is_undone), CHANGE(a_changed_record_is_undone),
	  CHANGE(new_tags_in_place_of_others_are_undone),
	  CHANGE(tags_that_followed_a_grown_file_are_undone),
	  CHANGE(following_a_renamed_file_is_undone), CHANGE(an_adoption_is_undone),
	  CHANGE(a_copied_record_is_rewritten_only_if_it_can_be),
	  CHANGE(only_the_file_that_was_made_is_removed),
	  CHANGE(threads_open_different_sources_at_once), CHANGE(a_check_refuses_what_opening_does),
	  CHANGE(a_check_neither_heeds_nor_ends_a_lock),
	  CHANGE(a_resize_shows_only_once_it_is_committed),
	  CHANGE(an_aborted_resize_spares_what_the_owner_added),
	  CHANGE(a_cut_between_prepare_and_commit_is_seen), CHANGE(a_failed_resize_changes_nothing),
	  CHANGE(a_former_name_stays_readable),
	  CHANGE(deleting_removes_the_real_file_and_all_about_it),
	  CHANGE(deleting_spares_a_replaced_or_read_only_file),
	  CHANGE(the_space_used_follows_flushes))
