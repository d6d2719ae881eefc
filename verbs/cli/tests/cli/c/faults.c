/* Injected faults, as a program sees them: in its completions, its events and the results of its calls. */
#include "fixture.h"
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>

enum { DATAGRAMS = 10000, BATCH = 100, RECEIVES = 14000, QKEY = 7, CM_PORT = 7471, CONSUMER_REJECT = 28 };

static double seconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

#define AWAIT(condition) \
	for (double start = seconds(); !(condition); usleep(1000)) \
		CHECK(seconds() - start < PATIENCE_SECONDS)

static struct end datagram_end(void)
{
	struct end end = open_end();
	CHECK(end.cq = ibv_create_cq(end.context, RECEIVES, NULL, NULL, 0));
	struct ibv_qp_init_attr shape = { NULL, end.cq, end.cq, NULL, { BATCH, RECEIVES, 1, 1 }, IBV_QPT_UD, 1 };
	CHECK(end.qp = ibv_create_qp(end.pd, &shape));
	end.attr.qkey = QKEY;
	OK(move_to(&end, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	OK(move_to(&end, IBV_QPS_RTR, IBV_QP_STATE));
	OK(move_to(&end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
	for (int count = 0; count < RECEIVES; count++)
		post_receive(&end);
	struct card card = card_of(&end);
	trade(&card, sizeof(card));
	aim_at(&end, card);
	return end;
}

static void send_numbers(struct end *end, struct ibv_ah *ah, uint32_t first, uint32_t count)
{
	struct ibv_send_wr *bad, request = { .opcode = IBV_WR_SEND_WITH_IMM, .wr.ud = { ah, end->peer.qp_num, QKEY } };
	for (request.imm_data = first; request.imm_data < first + count; request.imm_data++)
		OK(ibv_post_send(end->qp, &request, &bad));
	while (count--)
		EQUAL(next_completion(end->cq).status, IBV_WC_SUCCESS);
}

static struct {
	bool has_come[DATAGRAMS], is_over;
	uint32_t highest, repeated, late;
} tally;

static void take_numbers(struct end *end)
{
	for (struct ibv_wc completion; ibv_poll_cq(end->cq, 1, &completion);) {
		EQUAL(completion.status, IBV_WC_SUCCESS);
		uint32_t number = completion.imm_data;
		if (number >= DATAGRAMS)
			tally.is_over = true;
		else if (tally.has_come[number])
			tally.repeated++;
		else if (tally.has_come[number] = true, number < tally.highest)
			tally.late++;
		else
			tally.highest = number;
	}
}

/* The client sends numbered datagrams, and more until one of those has come. The server says what it got. */
static void datagrams(void)
{
	struct end end = datagram_end();
	struct ibv_ah *ah = ibv_create_ah(end.pd, &end.attr.ah_attr);
	CHECK(ah);
	/* Each batch waits for a part of the last, or a ring on the way could overflow while its reader has no core. */
	for (uint32_t first = 0; first < DATAGRAMS; first += BATCH, meet()) {
		if (server)
			send_numbers(&end, ah, first, BATCH);
		else
			AWAIT((take_numbers(&end), tally.highest > first));
	}
	for (int round = 0; !tally.is_over; round++, usleep(20000)) {
		CHECK(round < 1000);
		server ? send_numbers(&end, ah, DATAGRAMS, 1) : take_numbers(&end);
		bool theirs = tally.is_over;
		trade(&theirs, sizeof(theirs));
		tally.is_over |= theirs;
	}
	take_numbers(&end);
	uint32_t missing = 0, digest = 0;
	for (uint32_t number = 0; number < DATAGRAMS; number++)
		if (!tally.has_come[number])
			missing++, digest = 31 * digest + number;
	printf("%u missing, %u repeated, %u late, %u digest\n", missing, tally.repeated, tally.late, digest);
}

/* Each message is written to the server, read back and compared. */
static void reliable(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	for (int round = 1; server && round <= 20; round++) {
		for (size_t offset = 0; offset < BUFFER_BYTES; offset++)
			end.buffer[offset] = pattern(round + offset);
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, BUFFER_BYTES), IBV_WC_SUCCESS);
		memset(end.buffer, 0, BUFFER_BYTES);
		EQUAL(perform(&end, IBV_WR_RDMA_READ, BUFFER_BYTES), IBV_WC_SUCCESS);
		check_pattern(&end, 0, round, BUFFER_BYTES);
	}
	meet();
}

/* Both programs sleep, and nothing is sent again, so only the time of a packet that is kept can wake a worker. */
static void round_trip(void)
{
	struct end end = open_end();
	end.attr.timeout = 0;
	connect_remotely(&end);
	if (server) {
		double start = seconds();
		OK(ibv_req_notify_cq(end.cq, 0));
		post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, 8), IBV_SEND_SIGNALED);
		CHECK(becomes_readable(end.channel->fd, 1000 * PATIENCE_SECONDS));
		EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
		printf("%d milliseconds\n", (int)(1000 * (seconds() - start)));
	}
	meet();
}

