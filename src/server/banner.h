/* What a server prints once it listens: each volume's URLs, and the commands that connect to it. */
#pragma once

#include <jansson.h>

#include "server/server.h"

/* The caller owns the reference. */
json_t *banner_json(const struct server *server);

void banner_print(const json_t *banner);
