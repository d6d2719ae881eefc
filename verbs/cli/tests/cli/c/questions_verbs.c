/* Questions about the control calls of libibverbs: what they accept, and how they refuse the rest. */
#include "questions_verbs.h"

#include <sys/mman.h>

enum { NO_HANDLE = 0xdead00 };

static uint8_t memory[8192] __attribute__((aligned(4096)));

/* Tries the step up to `state` with one attribute changed. */
#define SAY_STEP(state, change) ({ \
	struct ibv_qp_attr usual = near.attr; \
	bring_to(&near, (state) - 1); \
	near.attr.change; \
	SAY_CODE(move(&near, state)); \
	near.attr = usual; \
})
#define SAY_QP(change) ({ \
	struct ibv_qp_init_attr wanted = shape(&near, IBV_QPT_RC); \
	wanted.change; \
	SAY_MADE(ibv_create_qp(pd, &wanted)); \
})
#define SAY_AH(change) ({ \
	struct ibv_ah_attr vector = own_vector; \
	vector.change; \
	SAY_MADE(ibv_create_ah(pd, &vector)); \
})
#define SAY_WITH_WRONG_HANDLE(object, call) ({ \
	(object)->handle ^= NO_HANDLE; \
	int code = (call); \
	SAY_CODE(code); \
	if (code) \
		(object)->handle ^= NO_HANDLE; \
})

QUESTION(names_of_values)
{
	SAY("%s, %s,", ibv_wc_status_str(IBV_WC_WR_FLUSH_ERR), ibv_wc_status_str(99));
	SAY("%s, %s,", ibv_event_type_str(IBV_EVENT_WQ_FATAL), ibv_node_type_str(IBV_NODE_UNKNOWN));
	SAY("%s,", ibv_port_state_str(IBV_PORT_ACTIVE));
	SAY("%d %d", ibv_rate_to_mbps(IBV_RATE_100_GBPS), ibv_rate_to_mult(IBV_RATE_100_GBPS));
	SAY("%d %d", mbps_to_ibv_rate(100000), mult_to_ibv_rate(16));
}

QUESTION(device_and_port)
{
	open_device();
	struct ibv_device_attr_ex extended;
	SAY_CODE(ibv_query_device_ex(context, NULL, &extended));
	SAY_WHETHER(extended.orig_attr.node_guid == ibv_get_device_guid(context->device));
	SAY("%s %d %d", ibv_port_state_str(port.state), port.link_layer, port.lid);
	for (int number = 0; number < 3; number++)
		SAY_CODE(ibv_query_port(context, number, &port));
}

QUESTION(port_requires_grh)
{
	open_device();
	SAY_WHETHER(port.flags & IBV_QPF_GRH_REQUIRED);
}

QUESTION(gid_indexes)
{
	open_device();
	union ibv_gid gid = own_vector.grh.dgid;
	SAY_ERRNO(ibv_query_gid(context, 1, port.gid_tbl_len - 1, &gid));
	SAY_WHETHER(gid.global.interface_id == 0);
	SAY_ERRNO(ibv_query_gid(context, 1, port.gid_tbl_len, &gid));
	SAY_ERRNO(ibv_query_gid(context, 1, -1, &gid));
	SAY_ERRNO(ibv_query_gid(context, 2, 0, &gid));
}

QUESTION(gid_entries)
{
	open_device();
	struct ibv_gid_entry entries[64];
	SAY_CODE(ibv_query_gid_ex(context, 1, port.gid_tbl_len - 1, entries, 0));
	SAY_CODE(ibv_query_gid_ex(context, 1, port.gid_tbl_len, entries, 0));
	SAY_CODE(ibv_query_gid_ex(context, 0, 0, entries, 0));
	SAY_CODE(ibv_query_gid_ex(context, 1, 0, entries, 2));
	SAY_WHETHER(ibv_query_gid_table(context, entries, COUNT(entries), 0) >= 2 && entries->ndev_ifindex);
	SAY_CODE(-ibv_query_gid_table(context, entries, 1, 0));
	SAY_CODE(-ibv_query_gid_table(context, entries, 0, 0));
	SAY_CODE(-ibv_query_gid_table(context, entries, COUNT(entries), 2));
}

