/* Questions about work requests, their failures, completions and events. */
#include "questions_verbs.h"

#include <pthread.h>
#include <sys/epoll.h>

enum { GRH_BYTES = 40, WRONG_KEY = 0x7fff00, ROOM = 2048 };

static struct ibv_ah *ah;
static struct ibv_sge data[64];
/* What `post` posts. A question may change it, and `data`, after `prepare`. */
static struct ibv_send_wr request;

#define SEND(opcode, bytes, ...) (prepare(opcode, bytes), ##__VA_ARGS__, NEED(!post()))

static void open_ends(enum ibv_qp_type type)
{
	open_end(&near, type);
	open_end(&far, type);
	near.attr.dest_qp_num = far.qp->qp_num;
	far.attr.dest_qp_num = near.qp->qp_num;
	NEED(ah = ibv_create_ah(pd, &own_vector));
}

static void join_ends(void)
{
	bring_to(&near, IBV_QPS_RTS);
	bring_to(&far, IBV_QPS_RTS);
}

/* Forgets the last two ends, and makes two more. The far one gets two receives. */
static void connect_ends(enum ibv_qp_type type, struct ibv_srq *srq, uint32_t room)
{
	near = (struct end){ 0 }, far = (struct end){ .srq = srq };
	open_ends(type);
	join_ends();
	post_receives(&far, room ? 2 : 0, room);
}

static void prepare(enum ibv_wr_opcode opcode, uint32_t bytes)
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

static int post(void)
{
	struct ibv_send_wr *refused;
	return errno = ibv_post_send(near.qp, &request, &refused);
}

static bool take(struct end *end, struct ibv_wc *completion, int within_ms)
{
	for (int waited = 0; ibv_poll_cq(end->cq, 1, completion) != 1; waited++) {
		if (waited == within_ms)
			return false;
		usleep(1000);
	}
	return true;
}

static struct ibv_wc succeed(struct end *end)
{
	struct ibv_wc completion;
	NEED(take(end, &completion, PATIENCE_MS) && completion.status == IBV_WC_SUCCESS);
	return completion;
}

static bool say_completion(struct end *end, int within_ms)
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

static void say_completions(struct end *end, int count)
{
	while (count-- && say_completion(end, PATIENCE_MS))
		;
}

/* Posts `request`, and says why that was refused or how it ended. */
static void say_outcome(void)
{
	post() ? SAY_CODE(errno) : say_completions(&near, 1);
}

/* The last completion may come just before the change of state. */
static void say_settled_state(struct end *end)
{
	for (int waited = 0; waited < QUIET_MS && attributes_of(end).qp_state == IBV_QPS_RTS; waited += 5)
		usleep(5000);
	say_state(attributes_of(end).qp_state);
}

static void say_events(int expected)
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

QUESTION(successful_completions)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	post_receives(&far, 1, ROOM);
	for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD; opcode++) {
		SEND(opcode, 8, request.imm_data = htonl(7));
		struct ibv_wc sent = succeed(&near);
		SAY("%d/%d", sent.opcode, opcode >= IBV_WR_RDMA_READ ? sent.byte_len : 0);
	}
	for (int count = 0; count < 3; count++) {
		struct ibv_wc got = succeed(&far);
		int immediate = got.wc_flags & IBV_WC_WITH_IMM ? ntohl(got.imm_data) : 0;
		SAY("%d/%d/%d", got.opcode, got.byte_len, immediate);
	}
}

QUESTION(datagram_and_its_reply_address)
{
	connect_ends(IBV_QPT_UD, NULL, ROOM);
	SEND(IBV_WR_SEND, 8);
	struct ibv_wc got = succeed(&far);
	struct ibv_ah_attr back;
	SAY("%d %x %d %x", got.byte_len, got.wc_flags & 0xf, got.pkey_index, far.buffer[20]);
	SAY_WHETHER(got.src_qp == near.qp->qp_num && got.qp_num == far.qp->qp_num);
	SAY_ERRNO(ibv_init_ah_from_wc(context, 1, &got, (struct ibv_grh *)far.buffer, &back));
	SAY_WHETHER(back.grh.sgid_index == own_vector.grh.sgid_index && !memcmp(&back, &own_vector, 16));
}

