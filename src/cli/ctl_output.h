/* The server's replies as `ferry ctl` prints them for people. */
#pragma once

#include <jansson.h>

void show_added(const json_t *reply);
void show_list(const json_t *reply);
void show_pools(const json_t *reply);
void show_snapshots(const json_t *reply);
void show_rollback(const json_t *reply);
void show_sessions(const json_t *reply);
void show_reservations(const json_t *reply);
void show_changes(const json_t *reply);

/* A plan: each change with its old and new values, and the hosts that it cuts off. */
void print_changes(FILE *out, const json_t *reply);

/* The hosts that have to reconnect come first. */
void print_upgrade(FILE *out, const json_t *reply);
void show_upgrade(const json_t *reply);
