/* The lives of objects and their events, with both ends in one process. */
#include "fixture.h"
#include <signal.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

static struct ibv_async_event next_event(struct end *end, enum ibv_event_type type)
{
	struct ibv_async_event event;
	CHECK(becomes_readable(end->context->async_fd, 1000 * PATIENCE_SECONDS));
	OK(ibv_get_async_event(end->context, &event));
	EQUAL(event.event_type, type);
	ibv_ack_async_event(&event);
	return event;
}

static void replace_qp(struct end *end, struct ibv_qp_init_attr_ex shape)
{
	OK(ibv_destroy_qp(end->qp));
	CHECK(end->qp = ibv_create_qp_ex(end->context, &shape));
}

static void in_use(void)
{
	struct end end = open_end();
	EQUAL(ibv_destroy_cq(end.cq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(end.channel), EBUSY);
	EQUAL(ibv_dealloc_pd(end.pd), EBUSY);
	close_end(&end);
}

static void closing_revokes_memory(void)
{
	struct end writer = open_end(), target = open_end();
	writer.attr.timeout = 12;
	connect_locally(&writer, &target);
	OK(ibv_close_device(target.context));
	fill(&writer);
	EQUAL(perform(&writer, IBV_WR_RDMA_WRITE, 8), IBV_WC_RETRY_EXC_ERR);
	EQUAL(target.buffer[0], 0);
}

static void nonblocking(void)
{
	struct end end = open_end();
	OK(fcntl(end.channel->fd, F_SETFL, O_NONBLOCK));
	EQUAL(ibv_get_cq_event(end.channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }), -1);
	EQUAL(errno, EAGAIN);
	OK(fcntl(end.context->async_fd, F_SETFL, O_NONBLOCK));
	EQUAL(ibv_get_async_event(end.context, &(struct ibv_async_event){ 0 }), -1);
	EQUAL(errno, EAGAIN);
}

static atomic_bool acknowledged;

