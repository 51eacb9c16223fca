/*
 * Tests the layer itself: each limit of the profile holds, and each breach of one is reported.
 *
 *   adapter_check           lists the profiles, each with its carrier
 *   adapter_check ADDRESS   runs under the layer, on the device that has this address
 */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cmocka.h>

#include "profile.h"

#define DEPTH 8
#define INLINE_BYTES 32
#define NOBODY 65534

/* One end of a connection. A test may change the first four fields before end_open(). */
struct end {
	int cq_entries;
	struct ibv_qp_cap cap;
	struct ibv_srq *srq;
	struct rdma_conn_param param;
	struct rdma_cm_id *id;
	struct ibv_cq *cq;
};

static const struct profile *profile;
static const char *log_path;
static struct rdma_event_channel *client_events, *server_events;
static struct rdma_cm_id *listener;
static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static char memory[PAGE_BYTES];
static struct ibv_sge sges[8];
static struct end client, server;

/* Whether the layer has reported such a violation. Empties the log. */
static bool reported(const char *text)
{
	FILE *log = fopen(log_path, "re");
	char line[512];
	bool found = false;

	assert_non_null(log);
	while (fgets(line, sizeof(line), log))
		found |= strstr(line, ": violation: ") && strstr(line, text);
	fclose(log);
	assert_int_equal(truncate(log_path, 0), 0);
	return found;
}

static struct rdma_cm_id *await_event(struct rdma_event_channel *channel,
				      enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	assert_int_equal(rdma_get_cm_event(channel, &event), 0);
	assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));

	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static struct ibv_qp_init_attr attributes_of(const struct end *end)
{
	return (struct ibv_qp_init_attr){ .send_cq = end->cq,
					  .recv_cq = end->cq,
					  .srq = end->srq,
					  .cap = end->cap,
					  .qp_type = IBV_QPT_RC };
}

static void end_open(struct end *end)
{
	end->cq = ibv_create_cq(context, end->cq_entries, NULL, NULL, 0);
	assert_non_null(end->cq);

	struct ibv_qp_init_attr attributes = attributes_of(end);
	assert_int_equal(rdma_create_qp(end->id, pd, &attributes), 0);
	end->cap = attributes.cap;
}

static void end_close(struct end *end)
{
	if (end->id && end->id->qp)
		rdma_destroy_qp(end->id);
	if (end->cq)
		ibv_destroy_cq(end->cq);
	if (end->srq)
		ibv_destroy_srq(end->srq);
	if (end->id)
		rdma_destroy_id(end->id);
	*end = (struct end){ .cq_entries = 2 * DEPTH,
			     .cap = { DEPTH, DEPTH, 2, 1, INLINE_BYTES },
			     .param = { .responder_resources = 1,
					.initiator_depth = 1,
					.retry_count = 7,
					.rnr_retry_count = 7 } };
}

static void open_client(void)
{
	assert_int_equal(rdma_create_id(client_events, &client.id, NULL, RDMA_PS_TCP), 0);
	assert_int_equal(rdma_resolve_addr(client.id, NULL, rdma_get_local_addr(listener), 20000),
			 0);
	await_event(client_events, RDMA_CM_EVENT_ADDR_RESOLVED);
	assert_int_equal(rdma_resolve_route(client.id, 20000), 0);
	await_event(client_events, RDMA_CM_EVENT_ROUTE_RESOLVED);
	end_open(&client);
}

static void request(void)
{
	assert_int_equal(rdma_connect(client.id, &client.param), 0);
	server.id = await_event(server_events, RDMA_CM_EVENT_CONNECT_REQUEST);
	end_open(&server);
}

static void accept_request(void)
{
	assert_int_equal(rdma_accept(server.id, &server.param), 0);
	await_event(client_events, RDMA_CM_EVENT_ESTABLISHED);
	await_event(server_events, RDMA_CM_EVENT_ESTABLISHED);
}

static void connect_ends(void)
{
	open_client();
	request();
	accept_request();
}

static int post_receive(const struct end *end)
{
	struct ibv_sge whole = { (uintptr_t)memory, sizeof(memory), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = 7, .sg_list = &whole, .num_sge = 1 }, *bad;

	return end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad)
			: ibv_post_recv(end->id->qp, &wr, &bad);
}

/* Each SGE has INLINE_BYTES. A Write or a Read is aimed at the same memory. */
static struct ibv_send_wr work(enum ibv_wr_opcode opcode, int sge_count, unsigned flags)
{
	return (struct ibv_send_wr){ .wr_id = 42,
				     .sg_list = sge_count ? sges : NULL,
				     .num_sge = sge_count,
				     .opcode = opcode,
				     .send_flags = flags,
				     .wr.rdma = { (uintptr_t)memory, mr->rkey } };
}