QUESTION(batches_and_extended_polling)
{
	open_ends(IBV_QPT_RC);
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = DEPTH });
	struct ibv_qp_init_attr_ex wanted = {
		NULL, ibv_cq_ex_to_cq(cq), near.cq, NULL, near.sizes, IBV_QPT_RC, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	NEED(cq && (near.qp = ibv_create_qp_ex(context, &wanted)));
	far.attr.dest_qp_num = near.qp->qp_num;
	join_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(near.qp);
	struct ibv_poll_cq_attr plain = { 0 };
	SAY_CODE(ibv_start_poll(cq, &plain));
	/* The first batch is dropped, and the second has too much data. */
	for (int batch = 1; batch <= 3; batch++) {
		ibv_wr_start(qp);
		qp->wr_id = batch, qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, far.mr->rkey, (uintptr_t)far.buffer);
		if (batch == 2)
			ibv_wr_set_inline_data(qp, near.buffer, BUFFER_BYTES);
		else
			ibv_wr_set_sge(qp, near.mr->lkey, (uintptr_t)near.buffer, 8);
		batch == 1 ? ibv_wr_abort(qp) : (void)SAY_CODE(ibv_wr_complete(qp));
	}
	for (int waited = 0; ibv_start_poll(cq, &plain); waited++)
		NEED(waited < PATIENCE_MS && !usleep(1000));
	SAY("%d %d", (int)cq->wr_id, cq->status);
	SAY_CODE(ibv_next_poll(cq));
}

QUESTION(no_bytes_need_no_key)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	NEED(!receive_into(&far, data, 0));
	SEND(IBV_WR_RDMA_WRITE, 0, request.wr.rdma.rkey = WRONG_KEY);
	SEND(IBV_WR_RDMA_READ, 0, request.wr.rdma.rkey = WRONG_KEY);
	SEND(IBV_WR_SEND, 0, request.num_sge = 1, data->lkey = WRONG_KEY);
	SEND(IBV_WR_RDMA_WRITE, 8, request.send_flags |= IBV_SEND_INLINE, data->lkey = WRONG_KEY);
	say_completions(&near, 4);
	say_completions(&far, 1);
}

QUESTION(posting_before_the_time)
{
	open_ends(IBV_QPT_RC);
	for (int state = IBV_QPS_RESET; state <= IBV_QPS_RTR; state++) {
		bring_to(&far, state);
		SAY_CODE(receive_into(&far, data, 0));
	}
}

QUESTION(sending_before_the_time)
{
	open_ends(IBV_QPT_RC);
	for (int state = IBV_QPS_RESET; state <= IBV_QPS_RTR; state++) {
		bring_to(&near, state);
		prepare(IBV_WR_SEND, 8);
		SAY_CODE(post());
	}
}

QUESTION(too_many_pieces_or_inline_bytes)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	SAY_CODE(receive_into(&far, data, far.sizes.max_recv_sge + 1));
	prepare(IBV_WR_RDMA_WRITE, near.sizes.max_inline_data + 1);
	request.send_flags |= IBV_SEND_INLINE;
	SAY_CODE(post());
	/* The first of a list goes, and the second is named. */
	prepare(IBV_WR_RDMA_WRITE, 8);
	struct ibv_send_wr second = request, *refused = NULL;
	second.num_sge = COUNT(data), request.next = &second;
	SAY_CODE(ibv_post_send(near.qp, &request, &refused));
	SAY_WHETHER(refused == &second);
	say_completions(&near, 1);
}

/* How many of at most 200 requests are taken. */
#define FILL(call) ({ \
	int count = 0; \
	while (count < 200 && !(call)) \
		count++; \
	count; \
})

QUESTION(full_queues)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	prepare(IBV_WR_SEND, 8);
	SAY_WHETHER(FILL(post()) >= DEPTH);
	SAY_CODE(errno);
	SAY_WHETHER(FILL(receive_into(&near, data, 1)) >= DEPTH);
	SAY_CODE(errno);
	near.srq = make_srq(DEPTH);
	SAY_WHETHER(FILL(receive_into(&near, data, 1)) >= DEPTH);
	SAY_CODE(errno);
}

