/* The data that a self-test moves and compares. Each call blocks. */
#pragma once

#include "base/error.h"
#include "net/address.h"

#define TRAFFIC_DISK "mem:16M"

/* These return the number of bytes that came back right, all of it over verbs, or an error. */
ssize_t traffic_to_disk(const char *url, struct error *err);
ssize_t traffic_to_echo(const char *address, struct error *err);

/* Calls `listening` once it does, and serves one traffic_to_echo() from its own address. */
int traffic_echo(const struct address *address, void (*listening)(void), struct error *err);
