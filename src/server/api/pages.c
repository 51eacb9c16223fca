#include "server/api/pages.h"

#include <microhttpd.h>
#include <stdio.h>

#include "base/text.h"

struct row {
	char *cursor;
	json_t *entry;
};

int api_page_limit(struct api_call *call, uint64_t *limit)
{
	const char *text = api_call_parameter(call, "limit");

	*limit = API_PAGE_MAX;
	return text && text_parse_number(text, 1, API_PAGE_MAX, limit, &call->err)
		       ? error_prefix(&call->err, "limit")
		       : 0;
}

static char *cursor_of(const json_t *entry, const char *const *sort_keys)
{
	size_t length;
	char *cursor;
	FILE *out = must(open_memstream(&cursor, &length));

	for (const char *const *key = sort_keys; *key; key++)
		fprintf(out, "%s%s", key == sort_keys ? "" : ",",
			json_string_value(json_object_get(entry, *key)) ?: "");
	fclose(out);
	return cursor;
}

static int by_cursor(const void *a, const void *b)
{
	return strcmp(((const struct row *)a)->cursor, ((const struct row *)b)->cursor);
}

static void fill_page(struct api_call *call, const char *key, const struct row *rows, size_t count,
		      uint64_t limit)
{
	const char *after = api_call_parameter(call, "after");
	json_t *page = json_array();
	size_t at = 0;

	while (after && at < count && strcmp(rows[at].cursor, after) <= 0)
		at++;
	for (; at < count && json_array_size(page) < limit; at++)
		json_array_append(page, rows[at].entry);
	call->status = MHD_HTTP_OK;
	call->answer = must(json_pack("{s:o, s:s?}", key, page, "next",
				      at && at < count ? rows[at - 1].cursor : NULL));
}

int api_answer_page(struct api_call *call, const char *key, json_t *entries,
		    const char *const *sort_keys)
{
	size_t count = json_array_size(entries);
	struct row *rows = NEW_ARRAY(struct row, count);
	uint64_t limit;
	int code = api_page_limit(call, &limit);

	for (size_t i = 0; i < count; i++)
		rows[i] = (struct row){ cursor_of(json_array_get(entries, i), sort_keys),
					json_array_get(entries, i) };
	qsort(rows, count, sizeof(*rows), by_cursor);
	if (!code)
		fill_page(call, key, rows, count, limit);
	while (count)
		free(rows[--count].cursor);
	free(rows);
	json_decref(entries);
	return code;
}
