#include "server/yaml_events.h"

struct kept_event {
	yaml_event_t event;
	bool owned; /* Otherwise it is a copy of an earlier one, from an alias within an anchor. */
};

void yaml_events_open(struct yaml_events *events, const char *text, size_t length)
{
	*events = (struct yaml_events){ .anchors = json_object(), .open = json_array() };
	yaml_parser_initialize(&events->parser);
	yaml_parser_set_input_string(&events->parser, (const uint8_t *)text, length);
}

static void drop_event(struct yaml_events *events)
{
	if (events->owns_event)
		yaml_event_delete(&events->event);
	events->event = (yaml_event_t){ 0 };
	events->owns_event = false;
}

void yaml_events_close(struct yaml_events *events)
{
	drop_event(events);
	for (size_t i = 0; i < events->kept_count; i++)
		if (events->kept[i].owned)
			yaml_event_delete(&events->kept[i].event);
	free(events->kept);
	json_decref(events->anchors);
	json_decref(events->open);
	yaml_parser_delete(&events->parser);
}

static int parse(struct yaml_events *events, unsigned *line, struct error *err)
{
	const yaml_parser_t *parser = &events->parser;

	events->owns_event = yaml_parser_parse(&events->parser, &events->event);
	*line = (unsigned)events->event.start_mark.line + 1;
	if (events->owns_event)
		return 0;
	if (parser->error == YAML_READER_ERROR) {
		*line = (unsigned)parser->mark.line + 1;
		return error_set(err, -EINVAL, "%s at byte %zu; save the file as UTF-8",
				 parser->problem, parser->problem_offset);
	}
	*line = (unsigned)parser->problem_mark.line + 1;
	return error_set(err, -EINVAL,
			 "%s; check the indentation, which takes spaces and no tabs, and put "
			 "quotes around text that begins with a sign",
			 parser->problem);
}

static int begin_replay(struct yaml_events *events, struct error *err)
{
	const char *name = (const char *)events->event.data.alias.anchor;
	json_int_t start, end;

	if (json_unpack(json_object_get(events->anchors, name), "[II]", &start, &end))
		return error_set(err, -EINVAL, "no value before this line has the anchor &%.80s",
				 name);
	events->replay_at = (size_t)start;
	events->replay_end = (size_t)end;
	for (const struct kept_event *at = events->kept + start; at < events->kept + end; at++)
		events->expanded_bytes +=
			16 +
			(at->event.type == YAML_SCALAR_EVENT ? at->event.data.scalar.length : 0);
	drop_event(events);
	return events->expanded_bytes > YAML_EXPANSION_MAX
		       ? error_set(err, -EINVAL, "the aliases stand for more than %zu MiB of text",
				   YAML_EXPANSION_MAX / MIB)
		       : 0;
}

static const char *anchor_of(const yaml_event_t *event)
{
	if (event->type == YAML_SCALAR_EVENT)
		return (const char *)event->data.scalar.anchor;
	if (event->type == YAML_SEQUENCE_START_EVENT)
		return (const char *)event->data.sequence_start.anchor;
	return event->type == YAML_MAPPING_START_EVENT
		       ? (const char *)event->data.mapping_start.anchor
		       : NULL;
}

static void keep_if_anchored(struct yaml_events *events)
{
	yaml_event_type_t type = events->event.type;
	const char *name = events->owns_event ? anchor_of(&events->event) : NULL;
	json_int_t start, depth;

	if (name)
		json_array_append_new(
			events->open,
			json_pack("[sII]", name, (json_int_t)events->kept_count, events->depth));
	events->depth += (type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT) -
			 (type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT);

	size_t innermost = json_array_size(events->open) - 1;

	if (json_unpack(json_array_get(events->open, innermost), "[sII]", &name, &start, &depth))
		return;
	if (events->kept_count == events->kept_room) {
		events->kept_room = 2 * events->kept_room + 16;
		events->kept =
			must(reallocarray(events->kept, events->kept_room, sizeof(*events->kept)));
	}
	events->kept[events->kept_count++] =
		(struct kept_event){ events->event, events->owns_event };
	events->owns_event = false;
	if (depth < events->depth)
		return;
	json_object_set_new(events->anchors, name,
			    json_pack("[II]", start, (json_int_t)events->kept_count));
	json_array_remove(events->open, innermost);
}

int yaml_events_next(struct yaml_events *events, unsigned *line, struct error *err)
{
	drop_event(events);
	if (events->replay_at == events->replay_end &&
	    (parse(events, line, err) ||
	     (events->event.type == YAML_ALIAS_EVENT && begin_replay(events, err))))
		return err->code;
	if (events->replay_at < events->replay_end)
		events->event = events->kept[events->replay_at++].event;
	keep_if_anchored(events);
	return 0;
}
