/* Work requests between two processes, at the edges of what verbs allow. */
#include "fixture.h"
#include <pthread.h>
#include <stdatomic.h>

static void receive_three_pieces(struct end *end)
{
	memset(end->buffer, 0, BUFFER_BYTES);
	receive(end, 108);
	check_pattern(end, 0, 10, 1);
	check_pattern(end, 1, 200, 7);
	check_pattern(end, 8, 3000, 100);
	EQUAL(end->buffer[108], 0);
}

static void send_three_pieces(struct end *end)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	struct ibv_sge pieces[] = { piece(end, 10, 1), piece(end, 200, 7), piece(end, 3000, 100) };
	struct ibv_data_buf copies[] = {
		{ end->buffer + 10, 1 }, { end->buffer + 200, 7 }, { end->buffer + 3000, 100 },
	};
	fill(end);
	ibv_wr_start(qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, COUNT(pieces), pieces);
	OK(ibv_wr_complete(qp));
	EQUAL(next_completion(end->cq).wr_id, 1);

	ibv_wr_start(qp);
	qp->wr_id = 2;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, COUNT(copies), copies);
	/* Inline data is the program's again as soon as it has been set. */
	memset(end->buffer, 0, BUFFER_BYTES);
	OK(ibv_wr_complete(qp));
	EQUAL(next_completion(end->cq).wr_id, 2);
}

static void pieces(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	if (server) {
		send_three_pieces(&end);
	} else {
		receive_three_pieces(&end);
		receive_three_pieces(&end);
	}
	meet();
	close_end(&end);
}

static void build_sends(struct end *end, int count, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	while (count--) {
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, length);
	}
}

static void abandoned_batches(void)
{
	struct end end = open_end();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);
	connect_remotely(&end);
	if (server) {
		ibv_wr_start(qp);
		build_sends(&end, 2, 1);
		ibv_wr_abort(qp);

		ibv_wr_start(qp);
		build_sends(&end, 100 * DEPTH, 2);
		EQUAL(ibv_wr_complete(qp), ENOMEM);

		ibv_wr_start(qp);
		build_sends(&end, 2, 3);
		ibv_wr_send(qp);
		ibv_wr_set_inline_data(qp, end.buffer, BUFFER_BYTES);
		EQUAL(ibv_wr_complete(qp), EINVAL);

		EQUAL(perform(&end, IBV_WR_SEND, 4), IBV_WC_SUCCESS);
	} else {
		receive(&end, 4);
	}
	meet();
}

static void zero_length(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	if (server) {
		end.peer.rkey = 0xdeadbeef;
		end.peer.address = 1;
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 0), IBV_WC_SUCCESS);
		EQUAL(perform(&end, IBV_WR_RDMA_READ, 0), IBV_WC_SUCCESS);
	}
	meet();
}

/* The ends agree only in the low 24 bits, and the message crosses the wrap. */
static void wide_psn(void)
{
	struct end end = open_end();
	struct ibv_qp_attr attr;
	end.attr.sq_psn = 0xabfffffe;
	end.attr.rq_psn = 0x12fffffe;
	connect_remotely(&end);
	OK(ibv_query_qp(end.qp, &attr, IBV_QP_SQ_PSN, &(struct ibv_qp_init_attr){ 0 }));
	EQUAL(attr.sq_psn, 0xfffffe);
	if (server) {
		fill(&end);
		EQUAL(perform(&end, IBV_WR_SEND, 5000), IBV_WC_SUCCESS);
	} else {
		receive(&end, 5000);
		check_pattern(&end, 0, 0, 5000);
	}
	meet();
}

static void unequal_mtus(void)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	for (size_t round = 0; round < 2 * COUNT(opcodes); round++) {
		struct end end = open_end();
		end.attr.path_mtu = round % 2 == !server ? IBV_MTU_1024 : IBV_MTU_4096;
		end.attr.timeout = 14;
		connect_remotely(&end);
		if (server)
			CHECK(perform(&end, opcodes[round / 2], 20000) != IBV_WC_SUCCESS);
		else
			post_receive(&end);
		meet();
		close_end(&end);
	}
}

