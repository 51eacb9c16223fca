/* What people type: sizes, URLs and access lists. And what we show them. */
#include "auth/access.h"
#include "base/crc32c.h"
#include "base/text.h"
#include "cli/histogram.h"
#include "net/url.h"
#include "support.h"

static void sizes_read_as_people_type_them(void **state)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} good[] = {
		{ "4096", 4096 },	{ "1G", 1 << 30 },    { "1g", 1 << 30 },
		{ "1GiB", 1 << 30 },	{ "1gb", 1 << 30 },   { " 512 M\r\n", 512 << 20 },
		{ "1.5T", 3ULL << 39 }, { ".5k", 512 },	      { "512B", 512 },
		{ "1.1G", 1181114368 }, { "7E", 7ULL << 60 }, { "16Mi", 16 << 20 },
		{ "4Ki", 4096 },	{ "1Gi", 1 << 30 },   { "2Ti", 2ULL << 40 },
	};
	static const char *const bad[] = { "",
					   "G",
					   "-1",
					   "1.5",
					   "1,5G",
					   "1X",
					   "1GG",
					   "1i",
					   "1.2.3",
					   "0x10",
					   "8E",
					   "1e9",
					   "99999999999999999999" };
	struct error err;
	uint64_t bytes;

	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		assert_int_equal(text_parse_size(good[i].text, &bytes, &err), 0);
		assert_int_equal(bytes, good[i].bytes);
	}
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		assert_int_equal(text_parse_size(bad[i], &bytes, &err), -EINVAL);
		assert_non_null(strstr(err.text, bad[i]));
	}
}

static void foreign_text_cannot_forge_a_line_or_a_command(void **state)
{
	char out[64];

	text_escape(out, sizeof(out), "caf\xc3\xa9\n\x1b[2J\xff\xc2\x9b");
	assert_string_equal(out, "caf\xc3\xa9\\x0a\\x1b[2J\\xff\\xc2\\x9b");
	text_shell_word(out, sizeof(out), "it's $(x)");
	assert_string_equal(out, "'it'\\''s $(x)'");
	text_shell_word(out, sizeof(out), "nqn.2026-01.a:b");
	assert_string_equal(out, "nqn.2026-01.a:b");
}

static void urls_come_apart_and_go_together(void **state)
{
	static const char *const bad[] = {
		"disk.img",
		"x://",
		"x://::1/a",
		"x://[::1/a",
		"x://h:0/a",
		"x://h:65536",
		"x://h:p/a",

		"x://h/a%00",
		"iscsi://me%hunter2/iqn.a",
		"iscsi://me%hunter2@host:x/iqn.a",
		"iscsi://%hunter2@host",
	};
	struct address address;
	struct error err;
	struct url url;

	assert_int_equal(url_parse(&url, " NVMe+TCP://[::1]:4421/nqn.a%2Fb%20c/7/\r\n", &err), 0);
	assert_string_equal(url.scheme, "nvme+tcp");
	assert_string_equal(url.host, "::1");
	assert_int_equal(url.port, 4421);
	assert_int_equal(url.segment_count, 2);
	assert_string_equal(url.segments[0], "nqn.a/b c");
	assert_true(address_parse(&address, url.host));
	address_set_port(&address, url.port);
	assert_string_equal(url_format(url.scheme, &address, url.segments[0], 7).text,
			    "nvme+tcp://[::1]:4421/nqn.a%2Fb%20c/7");
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		assert_int_equal(url_parse(&url, bad[i], &err), -EINVAL);
		assert_null(strstr(err.text, "hunter2"));
	}
}

static bool admits(const char *entry, const char *peer, const char *nqn)
{
	struct access_list *list = access_create();
	struct address address;
	struct error err;

	assert_int_equal(access_add(list, entry, NULL, &err), 0);
	assert_true(address_parse(&address, peer));
	bool admitted = access_admits(list, &address, ACCESS_NQN, nqn);
	access_drop(list);
	return admitted;
}

static void an_access_entry_admits_just_whom_it_names(void **state)
{
	static const char *const bad[] = {
		"",	    "host",    "10.1",	 "010.0.0.1",	   "10.0.0.0/33",  "10.0.0.0/",
		"0.0.0.0",  "::1,::2", "::/129", "192.0.2.128/24", "192.0.2.1/31", "::1/127",
		"1.0.0.0/0"
	};
	struct access_list *list = access_create();
	struct error err;

	assert_true(admits(" Any\r", "192.0.2.1", "nqn.x"));
	assert_true(admits("192.0.2.0/25", "192.0.2.127", "nqn.x"));
	assert_false(admits("192.0.2.0/25", "192.0.2.128", "nqn.x"));
	assert_true(admits("192.0.2.1", "::ffff:192.0.2.1", "nqn.x"));
	assert_false(admits("0.0.0.0/0", "::1", "nqn.x"));
	assert_true(admits("2001:DB8::/33", "2001:db8:7fff::1", "nqn.x"));
	assert_false(admits("2001:db8::/33", "2001:db8:8000::1", "nqn.x"));
	assert_true(admits("nqn.a:b", "192.0.2.1", "nqn.a:b"));
	assert_false(admits("nqn.a:b", "127.0.0.1", "nqn.a:bc"));
	assert_false(admits("iqn.a:b", "192.0.2.1", "iqn.a:b"));
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_int_equal(access_add(list, bad[i], NULL, &err), -EINVAL);
	access_drop(list);
}

static void crc32c_has_its_check_value_in_any_pieces(void **state)
{
	assert_int_equal(crc32c(0, "123456789", 9), 0xe3069283);
	assert_int_equal(crc32c(crc32c(crc32c(0, "1234", 4), NULL, 0), "56789", 5), 0xe3069283);
}

static void quantiles_are_within_one_percent(void **state)
{
	static struct histogram histogram;

	for (uint64_t value = 1; value <= 100000; value++)
		histogram_add(&histogram, value);
	assert_int_equal(histogram_quantile(&histogram, 0.001), 100);
	assert_in_range(histogram_quantile(&histogram, 0.5), 50000, 50500);
	assert_in_range(histogram_quantile(&histogram, 0.99), 99000, 99990);
	assert_int_equal(histogram_quantile(&histogram, 1), 100000);
}

TEST_MAIN(TEST(sizes_read_as_people_type_them), TEST(foreign_text_cannot_forge_a_line_or_a_command),
	  TEST(urls_come_apart_and_go_together), TEST(an_access_entry_admits_just_whom_it_names),
	  TEST(crc32c_has_its_check_value_in_any_pieces), TEST(quantiles_are_within_one_percent))
