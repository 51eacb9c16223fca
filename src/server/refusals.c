#include "server/refusals.h"

#include "base/util.h"

/* The first entry with a word is the one that the word stands for. */
static const struct refusal refusals[] = {
	{ -EIO, "failed", 500 },
	{ -EINVAL, "invalid", 400 },
	{ REFUSED_TOKEN, "unauthorized", 401 },
	{ REFUSED_READ_ONLY_TOKEN, "read_only_token", 403 },
	{ REFUSED_OUTSIDE_POOLS, "outside_pools", 403 },
	{ REFUSED_DECLARED, "declared_in_file", 403 },
	{ REFUSED_UNKNOWN, "not_found", 404 },
	{ REFUSED_METHOD, "method_not_allowed", 405 },
	{ -EEXIST, "conflict", 409 },
	{ REFUSED_IN_USE, "in_use", 409 },
	{ -EBUSY, "busy", 409 },
	{ REFUSED_TOO_LARGE, "too_large", 413 },
	{ REFUSED_ATTEMPTS, "too_many_attempts", 429 },
	{ -EAGAIN, "unavailable", 503 },
	{ -ECANCELED, "unavailable", 503 },
	{ -ENOLINK, "unavailable", 503 },
	{ -EPIPE, "unavailable", 503 },
	{ -ETIMEDOUT, "unavailable", 503 },
	{ -EDQUOT, "quota_exceeded", 507 },
	{ -ENOSPC, "no_space", 507 },
	{ -EFBIG, "no_space", 507 },
};

const struct refusal *refusal_of_code(int code)
{
	for (size_t i = 0; i < ARRAY_SIZE(refusals); i++)
		if (refusals[i].code == code)
			return &refusals[i];
	return refusals;
}

const struct refusal *refusal_of_word(const char *word)
{
	for (size_t i = 0; word && i < ARRAY_SIZE(refusals); i++)
		if (strcmp(refusals[i].word, word) == 0)
			return &refusals[i];
	return refusals;
}