QUESTION(send_slot_is_held_until_polled)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	prepare(IBV_WR_RDMA_WRITE, 8);
	SAY_WHETHER(FILL(post() && (usleep(2000 * QUIET_MS), post())) < 200);
}

QUESTION(own_receive_beside_srq)
{
	connect_ends(IBV_QPT_RC, make_srq(DEPTH), 0);
	far.srq = NULL;
	SAY_WHETHER(receive_into(&far, data, 1));
}

QUESTION(opcodes_that_the_service_lacks)
{
	int cases[][2] = { { IBV_QPT_UC, IBV_WR_RDMA_READ }, { IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD },
			   { IBV_QPT_UD, IBV_WR_RDMA_WRITE }, { IBV_QPT_RC, IBV_WR_TSO } };
	for (size_t index = 0; index < COUNT(cases); index++) {
		connect_ends(cases[index][0], NULL, 0);
		prepare(cases[index][1], 8);
		say_outcome();
	}
}

QUESTION(atomic_buffer_sizes)
{
	for (int bytes = 16; bytes >= 4; bytes /= 4) {
		connect_ends(IBV_QPT_RC, NULL, 0);
		prepare(IBV_WR_ATOMIC_FETCH_AND_ADD, bytes);
		say_outcome();
	}
}

QUESTION(atomic_out_of_line)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	prepare(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	request.wr.atomic.remote_addr += 4;
	say_outcome();
}

QUESTION(wrong_local_key)
{
	enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
	for (size_t index = 0; index < COUNT(types); index++) {
		connect_ends(types[index], NULL, ROOM);
		SEND(IBV_WR_SEND, 8, data->lkey = WRONG_KEY, request.send_flags = 0);
		SEND(IBV_WR_SEND, 8);
		say_completions(&near, 2);
	}
}

QUESTION(state_after_a_failed_datagram)
{
	connect_ends(IBV_QPT_UD, NULL, 0);
	SEND(IBV_WR_SEND, 8, data->lkey = WRONG_KEY);
	say_completions(&near, 1);
	say_settled_state(&near);
}

QUESTION(wrong_local_key_of_an_atomic)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	SEND(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, data->lkey = WRONG_KEY);
	say_completions(&near, 1);
	SAY("added %d", far.buffer[0]);
}

QUESTION(wrong_remote_key_or_range)
{
	for (int turn = 0; turn < 3; turn++) {
		connect_ends(IBV_QPT_RC, NULL, ROOM);
		if (turn == 0)
			SEND(IBV_WR_RDMA_WRITE, 8, request.wr.rdma.rkey = WRONG_KEY);
		else if (turn == 1)
			SEND(IBV_WR_RDMA_READ, 8, request.wr.rdma.remote_addr += BUFFER_BYTES - 4);
		else
			SEND(IBV_WR_ATOMIC_CMP_AND_SWP, 8, request.wr.atomic.rkey = WRONG_KEY);
		say_completions(&near, 1);
		say_completions(&far, 2);
		say_settled_state(&near);
		say_settled_state(&far);
	}
}

QUESTION(event_of_a_wrong_remote_key)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	SEND(IBV_WR_RDMA_WRITE, 8, request.wr.rdma.rkey = WRONG_KEY);
	say_completions(&near, 1);
	say_events(0);
}

/* A failure that reaches a receive, without a shared queue and then with one. */
static void say_failed_receive(enum ibv_wr_opcode opcode, uint32_t bytes, bool wrong_room, bool wrong_key)
{
	for (int shared = 0; shared < 2; shared++) {
		connect_ends(IBV_QPT_RC, shared ? make_srq(DEPTH) : NULL, 0);
		struct ibv_sge room = piece(&far, ROOM);
		room.lkey = wrong_room ? WRONG_KEY : room.lkey;
		NEED(!receive_into(&far, &room, 1) && !receive_into(&far, &room, 1));
		prepare(opcode, bytes);
		if (wrong_key)
			request.wr.rdma.rkey = request.invalidate_rkey = WRONG_KEY;
		say_outcome();
		say_events(shared);
		for (int count = 0; count < 2; count++)
			say_completion(&far, shared ? 0 : PATIENCE_MS);
		say_state(attributes_of(&far).qp_state);
	}
}

