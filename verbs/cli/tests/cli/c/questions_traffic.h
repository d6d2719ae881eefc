/* Posting between the two ends, and saying what comes of it. */
#include "questions_verbs.h"

enum { GRH_BYTES = 40, WRONG_KEY = 0x7fff00, ROOM = 2048 };

static struct ibv_ah *ah;
static struct ibv_sge data[64];
/* What `post` posts. A question may change it, and `data`, after `prepare`. */
static struct ibv_send_wr request;

#define SEND(opcode, bytes, ...) (prepare(opcode, bytes), ##__VA_ARGS__, NEED(!post()))

static inline void open_ends(enum ibv_qp_type type)
{
	open_end(&near, type);
	open_end(&far, type);
	near.attr.dest_qp_num = far.qp->qp_num;
	far.attr.dest_qp_num = near.qp->qp_num;
	NEED(ah = ibv_create_ah(pd, &own_vector));
}

static inline void join_ends(void)
{
	bring_to(&near, IBV_QPS_RTS);
	bring_to(&far, IBV_QPS_RTS);
}

/* Forgets the last two ends, and makes two more. The far one gets two receives. */
static inline void connect_ends(enum ibv_qp_type type, struct ibv_srq *srq, uint32_t room)
{
	near = (struct end){ 0 }, far = (struct end){ .srq = srq };
	open_ends(type);
	join_ends();
	post_receives(&far, room ? 2 : 0, room);
}

static inline void prepare(enum ibv_wr_opcode opcode, uint32_t bytes)
{
	data[0] = piece(&near, bytes);
	request = (struct ibv_send_wr){ ++near.sends, NULL, data, bytes > 0, opcode, IBV_SEND_SIGNALED };
	if (near.qp->qp_type == IBV_QPT_UD)
		request.wr.ud = (typeof(request.wr.ud)){ ah, far.qp->qp_num, QUEUE_KEY };
	else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		request.wr.atomic = (typeof(request.wr.atomic)){ (uintptr_t)far.buffer, 1, 2, far.mr->rkey };
	else
		request.wr.rdma = (typeof(request.wr.rdma)){ (uintptr_t)far.buffer, far.mr->rkey };
}

static inline int post(void)
{
	struct ibv_send_wr *refused;
	return errno = ibv_post_send(near.qp, &request, &refused);
}

static inline bool take(struct end *end, struct ibv_wc *completion, int within_ms)
{
	for (int waited = 0; ibv_poll_cq(end->cq, 1, completion) != 1; waited++) {
		if (waited == within_ms)
			return false;
		usleep(1000);
	}
	return true;
}

static inline struct ibv_wc succeed(struct end *end)
{
	struct ibv_wc completion;
	NEED(take(end, &completion, PATIENCE_MS) && completion.status == IBV_WC_SUCCESS);
	return completion;
}

static inline bool say_completion(struct end *end, int within_ms)
{
	static const char *const names[] = {
		"SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR",
		"MW_BIND_ERR", "BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR", "REM_OP_ERR",
		"RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR",
	};
	struct ibv_wc completion;
	bool came = take(end, &completion, within_ms);
	if (came)
		SAY("%s%d=%s", end == &near ? "near" : "far", (int)completion.wr_id, NAME_IN(names, completion.status));
	else
		SAY("nothing");
	return came;
}

static inline void say_completions(struct end *end, int count)
{
	while (count-- && say_completion(end, PATIENCE_MS))
		;
}

/* Posts `request`, and says why that was refused or how it ended. */
static inline void say_outcome(void)
{
	post() ? SAY_CODE(errno) : say_completions(&near, 1);
}

/* The last completion may come just before the change of state. */
static inline void say_settled_state(struct end *end)
{
	for (int waited = 0; waited < QUIET_MS && attributes_of(end).qp_state == IBV_QPS_RTS; waited += 5)
		usleep(5000);
	say_state(attributes_of(end).qp_state);
}

static inline void say_events(int expected)
{
	static const char *const names[] = {
		"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "COMM_EST", "SQ_DRAINED",
		[IBV_EVENT_SRQ_ERR] = "SRQ_ERR", "SRQ_LIMIT_REACHED", "LAST_WQE_REACHED",
	};
	struct ibv_async_event event;
	for (int count = 0; count < 8; count++) {
		if (!is_readable(context->async_fd, count < expected ? PATIENCE_MS : QUIET_MS))
			break;
		NEED(!ibv_get_async_event(context, &event));
		SAY("%s%s", event.element.qp == near.qp ? "near=" : "", NAME_IN(names, event.event_type));
		ibv_ack_async_event(&event);
	}
	SAY("end");
}