static int connect_and_write(struct end *one, struct end *other)
{
	OK(move_to(one, IBV_QPS_RESET, IBV_QP_STATE));
	OK(move_to(other, IBV_QPS_RESET, IBV_QP_STATE));
	connect_locally(one, other);
	return perform(one, IBV_WR_RDMA_WRITE, 8);
}

static void outage(void)
{
	struct end one = open_end(), other = open_end();
	one.attr.timeout = 12;
	one.attr.retry_cnt = 1;
	AWAIT(connect_and_write(&one, &other) == IBV_WC_SUCCESS);
	AWAIT(connect_and_write(&one, &other) == IBV_WC_RETRY_EXC_ERR);
	AWAIT(connect_and_write(&one, &other) == IBV_WC_SUCCESS);
}

static struct ibv_async_event next_async_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	CHECK(becomes_readable(context->async_fd, 1000 * PATIENCE_SECONDS));
	OK(ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	return event;
}

static enum ibv_port_state port_state(struct ibv_context *context)
{
	struct ibv_port_attr port;
	OK(ibv_query_port(context, 1, &port));
	return port.state;
}

static void port_events(void)
{
	struct ibv_context *context = open_context();
	AWAIT(next_async_event(context).event_type == IBV_EVENT_PORT_ERR);
	AWAIT(port_state(context) == IBV_PORT_DOWN);
	EQUAL(next_async_event(context).event_type, IBV_EVENT_PORT_ACTIVE);
	AWAIT(port_state(context) == IBV_PORT_ACTIVE);
}

static void queue_pair_error(void)
{
	struct end end = open_end(), idle = end_on(end.context);
	aim_at(&end, card_of(&idle));
	OK(move_to(&idle, IBV_QPS_INIT, TO_INIT));
	OK(move_to(&end, IBV_QPS_INIT, TO_INIT));
	post_receive(&end);
	OK(move_to(&end, IBV_QPS_RTR, TO_RTR));
	struct ibv_async_event event = next_async_event(end.context);
	CHECK(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == end.qp);
	EQUAL(next_completion(end.cq).status, IBV_WC_WR_FLUSH_ERR);
	struct ibv_qp_init_attr shape;
	OK(ibv_query_qp(end.qp, &end.attr, IBV_QP_STATE, &shape));
	OK(ibv_query_qp(idle.qp, &idle.attr, IBV_QP_STATE, &shape));
	CHECK(end.attr.qp_state == IBV_QPS_ERR && idle.attr.qp_state == IBV_QPS_INIT);
}

#define FAILS_ONCE(call) (errno = 0, CHECK(!(call) && errno == ENOMEM), CHECK(call))