QUESTION(pkey_indexes)
{
	open_device();
	__be16 key;
	SAY_ERRNO(ibv_query_pkey(context, 1, 0, &key));
	SAY("%x %d", key, ibv_get_pkey_index(context, 1, key));
	SAY_ERRNO(ibv_query_pkey(context, 1, port.pkey_tbl_len, &key));
	SAY_ERRNO(ibv_query_pkey(context, 2, 0, &key));
	SAY_ERRNO(ibv_get_pkey_index(context, 1, htons(0x8123)) < 0);
	SAY_ERRNO(ibv_get_pkey_index(context, 2, 0xffff) < 0);
}

QUESTION(objects_in_use)
{
	near.srq = make_srq(DEPTH);
	open_end(&near, IBV_QPT_RC);
	SAY_CODE(ibv_destroy_comp_channel(near.channel));
	SAY_CODE(ibv_destroy_cq(near.cq));
	SAY_CODE(ibv_destroy_srq(near.srq));
	SAY_CODE(ibv_dealloc_pd(pd));
	struct ibv_pd *with_ah = ibv_alloc_pd(context), *with_window = ibv_alloc_pd(context);
	NEED(ibv_create_ah(with_ah, &own_vector) && ibv_alloc_mw(with_window, IBV_MW_TYPE_1));
	SAY_CODE(ibv_dealloc_pd(with_ah));
	SAY_CODE(ibv_dealloc_pd(with_window));
	SAY_ERRNO(ibv_close_device(context));
}

QUESTION(refusals_set_errno_too)
{
	open_end(&near, IBV_QPT_RC);
	SAY_ERRNO((errno = 0, ibv_dealloc_pd(pd)));
	SAY_ERRNO((errno = 0, ibv_destroy_cq(near.cq)));
	SAY_ERRNO((errno = 0, ibv_modify_qp(near.qp, &near.attr, IBV_QP_STATE | IBV_QP_SQ_PSN)));
}

QUESTION(wrong_handle_in_destruction)
{
	open_device();
	struct ibv_pd *domain = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_srq *srq = make_srq(1);
	struct ibv_ah *ah = ibv_create_ah(pd, &own_vector);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	open_end(&near, IBV_QPT_RC);
	SAY_WITH_WRONG_HANDLE(domain, ibv_dealloc_pd(domain));
	SAY_WITH_WRONG_HANDLE(cq, ibv_destroy_cq(cq));
	SAY_WITH_WRONG_HANDLE(srq, ibv_destroy_srq(srq));
	SAY_WITH_WRONG_HANDLE(ah, ibv_destroy_ah(ah));
	SAY_WITH_WRONG_HANDLE(mw, ibv_dealloc_mw(mw));
	SAY_WITH_WRONG_HANDLE(near.mr, ibv_dereg_mr(near.mr));
	SAY_WITH_WRONG_HANDLE(near.qp, ibv_destroy_qp(near.qp));
}

QUESTION(wrong_handle_in_use)
{
	near.srq = make_srq(DEPTH);
	open_end(&near, IBV_QPT_RC);
	near.qp->handle ^= NO_HANDLE, near.srq->handle ^= NO_HANDLE, near.cq->handle ^= NO_HANDLE;
	SAY_CODE(move(&near, IBV_QPS_INIT));
	SAY_CODE(ibv_query_srq(near.srq, &(struct ibv_srq_attr){ 0 }));
	SAY_CODE(ibv_resize_cq(near.cq, 1000));
	SAY_QP(srq = NULL);
	pd->handle ^= NO_HANDLE;
	SAY_MADE(ibv_reg_mr(pd, memory, 64, 0));
	SAY_MADE(ibv_create_ah(pd, &own_vector));
}

QUESTION(objects_of_another_context)
{
	open_end(&near, IBV_QPT_RC);
	struct ibv_context *other = ibv_open_device(devices[0]);
	/* Handles are numbered in each context, so this one must be beyond those of the first. */
	struct ibv_cq *cq = NULL;
	for (int count = 0; count < 16; count++)
		NEED(cq = ibv_create_cq(other, 1, NULL, NULL, 0));
	SAY_WHETHER(ibv_create_qp(pd, &(struct ibv_qp_init_attr){ NULL, cq, cq, NULL, near.sizes, IBV_QPT_RC }));
	cq->context = context;
	SAY_CODE(ibv_destroy_cq(cq));
}

QUESTION(region_rights)
{
	open_device();
	int rights[] = { 0, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC,
			 IBV_ACCESS_MW_BIND, IBV_ACCESS_RELAXED_ORDERING, 1 << 29 };
	for (size_t index = 0; index < COUNT(rights); index++)
		SAY_MADE(ibv_reg_mr(pd, memory, 64, rights[index]));
}

