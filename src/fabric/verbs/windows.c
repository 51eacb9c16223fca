/*
 * Keys for the peer, each good for one window and no longer. Where the device can bind type 2
 * memory windows, that is done in the send queue. Elsewhere each is a registration.
 */
#include "fabric/verbs/link.h"

static unsigned access_of(const struct fabric_window *window)
{
	return (window->readable ? IBV_ACCESS_REMOTE_READ : 0) |
	       (window->writable ? IBV_ACCESS_REMOTE_WRITE : 0);
}

static void retire(struct verbs_link *link, struct verbs_key *key)
{
	list_remove(&key->link);
	list_prepend(&link->spare_keys, &key->link);
}

static void unbound(struct fabric_op *op, int status)
{
	retire(op->conn->link, container_of(op, struct verbs_key, unbind));
}

static bool bind_window(struct verbs_link *link, struct verbs_key *key,
			struct fabric_window *window)
{
	if (!key->mw) {
		key->mw = ibv_alloc_mw(link->arena->pd, IBV_MW_TYPE_2);
		if (!key->mw)
			return false;
		key->bind.key = key->mw->rkey;
	}
	key->access = access_of(window);
	key->bind.data = window->data;
	key->bind.length = window->length;
	window->key = key->bind.key = ibv_inc_rkey(key->bind.key);
	fabric_queue_local(link->conn, &key->bind, FABRIC_BIND);
	return true;
}

static void unbind_window(struct fabric_conn *conn, struct verbs_key *key)
{
	/* The next bind names the window by its latest key. */
	key->mw->rkey = key->unbind.key = key->bind.key;
	key->unbind.done = unbound;
	fabric_queue_local(conn, &key->unbind, FABRIC_UNBIND);
}

static struct verbs_key *take_key(struct verbs_link *link)
{
	struct verbs_key *key = list_pop(&link->spare_keys, struct verbs_key, link);

	key = key ? key : NEW(struct verbs_key);
	list_append(&link->keys, &key->link);
	return key;
}

static void trial_ended(struct fabric_op *op, int status)
{
	struct verbs_link *link = op->conn->link;

	op->done = NULL;
	if (status || link->cm.device->refuses_binding)
		return;
	link->cm.device->has_bound = true;
	unbind_window(op->conn, link->trial_key);
}

/*
 * A key goes to the peer before its bind is posted, when a refusal is too late. So where the probe
 * could not bind, a connection first binds a key that nobody is told of.
 */
static bool may_bind(struct verbs_link *link, struct fabric_window window)
{
	struct verbs_device *device = link->cm.device;

	if (window.optional || !verbs_has_windows(device))
		return false;
	if (!device->has_bound && !link->trial_key) {
		link->trial_key = take_key(link);
		link->trial_key->bind.done = trial_ended;
		bind_window(link, link->trial_key, &window);
	}
	return device->has_bound;
}

static bool register_window(struct verbs_link *link, struct verbs_key *key,
			    struct fabric_window *window)
{
	key->mr = (ibv_reg_mr)(link->arena->pd, window->data, window->length,
			       (int)((window->writable ? IBV_ACCESS_LOCAL_WRITE : 0) |
				     access_of(window)));
	window->key = key->mr ? key->mr->rkey : 0;
	return key->mr;
}

void verbs_expose(struct fabric_conn *conn, struct fabric_window *window)
{
	struct verbs_link *link = conn->link;

	if (conn->state != FABRIC_LIVE) /* A worker may be revoking the keys. */
		return;

	struct verbs_key *key = window->handle = take_key(link);

	assert(window->optional || verbs_mr_holds(link->arena->mr, window->data, window->length));
	window->address = (uintptr_t)window->data;
	if ((may_bind(link, *window) && bind_window(link, key, window)) ||
	    register_window(link, key, window))
		return;
	if (window->optional)
		retire(link, key);
	else
		fabric_fail(conn, FABRIC_EV_NO_RESOURCES,
			    "cannot make a key: %s; raise LimitMEMLOCK= (ulimit -l)",
			    strerror(-verbs_errno()));
}

/* The invalidation is queued ahead of any Send that tells the peer of this memory's next use. */
bool verbs_withdraw(struct fabric_conn *conn, struct fabric_window *window)
{
	struct verbs_key *key = window->handle;

	if (conn->state != FABRIC_LIVE)
		return false;
	if (!key->mr) {
		unbind_window(conn, key);
		return true;
	}
	if (ibv_dereg_mr(key->mr))
		return false;
	key->mr = NULL;
	retire(conn->link, key);
	return true;
}

void verbs_describe_key(const struct verbs_link *link, struct fabric_op *op,
			struct ibv_send_wr *request)
{
	*request = (struct ibv_send_wr){ .wr_id = (uintptr_t)op, .opcode = IBV_WR_LOCAL_INV };
	if (op->kind == FABRIC_UNBIND) {
		request->invalidate_rkey = op->key;
		return;
	}

	const struct verbs_key *key = container_of(op, struct verbs_key, bind);
	request->opcode = IBV_WR_BIND_MW;
	request->bind_mw.mw = key->mw;
	request->bind_mw.rkey = op->key;
	request->bind_mw.bind_info =
		(struct ibv_mw_bind_info){ link->arena->mr, (uintptr_t)op->data, op->length,
					   key->access };
}

static void revoke_all(struct list *keys)
{
	list_for_each (key, keys, struct verbs_key, link) {
		if (key->mw)
			ibv_dealloc_mw(key->mw);
		if (key->mr)
			ibv_dereg_mr(key->mr);
	}
}

void verbs_keys_revoke(struct verbs_link *link)
{
	revoke_all(&link->keys);
	revoke_all(&link->spare_keys);
}

void verbs_keys_free(struct verbs_link *link)
{
	struct verbs_key *key;

	while ((key = list_pop(&link->keys, struct verbs_key, link)) ||
	       (key = list_pop(&link->spare_keys, struct verbs_key, link)))
		free(key);
}