static int post(const struct end *end, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	return ibv_post_send(end->id->qp, &wr, &bad);
}

static struct ibv_wc await_completion(const struct end *end)
{
	struct ibv_wc wc;
	int count;

	while ((count = ibv_poll_cq(end->cq, 1, &wc)) == 0)
		sched_yield();
	assert_int_equal(count, 1);
	return wc;
}

/* Returns once the server's device has taken that many Sends: a Read cannot pass them. */
static void send_to_server(int count)
{
	for (int i = 0; i < count; i++)
		assert_int_equal(post(&client, work(IBV_WR_SEND, 1, 0)), 0);
	assert_int_equal(post(&client, work(IBV_WR_RDMA_READ, 1, IBV_SEND_SIGNALED)), 0);
	assert_int_equal(await_completion(&client).status, IBV_WC_SUCCESS);
}

static struct ibv_srq *create_srq(unsigned entries)
{
	return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { entries, 1, 0 } });
}

static size_t pinned_bytes(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	char line[256];
	size_t kib = 0;

	assert_non_null(status);
	while (fgets(line, sizeof(line), status))
		if (strncmp(line, "VmPin:", 6) == 0)
			kib = strtoul(line + 6, NULL, 10);
	fclose(status);
	return kib * 1024;
}

static void the_device_advertises_the_profile(void **state)
{
	struct ibv_device_attr_ex extended;

	assert_int_equal(ibv_query_device_ex(context, NULL, &extended), 0);
	assert_int_equal(extended.orig_attr.vendor_id, profile->vendor_id);
	assert_int_equal(limits.vendor_id, profile->vendor_id);
	assert_int_equal(limits.device_cap_flags, profile->flags);
	assert_int_equal(limits.max_qp_wr, profile->max_qp_wr);
	assert_int_equal(limits.max_qp_rd_atom, profile->reads_in);
	assert_int_equal(limits.max_srq > 0, profile->max_srq_wr > 0);
}

static bool makes_qp(struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr attributes = attributes_of(&client);

	attributes.cap = cap;

	struct ibv_qp *qp = ibv_create_qp(pd, &attributes);
	return qp && ibv_destroy_qp(qp) == 0;
}

static void queues_beyond_the_limits_are_refused(void **state)
{
	unsigned depth = (unsigned)limits.max_qp_wr, sge = (unsigned)limits.max_sge;

	open_client();
	assert_true(makes_qp((struct ibv_qp_cap){ 1, depth, sge, 1, 0 }));
	assert_false(makes_qp((struct ibv_qp_cap){ depth + 1, 1, 1, 1, 0 }));
	assert_false(makes_qp((struct ibv_qp_cap){ 1, depth + 1, 1, 1, 0 }));
	assert_false(makes_qp((struct ibv_qp_cap){ 1, 1, sge + 1, 1, 0 }));
	assert_int_equal(makes_qp((struct ibv_qp_cap){ 1, 1, 1, 1, profile->max_inline + 1 }),
			 profile->ignores_inline);
	assert_int_equal(client.cap.max_inline_data, profile->ignores_inline ? 0 : INLINE_BYTES);
	assert_null(ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0));
	assert_null(create_srq((unsigned)limits.max_srq_wr + 1));
}

static void only_the_providers_windows_are_made(void **state)
{
	for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		struct ibv_mw *mw = ibv_alloc_mw(pd, type);

		assert_int_equal(mw != NULL, (profile->window_types >> type) & 1);
		if (mw)
			ibv_dealloc_mw(mw);
	}
}

static void queues_take_locked_memory(void **state)
{
	const struct queue_bytes *cost = profile->pinned;
	size_t before = pinned_bytes();

	client.cap = (struct ibv_qp_cap){ 128, 64, 2, 1, 64 };
	client.cq_entries = 192;
	open_client();
	assert_int_equal(pinned_bytes() - before, cost ? cost->qp(&client.cap) + cost->cq(192) : 0);
	if (strcmp(profile->name, "mlx5") == 0) /* 64 KiB of sends, a page of receives, the CQ. */
		assert_int_equal(pinned_bytes() - before, (64 + 4 + 16) * 1024);
	end_close(&client);
	assert_int_equal(pinned_bytes(), before);
}