QUESTION(zero_based_region)
{
	open_device();
	SAY_MADE(ibv_reg_mr(pd, memory, 64, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED));
}

QUESTION(region_with_unknown_right)
{
	open_device();
	SAY_MADE(ibv_reg_mr(pd, memory, 64, 1 << 15));
	SAY_MADE(ibv_reg_mr(pd, memory, 64, 1 << 30));
}

QUESTION(region_of_no_bytes)
{
	open_device();
	SAY_MADE(ibv_reg_mr(pd, memory, 0, ALL_RIGHTS));
	SAY_MADE(ibv_reg_mr(pd, NULL, 0, ALL_RIGHTS));
}

QUESTION(region_of_unfit_memory)
{
	open_device();
	uint8_t *pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	NEED(!mprotect(pages + 4096, 4096, PROT_NONE));
	SAY_MADE(ibv_reg_mr(pd, pages, 4096, IBV_ACCESS_REMOTE_READ));
	SAY_MADE(ibv_reg_mr(pd, pages, 4096, IBV_ACCESS_LOCAL_WRITE));
	SAY_MADE(ibv_reg_mr(pd, pages, 4096, IBV_ACCESS_MW_BIND));
	SAY_MADE(ibv_reg_mr(pd, pages, 8192, 0));
	SAY_MADE(ibv_reg_mr(pd, NULL, 4096, 0));
	SAY_MADE(ibv_reg_mr(pd, pages, SIZE_MAX, 0));
}

QUESTION(region_start_within_its_page)
{
	open_device();
	SAY_MADE(ibv_reg_mr_iova(pd, memory + 8, 64, 0x10008, ALL_RIGHTS));
	SAY_MADE(ibv_reg_mr_iova(pd, memory + 8, 64, 0x10000, ALL_RIGHTS));
}

static void say_reregistration(int changes, struct ibv_pd *domain, void *address, size_t bytes, int rights)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 64, ALL_RIGHTS);
	NEED(mr);
	int outcome = ibv_rereg_mr(mr, changes, domain, address, bytes, rights), code = outcome ? errno : 0;
	SAY("%d/%s", outcome, code_name(code));
}

QUESTION(rereg_rights_and_domain)
{
	open_device();
	say_reregistration(IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE);
	say_reregistration(IBV_REREG_MR_CHANGE_PD, ibv_alloc_pd(context), NULL, 0, 0);
}

QUESTION(rereg_other_memory)
{
	open_device();
	say_reregistration(IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory + 4096, 64, 0);
}

QUESTION(rereg_bad_input)
{
	open_device();
	say_reregistration(1 << 10, NULL, NULL, 0, 0);
	say_reregistration(IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, 0, 0);
	say_reregistration(IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 64, 0);
	say_reregistration(IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, IBV_ACCESS_LOCAL_WRITE);
}

QUESTION(rereg_refused_by_the_device)
{
	open_device();
	say_reregistration(0, NULL, NULL, 0, 0);
	say_reregistration(IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE);
}

QUESTION(window_types)
{
	open_device();
	for (int type = 0; type < 4; type++)
		SAY_MADE(ibv_alloc_mw(pd, type));
}

QUESTION(cq_sizes)
{
	open_device();
	int sizes[] = { 0, -1, 1, limits.max_cqe + 1 };
	for (size_t index = 0; index < COUNT(sizes); index++)
		SAY_MADE(ibv_create_cq(context, sizes[index], NULL, NULL, 0));
	struct ibv_cq *cq = ibv_create_cq(context, 10, NULL, NULL, 0);
	for (size_t index = 0; index < COUNT(sizes); index++)
		SAY_CODE(ibv_resize_cq(cq, sizes[index]));
}

QUESTION(cq_size_is_rounded_up)
{
	open_device();
	struct ibv_cq *cq = ibv_create_cq(context, 10, NULL, NULL, 0);
	SAY("%d %d", cq->cqe, ibv_create_cq(context, 16, NULL, NULL, 0)->cqe);
	NEED(!ibv_resize_cq(cq, 100));
	SAY("%d", cq->cqe);
}

QUESTION(cq_vectors)
{
	open_device();
	SAY_WHETHER(context->num_comp_vectors > 1 || sysconf(_SC_NPROCESSORS_ONLN) == 1);
	SAY_MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
	SAY_MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));
	SAY_MADE(ibv_create_cq(context, 1, NULL, NULL, -1));
}

