#include "auth/visibility.h"
#include "export/view.h"
#include "support.h"

#define HOSTS 4
#define VOLUMES 4
#define LUNS 6

static const char *const hosts[HOSTS] = { "iqn.2026-01.test:a", "iqn.2026-01.test:b",
					  "iqn.2026-01.test:c", "iqn.2026-01.test:unlisted" };

static struct visibility *only(const char *host, int lun)
{
	struct visibility *visibility = visibility_create();

	assert_int_equal(visibility_add(visibility, host, lun, true, &(struct error){ 0 }), 0);
	return visibility;
}

static void a_host_is_found_by_kind_and_name(void **state)
{
	struct visibility *visibility = only("iqn.2026-01.test:a", 7);
	bool read_only;

	assert_int_equal(
		visibility_number(visibility, ACCESS_IQN, "IQN.2026-01.test:A", 1, &read_only), 7);
	assert_true(read_only);
	assert_int_equal(visibility_number(visibility, ACCESS_NQN, hosts[0], 1, &read_only), -1);
	assert_int_equal(visibility_number(visibility, ACCESS_IQN, hosts[1], 1, &read_only), -1);
	assert_int_equal(visibility_number(visibility, ACCESS_IQN, NULL, 1, &read_only), -1);
	assert_int_equal(visibility_number(NULL, ACCESS_NAMELESS, NULL, 1, &read_only), 1);
	assert_false(read_only);
	visibility_drop(visibility);
}

static void a_collision_names_the_host_and_both_volumes(void **state)
{
	struct visibility *moved = only(hosts[0], 2);
	struct visible_volume volumes[] = { { "x", 0, NULL }, { "y", 1, moved }, { "z", 2, NULL } };
	struct error err;
	size_t culprit;

	assert_int_equal(visibility_check_numbers(volumes, 0, &culprit, &err), 0);
	assert_int_equal(visibility_check_numbers(volumes, 2, &culprit, &err), 0);
	assert_int_equal(visibility_check_numbers(volumes, 3, &culprit, &err), -EINVAL);
	assert_int_equal(culprit, 2);
	assert_non_null(strstr(err.text, "iqn.2026-01.test:a would see both 'y' and 'z' as LUN 2"));
	visibility_drop(moved);
}

static struct visibility *random_visibility(void)
{
	struct visibility *visibility = seeded(4) ? visibility_create() : NULL;
	struct error err;

	/* An NVMe host sees no LUN, so it collides with nothing. */
	if (visibility)
		assert_int_equal(visibility_add(visibility, "nqn.2026-01.test:a",
						VISIBLE_OWN_NUMBER, false, &err),
				 0);
	for (int i = 0; visibility && i < HOSTS - 1; i++)
		if (seeded(2))
			assert_int_equal(visibility_add(visibility, hosts[i],
							(int)seeded(LUNS + 1) - 1, false, &err),
					 0);
	return visibility;
}

/* A bit for each volume that shares a LUN with an earlier one, in some host's eyes. */
static unsigned colliding(const struct visible_volume *volumes)
{
	unsigned found = 0;
	bool read_only;

	for (int host = 0; host < HOSTS; host++) {
		bool taken[LUNS] = { 0 };

		for (int i = 0; i < VOLUMES; i++) {
			int lun = visibility_number(volumes[i].visibility, ACCESS_IQN, hosts[host],
						    volumes[i].number, &read_only);

			if (lun < 0)
				continue;
			found |= (unsigned)taken[lun] << i;
			taken[lun] = true;
		}
	}
	return found;
}

static void the_check_agrees_with_what_each_host_sees(void **state)
{
	int refused = 0;

	for (int round = 0; round < 2000; round++) {
		struct visibility *lists[VOLUMES];
		struct visible_volume volumes[VOLUMES];
		size_t culprit = VOLUMES;

		for (int i = 0; i < VOLUMES; i++) {
			lists[i] = random_visibility();
			volumes[i] = (struct visible_volume){ "v", i, lists[i] };
		}

		unsigned expected = colliding(volumes);
		int code =
			visibility_check_numbers(volumes, VOLUMES, &culprit, &(struct error){ 0 });

		assert_int_equal(code, expected ? -EINVAL : 0);
		assert_true(!code || (expected & 1U << culprit));
		refused += code != 0;
		for (int i = 0; i < VOLUMES; i++)
			visibility_drop(lists[i]);
	}
	assert_in_range(refused, 200, 1800);
}

static void set_lun(struct export *export, unsigned number, int lun)
{
	struct visibility *visibility = only(hosts[0], lun);

	export_set_visibility(export, number, visibility);
	visibility_drop(visibility);
}

/* The volume that a command for that LUN would reach, or NULL. */
static struct volume *reached(const struct view *view, unsigned lun)
{
	struct view_link *link = view_find(view, lun);

	return link && !nexus_ref_aborted(nexus_ref_take(&link->nexus)) ? link->mapping->volume
									: NULL;
}

static void two_luns_are_swapped_one_volume_at_a_time(void **state)
{
	struct volume_config config = { .source = "mem:1M", .block_size = 512 };
	struct view early = { test_loop, .host_name = hosts[0] }, late = early;
	struct access_list everyone = { 0 };
	struct volume *volumes[2];
	struct catalog catalog;

	address_parse(&early.peer, "127.0.0.1");
	late.peer = early.peer;
	catalog_init(&catalog, ACCESS_IQN, &everyone);

	struct export *export = catalog_add(&catalog, "t", &(struct export_identity){ 0 }, NULL);

	for (unsigned i = 0; i < 2; i++) {
		assert_int_equal(volume_open(&volumes[i], &config, &(struct error){ 0 }), 0);
		export_map_volume(export, i, volumes[i], NULL);
	}
	view_open(&early, export);

	/* The old way is shut before the connection's loop has turned. */
	set_lun(export, 0, 1);
	assert_null(reached(&early, 0));
	settle();
	assert_ptr_equal(reached(&early, 1), volumes[1]);
	view_open(&late, export);
	assert_int_equal(late.link_count, 0);

	set_lun(export, 1, 0);
	assert_null(reached(&early, 1));
	settle();
	for (unsigned lun = 0; lun < 2; lun++) {
		assert_ptr_equal(reached(&early, lun), volumes[1 - lun]);
		assert_ptr_equal(reached(&late, lun), volumes[1 - lun]);
	}

	/* A change that is undone before the loop turns leaves no dead link. */
	set_lun(export, 1, 5);
	set_lun(export, 1, 0);
	settle();
	assert_ptr_equal(reached(&early, 0), volumes[1]);

	view_close(&early);
	view_close(&late);
	export_remove(export);
	assert_int_equal(volume_close(volumes[0]) + volume_close(volumes[1]), 0);
}

TEST_MAIN(TEST(two_luns_are_swapped_one_volume_at_a_time), TEST(a_host_is_found_by_kind_and_name),
	  TEST(a_collision_names_the_host_and_both_volumes),
	  TEST(the_check_agrees_with_what_each_host_sees))