static void *acknowledge_late(void *cq)
{
	usleep(50000);
	acknowledged = true;
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void solicited_event(void)
{
	struct end sender = open_end(), receiver = open_end();
	struct ibv_cq *cq;
	void *cq_context;
	pthread_t thread;
	connect_locally(&sender, &receiver);
	receiver.cq->cq_context = &receiver;
	OK(ibv_req_notify_cq(receiver.cq, 1));
	post(&sender, IBV_WR_SEND, piece(&sender, 0, 1), 0);
	receive(&receiver, 1);
	CHECK(!becomes_readable(receiver.channel->fd, 0));

	post_receive(&receiver);
	post(&sender, IBV_WR_SEND, piece(&sender, 0, 1), IBV_SEND_SOLICITED);
	OK(ibv_get_cq_event(receiver.channel, &cq, &cq_context));
	CHECK(cq == receiver.cq && cq_context == &receiver);
	CHECK(!becomes_readable(receiver.channel->fd, 0));

	OK(pthread_create(&thread, NULL, acknowledge_late, cq));
	close_end(&receiver);
	CHECK(acknowledged);
}

static void shared_receive_queue(void)
{
	struct end sender = open_end(), receiver = open_end();
	struct ibv_srq *srq = ibv_create_srq(receiver.pd, &(struct ibv_srq_init_attr){ .attr = { 2, 1 } });
	struct ibv_qp_init_attr_ex shape = qp_shape(&receiver);
	struct ibv_sge all = piece(&receiver, 0, BUFFER_BYTES);
	struct ibv_recv_wr request = { .sg_list = &all, .num_sge = 1 }, *bad;
	struct ibv_srq_attr attr = { .max_wr = 100, .srq_limit = 100 };
	CHECK(shape.srq = srq);
	replace_qp(&receiver, shape);
	connect_locally(&sender, &receiver);
	OK(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR));
	for (int count = 0; count < 100; count++)
		OK(ibv_post_srq_recv(srq, &request, &bad));
	attr.srq_limit = 100;
	OK(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
	EQUAL(perform(&sender, IBV_WR_SEND, 1), IBV_WC_SUCCESS);
	CHECK(next_event(&receiver, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	OK(ibv_query_srq(srq, &attr));
	EQUAL(attr.srq_limit, 0);

	OK(move_to(&receiver, IBV_QPS_ERR, IBV_QP_STATE));
	CHECK(next_event(&receiver, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == receiver.qp);
	CHECK(!becomes_readable(sender.context->async_fd, 0));
	EQUAL(ibv_destroy_srq(srq), EBUSY);
	OK(ibv_destroy_qp(receiver.qp));
	OK(ibv_destroy_srq(srq));
}

static void overrun(void)
{
	struct end writer = open_end(), target = open_end();
	CHECK(writer.cq = ibv_create_cq(writer.context, 1, NULL, NULL, 0));
	CHECK(writer.cq->cqe < DEPTH);
	replace_qp(&writer, qp_shape(&writer));
	connect_locally(&writer, &target);
	for (int count = 0; count <= writer.cq->cqe; count++)
		post(&writer, IBV_WR_RDMA_WRITE, piece(&writer, 0, 1), IBV_SEND_SIGNALED);
	CHECK(next_event(&writer, IBV_EVENT_CQ_ERR).element.cq == writer.cq);
}

static void drain(void)
{
	struct end writer = open_end(), target = open_end();
	connect_locally(&writer, &target);
	writer.attr.en_sqd_async_notify = 1;
	OK(move_to(&writer, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	CHECK(next_event(&writer, IBV_EVENT_SQ_DRAINED).element.qp == writer.qp);
	OK(move_to(&writer, IBV_QPS_RTS, IBV_QP_STATE));
	EQUAL(perform(&writer, IBV_WR_RDMA_WRITE, 1), IBV_WC_SUCCESS);
}

static void full_send_queue(void)
{
	struct end sender = open_end(), receiver = open_end();
	struct ibv_qp_init_attr created;
	struct ibv_send_wr requests[4 * DEPTH], *bad;
	connect_locally(&sender, &receiver);
	OK(ibv_query_qp(sender.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_CAP, &created));
	for (size_t index = 0; index < COUNT(requests); index++)
		requests[index] = (struct ibv_send_wr){ .next = &requests[index + 1], .opcode = IBV_WR_SEND };
	requests[COUNT(requests) - 1].next = NULL;
	EQUAL(ibv_post_send(sender.qp, requests, &bad), ENOMEM);
	EQUAL(bad - requests, created.cap.max_send_wr);
	receive(&receiver, 0);
}

static void own_base_address(void)
{
	struct end writer = open_end(), target = open_end();
	connect_locally(&writer, &target);
	fill(&writer);
	struct ibv_mr *regions[] = {
		ibv_reg_mr_iova(target.pd, target.buffer, 100, 0x7000, ALL_RIGHTS),
		ibv_reg_mr(target.pd, target.buffer + 100, 100, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED),
	};
	for (int index = 0; index < 2; index++) {
		CHECK(regions[index]);
		writer.peer.rkey = regions[index]->rkey;
		writer.peer.address = (index ? 0 : 0x7000) + 10;
		EQUAL(perform(&writer, IBV_WR_RDMA_WRITE, 90), IBV_WC_SUCCESS);
		check_pattern(&target, 100 * index + 10, 0, 90);
	}
}

static void open_for_datagrams(struct end *end)
{
	struct ibv_qp_init_attr_ex shape = qp_shape(end);
	shape.qp_type = IBV_QPT_UD;
	shape.send_ops_flags = IBV_QP_EX_WITH_SEND;
	replace_qp(end, shape);
	end->attr.qkey = 7;
	OK(move_to(end, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	OK(move_to(end, IBV_QPS_RTR, IBV_QP_STATE));
	OK(move_to(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
	post_receive(end);
}

static void send_datagram(struct end *end, struct ibv_ah *ah, uint32_t qp_num)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND, .wr.ud = { ah, qp_num, 7 } }, *bad;
	CHECK(ah);
	OK(ibv_post_send(end->qp, &request, &bad));
}

/* For each address of the interface, the answer finds its way back from the datagram alone. */
static void reply_to_datagram(void)
{
	struct ibv_gid_entry entries[256];
	ssize_t count = ibv_query_gid_table(open_context(), entries, COUNT(entries), 0);
	CHECK(count >= 3);
	while (count--) {
		if (entries[count].gid_type != IBV_GID_TYPE_ROCE_V2)
			continue;
		struct end asker = open_end(), answerer = open_end();
		open_for_datagrams(&asker);
		open_for_datagrams(&answerer);
		asker.attr.ah_attr.grh.dgid = entries[count].gid;
		asker.attr.ah_attr.grh.sgid_index = entries[count].gid_index;
		send_datagram(&asker, ibv_create_ah(asker.pd, &asker.attr.ah_attr), answerer.qp->qp_num);
		struct ibv_wc question = next_completion(answerer.cq);
		EQUAL(question.byte_len, sizeof(struct ibv_grh));
		CHECK(question.wc_flags & IBV_WC_GRH);
		struct ibv_grh *grh = (struct ibv_grh *)answerer.buffer;
		send_datagram(&answerer, ibv_create_ah_from_wc(answerer.pd, &question, grh, 1), question.src_qp);
		EQUAL(next_completion(asker.cq).src_qp, answerer.qp->qp_num);
	}
}

static void limits(void)
{
	struct end end = open_end();
	struct ibv_device_attr device;
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	OK(ibv_query_device(end.context, &device));
	shape.cap = (struct ibv_qp_cap){ device.max_qp_wr, device.max_qp_wr, device.max_sge, device.max_sge };
	replace_qp(&end, shape);
	uint32_t *const sizes[] = {
		&shape.cap.max_send_wr, &shape.cap.max_recv_wr, &shape.cap.max_send_sge, &shape.cap.max_recv_sge,
	};
	for (size_t index = 0; index < COUNT(sizes); index++) {
		++*sizes[index];
		CHECK(!ibv_create_qp_ex(end.context, &shape) && errno == EINVAL);
		--*sizes[index];
	}
	struct ibv_srq_init_attr srq = { .attr = { device.max_srq_wr, device.max_srq_sge } };
	CHECK(ibv_create_srq(end.pd, &srq));
	srq.attr.max_wr++;
	CHECK(!ibv_create_srq(end.pd, &srq) && errno == EINVAL);
	end.attr.max_rd_atomic = device.max_qp_init_rd_atom;
	end.attr.max_dest_rd_atomic = device.max_qp_rd_atom;
	connect_to(&end, card_of(&end));
	EQUAL(perform(&end, IBV_WR_RDMA_READ, 8), IBV_WC_SUCCESS);
}

static void check_file(const char *path, const char *expected)
{
	char text[32] = "";
	int fd = open(path, O_RDONLY);
	if (expected)
		CHECK(read(fd, text, sizeof(text) - 1) > 0 && !strcmp(text, expected));
	else
		CHECK(fd < 0 && errno == ENOENT);
}

static void files(void)
{
	struct stat node;
	open_context();
	OK(stat("/dev/infiniband/xroce0", &node));
	CHECK(S_ISCHR(node.st_mode));
	OK(access("/dev/infiniband/xroce0", R_OK | W_OK));
	check_file("/dev/infiniband/xroce1", NULL);
	check_file("/sys/class/infiniband/xroce0/ports/1/gid_attrs/types/0", "RoCE v2\n");
	check_file("/sys/class/infiniband/xroce0/ports/1/gid_attrs/ndevs/0", "eth0\n");
	check_file("/sys/class/infiniband/xroce0/ports/1/gid_attrs/types/999", NULL);
	check_file("/sys/class/net/eth0/mtu", "4200\n");
}

static void await_port(struct ibv_context *context, enum ibv_event_type type, enum ibv_port_state state)
{
	struct ibv_async_event event;
	struct ibv_port_attr port;
	do {
		CHECK(becomes_readable(context->async_fd, 1000 * PATIENCE_SECONDS));
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type == IBV_EVENT_GID_CHANGE);
	EQUAL(event.event_type, type);
	OK(ibv_query_port(context, event.element.port_num, &port));
	EQUAL(port.state, state);
}

/* Changes the link, so it runs only where the interface is the lab's veth. */
static void port_events(void)
{
	struct ibv_context *contexts[] = { open_context(), open_context() };
	check_file("/sys/class/net/eth0/address", "02:00:00:00:00:01\n");
	OK(system("ip link set eth0 down"));
	for (size_t index = 0; index < COUNT(contexts); index++)
		await_port(contexts[index], IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
	OK(system("ip link set eth0 up"));
	for (size_t index = 0; index < COUNT(contexts); index++)
		await_port(contexts[index], IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
}

static struct end signalled;
static volatile sig_atomic_t signalled_events;

static void take_event(int number)
{
	struct ibv_cq *cq;
	while (!ibv_get_cq_event(signalled.channel, &cq, &(void *){ 0 }))
		ibv_ack_cq_events(cq, 1), signalled_events++;
}

/* Arming a queue that has an entry raises the signal inside that very call. */
static void event_in_handler(void)
{
	signalled = open_end();
	connect_to(&signalled, card_of(&signalled));
	signal(SIGIO, take_event);
	OK(fcntl(signalled.channel->fd, F_SETOWN, getpid()) || fcntl(signalled.channel->fd, F_SETFL, O_ASYNC | O_NONBLOCK));
	post_receive(&signalled);
	OK(move_to(&signalled, IBV_QPS_ERR, IBV_QP_STATE));
	OK(ibv_req_notify_cq(signalled.cq, 0));
	EQUAL(signalled_events, 1);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = {
		CASE(in_use), CASE(closing_revokes_memory), CASE(nonblocking), CASE(solicited_event),
		CASE(shared_receive_queue), CASE(overrun), CASE(drain), CASE(full_send_queue), CASE(own_base_address),
		CASE(reply_to_datagram), CASE(limits), CASE(event_in_handler), CASE(files), CASE(port_events),
	};
	return run_case(cases, COUNT(cases), arguments);
}