QUESTION(channel_counts_its_queues)
{
	open_end(&near, IBV_QPT_RC);
	struct ibv_cq *second = ibv_create_cq(context, 1, NULL, near.channel, 0);
	SAY("%d", near.channel->refcnt);
	NEED(!ibv_destroy_cq(second));
	SAY("%d", near.channel->refcnt);
}

#define SAY_CQ_EX(...) SAY_MADE(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ 1, __VA_ARGS__ }))

QUESTION(extended_cq_options)
{
	open_device();
	SAY_CQ_EX(.wc_flags = IBV_WC_STANDARD_FLAGS);
	SAY_CQ_EX(.wc_flags = 1 << 30);
	SAY_CQ_EX(.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
}

QUESTION(extended_cq_that_ignores_overrun)
{
	open_device();
	SAY_CQ_EX(.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
}

QUESTION(qp_sizes_beyond_the_limits)
{
	open_end(&near, IBV_QPT_RC);
	SAY_QP(cap.max_send_wr = limits.max_qp_wr + 1);
	SAY_QP(cap.max_recv_wr = limits.max_qp_wr + 1);
	SAY_QP(cap.max_send_sge = limits.max_sge + 1);
	SAY_QP(cap.max_recv_sge = limits.max_sge + 1);
	SAY_QP(cap.max_inline_data = 1 << 16);
}

QUESTION(qp_sizes_within_the_limits)
{
	open_end(&near, IBV_QPT_RC);
	SAY_QP(cap = (struct ibv_qp_cap){ 0 });
	SAY_QP(cap.max_send_sge = limits.max_sge);
	SAY_QP(cap.max_inline_data = 512);
	near.srq = make_srq(DEPTH);
	SAY_QP(cap.max_recv_wr = limits.max_qp_wr + 1);
	SAY_QP(cap.max_recv_sge = limits.max_sge + 1);
}

QUESTION(queue_sizes_are_rounded_up)
{
	open_end(&near, IBV_QPT_RC);
	struct ibv_qp_init_attr wanted = shape(&near, IBV_QPT_RC);
	struct ibv_srq_init_attr shared = { .attr = { 10, 1 } };
	wanted.cap.max_send_wr = wanted.cap.max_recv_wr = 10;
	NEED((near.qp = ibv_create_qp(pd, &wanted)) && ibv_create_srq(pd, &shared));
	SAY_WHETHER(attributes_of(&near).cap.max_send_wr > 10);
	SAY_WHETHER(attributes_of(&near).cap.max_recv_wr > 10);
	SAY_WHETHER(shared.attr.max_wr > 10);
}

QUESTION(qp_of_unknown_type)
{
	open_end(&near, IBV_QPT_RC);
	SAY_QP(qp_type = 0);
	SAY_QP(qp_type = 77);
}

QUESTION(uc_qp_with_srq)
{
	near.srq = make_srq(DEPTH);
	open_end(&near, IBV_QPT_RC);
	SAY_QP(qp_type = IBV_QPT_UC);
}

QUESTION(extended_qp_options)
{
	open_end(&near, IBV_QPT_RC);
	SAY_WHETHER(ibv_qp_to_qp_ex(near.qp));
	struct ibv_qp_init_attr_ex wanted = {
		NULL, near.cq, near.cq, NULL, near.sizes, IBV_QPT_UD, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	uint64_t operations[] = { IBV_QP_EX_WITH_SEND, IBV_QP_EX_WITH_RDMA_WRITE, 1 << 30 };
	for (size_t index = 0; index < COUNT(operations); index++) {
		wanted.send_ops_flags = operations[index];
		SAY_MADE(ibv_create_qp_ex(context, &wanted));
	}
}

/* For each state, the states that a bare IBV_QP_STATE leads to, by their numbers. */
QUESTION(bare_transitions)
{
	open_end(&near, IBV_QPT_RC);
	for (int from = IBV_QPS_RESET; from <= IBV_QPS_ERR; from += from == IBV_QPS_SQD ? 2 : 1) {
		say_state(from);
		for (int to = IBV_QPS_RESET; to <= IBV_QPS_UNKNOWN; to++) {
			bring_to(&near, from > IBV_QPS_RTS ? IBV_QPS_RTS : from);
			NEED(from <= IBV_QPS_RTS || !move(&near, from));
			for (int tries = 0; tries < PATIENCE_MS && attributes_of(&near).sq_draining; tries++)
				usleep(1000);
			if (!move_with(&near, to, IBV_QP_STATE))
				SAY("%d", to);
		}
	}
}

/* For each step up, the attributes that it does without and those that it takes as well, as masks. */
static void say_masks(enum ibv_qp_type type)
{
	int unasked = IBV_QP_STATE | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
	open_end(&near, type);
	for (int step = IBV_QPS_INIT; step <= IBV_QPS_RTS + 1; step++) {
		int state = step > IBV_QPS_RTS ? IBV_QPS_RTS : step, optional = 0;
		int usual = step > IBV_QPS_RTS ? IBV_QP_STATE : mask_for(&near, state);
		near.attr.cur_qp_state = step - 1;
		bring_to(&near, step - 1);
		for (int flag = 1; flag <= IBV_QP_DEST_QPN; flag <<= 1) {
			if (!(flag & unasked) && !move_with(&near, state, usual ^ flag)) {
				optional |= flag;
				bring_to(&near, step - 1);
			}
		}
		SAY("%x+%x", optional & usual, optional & ~usual);
	}
}

QUESTION(masks_of_transitions)
{
	say_masks(IBV_QPT_RC);
	say_masks(IBV_QPT_UC);
	say_masks(IBV_QPT_UD);
}

QUESTION(mask_without_a_state)
{
	open_end(&near, IBV_QPT_RC);
	bring_to(&near, IBV_QPS_RTS);
	SAY_CODE(ibv_modify_qp(near.qp, &near.attr, IBV_QP_MIN_RNR_TIMER));
	SAY_CODE(ibv_modify_qp(near.qp, &near.attr, 0));
	SAY_CODE(ibv_modify_qp(near.qp, &near.attr, IBV_QP_TIMEOUT));
}

QUESTION(mask_with_capacities)
{
	open_end(&near, IBV_QPT_RC);
	near.attr.cap = near.sizes;
	SAY_CODE(move_with(&near, IBV_QPS_INIT, mask_for(&near, IBV_QPS_INIT) | IBV_QP_CAP));
}

QUESTION(mask_with_unknown_bit)
{
	open_end(&near, IBV_QPT_RC);
	SAY_CODE(move_with(&near, IBV_QPS_INIT, mask_for(&near, IBV_QPS_INIT) | 1 << 28));
}

QUESTION(bad_port_and_path)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_INIT, port_num = 0);
	SAY_STEP(IBV_QPS_INIT, port_num = 2);
	SAY_STEP(IBV_QPS_RTR, ah_attr.port_num = 0);
	SAY_STEP(IBV_QPS_RTR, ah_attr.is_global = 0);
	SAY_STEP(IBV_QPS_RTR, path_mtu = IBV_MTU_4096 + 1);
	say_state(attributes_of(&near).qp_state);
}

QUESTION(bad_pkey_index)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_INIT, pkey_index = port.pkey_tbl_len);
}