enum { THREADS = 4, ADDITIONS = 500 };
static atomic_int completions_of[THREADS], next_thread;

static void reap(struct end *end)
{
	struct ibv_wc completions[8];
	int count = ibv_poll_cq(end->cq, COUNT(completions), completions);
	CHECK(count >= 0);
	if (!count)
		usleep(50);
	while (count--) {
		EQUAL(completions[count].status, IBV_WC_SUCCESS);
		completions_of[completions[count].wr_id]++;
	}
}

static void *add_ones(void *argument)
{
	struct end *end = argument;
	int self = next_thread++;
	struct ibv_sge result = piece(end, 8 * self, 8);
	struct ibv_send_wr *bad, request = {
		.wr_id = self,
		.sg_list = &result,
		.num_sge = 1,
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.atomic = { .remote_addr = end->peer.address, .compare_add = 1, .rkey = end->peer.rkey },
	};
	time_t start = time(NULL);
	for (int posted = 0; completions_of[self] < ADDITIONS; CHECK(time(NULL) - start < PATIENCE_SECONDS)) {
		if (posted < ADDITIONS && posted - completions_of[self] < DEPTH / THREADS) {
			OK(ibv_post_send(end->qp, &request, &bad));
			posted++;
		} else {
			reap(end);
		}
	}
	return NULL;
}

static void threads(void)
{
	struct end end = open_end();
	pthread_t threads[THREADS];
	connect_remotely(&end);
	for (int index = 0; server && index < THREADS; index++)
		OK(pthread_create(&threads[index], NULL, add_ones, &end));
	for (int index = 0; server && index < THREADS; index++)
		OK(pthread_join(threads[index], NULL));
	meet();
	if (!server)
		EQUAL(*(uint64_t *)end.buffer, THREADS * ADDITIONS);
}

static double seconds(void)
{
	struct timespec now;
	OK(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* How long some writes take. A loaded machine only adds to it, so only lower bounds are checked. */
static double time_writes(struct end *end, int count, uint32_t length)
{
	double start = seconds();
	while (count--)
		OK(perform(end, IBV_WR_RDMA_WRITE, length));
	return seconds() - start;
}

static void rate_limit(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	if (server) {
		struct ibv_device_attr_ex device;
		OK(ibv_query_device_ex(end.context, NULL, &device));
		struct ibv_packet_pacing_caps caps = device.packet_pacing_caps;
		CHECK(ibv_is_qpt_supported(caps.supported_qpts, IBV_QPT_RC));

		/* 64 KiB take 0.26 s at 2 Mb/s. */
		OK(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){ .rate_limit = 2000 }, IBV_QP_RATE_LIMIT));
		CHECK(time_writes(&end, 1, BUFFER_BYTES) > 0.2);

		/* Two packets may leave at once. The third waits for the 74 bytes of an empty frame, at 1 kb/s. */
		struct ibv_qp_rate_limit_attr limit = { .rate_limit = caps.qp_rate_limit_min };
		OK(ibv_modify_qp_rate_limit(end.qp, &limit));
		CHECK(time_writes(&end, 3, 0) > 0.3);

		/* This would take nine minutes at the old rate. */
		limit.rate_limit = caps.qp_rate_limit_max;
		OK(ibv_modify_qp_rate_limit(end.qp, &limit));
		OK(perform(&end, IBV_WR_RDMA_WRITE, BUFFER_BYTES));

		limit = (struct ibv_qp_rate_limit_attr){ .rate_limit = 1000, .max_burst_sz = 9000 };
		EQUAL(ibv_modify_qp_rate_limit(end.qp, &limit), EOPNOTSUPP);
		OK(ibv_query_qp(end.qp, &end.attr, IBV_QP_RATE_LIMIT, &(struct ibv_qp_init_attr){ 0 }));
		EQUAL(end.attr.rate_limit, caps.qp_rate_limit_max);
	}
	meet();
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = {
		CASE(pieces), CASE(abandoned_batches), CASE(zero_length), CASE(wide_psn), CASE(unequal_mtus), CASE(threads),
		CASE(rate_limit),
	};
	return run_case(cases, COUNT(cases), arguments);
}
