/* A volume's labels: texts by key, which mean nothing to ferry. They are kept as a JSON object. */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define LABELS_MAX 64
#define LABEL_KEY_BYTES_MAX 128
#define LABEL_VALUE_BYTES_MAX 256

/* Adds KEY=VALUE. `*labels` is made on first use. */
int labels_add(json_t **labels, const char *text, struct error *err);

/* Takes KEY=VALUE in, or with KEY- out. */
int labels_change(json_t **labels, const char *text, struct error *err);

/* For the rest, NULL stands for no labels. */
bool labels_equal(const json_t *a, const json_t *b);

/* Whether they have each of an array's KEY=VALUE, and each bare KEY with any value. */
bool labels_match(const json_t *labels, const json_t *wanted);

/* Returns an array of KEY=VALUE. */
json_t *labels_as_texts(const json_t *labels);
