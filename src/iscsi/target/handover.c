/* Carries a connection, and so its session, through an upgrade. */
#include "iscsi/target/handover.h"

#include "base/text.h"

static const char what[] = "an iSCSI connection";

static struct iscsi_conn *conn_of(struct target_conn *base)
{
	return container_of(base, struct iscsi_conn, base);
}

static const char *obstacle(struct target_conn *base)
{
	const struct iscsi_transport_handover *transport = conn_of(base)->transport->handover;

	return transport->obstacle ? transport->obstacle(conn_of(base)) : NULL;
}

static void pause_conn(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);

	conn->transport->handover->pause(conn);
	if (conn->has_nexus)
		scsi_nexus_pause(&conn->nexus);
	list_for_each (task, &conn->tasks, struct iscsi_task, link)
		iscsi_task_hasten_reply(task);
}

static bool is_at_rest(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);
	const struct iscsi_transport_handover *transport = conn->transport->handover;

	list_for_each (task, &conn->tasks, struct iscsi_task, link)
		if (!iscsi_task_is_at_rest(task))
			return false;
	return (!conn->has_nexus || scsi_nexus_is_at_rest(&conn->nexus)) &&
	       (!transport->is_at_rest || transport->is_at_rest(conn));
}

static const char *long_command(struct target_conn *base)
{
	return conn_of(base)->has_nexus ? scsi_nexus_long_command(&conn_of(base)->nexus) : NULL;
}

static void resume(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);

	if (conn->has_nexus)
		scsi_nexus_resume(&conn->nexus);
	conn->transport->handover->resume(conn);
}

static void save_bytes(json_t *saved, const char *key, const char *bytes, size_t from, size_t to,
		       struct handover *handover)
{
	if (from < to)
		json_object_set_new(saved, key,
				    handover_put_data(handover, bytes + from, to - from));
}

/* A text request that is arriving has its room in `text_in` already, and takes it again. */
static size_t text_received_bytes(const struct iscsi_conn *conn)
{
	enum iscsi_opcode text = conn->login ? ISCSI_LOGIN : ISCSI_TEXT;
	bool arrives = conn->arriving && iscsi_opcode_of(&conn->inbox.in) == text;

	return conn->text_in.length - (arrives ? conn->inbox.data_bytes : 0);
}

static void save_texts(json_t *saved, const struct iscsi_conn *conn, struct handover *handover)
{
	struct iscsi_text keys = { 0 };

	iscsi_terms_list(&conn->terms, &keys);
	save_bytes(saved, "keys", keys.bytes, 0, keys.length, handover);
	iscsi_text_free(&keys);
	save_bytes(saved, "text_in", conn->text_in.bytes, 0, text_received_bytes(conn), handover);
	save_bytes(saved, "text_out", conn->text_out.bytes, conn->text_sent, conn->text_out.length,
		   handover);
}

static bool is_hanging_up(const struct iscsi_conn *conn)
{
	return timer_running(&conn->base.deadline) && (conn->inbox.shut || conn->has_nexus);
}

static void save_session(json_t *saved, const struct iscsi_conn *conn, struct handover *handover)
{
	uint64_t now_ns = conn->base.loop->now_ns;
	uint64_t period_ns = MAX(conn->keepalive.deadline_ns, now_ns) - now_ns;

	handover_set_number(saved, "isid", be_load(conn->isid, sizeof(conn->isid)));
	handover_set_number(saved, "period_left_ms", period_ns / NS_PER_MS);
	handover_set_number(saved, "silent_periods", conn->silent_periods);
	handover_set_flag(saved, "heard", conn->heard);
	json_object_set_new(saved, "nexus", scsi_nexus_save(&conn->nexus, handover));
}

static json_t *save(struct target_conn *base, struct handover *handover)
{
	struct iscsi_conn *conn = conn_of(base);
	json_t *tasks = list_empty(&conn->tasks) ? NULL : must(json_array());

	list_for_each (task, &conn->tasks, struct iscsi_task, link)
		json_array_append_new(tasks, iscsi_task_save(task, handover));

	json_t *saved = must(json_pack(
		"{so ss* ss* s[III] si si so* so*}", "transport",
		conn->transport->handover->save(conn, handover), "initiator",
		*conn->initiator ? conn->initiator : NULL, "target",
		conn->node ? conn->node->name : NULL, "numbers", (json_int_t)conn->stat_sn,
		(json_int_t)conn->exp_cmd_sn, (json_int_t)conn->last_transfer_tag, "window",
		conn->window, "segment_bytes", conn->inbox.data_limit, "login",
		conn->login ? iscsi_login_save(conn, handover) : NULL, "tasks", tasks));

	save_texts(saved, conn, handover);
	if (conn->has_nexus)
		save_session(saved, conn, handover);
	handover_set_flag(saved, "ended", conn->inbox.shut);
	handover_set_flag(saved, "hanging_up", is_hanging_up(conn));
	return saved;
}

static bool load_text(struct iscsi_text *text, const char *key, const struct iscsi_loading *loading)
{
	const json_t *reference = json_object_get(loading->saved, key);
	size_t length = 0;
	const void *bytes =
		reference ? handover_bytes(loading->handover, reference, &length) : NULL;

	if (bytes && length)
		memcpy(iscsi_text_extend(text, length), bytes, length);
	return bytes || !reference;
}