static void calls(void)
{
	struct end end = open_end();
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	aim_at(&end, card_of(&end));
	CHECK(ibv_reg_mr(end.pd, end.buffer, 64, 0));
	FAILS_ONCE(ibv_reg_mr(end.pd, end.buffer, 64, 0));
	FAILS_ONCE(ibv_alloc_pd(end.context));
	FAILS_ONCE(ibv_alloc_mw(end.pd, IBV_MW_TYPE_1));
	FAILS_ONCE(ibv_create_cq(end.context, 1, NULL, NULL, 0));
	FAILS_ONCE(ibv_create_qp_ex(end.context, &shape));
	FAILS_ONCE(ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr.max_wr = 1 }));
	FAILS_ONCE(ibv_create_ah(end.pd, &end.attr.ah_attr));
	OK(move_to(&end, IBV_QPS_INIT, TO_INIT));
	EQUAL(move_to(&end, IBV_QPS_RTR, TO_RTR), ETIMEDOUT);
	OK(move_to(&end, IBV_QPS_RTR, TO_RTR));
}

static struct rdma_cm_event expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(becomes_readable(channel->fd, 1000 * PATIENCE_SECONDS));
	OK(rdma_get_cm_event(channel, &event));
	struct rdma_cm_event copy = *event;
	OK(rdma_ack_cm_event(event));
	EQUAL(copy.event, type);
	return copy;
}

static void add_queue_pair(struct rdma_cm_id *id)
{
	OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 12 }, 1));
	OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC }));
}

static struct rdma_event_channel *listening(void)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_in){ AF_INET, htons(CM_PORT) }));
	OK(rdma_listen(id, 0));
	return id->channel;
}

static struct rdma_event_channel *connecting(const char *ip)
{
	struct rdma_cm_id *id;
	struct sockaddr_in address = { AF_INET, htons(CM_PORT), { inet_addr(ip) } };
	OK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000 * PATIENCE_SECONDS));
	expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_queue_pair(id);
	OK(rdma_connect(id, NULL));
	return id->channel;
}

static struct rdma_cm_id *accept_one(struct rdma_event_channel *listener)
{
	struct rdma_cm_id *id = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	add_queue_pair(id);
	OK(rdma_accept(id, NULL));
	return id;
}

/* The listener hears only of the third attempt. */
static void third_time_lucky(void)
{
	struct rdma_event_channel *listener = listening();
	EQUAL(expect(connecting("127.0.0.1"), RDMA_CM_EVENT_REJECTED).status, CONSUMER_REJECT);
	EQUAL(expect(connecting("127.0.0.1"), RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
	CHECK(!becomes_readable(listener->fd, 0));
	struct rdma_event_channel *client = connecting("127.0.0.1");
	accept_one(listener);
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
}

/* The client ends, by `exit` if $EXITS is set. The server finds that out only by sending. */
static void death(void)
{
	struct rdma_event_channel *channel = server ? NULL : listening();
	int side_channel = open_side_channel();
	if (server) {
		expect(connecting(server), RDMA_CM_EVENT_ESTABLISHED);
		CHECK(becomes_readable(side_channel, 1000 * PATIENCE_SECONDS));
		getenv("EXITS") ? exit(0) : (void)raise(SIGKILL);
	}
	struct rdma_cm_id *id = accept_one(channel);
	expect(channel, RDMA_CM_EVENT_ESTABLISHED);
	OK(shutdown(side_channel, SHUT_WR));
	CHECK(becomes_readable(side_channel, 1000 * PATIENCE_SECONDS));
	CHECK(!becomes_readable(channel->fd, 500) && !becomes_readable(id->verbs->async_fd, 0));
	OK(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED));
	EQUAL(next_completion(id->send_cq).status, IBV_WC_RETRY_EXC_ERR);
	CHECK(!becomes_readable(channel->fd, 0));
	/* Nobody is there to confirm a disconnection. */
	_exit(0);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(datagrams), CASE(reliable), CASE(round_trip), CASE(outage), CASE(port_events),
		CASE(queue_pair_error), CASE(calls), CASE(third_time_lucky), CASE(death),
	};
	return run_case(cases, COUNT(cases), arguments);
}
