/* A program for each of the checker's findings. `checked CASE buggy` has the bug, and `checked CASE` is corrected. */
#include "fixture.h"
#include <rdma/rdma_cma.h>
#include <sys/mman.h>

#define is_buggy (server != NULL)

static struct end near, far;

/* Gives the near end a queue pair of these sizes, and a completion queue of its own. */
static void reshape(struct ibv_qp_cap cap, int entries)
{
	OK(ibv_destroy_qp(near.qp));
	OK(ibv_destroy_cq(near.cq));
	CHECK(near.cq = ibv_create_cq(near.context, entries, NULL, near.channel, 0));
	struct ibv_qp_init_attr_ex shape = qp_shape(&near);
	shape.cap = cap;
	CHECK(near.qp = ibv_create_qp_ex(near.context, &shape));
}

static void connect_ends(void)
{
	connect_locally(&near, &far);
}

static void post_write(uint32_t length, unsigned flags)
{
	post(&near, IBV_WR_RDMA_WRITE, piece(&near, 0, length), flags);
}

static void complete(int count)
{
	while (count--)
		EQUAL(next_completion(near.cq).status, IBV_WC_SUCCESS);
}

static void changed_buffer(void)
{
	connect_ends();
	post_write(4096, IBV_SEND_SIGNALED);
	near.buffer[4000] += is_buggy;
	complete(1);
	near.buffer[4000]++;
}

static void changed_buffer_in_a_batch(void)
{
	connect_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(near.qp);
	ibv_wr_start(qp);
	for (int index = 0; index < 2; index++) {
		qp->wr_flags = index ? IBV_SEND_SIGNALED : 0;
		ibv_wr_rdma_write(qp, near.peer.rkey, near.peer.address);
		ibv_wr_set_sge(qp, near.mr->lkey, (uintptr_t)near.buffer + 100 * index, 100);
	}
	OK(ibv_wr_complete(qp));
	near.buffer[is_buggy ? 0 : 200]++;
	/* Every queue of xroce's is an extended one. */
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)near.cq;
	for (time_t start = time(NULL); ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}); usleep(100))
		CHECK(time(NULL) - start < PATIENCE_SECONDS);
	ibv_end_poll(cq);
	near.buffer[0]++;
}