QUESTION(receive_too_short)
{
	say_failed_receive(IBV_WR_SEND, ROOM + 1, false, false);
}

QUESTION(receive_with_wrong_key)
{
	say_failed_receive(IBV_WR_SEND, 8, true, false);
}

QUESTION(write_with_immediate_and_wrong_key)
{
	say_failed_receive(IBV_WR_RDMA_WRITE_WITH_IMM, 8, false, true);
}

QUESTION(send_that_invalidates_a_wrong_key)
{
	say_failed_receive(IBV_WR_SEND_WITH_INV, 8, false, true);
}

QUESTION(right_that_the_qp_lacks)
{
	open_ends(IBV_QPT_RC);
	far.attr.qp_access_flags = 0;
	int opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	for (size_t index = 0; index < COUNT(opcodes); index++) {
		join_ends();
		prepare(opcodes[index], 8);
		say_outcome();
		say_settled_state(&far);
	}
}

QUESTION(read_without_responder_resources)
{
	open_ends(IBV_QPT_RC);
	far.attr.max_dest_rd_atomic = 0;
	join_ends();
	prepare(IBV_WR_RDMA_READ, 8);
	say_outcome();
}

QUESTION(retries_run_out)
{
	open_ends(IBV_QPT_RC);
	near.attr.rnr_retry = 1;
	join_ends();
	SEND(IBV_WR_SEND, 8);
	SEND(IBV_WR_SEND, 8);
	say_completions(&near, 2);
	near.attr.timeout = 10, near.attr.retry_cnt = 1;
	bring_to(&near, IBV_QPS_RTS);
	NEED(!move(&far, IBV_QPS_ERR));
	SEND(IBV_WR_SEND, 8);
	say_completions(&near, 1);
	say_events(0);
}

/* Follows a doubtful message with a good one of 4 bytes, and says what became of the first receive. */
static void say_what_arrives(void)
{
	struct ibv_wc got;
	say_outcome();
	SEND(IBV_WR_SEND, 4);
	if (take(&far, &got, PATIENCE_MS))
		SAY("far%d=%d/%d", (int)got.wr_id, got.status, got.status ? 0 : got.byte_len);
	say_state((usleep(1000 * QUIET_MS), attributes_of(&far).qp_state));
}

static void say_too_long(enum ibv_qp_type type, struct ibv_srq *srq)
{
	connect_ends(type, srq, 64);
	prepare(IBV_WR_SEND, 100);
	say_what_arrives();
}

QUESTION(ud_receive_too_short)
{
	say_too_long(IBV_QPT_UD, NULL);
}

QUESTION(ud_shared_receive_too_short)
{
	say_too_long(IBV_QPT_UD, make_srq(DEPTH));
}

QUESTION(uc_receive_too_short)
{
	say_too_long(IBV_QPT_UC, NULL);
}

QUESTION(unreliable_messages_with_wrong_keys)
{
	connect_ends(IBV_QPT_UC, NULL, ROOM);
	prepare(IBV_WR_RDMA_WRITE_WITH_IMM, 8);
	request.wr.rdma.rkey = WRONG_KEY;
	say_what_arrives();
	connect_ends(IBV_QPT_UD, NULL, ROOM);
	prepare(IBV_WR_SEND, 8);
	request.wr.ud.remote_qkey++;
	say_what_arrives();
}

QUESTION(top_bit_stands_for_the_senders_qkey)
{
	connect_ends(IBV_QPT_UD, NULL, ROOM);
	prepare(IBV_WR_SEND, 8);
	request.wr.ud.remote_qkey = 0x80000000;
	say_what_arrives();
}

QUESTION(datagram_above_the_mtu)
{
	connect_ends(IBV_QPT_UD, NULL, BUFFER_BYTES);
	prepare(IBV_WR_SEND, 4097);
	say_outcome();
}

QUESTION(address_handle_of_another_domain)
{
	connect_ends(IBV_QPT_UD, NULL, ROOM);
	NEED(ah = ibv_create_ah(ibv_alloc_pd(context), &own_vector));
	prepare(IBV_WR_SEND, 8);
	say_outcome();
}