static void the_locked_memory_limit_binds_queues(void **state)
{
	struct rlimit before;

	assert_int_equal(getrlimit(RLIMIT_MEMLOCK, &before), 0);
	assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 65536, before.rlim_max }), 0);
	client.cq = ibv_create_cq(context, 4000, NULL, NULL, 0);
	assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &before), 0);
	assert_int_equal(!client.cq, profile->pinned != NULL);
	assert_int_equal(reported("no locked memory"), profile->pinned != NULL);
}

static void connecting_is_held_to_the_limits(void **state)
{
	const struct private_limits *most = &profile->private_bytes;
	struct rdma_conn_param greedy = client.param;

	open_client();
	greedy.responder_resources = (uint8_t)(profile->reads_in + 1);
	assert_int_equal(rdma_connect(client.id, &greedy), -1);
	assert_true(reported("a read depth"));
	greedy = client.param;
	greedy.private_data = memory;
	greedy.private_data_len = (uint8_t)(most->connect + 1);
	if (most->connect == UINT8_MAX)
		return;
	assert_int_equal(rdma_connect(client.id, &greedy), -1);
	assert_true(reported("private data"));
	request();
	greedy.private_data_len = (uint8_t)(most->accept + 1);
	assert_int_equal(rdma_accept(server.id, &greedy), -1);
	assert_true(reported("private data"));
	assert_int_equal(rdma_reject(server.id, memory, (uint8_t)(most->reject + 1)), -1);
	assert_true(reported("private data"));
	accept_request();
}

static void bad_requests_are_refused(void **state)
{
	connect_ends();
	for (enum ibv_wr_opcode opcode = 0; opcode <= IBV_WR_SEND_WITH_INV; opcode++) {
		if ((profile->opcodes | profile->failing_opcodes) & 1U << opcode)
			continue;
		assert_int_equal(post(&client, work(opcode, 1, 0)), EINVAL);
		assert_true(reported("refused by the provider"));
	}
	assert_int_equal(post(&client, work(IBV_WR_RDMA_WRITE, 3, 0)), EINVAL);
	assert_true(reported("too many SGEs"));
	if (profile->max_sge_rd == 1) {
		assert_int_equal(post(&client, work(IBV_WR_RDMA_READ, 2, 0)), EINVAL);
		assert_true(reported("too many SGEs"));
	}
	if (profile->reads_first_sge) {
		struct ibv_send_wr first = work(IBV_WR_RDMA_WRITE, 1, 0);
		struct ibv_send_wr second = work(IBV_WR_SEND, 0, 0);

		first.next = &second;
		assert_int_equal(post(&client, first), EFAULT);
		assert_true(reported("would crash"));
	}
	assert_int_equal(post(&client, work(IBV_WR_RDMA_WRITE, 2, IBV_SEND_INLINE)),
			 profile->ignores_inline ? 0 : EINVAL);
	assert_int_equal(reported("too much inline"), !profile->ignores_inline);
}

static void send_with_invalidate_does_as_the_profile_says(void **state)
{
	struct ibv_send_wr wr = work(IBV_WR_SEND_WITH_INV, 1, IBV_SEND_SIGNALED);
	bool fails = profile->failing_opcodes & OPCODE(SEND_WITH_INV);
	bool works = profile->opcodes & OPCODE(SEND_WITH_INV);

	connect_ends();
	assert_int_equal(post_receive(&server), 0);
	assert_int_equal(post(&client, wr), works || fails ? 0 : EINVAL);
	assert_int_equal(reported("opcode 9"), !works);
	if (fails) {
		struct ibv_wc wc = await_completion(&client);

		assert_int_equal(wc.wr_id, wr.wr_id);
		assert_int_equal(wc.status, IBV_WC_LOC_QP_OP_ERR);
	}
}

static void a_queue_is_full_until_a_completion_is_polled(void **state)
{
	connect_ends();
	for (int round = 0; round < 2; round++) {
		for (int i = 1; i <= DEPTH; i++) {
			unsigned flags = i == DEPTH ? IBV_SEND_SIGNALED : 0;

			assert_int_equal(post(&client, work(IBV_WR_RDMA_WRITE, 1, flags)), 0);
		}
		assert_false(reported(""));
		assert_int_equal(post(&client, work(IBV_WR_RDMA_WRITE, 1, 0)), ENOMEM);
		assert_true(reported("send queue full"));
		assert_int_equal(await_completion(&client).wr_id, 42);
	}
	for (int i = 0; i < DEPTH; i++)
		assert_int_equal(post_receive(&server), 0);
	assert_int_equal(post_receive(&server), ENOMEM);
	assert_true(reported("finds its queue full"));
}

