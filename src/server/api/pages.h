/* Lists in pages. A page's `next` is given as `after` to get the following one. */
#pragma once

#include "server/api/call.h"

/* Reads the `limit` parameter. */
int api_page_limit(struct api_call *call, uint64_t *limit);

/*
 * Answers with the page of `entries` that the query asks for, and takes them over. They are sorted
 * by the texts of `sort_keys`, which end with NULL. So an entry that comes or goes shifts no other.
 */
int api_answer_page(struct api_call *call, const char *key, json_t *entries,
		    const char *const *sort_keys);
