/* The kinds of refusal that a program can tell apart: by a word on the wire, and by an errno here.
 */
#pragma once

#include <errno.h>

/* Nothing else in a request gives these errnos, so they stand for what the system has none for. */
#define REFUSED_UNKNOWN (-EIDRM) /* Of a name. -ENOENT is a file that the server misses. */
#define REFUSED_IN_USE (-ETXTBSY)
#define REFUSED_OUTSIDE_POOLS (-EXDEV)
#define REFUSED_TOKEN (-EKEYREJECTED)
#define REFUSED_READ_ONLY_TOKEN (-EKEYREVOKED)
#define REFUSED_ATTEMPTS (-EUSERS)
#define REFUSED_METHOD (-EBADRQC)
#define REFUSED_DECLARED (-EBADSLT)
#define REFUSED_TOO_LARGE (-EMSGSIZE)

struct refusal {
	int code;
	const char *word;
	unsigned http_status;
};

/* Both give the kind "failed" for what they do not know. `word` may be NULL. */
const struct refusal *refusal_of_code(int code);
const struct refusal *refusal_of_word(const char *word);
