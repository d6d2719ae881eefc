/* Mistakes that users make. Each case checks the standard code; the test reads the line that explains it. */
#include "fixture.h"
#include <sys/mman.h>

/* An end in INIT, with attributes that would take it to RTR. */
static struct end ready_for_rtr(void)
{
	struct end end = open_end();
	aim_at(&end, card_of(&end));
	OK(move_to(&end, IBV_QPS_INIT, TO_INIT));
	return end;
}

static void refuse_rtr(struct end *end, int mask)
{
	EQUAL(move_to(end, IBV_QPS_RTR, mask), EINVAL);
	EQUAL(end->qp->state, IBV_QPS_INIT);
}

static void no_grh(void)
{
	struct end end = ready_for_rtr();
	end.attr.ah_attr.is_global = 0;
	refuse_rtr(&end, TO_RTR);
}

static void no_grh_for_ever(void)
{
	struct end end = ready_for_rtr();
	end.attr.ah_attr.is_global = 0;
	for (int attempt = 0; attempt < 10000; attempt++)
		refuse_rtr(&end, TO_RTR);
}

static void wrong_attributes(void)
{
	struct end end = ready_for_rtr();
	refuse_rtr(&end, (TO_RTR & ~IBV_QP_RQ_PSN & ~IBV_QP_MIN_RNR_TIMER) | IBV_QP_QKEY);
}

static void no_such_port(void)
{
	struct end end = open_end();
	end.attr.port_num = 2;
	EQUAL(move_to(&end, IBV_QPS_INIT, TO_INIT), EINVAL);
}

static void no_such_gid(void)
{
	struct end end = ready_for_rtr();
	end.attr.ah_attr.grh.sgid_index = 17;
	EQUAL(move_to(&end, IBV_QPS_RTR, TO_RTR), ENODATA);
}

static void large_mtu(void)
{
	struct end end = ready_for_rtr();
	end.attr.path_mtu = IBV_MTU_4096;
	refuse_rtr(&end, TO_RTR);
}

/* The host at `server` answers ARP and runs no RDMA. */
static void silent_peer(void)
{
	struct end end = open_end();
	struct card card = card_of(&end);
	EQUAL(inet_pton(AF_INET, server, &card.gid.raw[12]), 1);
	end.attr.timeout = 12;
	connect_to(&end, card);
	EQUAL(perform(&end, IBV_WR_SEND, 8), IBV_WC_RETRY_EXC_ERR);
}

static void vanished_peer(void)
{
	struct end end = open_end();
	end.attr.timeout = 15;
	connect_remotely(&end);
	if (server)
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	meet();
	if (!server)
		close_end(&end);
	meet();
	if (server)
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_RETRY_EXC_ERR);
}

static void refuse_write(struct end *end, uint32_t key_error, uint64_t offset)
{
	connect_remotely(end);
	end->peer.rkey ^= key_error;
	end->peer.address += offset;
	fill(end);
	meet();
	if (server)
		EQUAL(perform(end, IBV_WR_RDMA_WRITE, 8), IBV_WC_REM_ACCESS_ERR);
	meet();
	check_pattern(end, 0, 0, BUFFER_BYTES);
}

static void bad_remote_key(void)
{
	struct end end = open_end();
	refuse_write(&end, 0x5500, 0);
}

static void bad_remote_range(void)
{
	struct end end = open_end();
	refuse_write(&end, 0, BUFFER_BYTES - 4);
}

static void bad_remote_right(void)
{
	struct end end = open_end();
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER_BYTES, IBV_ACCESS_REMOTE_READ));
	refuse_write(&end, 0, 1);
}

static void bad_local_key(void)
{
	struct end end = open_end();
	struct ibv_sge local = piece(&end, 0, 8);
	connect_to(&end, card_of(&end));
	local.lkey = 0xbadbad;
	post(&end, IBV_WR_RDMA_WRITE, local, 0);
	EQUAL(next_completion(end.cq).status, IBV_WC_LOC_PROT_ERR);
}

/* Prints the address, for the test to look for in the explanation. */
static void refuse_registration(struct end *end, void *address, size_t length)
{
	printf("%p", address);
	CHECK(!ibv_reg_mr(end->pd, address, length, IBV_ACCESS_LOCAL_WRITE));
	EQUAL(errno, EFAULT);
}

static void unmapped_memory(void)
{
	struct end end = open_end();
	/* Far below where the kernel places anything that another thread might map meanwhile. */
	refuse_registration(&end, (void *)0x10000000, 4096);
}

static void read_only_memory(void)
{
	struct end end = open_end();
	void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(ibv_reg_mr(end.pd, page, 4096, IBV_ACCESS_REMOTE_READ));
	refuse_registration(&end, page, 4096);
}

/* What libraries do to learn about a device, none of which is a mistake. */
static void probing(void)
{
	struct end end = open_end();
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	union ibv_gid gid;
	shape.cap.max_inline_data = 1 << 20;
	CHECK(!ibv_create_qp_ex(end.context, &shape));
	shape = qp_shape(&end);
	shape.qp_type = IBV_QPT_RAW_PACKET;
	CHECK(!ibv_create_qp_ex(end.context, &shape));
	EQUAL(errno, EOPNOTSUPP);
	CHECK(!ibv_reg_dmabuf_mr(end.pd, 0, 4096, 0, -1, 0));
	OK(ibv_query_port(end.context, 1, &port));
	OK(ibv_query_gid(end.context, 1, port.gid_tbl_len - 1, &gid));
	EQUAL(gid.global.interface_id, 0);
	EQUAL(ibv_query_gid_ex(end.context, 1, port.gid_tbl_len - 1, &entry, 0), ENODATA);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = {
		CASE(no_grh), CASE(no_grh_for_ever), CASE(wrong_attributes), CASE(no_such_port), CASE(no_such_gid),
		CASE(large_mtu), CASE(silent_peer), CASE(vanished_peer), CASE(bad_remote_key), CASE(bad_remote_range),
		CASE(bad_remote_right), CASE(bad_local_key), CASE(unmapped_memory), CASE(read_only_memory), CASE(probing),
	};
	return run_case(cases, COUNT(cases), arguments);
}
