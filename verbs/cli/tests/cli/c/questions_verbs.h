/* What the questions about libibverbs share: the first device, and two ends that talk to each other on it. */
#include "questions.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define SAY_WHETHER(condition) SAY("%s", (condition) ? "yes" : "no")
#define NAME_IN(names, value) ((size_t)(value) < COUNT(names) && names[value] ? names[value] : "unknown")

enum {
	BUFFER_BYTES = 1 << 14,
	DEPTH = 16,
	QUEUE_KEY = 0x1234,
	/* How long to wait for what should come, and for what should not. */
	PATIENCE_MS = 3000,
	QUIET_MS = 100,
	REMOTE_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS | IBV_ACCESS_MW_BIND,
};

struct end {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	/* A question may set this before it opens the end. */
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buffer;
	/* The attributes of every transition. A question may change them before it connects. */
	struct ibv_qp_attr attr;
	/* The real ones. */
	struct ibv_qp_cap sizes;
	/* Requests are numbered from 1 in each queue. */
	int sends, receives;
};

static struct ibv_device **devices;
static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_port_attr port;
static struct ibv_pd *pd;
static struct ibv_ah_attr own_vector = { .is_global = 1, .port_num = 1, .grh.hop_limit = 64 };
/* The one that sends, and the one that receives. */
static struct end near, far;

/* Once for all questions, since loading the providers is slow in a guest. */
__attribute__((constructor)) static void list_devices(void)
{
	devices = ibv_get_device_list(NULL);
}

static inline void open_device(void)
{
	if (context)
		return;
	NEED(devices && devices[0] && (context = ibv_open_device(devices[0])));
	NEED(!ibv_query_device(context, &limits) && !ibv_query_port(context, 1, &port));
	NEED(pd = ibv_alloc_pd(context));
	union ibv_gid *gid = &own_vector.grh.dgid;
	gid->raw[10] = gid->raw[11] = 0xff;
	NEED(inet_pton(AF_INET, own_address, gid->raw + 12) == 1);
	for (int index = 0; index < port.gid_tbl_len; index++) {
		struct ibv_gid_entry entry;
		own_vector.grh.sgid_index = index;
		if (!ibv_query_gid_ex(context, 1, index, &entry, 0) && entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
		    !memcmp(&entry.gid, gid, sizeof(*gid)))
			return;
	}
	NEED(!"find the GID");
}

static inline struct ibv_srq *make_srq(int depth)
{
	open_device();
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, 2 } });
	NEED(srq);
	return srq;
}

static inline struct ibv_qp_init_attr shape(struct end *end, enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.srq = end->srq,
		.cap = { DEPTH, DEPTH, .max_send_sge = 2, .max_recv_sge = 2, .max_inline_data = 64 },
		.qp_type = type,
	};
}

/* Leaves its queue pair in RESET. */
static inline void open_end(struct end *end, enum ibv_qp_type type)
{
	open_device();
	NEED(end->buffer = memset(aligned_alloc(4096, BUFFER_BYTES), 0, BUFFER_BYTES));
	NEED(end->mr = ibv_reg_mr(pd, end->buffer, BUFFER_BYTES, ALL_RIGHTS));
	NEED(end->channel = ibv_create_comp_channel(context));
	NEED(end->cq = end->cq ?: ibv_create_cq(context, 16 * DEPTH, end, end->channel, 0));
	struct ibv_qp_init_attr wanted = shape(end, type);
	NEED(end->qp = ibv_create_qp(pd, &wanted));
	end->sizes = wanted.cap;
	end->attr = (struct ibv_qp_attr){
		.port_num = 1, .qp_access_flags = REMOTE_RIGHTS, .qkey = QUEUE_KEY, .ah_attr = own_vector,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = end->qp->qp_num, .max_rd_atomic = 4,
		.max_dest_rd_atomic = 4, .min_rnr_timer = 12, .timeout = 16, .retry_cnt = 7, .rnr_retry = 7,
	};
}

/* The least that the step up to `state` needs. */
static inline int mask_for(struct end *end, enum ibv_qp_state state)
{
	int datagram = end->qp->qp_type == IBV_QPT_UD, reliable = end->qp->qp_type == IBV_QPT_RC;
	int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	case IBV_QPS_RTR:
		return IBV_QP_STATE | (datagram ? 0 : path) | (reliable ? responder : 0);
	case IBV_QPS_RTS:
		return IBV_QP_STATE | IBV_QP_SQ_PSN | (reliable ? requester : 0);
	default:
		return IBV_QP_STATE;
	}
}

static inline int move_with(struct end *end, enum ibv_qp_state state, int mask)
{
	end->attr.qp_state = state;
	return errno = ibv_modify_qp(end->qp, &end->attr, mask);
}

static inline int move(struct end *end, enum ibv_qp_state state)
{
	return move_with(end, state, mask_for(end, state));
}

/* By way of RESET. */
static inline void bring_to(struct end *end, enum ibv_qp_state last)
{
	for (enum ibv_qp_state state = IBV_QPS_RESET; state <= last; state++)
		NEED(!move(end, state));
}

static inline struct ibv_qp_attr attributes_of(struct end *end)
{
	struct ibv_qp_attr attr;
	NEED(!ibv_query_qp(end->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){ 0 }));
	return attr;
}

static inline void say_state(enum ibv_qp_state state)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	SAY("%s", NAME_IN(names, state));
}

static inline struct ibv_sge piece(struct end *end, uint32_t bytes)
{
	return (struct ibv_sge){ (uintptr_t)end->buffer, bytes, end->mr->lkey };
}

static inline int receive_into(struct end *end, struct ibv_sge *pieces, int count)
{
	struct ibv_recv_wr request = { ++end->receives, .sg_list = pieces, .num_sge = count }, *refused;
	return errno = end->srq ? ibv_post_srq_recv(end->srq, &request, &refused) :
				  ibv_post_recv(end->qp, &request, &refused);
}

static inline void post_receives(struct end *end, int count, uint32_t bytes)
{
	struct ibv_sge room = piece(end, bytes);
	while (count--)
		NEED(!receive_into(end, &room, 1));
}

static inline bool is_readable(int descriptor, int within_ms)
{
	return poll(&(struct pollfd){ descriptor, POLLIN }, 1, within_ms) == 1;
}
