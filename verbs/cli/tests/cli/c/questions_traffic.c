/* Questions about work requests and their failures. */
#include "questions_traffic.h"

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
		batch == 1 ? ibv_wr_abort(qp) : (void)SAY_WHETHER(ibv_wr_complete(qp));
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