/* Connects two ends, and prepares to bind a window over the near one's region. */
static struct ibv_mw *prepare_bind(enum ibv_mw_type type)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	struct ibv_mw *mw = ibv_alloc_mw(pd, type);
	NEED(mw);
	prepare(IBV_WR_BIND_MW, 0);
	request.bind_mw.mw = mw;
	request.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	request.bind_mw.bind_info = (struct ibv_mw_bind_info){ near.mr, (uintptr_t)near.buffer, 64, REMOTE_RIGHTS };
	return mw;
}

#define SAY_BIND(change) (prepare_bind(IBV_MW_TYPE_2), request.bind_mw.bind_info.change, say_outcome())

QUESTION(window_bound_and_invalidated)
{
	prepare_bind(IBV_MW_TYPE_2);
	uint32_t key = request.bind_mw.rkey;
	NEED(!post());
	SAY("%d", succeed(&near).opcode);
	SEND(IBV_WR_LOCAL_INV, 0, request.invalidate_rkey = key);
	SAY("%d", succeed(&near).opcode);
	prepare_bind(IBV_MW_TYPE_2);
	say_outcome();
	request.bind_mw.rkey = ibv_inc_rkey(request.bind_mw.rkey);
	say_outcome();
}

QUESTION(window_beyond_its_region)
{
	SAY_BIND(length = BUFFER_BYTES + 1);
	SAY_BIND(mr = ibv_reg_mr(pd, near.buffer, 64, IBV_ACCESS_LOCAL_WRITE));
	SAY_BIND(mr = ibv_reg_mr(pd, near.buffer, 64, IBV_ACCESS_MW_BIND));
}

QUESTION(window_of_no_bytes)
{
	SAY_BIND(length = 0);
}

QUESTION(window_over_a_zero_based_region)
{
	prepare_bind(IBV_MW_TYPE_2);
	struct ibv_mr *mr = ibv_reg_mr_iova(pd, near.buffer, 64, 0, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED);
	request.bind_mw.bind_info.mr = mr, request.bind_mw.bind_info.addr = 0;
	mr ? say_outcome() : (void)SAY("no region");
}

QUESTION(window_of_type_1)
{
	struct ibv_mw *mw = prepare_bind(IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED, request.bind_mw.bind_info };
	SAY_CODE(ibv_bind_mw(near.qp, mw, &bind));
	say_completions(&near, 1);
	bind.bind_info.length = 0;
	SAY_CODE(ibv_bind_mw(near.qp, mw, &bind));
	say_completions(&near, 1);
}

QUESTION(zero_based_window_of_type_1)
{
	struct ibv_mw *mw = prepare_bind(IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED, request.bind_mw.bind_info };
	bind.bind_info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	SAY_CODE(ibv_bind_mw(near.qp, mw, &bind));
}

QUESTION(invalidation_of_a_wrong_key)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	SEND(IBV_WR_LOCAL_INV, 0, request.invalidate_rkey = WRONG_KEY);
	say_completions(&near, 1);
}

QUESTION(flushes)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	post_receives(&near, 2, ROOM);
	SEND(IBV_WR_SEND, 8, request.send_flags = 0);
	NEED(!move(&near, IBV_QPS_ERR));
	/* The order between the two queues is open. */
	struct ibv_wc completion;
	for (int count = 0; count < 3; count++)
		SAY_WHETHER(take(&near, &completion, PATIENCE_MS) && completion.status == IBV_WC_WR_FLUSH_ERR &&
			    completion.qp_num == near.qp->qp_num);
	say_outcome();
	say_events(0);
}

QUESTION(receive_posted_after_the_error)
{
	connect_ends(IBV_QPT_RC, NULL, 1);
	NEED(!move(&far, IBV_QPS_ERR));
	say_completions(&far, 2);
	SAY_CODE(receive_into(&far, data, 0));
	say_completion(&far, QUIET_MS);
}

/* Leaves two completions in the far end's queue. */
static void deliver_two(void)
{
	for (int count = 0; count < 2; count++) {
		SEND(IBV_WR_SEND, 8);
		succeed(&near);
	}
	usleep(1000 * QUIET_MS / 4);
}

QUESTION(completions_of_a_destroyed_qp)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	NEED(!ibv_destroy_qp(far.qp));
	say_completion(&far, 0);
}

