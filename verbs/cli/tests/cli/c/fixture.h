/*
 * What the C test programs share: checks, one end of a connection, and a side channel between two ends.
 *
 * A program is a table of cases. `PROGRAM CASE` runs one, as the server if it has two ends, and
 * `PROGRAM CASE ADDRESS` is its client. A failed check prints its line and exits with status 1.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define FAIL(...) (fprintf(stderr, "%s:%d: ", __func__, __LINE__), fprintf(stderr, __VA_ARGS__), exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false (errno %d)\n", #condition, errno))
#define EQUAL(actual, expected) ({ \
	long long actual_ = (actual), expected_ = (expected); \
	if (actual_ != expected_) \
		FAIL("%s is %lld, not %lld\n", #actual, actual_, expected_); \
})
#define OK(call) EQUAL(call, 0)

enum {
	BUFFER_BYTES = 1 << 16,
	DEPTH = 64,
	PATIENCE_SECONDS = 30,
	SIDE_CHANNEL_PORT = 18515,
	REMOTE_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS,
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		 IBV_QP_MAX_QP_RD_ATOMIC,
};

/* What one end tells the other. */
struct card {
	union ibv_gid gid;
	uint64_t address;
	uint32_t qp_num, rkey;
};

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buffer;
	/* The attributes of every transition. A case may change them before it connects. */
	struct ibv_qp_attr attr;
	struct card peer;
};

struct test_case {
	const char *name;
	void (*run)(void);
};
#define CASE(function) { #function, function }

/* The server's address, in a client. */
static const char *server;

static inline int run_case(const struct test_case *cases, size_t count, char **arguments)
{
	CHECK(arguments[1]);
	server = arguments[2];
	for (size_t index = 0; index < count; index++) {
		if (!strcmp(cases[index].name, arguments[1])) {
			cases[index].run();
			return 0;
		}
	}
	FAIL("there is no case %s\n", arguments[1]);
}

static inline struct ibv_context *open_context(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

static inline struct ibv_qp_init_attr_ex qp_shape(struct end *end)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.cap = { DEPTH, DEPTH, .max_send_sge = 4, .max_recv_sge = 4, .max_inline_data = 128 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
}

/* An end with an RC queue pair in RESET. */
static inline struct end end_on(struct ibv_context *context)
{
	struct end end = {
		.context = context,
		.attr = {
			.port_num = 1,
			.qp_access_flags = REMOTE_RIGHTS,
			.path_mtu = IBV_MTU_1024,
			.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 },
			.max_rd_atomic = 4,
			.max_dest_rd_atomic = 4,
			.min_rnr_timer = 12,
			.timeout = 17,
			.retry_cnt = 7,
			.rnr_retry = 7,
		},
	};
	CHECK(end.pd = ibv_alloc_pd(end.context));
	CHECK(end.channel = ibv_create_comp_channel(end.context));
	CHECK(end.cq = ibv_create_cq(end.context, 2 * DEPTH, NULL, end.channel, 0));
	CHECK(end.buffer = calloc(1, BUFFER_BYTES));
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER_BYTES, ALL_RIGHTS));
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	CHECK(end.qp = ibv_create_qp_ex(end.context, &shape));
	return end;
}

static inline struct end open_end(void)
{
	return end_on(open_context());
}

static inline void close_end(struct end *end)
{
	OK(ibv_destroy_qp(end->qp));
	OK(ibv_dereg_mr(end->mr));
	OK(ibv_destroy_cq(end->cq));
	OK(ibv_destroy_comp_channel(end->channel));
	OK(ibv_dealloc_pd(end->pd));
	OK(ibv_close_device(end->context));
}

static inline int move_to(struct end *end, enum ibv_qp_state state, int mask)
{
	end->attr.qp_state = state;
	return ibv_modify_qp(end->qp, &end->attr, mask);
}

static inline struct card card_of(struct end *end)
{
	struct card card = { .address = (uintptr_t)end->buffer, .qp_num = end->qp->qp_num, .rkey = end->mr->rkey };
	OK(ibv_query_gid(end->context, 1, 0, &card.gid));
	return card;
}

