/* libyaml's events, with each alias replaced by the events of the node that it names. */
#pragma once

#include <jansson.h>
#include <yaml.h>

#include "base/error.h"

/* Aliases may stand for this much text in all. Each event counts as 16 bytes, and its own text. */
#define YAML_EXPANSION_MAX (16 * MIB)

struct yaml_events {
	yaml_parser_t parser;
	yaml_event_t event; /* The current one. */
	bool owns_event;

	/* The events of anchored nodes. */
	struct kept_event *kept;
	size_t kept_count, kept_room;
	json_t *anchors; /* By name: where its node begins and ends in `kept`. */
	json_t *open; /* Those whose nodes have yet to end, innermost last: name, start, depth. */
	json_int_t depth;
	size_t replay_at, replay_end, expanded_bytes;
};

void yaml_events_open(struct yaml_events *events, const char *text, size_t length);
void yaml_events_close(struct yaml_events *events);

/* Moves on to the next event. After a failure `*line` says where the fault is. */
int yaml_events_next(struct yaml_events *events, unsigned *line, struct error *err);