static void an_overrun_is_fatal(void **state)
{
	struct ibv_qp_init_attr unused;
	struct ibv_qp_attr attributes;
	struct ibv_wc wc;

	server.cq_entries = 2;
	client.cq_entries = 64;
	server.cap.max_recv_wr = client.cap.max_send_wr = 32;
	connect_ends();

	int granted = server.cq->cqe;
	assert_int_equal(granted, profile->cq_entries ? profile->cq_entries(2) : 2);
	for (int i = 0; i < granted; i++)
		assert_int_equal(post_receive(&server), 0);
	send_to_server(granted);
	assert_int_equal(ibv_poll_cq(server.cq, 0, &wc), 0);
	assert_false(reported(""));
	assert_int_equal(post_receive(&server), 0);
	assert_true(reported("may be sent"));
	send_to_server(1);
	assert_int_equal(ibv_poll_cq(server.cq, 1, &wc), -1);
	assert_true(reported("was overrun"));
	assert_int_equal(ibv_query_qp(server.id->qp, &attributes, IBV_QP_STATE, &unused), 0);
	/* siw does not say what state a queue pair is in. */
	assert_true(profile->iwarp || attributes.qp_state == IBV_QPS_ERR);
}

static void misuse_of_a_shared_queue_is_reported(void **state)
{
	server.cq_entries = 2;
	server.srq = create_srq(DEPTH);
	assert_int_equal(server.srq != NULL, profile->max_srq_wr > 0);
	if (!server.srq)
		return;
	connect_ends();
	for (int i = 0; i < DEPTH; i++)
		assert_int_equal(post_receive(&server), 0);
	assert_int_equal(post_receive(&server), ENOMEM);
	assert_true(reported("finds its queue full"));
	assert_int_equal(post(&server, work(IBV_WR_RDMA_WRITE, 1, 0)), 0);
	assert_true(reported("min_rnr_timer"));
	assert_int_equal(post(&server, work(IBV_WR_RDMA_WRITE, 1, 0)), 0);
	assert_true(reported("may be sent"));
	send_to_server(1);
	end_close(&server);
	assert_true(reported(profile->purges_cq ? "1 shared receives were lost with a queue pair"
						: "1 shared receives were lost with a completion"));
}

/* A test has to expect every violation that it causes. */
static int finish(void **state)
{
	end_close(&client);
	end_close(&server);
	return reported("") ? -1 : 0;
}

static int open_device(const char *address)
{
	struct sockaddr_in local = { .sin_family = AF_INET };

	client_events = rdma_create_event_channel();
	server_events = rdma_create_event_channel();
	if (!client_events || !server_events || inet_pton(AF_INET, address, &local.sin_addr) != 1 ||
	    rdma_create_id(server_events, &listener, NULL, RDMA_PS_TCP) ||
	    rdma_bind_addr(listener, (struct sockaddr *)&local) || rdma_listen(listener, 1))
		return -1;
	context = listener->verbs;
	pd = ibv_alloc_pd(context);
	mr = pd ? ibv_reg_mr(pd, memory, sizeof(memory),
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
				     IBV_ACCESS_REMOTE_READ)
		: NULL;
	if (!mr || ibv_query_device(context, &limits))
		return -1;
	for (size_t i = 0; i < sizeof(sges) / sizeof(sges[0]); i++)
		sges[i] = (struct ibv_sge){ (uintptr_t)memory, INLINE_BYTES, mr->lkey };
	return 0;
}

#define TEST(name) cmocka_unit_test_teardown(name, finish)

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		TEST(the_device_advertises_the_profile),
		TEST(queues_beyond_the_limits_are_refused),
		TEST(only_the_providers_windows_are_made),
		TEST(queues_take_locked_memory),
		TEST(the_locked_memory_limit_binds_queues),
		TEST(connecting_is_held_to_the_limits),
		TEST(bad_requests_are_refused),
		TEST(send_with_invalidate_does_as_the_profile_says),
		TEST(a_queue_is_full_until_a_completion_is_polled),
		TEST(an_overrun_is_fatal),
		TEST(misuse_of_a_shared_queue_is_reported),
	};
	const char *name = getenv("ADAPTER");

	for (profile = profiles; profile->name; profile++) {
		if (argc == 1)
			printf("%s %s\n", profile->name, profile->iwarp ? "siw" : "rxe");
		else if (name && strcmp(name, profile->name) == 0)
			break;
	}
	if (argc == 1)
		return 0;
	log_path = getenv("ADAPTER_LOG");
	/* Root is exempt from the limit on locked memory. */
	if (!profile->name || !log_path || setuid(NOBODY) || open_device(argv[1])) {
		perror("adapter_check");
		return 2;
	}
	alarm(120);
	finish(NULL);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
