/* Volumes' names, as people type them and as they stand in NQNs and IQNs. */
#pragma once

#include "volume/volume.h"

/*
 * Keeps the letters and digits of any script, composed and in lower case, with single dots and
 * hyphens in place of all else. It can come out empty.
 */
void name_make(char name[VOLUME_NAME_BYTES], const char *text, size_t length);

/* The same, but only a to z count as letters. Hosts store what it makes, so it never changes. */
void name_make_ascii(char name[VOLUME_NAME_BYTES], const char *text, size_t length);

/*
 * A hash that tells apart texts of which name_make() makes the same name, such as "a_b" and "a b".
 * Letter case, Unicode's normal forms and surrounding space make no difference.
 */
uint64_t name_spelling(const char *text, size_t length);

/* Finds the nearest of several words to a misspelt one. It starts zeroed but for `typed`. */
struct nearest_name {
	const char *typed, *nearest;
	unsigned distance;
};

void nearest_name_offer(struct nearest_name *search, const char *candidate);