QUESTION(resize_keeps_completions)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	SAY_CODE(ibv_resize_cq(far.cq, 1));
	SAY_CODE(ibv_resize_cq(far.cq, 1000));
	say_completions(&far, 2);
}

QUESTION(cq_overrun)
{
	open_device();
	NEED(far.cq = ibv_create_cq(context, 1, NULL, NULL, 0));
	open_ends(IBV_QPT_UD);
	join_ends();
	post_receives(&far, far.cq->cqe + 1, ROOM);
	for (int count = 0; count <= far.cq->cqe; count++)
		SEND(IBV_WR_SEND, 8);
	say_events(1);
}

QUESTION(srq_limit_and_last_request)
{
	connect_ends(IBV_QPT_RC, make_srq(DEPTH), ROOM);
	post_receives(&far, 1, ROOM);
	struct ibv_srq_attr attr = { .srq_limit = 3 };
	NEED(!ibv_modify_srq(far.srq, &attr, IBV_SRQ_LIMIT));
	deliver_two();
	say_events(1);
	NEED(!ibv_query_srq(far.srq, &attr) && !move(&far, IBV_QPS_ERR));
	SAY("%d", attr.srq_limit);
	say_events(0);
}

QUESTION(first_packet_in_rtr)
{
	open_ends(IBV_QPT_RC);
	bring_to(&near, IBV_QPS_RTS);
	bring_to(&far, IBV_QPS_RTR);
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completions(&near, 1);
	say_events(0);
}

QUESTION(drained_send_queue)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	near.attr.en_sqd_async_notify = 1;
	NEED(!move_with(&near, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	say_events(1);
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completion(&near, QUIET_MS);
	SAY_CODE(move_with(&near, IBV_QPS_RTS, IBV_QP_STATE));
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completions(&near, 2);
}

/* Takes the far end's event, if one comes. */
static void say_notified(int within_ms)
{
	struct ibv_cq *cq;
	void *owner;
	bool came = is_readable(far.channel->fd, within_ms);
	SAY_WHETHER(came);
	if (came) {
		NEED(!ibv_get_cq_event(far.channel, &cq, &owner) && cq == far.cq && owner == &far);
		ibv_ack_cq_events(cq, 1);
	}
}

/* The two kinds of event, of which the same is asked. */
enum { COMPLETION, ASYNCHRONOUS };

static int descriptor(int kind)
{
	return kind == COMPLETION ? far.channel->fd : context->async_fd;
}

static void raise_event(int kind)
{
	post_receives(&far, 1, ROOM);
	if (kind == COMPLETION)
		NEED(!ibv_req_notify_cq(far.cq, 0));
	else
		NEED(!ibv_modify_srq(far.srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	SEND(IBV_WR_SEND, 8);
	succeed(&near);
	succeed(&far);
}

QUESTION(one_event_for_each_arming)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 0) && !ibv_req_notify_cq(far.cq, 0));
	deliver_two();
	say_notified(PATIENCE_MS);
	say_notified(0);
	succeed(&far), succeed(&far);
	raise_event(COMPLETION), raise_event(COMPLETION);
	say_notified(PATIENCE_MS);
	say_notified(PATIENCE_MS);
	say_notified(0);
}

QUESTION(arming_a_cq_that_has_entries)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	NEED(!ibv_req_notify_cq(far.cq, 0));
	say_notified(QUIET_MS);
}

QUESTION(solicited_events)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	post_receives(&far, 2, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 1));
	deliver_two();
	say_notified(0);
	SEND(IBV_WR_SEND, 8, request.send_flags |= IBV_SEND_SOLICITED);
	say_notified(PATIENCE_MS);
}

QUESTION(failure_counts_as_solicited)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 1) && !move(&far, IBV_QPS_ERR));
	say_completions(&far, 2);
	say_notified(QUIET_MS);
}

static int get_event(int kind)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	return kind ? ibv_get_async_event(context, &event) : ibv_get_cq_event(far.channel, &cq, &(void *){ 0 });
}

#define FOR_EACH_KIND \
	connect_ends(IBV_QPT_RC, make_srq(DEPTH), 0); \
	for (int kind = 0; kind < 2; kind++)