static bool load_texts(struct iscsi_conn *conn, const struct iscsi_loading *loading)
{
	struct iscsi_text keys = { 0 };
	bool valid = load_text(&keys, "keys", loading) && iscsi_terms_restore(&conn->terms, &keys);

	iscsi_text_free(&keys);
	return valid && load_text(&conn->text_in, "text_in", loading) &&
	       load_text(&conn->text_out, "text_out", loading) &&
	       conn->text_in.length <= ISCSI_TEXT_MAX + ISCSI_LOGIN_SEGMENT_BYTES;
}

static int load_session(struct iscsi_conn *conn, struct iscsi_loading *loading)
{
	json_int_t isid = 0;
	json_t *nexus = NULL;
	unsigned period_ms = 0;
	int heard = false;

	if (handover_unpack(loading->saved, what, loading->err, "{s?I s?i s?i s?b s?o}", "isid",
			    &isid, "period_left_ms", &period_ms, "silent_periods",
			    &conn->silent_periods, "heard", &heard, "nexus", &nexus))
		return loading->err->code;
	if (!*conn->initiator || !nexus != !conn->node || (uint64_t)isid >> 48)
		return handover_refuse(what, loading->err);
	iscsi_login_end(conn);
	be_store(conn->isid, sizeof(conn->isid), (uint64_t)isid);
	conn->heard = heard;
	iscsi_session_adopt(conn);
	conn->transport->logged_in(conn);
	if (!nexus) {
		iscsi_discovery_await_request(conn);
		return 0;
	}
	iscsi_keepalive_start(conn, MIN(period_ms, ISCSI_KEEPALIVE_PERIOD_MS));
	return scsi_nexus_load(&conn->nexus, nexus, loading->handover, loading->err);
}

int iscsi_conn_load(struct iscsi_conn *conn, struct iscsi_loading *loading)
{
	const char *initiator = NULL;
	json_t *login = NULL, *tasks = NULL;
	json_int_t numbers[3];
	int ended = false, hanging_up = false;

	conn->node = loading->node;
	if (handover_unpack(loading->saved, what, loading->err,
			    "{s?s s[III] si si s?o s?o s?b s?b}", "initiator", &initiator,
			    "numbers", &numbers[0], &numbers[1], &numbers[2], "window",
			    &conn->window, "segment_bytes", &conn->inbox.data_limit, "login",
			    &login, "tasks", &tasks, "ended", &ended, "hanging_up", &hanging_up))
		return loading->err->code;
	if ((initiator && !iscsi_take_name(conn->initiator, initiator)) ||
	    !iscsi_are_words(numbers, ARRAY_SIZE(numbers)) || !conn->window ||
	    conn->window > ISCSI_WINDOW ||
	    conn->inbox.data_limit > conn->terms.ours[ISCSI_SEGMENT] ||
	    conn->inbox.data_bytes > conn->inbox.data_limit || !load_texts(conn, loading))
		return handover_refuse(what, loading->err);
	conn->stat_sn = (uint32_t)numbers[0];
	conn->exp_cmd_sn = (uint32_t)numbers[1];
	conn->last_transfer_tag = (uint32_t)numbers[2];

	int code = login ? iscsi_login_load(conn, login, loading) : load_session(conn, loading);

	for (size_t i = 0; !code && i < json_array_size(tasks); i++)
		code = iscsi_task_load(conn, json_array_get(tasks, i), loading);
	conn->inbox.shut |= ended;
	if (ended && conn->has_nexus)
		view_revoke(&conn->nexus.view);
	if (hanging_up)
		iscsi_conn_hang_up(conn);
	return code;
}

static int load(struct portal *portal, struct loop *loop, const json_t *saved,
		struct handover *handover, struct error *err)
{
	static const struct iscsi_transport_handover *const transports[] = {
		[OVER_TCP] = &iscsi_tcp_handover,
		[OVER_RDMA] = &iscsi_iser_handover,
	};
	struct iscsi_loading loading = { handover, err, .saved = saved };
	struct catalog *catalog = &portal->target->catalog;
	const char *name = NULL;

	if (handover_unpack(saved, what, err, "{so s?s}", "transport", &loading.transport, "target",
			    &name))
		return err->code;
	if (name) {
		pthread_mutex_lock(&catalog->lock);
		loading.node = catalog_find(catalog, name);
		if (loading.node)
			export_hold(loading.node);
		pthread_mutex_unlock(&catalog->lock);
	}
	return name && !loading.node
		       ? 0
		       : transports[portal->config.carrier]->load(portal, loop, &loading);
}

static struct iscsi_target *target_of(struct target *base)
{
	return container_of(base, struct iscsi_target, base);
}

static json_t *save_target(struct target *base, struct handover *handover)
{
	return must(json_pack("{si so}", "last_tsih", target_of(base)->last_tsih, "mode_settings",
			      scsi_settings_save(&base->catalog)));
}

static int load_target(struct target *base, const json_t *saved, struct handover *handover,
		       struct error *err)
{
	json_t *settings;
	int tsih;

	if (handover_unpack(saved, "the iSCSI target", err, "{si so}", "last_tsih", &tsih,
			    "mode_settings", &settings))
		return err->code;
	if (tsih != (uint16_t)tsih)
		return handover_refuse("the iSCSI target", err);
	target_of(base)->last_tsih = (uint16_t)tsih;
	return scsi_settings_load(&base->catalog, settings, err);
}

const struct target_handover_ops iscsi_handover_ops = {
	.obstacle = obstacle,
	.pause = pause_conn,
	.is_at_rest = is_at_rest,
	.long_command = long_command,
	.save = save,
	.load = load,
	.resume = resume,
	.save_target = save_target,
	.load_target = load_target,
};
