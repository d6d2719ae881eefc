/* The calls that rdma-core added after release 44. The installed headers may lack them, so each is found by its version. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define REFUSED(call, code) NEED(!(call) && errno == (code))

enum { IOVA = 1, ADDRESS = 2, DESCRIPTOR = 4, BUFFER = 32, SIZE = 3 * 4096 };

struct request {
	size_t length;
	int access;
	uint64_t mask, iova;
	void *address;
	int descriptor;
	uint64_t descriptor_offset;
	void *dma_handle, *buffer;
};

static void *find(const char *name, const char *version)
{
	void *function = dlvsym(RTLD_DEFAULT, name, version);
	if (!function)
		errx(1, "no %s@%s", name, version);
	return function;
}

static struct ibv_qp *connected_to_itself(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	NEED(qp);
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .ah_attr = { .is_global = 1, .port_num = 1 },
		.timeout = 14, .retry_cnt = 7,
	};
	NEED(!ibv_query_gid(pd->context, 1, 0, &a.ah_attr.grh.dgid));
	NEED(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	NEED(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					    IBV_QP_MAX_QP_RD_ATOMIC));
	return qp;
}

static enum ibv_wc_status write_to(struct ibv_qp *qp, struct ibv_mr *from, uint64_t address, uint32_t key)
{
	struct ibv_sge piece = { (uintptr_t)from->addr, from->length, from->lkey };
	struct ibv_send_wr *bad, request = {
		.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { address, key },
	};
	struct ibv_wc completion;
	NEED(!ibv_post_send(qp, &request, &bad));
	while (!ibv_poll_cq(qp->send_cq, 1, &completion))
		;
	return completion.status;
}

static void buffers(struct ibv_context *context)
{
	void *(*allocate)(struct ibv_pd *, size_t, void **) = find("ibv_alloc_buf", "IBVERBS_1.17");
	void (*release)(void *) = find("ibv_free_buf", "IBVERBS_1.17");
	struct ibv_mr *(*register_part)(struct ibv_pd *, void *, void *, size_t, int) = find("ibv_reg_buf_mr", "IBVERBS_1.17");
	struct ibv_mr *(*register_ex)(struct ibv_pd *, struct request *) = find("ibv_reg_mr_ex", "IBVERBS_1.15");
	int (*export)(void *) = find("ibv_export_buf_dmabuf_fd", "IBVERBS_1.18");
	struct ibv_pd *pd = ibv_alloc_pd(context), *other = ibv_alloc_pd(context);
	struct ibv_qp *qp = connected_to_itself(pd, ibv_create_cq(context, 4, NULL, NULL, 0));
	const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

	void *buffer;
	REFUSED(allocate(pd, 0, &buffer), EINVAL);
	REFUSED(allocate(pd, SIZE_MAX / 2, &buffer), ENOMEM);
	char *start = allocate(pd, SIZE, &buffer);
	NEED(start && (uintptr_t)start % 4096 == 0);
	NEED(export(buffer) == -1 && errno == ENODATA);
	REFUSED(register_part(other, buffer, start, SIZE, access), EINVAL);
	REFUSED(register_part(pd, buffer, start - 1, 2, access), EINVAL);
	REFUSED(register_part(pd, buffer, start + 1, SIZE, access), EINVAL);
	REFUSED(register_part(pd, buffer, start + 1, SIZE_MAX, access), EINVAL);
	REFUSED(register_ex(pd, &(struct request){ SIZE, access, 0 }), EINVAL);
	REFUSED(register_ex(pd, &(struct request){ SIZE, access, DESCRIPTOR }), EOPNOTSUPP);
	REFUSED(register_ex(pd, &(struct request){ SIZE + 1, access, ADDRESS | BUFFER, 0, start, .buffer = buffer }), EINVAL);

	char text[] = "carried";
	struct ibv_mr *from = register_ex(pd, &(struct request){ sizeof text, 0, ADDRESS, 0, text });
	struct ibv_mr *tail = register_part(pd, buffer, start + 4096, SIZE - 4096, access);
	struct ibv_mr *whole = register_ex(pd, &(struct request){ SIZE, access, IOVA | ADDRESS | BUFFER, 1 << 20, start, .buffer = buffer });
	NEED(from && tail && whole);
	NEED(write_to(qp, from, (uintptr_t)start + 5000, tail->rkey) == IBV_WC_SUCCESS && !strcmp(start + 5000, text));
	NEED(write_to(qp, from, (1 << 20) + 16, whole->rkey) == IBV_WC_SUCCESS && !strcmp(start + 16, text));

	release(buffer);
	NEED(start = allocate(pd, SIZE, &buffer));
	/* It is its own responder, whose failure flushes the request. */
	NEED(write_to(qp, from, 1 << 20, whole->rkey) == IBV_WC_WR_FLUSH_ERR && !*start);
}

static void speed(struct ibv_context *context)
{
	int (*query)(struct ibv_context *, uint32_t, uint64_t *) = find("ibv_query_port_speed", "IBVERBS_1.16");
	uint64_t speed;
	NEED(query(context, 2, &speed) == EINVAL && !query(context, 1, &speed));
	printf("%lu Mb/s\n", speed * 100);
}

static void refusals(struct ibv_context *context)
{
	void *(*dma_handle)(struct ibv_context *, void *) = find("ibv_alloc_dmah", "IBVERBS_1.15");
	void *(*counter)(struct ibv_context *, void *) = find("ibv_create_comp_cntr", "IBVERBS_1.18");
	int (*write_event)(void *, int, int, uint64_t) = find("rdma_write_cm_event", "RDMACM_1.4");
	REFUSED(dma_handle(context, NULL), EOPNOTSUPP);
	REFUSED(counter(context, NULL), EOPNOTSUPP);
	struct rdma_cm_id *id;
	NEED(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	NEED(write_event(id, 0, 0, 0) == -1 && errno == EOPNOTSUPP);
}

/* A verb that xroce has never heard of is found in the system's library. These two stand for such verbs. */
static void unknown_verbs(struct ibv_context *context)
{
	void *system = dlopen(strchr(getenv("LD_PRELOAD"), ':') + 1, RTLD_NOW | RTLD_NOLOAD);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	NEED(system && cq);
	__typeof__(ibv_alloc_pd) *allocate = dlsym(system, "ibv_alloc_pd");
	__typeof__(ibv_resize_cq) *resize = dlsym(system, "ibv_resize_cq");
	REFUSED(allocate(context), EOPNOTSUPP);
	NEED(resize(cq, 8) == EOPNOTSUPP);
}

int main(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context;
	NEED(list && *list && (context = ibv_open_device(*list)));
	buffers(context);
	speed(context);
	refusals(context);
	unknown_verbs(context);
	return 0;
}