QUESTION(empty_source_gid)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_RTR, ah_attr.grh.sgid_index = 30);
	SAY_AH(grh.sgid_index = 30);
}

QUESTION(source_gid_of_other_family)
{
	open_end(&near, IBV_QPT_RC);
	int index = 0;
	for (union ibv_gid gid; !ibv_query_gid(context, 1, index, &gid) && gid.raw[0] != 0xfe;)
		index++;
	SAY_STEP(IBV_QPS_RTR, ah_attr.grh.sgid_index = index);
	SAY_AH(grh.sgid_index = index);
}

QUESTION(path_mtu_above_the_ports)
{
	open_end(&near, IBV_QPT_RC);
	NEED(port.active_mtu < IBV_MTU_4096);
	SAY_STEP(IBV_QPS_RTR, path_mtu = IBV_MTU_4096);
}

QUESTION(counts_wider_than_their_fields)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_RTS, retry_cnt = 8);
	SAY_STEP(IBV_QPS_RTS, rnr_retry = 8);
	SAY_STEP(IBV_QPS_RTR, min_rnr_timer = 32);
	SAY_STEP(IBV_QPS_RTR, rq_psn = ~0);
	SAY_STEP(IBV_QPS_RTR, dest_qp_num = 1 << 24 | 77);
	SAY_STEP(IBV_QPS_RTR, ah_attr.sl = 16);
	SAY_STEP(IBV_QPS_RTR, ah_attr.grh.flow_label = ~0);
	SAY_STEP(IBV_QPS_RTS, timeout = 32);
}