static inline void aim_at(struct end *end, struct card peer)
{
	end->peer = peer;
	end->attr.ah_attr.grh.dgid = peer.gid;
	end->attr.dest_qp_num = peer.qp_num;
}

static inline void connect_to(struct end *end, struct card peer)
{
	aim_at(end, peer);
	OK(move_to(end, IBV_QPS_INIT, TO_INIT));
	OK(move_to(end, IBV_QPS_RTR, TO_RTR));
	OK(move_to(end, IBV_QPS_RTS, TO_RTS));
}

/* Connects two ends of this process. */
static inline void connect_locally(struct end *one, struct end *other)
{
	connect_to(one, card_of(other));
	connect_to(other, card_of(one));
}

static inline int open_side_channel(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(SIDE_CHANNEL_PORT) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	if (server) {
		EQUAL(inet_pton(AF_INET, server, &address.sin_addr), 1);
		OK(connect(fd, (struct sockaddr *)&address, sizeof(address)));
		return fd;
	}
	OK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	OK(bind(fd, (struct sockaddr *)&address, sizeof(address)));
	OK(listen(fd, 1));
	int accepted = accept(fd, NULL, NULL);
	close(fd);
	return accepted;
}

/* Trades `bytes` with the other process. */
static inline void trade(void *data, size_t bytes)
{
	static int fd = -1;
	if (fd < 0)
		fd = open_side_channel();
	EQUAL(write(fd, data, bytes), bytes);
	EQUAL(recv(fd, data, bytes, MSG_WAITALL), bytes);
}

/* Waits until the other process has come as far. */
static inline void meet(void)
{
	trade(&(char){ 0 }, 1);
}

/* Connects to the other process's end. */
static inline void connect_remotely(struct end *end)
{
	struct card card = card_of(end);
	trade(&card, sizeof(card));
	connect_to(end, card);
	meet();
}

static inline struct ibv_sge piece(struct end *end, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)end->buffer + offset, length, end->mr->lkey };
}

static inline void post_receive(struct end *end)
{
	struct ibv_sge all = piece(end, 0, BUFFER_BYTES);
	struct ibv_recv_wr request = { .sg_list = &all, .num_sge = 1 }, *bad;
	OK(ibv_post_recv(end->qp, &request, &bad));
}

static inline void post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge local, unsigned flags)
{
	struct ibv_send_wr *bad, request = {
		.sg_list = &local,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = flags,
		.wr.rdma = { end->peer.address, end->peer.rkey },
	};
	OK(ibv_post_send(end->qp, &request, &bad));
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int count;
	for (time_t start = time(NULL); !(count = ibv_poll_cq(cq, 1, &completion)); usleep(100))
		CHECK(time(NULL) - start < PATIENCE_SECONDS);
	EQUAL(count, 1);
	return completion;
}

/* Posts a request for the buffer's first `length` bytes, and returns the status that it ends with. */
static inline int perform(struct end *end, enum ibv_wr_opcode opcode, uint32_t length)
{
	post(end, opcode, piece(end, 0, length), IBV_SEND_SIGNALED);
	return next_completion(end->cq).status;
}

/* Takes one message, which must have `length` bytes. */
static inline void receive(struct end *end, uint32_t length)
{
	post_receive(end);
	struct ibv_wc completion = next_completion(end->cq);
	EQUAL(completion.status, IBV_WC_SUCCESS);
	EQUAL(completion.opcode, IBV_WC_RECV);
	EQUAL(completion.byte_len, length);
}

static inline bool becomes_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, milliseconds) == 1;
}

static inline uint8_t pattern(size_t offset)
{
	return offset % 251 + 1;
}

static inline void fill(struct end *end)
{
	for (size_t offset = 0; offset < BUFFER_BYTES; offset++)
		end->buffer[offset] = pattern(offset);
}

/* Checks that `length` bytes at `offset` are those that fill() put at `from`. */
static inline void check_pattern(struct end *end, size_t offset, size_t from, size_t length)
{
	for (size_t index = 0; index < length; index++)
		EQUAL(end->buffer[offset + index], pattern(from + index));
}