/* An answer shows that the request has been read, as a completion would. */
static void changed_buffer_after_no_answer(void)
{
	connect_ends();
	post_receive(&far);
	post(&near, IBV_WR_SEND, piece(&near, 0, 8), 0);
	if (!is_buggy) {
		EQUAL(next_completion(far.cq).opcode, IBV_WC_RECV);
		EQUAL(perform(&far, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	}
	near.buffer[0]++;
	EQUAL(perform(&near, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
}

/* This case has two ends, and no bug. */
static void answer_on_another_connection(void)
{
	connect_remotely(&near);
	connect_remotely(&far);
	if (server) {
		post(&near, IBV_WR_SEND, piece(&near, 0, 8), 0);
		meet();
		near.buffer[0]++;
		EQUAL(perform(&near, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	} else {
		receive(&near, 8);
		EQUAL(perform(&far, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
		meet();
	}
	meet();
}

static void unmap(void *memory)
{
	OK(munmap(memory, 4096));
}

static void move(void *memory)
{
	CHECK(realloc(memory, 1 << 24));
}

static void give_up(void *memory, void (*release)(void *))
{
	struct ibv_mr *mr = ibv_reg_mr(near.pd, memory, 4096, ALL_RIGHTS);
	CHECK(mr);
	if (is_buggy)
		release(memory);
	OK(ibv_dereg_mr(mr));
	if (!is_buggy)
		release(memory);
}

static void freed_memory(void)
{
	give_up(malloc(4096), free);
}

static void moved_memory(void)
{
	give_up(malloc(4096), move);
}

static void unmapped_memory(void)
{
	give_up(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), unmap);
}

static void small_completion_queue(void)
{
	reshape((struct ibv_qp_cap){ 8, 8, 1, 1 }, is_buggy ? 5 : 6);
	connect_ends();
	for (int index = 0; index < 3; index++) {
		post_receive(&near);
		post_write(8, IBV_SEND_SIGNALED);
	}
	complete(3);
}

static void deep_sends(void)
{
	reshape((struct ibv_qp_cap){ is_buggy ? 5 : 6, 1, 1, 1 }, DEPTH);
	connect_ends();
	for (int round = 0; round < 3; round++) {
		for (int index = 0; index < 6; index++)
			post_write(8, IBV_SEND_SIGNALED);
		complete(6);
	}
}

/* A program that posts until it is refused works with any slack. */
static void deep_receives(void)
{
	reshape((struct ibv_qp_cap){ 1, 5, 1, 1 }, DEPTH);
	connect_ends();
	struct ibv_recv_wr request = {}, *bad;
	for (int count = 0; count < (is_buggy ? 6 : DEPTH) && !ibv_post_recv(near.qp, &request, &bad);)
		count++;
}

static void many_pieces(void)
{
	reshape((struct ibv_qp_cap){ 1, 1, .max_send_sge = !is_buggy }, DEPTH);
	connect_ends();
	EQUAL(perform(&near, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
}

static void long_inline(void)
{
	reshape((struct ibv_qp_cap){ 1, 1, 1, 1, .max_inline_data = 16 }, DEPTH);
	connect_ends();
	struct ibv_qp_init_attr shape;
	OK(ibv_query_qp(near.qp, &(struct ibv_qp_attr){}, IBV_QP_CAP, &shape));
	post_write(is_buggy ? 32 : shape.cap.max_inline_data, IBV_SEND_SIGNALED | IBV_SEND_INLINE);
	near.buffer[0]++;
	complete(1);
}

static void never_signals(void)
{
	reshape((struct ibv_qp_cap){ 5, 1, 1, 1 }, DEPTH);
	connect_ends();
	for (int count = 1; count <= 7; count++) {
		bool signals = !is_buggy && count % 5 == 0;
		post_write(8, signals ? IBV_SEND_SIGNALED : 0);
		complete(signals);
	}
}

static void many_reads(void)
{
	far.attr.max_dest_rd_atomic = 2;
	near.attr.max_rd_atomic = is_buggy ? 4 : 2;
	connect_ends();
	for (int index = 0; index < 4; index++)
		post(&near, IBV_WR_RDMA_READ, piece(&near, 8 * index, 8), IBV_SEND_SIGNALED);
	for (int index = 0; index < 4; index++)
		next_completion(near.cq);
}

static void unequal_mtus(void)
{
	far.attr.path_mtu = is_buggy ? IBV_MTU_512 : IBV_MTU_1024;
	connect_ends();
	EQUAL(perform(&near, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
}

static void rnr_wait(void)
{
	connect_ends();
	if (!is_buggy)
		post_receive(&far);
	post(&near, IBV_WR_SEND, piece(&near, 0, 8), IBV_SEND_SIGNALED);
	/* Long enough for a busy machine to have refused it. */
	usleep(500000);
	post_receive(&far);
	complete(1);
}

static void unacknowledged_completion_event(void)
{
	connect_ends();
	OK(ibv_req_notify_cq(near.cq, 0));
	post_write(8, IBV_SEND_SIGNALED);
	OK(ibv_get_cq_event(near.channel, &near.cq, &(void *){ NULL }));
	ibv_ack_cq_events(near.cq, !is_buggy);
}

static void unacknowledged_connection_event(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 10000));
	OK(rdma_get_cm_event(channel, &event));
	if (!is_buggy)
		OK(rdma_ack_cm_event(event));
	OK(rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
}

static void left_at_exit(void)
{
	struct ibv_context *context = open_context();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	if (!is_buggy) {
		OK(ibv_dealloc_pd(pd));
		OK(ibv_close_device(context));
	}
}

static void left_at_closing(void)
{
	struct end end = open_end();
	if (is_buggy)
		OK(ibv_close_device(end.context));
	else
		close_end(&end);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(changed_buffer), CASE(changed_buffer_in_a_batch), CASE(changed_buffer_after_no_answer),
		CASE(freed_memory), CASE(moved_memory), CASE(unmapped_memory), CASE(small_completion_queue),
		CASE(deep_sends), CASE(deep_receives), CASE(many_pieces), CASE(long_inline), CASE(never_signals),
		CASE(many_reads), CASE(unequal_mtus), CASE(rnr_wait), CASE(unacknowledged_completion_event),
		CASE(unacknowledged_connection_event), CASE(left_at_exit), CASE(left_at_closing),
		CASE(answer_on_another_connection),
	};
	near = open_end();
	far = open_end();
	run_case(cases, COUNT(cases), arguments);
	close_end(&near);
	close_end(&far);
	puts("done");
}