static void say_readiness(int kind)
{
	struct pollfd asked = { descriptor(kind), POLLIN | POLLOUT | POLLPRI };
	NEED(poll(&asked, 1, 0) >= 0);
	SAY("%x", asked.revents);
}

QUESTION(descriptors_under_poll)
{
	FOR_EACH_KIND {
		say_readiness(kind);
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
		say_readiness(kind);
		NEED(!get_event(kind));
		say_readiness(kind);
	}
}

QUESTION(descriptors_that_do_not_block)
{
	FOR_EACH_KIND {
		SAY("%x/%x", fcntl(descriptor(kind), F_GETFD), fcntl(descriptor(kind), F_GETFL) & O_NONBLOCK);
		NEED(!fcntl(descriptor(kind), F_SETFL, O_NONBLOCK));
		SAY_ERRNO(get_event(kind));
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
		SAY_ERRNO(get_event(kind));
		SAY_ERRNO(get_event(kind));
	}
}

QUESTION(descriptors_under_edge_triggered_epoll)
{
	FOR_EACH_KIND {
		int set = epoll_create1(0);
		struct epoll_event event = { EPOLLIN | EPOLLET };
		NEED(!epoll_ctl(set, EPOLL_CTL_ADD, descriptor(kind), &event));
		/* The second event comes while the first is still there. */
		for (int count = 0; count < 2; count++) {
			raise_event(kind);
			SAY("%d", epoll_wait(set, &event, 1, 5 * QUIET_MS));
			SAY("%d", epoll_wait(set, &event, 1, 0));
		}
	}
}

QUESTION(descriptors_raise_sigio)
{
	sigset_t set;
	sigemptyset(&set), sigaddset(&set, SIGIO), sigprocmask(SIG_BLOCK, &set, NULL);
	FOR_EACH_KIND {
		NEED(!fcntl(descriptor(kind), F_SETOWN, getpid()) && !fcntl(descriptor(kind), F_SETFL, O_ASYNC));
		for (int count = 0; count < 2; count++) {
			raise_event(kind);
			SAY_WHETHER(sigtimedwait(&set, NULL, &(struct timespec){ 0, 5000000 * QUIET_MS }) == SIGIO);
		}
	}
}

static void ignore(int signal)
{
}

static pthread_t waiter;

static void *interrupt_then_raise(void *kind)
{
	for (int count = 0; count < 5; count++) {
		usleep(1000 * QUIET_MS / 5);
		pthread_kill(waiter, SIGUSR1);
	}
	raise_event(*(int *)kind);
	return NULL;
}

QUESTION(waits_under_signals)
{
	waiter = pthread_self();
	FOR_EACH_KIND {
		for (int restart = 0; restart < 2; restart++) {
			struct sigaction action = { .sa_handler = ignore, .sa_flags = restart ? SA_RESTART : 0 };
			pthread_t thread;
			NEED(!sigaction(SIGUSR1, &action, NULL));
			NEED(!pthread_create(&thread, NULL, interrupt_then_raise, &kind));
			int code = get_event(kind) ? errno : 0;
			SAY_CODE(code);
			pthread_join(thread, NULL);
			NEED(!code || !get_event(kind));
		}
	}
}

QUESTION(events_of_a_destroyed_owner)
{
	FOR_EACH_KIND {
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
	}
	NEED(!ibv_destroy_qp(far.qp) && !ibv_destroy_cq(far.cq) && !ibv_destroy_srq(far.srq));
	SAY_WHETHER(is_readable(descriptor(COMPLETION), 0));
	SAY_WHETHER(is_readable(descriptor(ASYNCHRONOUS), 0));
}

static void *destroy_cq(void *unused)
{
	return (void *)(intptr_t)ibv_destroy_cq(far.cq);
}

QUESTION(destruction_waits_for_acknowledgement)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	raise_event(COMPLETION);
	pthread_t thread;
	NEED(!get_event(COMPLETION) && !ibv_destroy_qp(far.qp) && !pthread_create(&thread, NULL, destroy_cq, NULL));
	usleep(1000 * QUIET_MS);
	NEED(pthread_tryjoin_np(thread, NULL) == EBUSY);
	ibv_ack_cq_events(far.cq, 1);
	void *code;
	pthread_join(thread, &code);
	SAY_CODE((intptr_t)code);
}