QUESTION(more_reads_than_the_limit)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_RTS, max_rd_atomic = limits.max_qp_init_rd_atom + 1);
}

QUESTION(more_responder_resources_than_the_limit)
{
	open_end(&near, IBV_QPT_RC);
	SAY_STEP(IBV_QPS_RTR, max_dest_rd_atomic = limits.max_qp_rd_atom + 1);
}

QUESTION(attributes_read_back)
{
	open_end(&near, IBV_QPT_RC);
	near.attr.sq_psn = 5, near.attr.rq_psn = 6, near.attr.ah_attr.grh.traffic_class = 0x68;
	bring_to(&near, IBV_QPS_RTS);
	struct ibv_qp_attr got = attributes_of(&near);
	SAY("%d %d %d %d %x", got.qp_state, got.cur_qp_state, got.path_mtu, got.port_num, got.qp_access_flags);
	SAY("%d %d %d %d", got.sq_psn, got.rq_psn, got.max_rd_atomic, got.max_dest_rd_atomic);
	SAY("%d %d %d %d", got.timeout, got.retry_cnt, got.rnr_retry, got.min_rnr_timer);
	SAY("%x", got.ah_attr.grh.traffic_class);
	SAY_WHETHER(got.dest_qp_num == near.qp->qp_num && !memcmp(&got.ah_attr, &own_vector, sizeof(union ibv_gid)));
}

QUESTION(hop_limit_read_back)
{
	open_end(&near, IBV_QPT_RC);
	near.attr.ah_attr.grh.hop_limit = 9;
	bring_to(&near, IBV_QPS_RTR);
	SAY("%d", attributes_of(&near).ah_attr.grh.hop_limit);
}

QUESTION(bad_address_handles)
{
	open_device();
	SAY_AH(is_global = 0);
	SAY_AH(port_num = 0);
	SAY_AH(port_num = 2);
	struct ibv_grh empty = { 0 };
	SAY_WHETHER(ibv_create_ah_from_wc(pd, &(struct ibv_wc){ .wc_flags = IBV_WC_GRH }, &empty, 1));
}

QUESTION(address_from_completion_without_grh)
{
	open_device();
	struct ibv_ah_attr vector;
	SAY("%d", ibv_init_ah_from_wc(context, 1, &(struct ibv_wc){ 0 }, &(struct ibv_grh){ 0 }, &vector));
}

#define SAY_SRQ(...) SAY_MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { __VA_ARGS__ } }))

QUESTION(srq_sizes)
{
	open_device();
	SAY_SRQ(0, 1);
	SAY_SRQ(1, 0);
	SAY_SRQ(limits.max_srq_wr + 1, 1);
	SAY_SRQ(1, limits.max_srq_sge + 1);
}

QUESTION(srq_changes)
{
	struct ibv_srq *srq = make_srq(DEPTH);
	struct ibv_srq_attr got;
	SAY_CODE(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 4 }, IBV_SRQ_LIMIT));
	SAY_CODE(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1000 }, IBV_SRQ_LIMIT));
	SAY_CODE(ibv_modify_srq(srq, &(struct ibv_srq_attr){ 0 }, IBV_SRQ_MAX_WR));
	SAY_CODE(ibv_modify_srq(srq, &(struct ibv_srq_attr){ 100 }, IBV_SRQ_MAX_WR));
	NEED(!ibv_query_srq(srq, &got));
	SAY("%d", got.srq_limit);
	SAY_WHETHER(got.max_wr >= 100);
}

static const union ibv_gid group = { { [10] = 0xff, 0xff, 239, 1, 2, 3 } };

QUESTION(multicast_membership)
{
	open_end(&near, IBV_QPT_UD);
	bring_to(&near, IBV_QPS_INIT);
	SAY_CODE(ibv_detach_mcast(near.qp, &group, 0));
	SAY_CODE(ibv_attach_mcast(near.qp, &group, 0));
	SAY_CODE(ibv_attach_mcast(near.qp, &group, 0));
	SAY_CODE(ibv_destroy_qp(near.qp));
	SAY_CODE(ibv_detach_mcast(near.qp, &group, 0));
	SAY_CODE(ibv_detach_mcast(near.qp, &group, 0));
	SAY_CODE(ibv_attach_mcast(near.qp, &own_vector.grh.dgid, 0));
	open_end(&far, IBV_QPT_RC);
	SAY_CODE(ibv_attach_mcast(far.qp, &group, 0));
}
