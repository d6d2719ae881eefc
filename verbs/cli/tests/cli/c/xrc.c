/* XRC: domains that contexts share, targets with several handles, and a target whose process ends. */
#include "fixture.h"

static struct ibv_xrcd *open_domain(struct end *end, int fd, int flags)
{
	struct ibv_xrcd_init_attr how = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags };
	return ibv_open_xrcd(end->context, &how);
}

static struct end open_initiator(void)
{
	struct end end = open_end();
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	shape.qp_type = IBV_QPT_XRC_SEND, shape.recv_cq = NULL;
	CHECK(end.qp = ibv_create_qp_ex(end.context, &shape));
	fill(&end);
	return end;
}

static void make_target(struct end *end, struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex shape = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd };
	CHECK(end->qp = ibv_create_qp_ex(end->context, &shape));
}

static struct ibv_qp *open_target(struct ibv_xrcd *xrcd, uint32_t number)
{
	int mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
	return ibv_open_qp(xrcd->context, &(struct ibv_qp_open_attr){ mask, number, xrcd, NULL, IBV_QPT_XRC_RECV });
}

/* It has one receive posted. */
static struct ibv_srq *make_srq(struct end *end, struct ibv_xrcd *xrcd, uint32_t *number)
{
	int mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
	struct ibv_srq_init_attr_ex shape = { NULL, { 4, 1 }, mask, IBV_SRQT_XRC, end->pd, xrcd, end->cq };
	struct ibv_srq *srq = ibv_create_srq_ex(end->context, &shape);
	struct ibv_sge all = piece(end, 0, BUFFER_BYTES);
	struct ibv_recv_wr request = { .sg_list = &all, .num_sge = 1 }, *bad;
	CHECK(srq && !ibv_get_srq_num(srq, number) && !ibv_post_srq_recv(srq, &request, &bad));
	return srq;
}

/* The queue is named after the data, which the manual allows. */
static int send_to(struct end *end, uint32_t srq)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, 5000);
	ibv_wr_set_xrc_srqn(qp, srq);
	OK(ibv_wr_complete(qp));
	return next_completion(end->cq).status;
}

static void shared_domain(void)
{
	struct end sender = open_initiator(), creator = open_end(), other = open_end();
	int fd = fileno(tmpfile());
	CHECK(!open_domain(&creator, fd, 0));
	struct ibv_xrcd *first = open_domain(&creator, fd, O_CREAT | O_EXCL), *second = open_domain(&other, dup(fd), 0);
	CHECK(first && second && !open_domain(&other, fd, O_CREAT | O_EXCL));
	make_target(&creator, first);
	connect_locally(&sender, &creator);
	uint32_t number, target_number = creator.qp->qp_num;
	struct ibv_srq *srq = make_srq(&other, second, &number);
	struct ibv_qp *target = open_target(second, target_number);
	CHECK(target && target->state == IBV_QPS_RTS && !open_target(open_domain(&other, -1, O_CREAT), target_number));
	EQUAL(ibv_close_xrcd(first), EBUSY);

	/* The other context's handles keep the domain and the target. */
	OK(ibv_destroy_qp(creator.qp) || ibv_close_xrcd(first) || ibv_close_device(creator.context));
	EQUAL(send_to(&sender, number), IBV_WC_SUCCESS);
	struct ibv_wc completion = next_completion(other.cq);
	CHECK(!completion.status && completion.byte_len == 5000 && completion.qp_num == target_number);
	check_pattern(&other, 0, 0, 5000);

	OK(ibv_destroy_srq(srq));
	EQUAL(send_to(&sender, number), IBV_WC_REM_INV_REQ_ERR);
	struct ibv_async_event event;
	OK(ibv_get_async_event(other.context, &event));
	CHECK(event.event_type == IBV_EVENT_QP_REQ_ERR && event.element.qp == target);
	ibv_ack_async_event(&event);
	OK(ibv_destroy_qp(target));
	CHECK(!open_target(second, target_number));
	OK(ibv_close_xrcd(second));
	CHECK(!open_domain(&other, fd, 0));
}

/* The server leaves without tidying up, as soon as it has the message. */
static void exit_at_once(void)
{
	struct end end = server ? open_initiator() : open_end();
	uint32_t number = 0;
	if (!server) {
		struct ibv_xrcd *xrcd = open_domain(&end, -1, O_CREAT);
		make_target(&end, xrcd);
		make_srq(&end, xrcd, &number);
	}
	connect_remotely(&end);
	trade(&number, sizeof(number));
	EQUAL(server ? send_to(&end, number) : next_completion(end.cq).status, IBV_WC_SUCCESS);
	check_pattern(&end, 0, 0, 5000);
	_exit(0);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = { CASE(shared_domain), CASE(exit_at_once) };
	return run_case(cases, COUNT(cases), arguments);
}
