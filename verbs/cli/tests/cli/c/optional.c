/* The verbs that a device may lack: timestamps, moderation, parent domains, device memory, paging on demand and ECE. */
#include "fixture.h"
#include <sys/mman.h>

enum { PAGE = 4096, MILLISECOND = 1000 * 1000 };

static struct ibv_device_attr_ex device_attributes(struct end *end)
{
	struct ibv_device_attr_ex attributes;
	OK(ibv_query_device_ex(end->context, NULL, &attributes));
	return attributes;
}

static struct end responder;

/* Gives the end a new queue pair in its present domain and completion queue, and connects it to another there. */
static void reconnect(struct end *end)
{
	struct ibv_qp_init_attr_ex shape = qp_shape(end);
	OK(ibv_destroy_qp(end->qp));
	CHECK(end->qp = ibv_create_qp_ex(end->context, &shape));
	if (responder.qp)
		OK(ibv_destroy_qp(responder.qp));
	responder = *end;
	CHECK(responder.qp = ibv_create_qp_ex(end->context, &shape));
	connect_locally(end, &responder);
}

static struct end looped_end(void)
{
	struct end end = open_end();
	reconnect(&end);
	fill(&end);
	return end;
}

static int access_at(struct end *end, enum ibv_wr_opcode opcode, struct ibv_mr *mr, void *address, uint32_t length)
{
	end->peer.rkey = mr->rkey, end->peer.address = (uintptr_t)address;
	int status = perform(end, opcode, length);
	if (status)
		reconnect(end);
	return status;
}

static uint64_t nanoseconds(clockid_t clock)
{
	struct timespec now;
	OK(clock_gettime(clock, &now));
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static uint64_t device_clock(struct end *end)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	OK(ibv_query_rt_values_ex(end->context, &values));
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

/* A timestamp tells when the request completed, however late it is polled. */
static void timestamps(void)
{
	struct end end = open_end();
	struct ibv_cq_init_attr_ex shape = {
		.cqe = 4,
		.channel = end.channel,
		.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &shape);
	CHECK(cq && device_attributes(&end).completion_timestamp_mask == UINT64_MAX);
	end.cq = ibv_cq_ex_to_cq(cq);
	reconnect(&end);
	OK(ibv_req_notify_cq(end.cq, 0));
	uint64_t wall_before = nanoseconds(CLOCK_REALTIME), before = device_clock(&end);
	post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, 8), IBV_SEND_SIGNALED);
	CHECK(becomes_readable(end.channel->fd, 1000 * PATIENCE_SECONDS));
	uint64_t after = device_clock(&end), wall_after = nanoseconds(CLOCK_REALTIME);
	usleep(200 * 1000);
	CHECK(device_clock(&end) - after >= 200 * device_attributes(&end).hca_core_clock);
	OK(ibv_resize_cq(end.cq, 100));
	OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	uint64_t stamp = ibv_wc_read_completion_ts(cq), wall = ibv_wc_read_completion_wallclock_ns(cq);
	ibv_end_poll(cq);
	CHECK(before < stamp && stamp < after);
	CHECK(wall_before < wall && wall < wall_after + 100 * MILLISECOND);
	EQUAL(access_at(&end, IBV_WR_RDMA_WRITE, end.mr, NULL, 8), IBV_WC_REM_ACCESS_ERR);
}

/* Arms the queue, completes so many requests, and returns how long their event took. */
static uint64_t time_to_event(struct end *end, int count, int period, int requests)
{
	struct ibv_cq *cq;
	OK(ibv_modify_cq(end->cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { count, period } }));
	OK(ibv_req_notify_cq(end->cq, 0));
	uint64_t start = nanoseconds(CLOCK_MONOTONIC);
	while (requests--)
		EQUAL(perform(end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	CHECK(becomes_readable(end->channel->fd, 1000 * PATIENCE_SECONDS));
	uint64_t waited = nanoseconds(CLOCK_MONOTONIC) - start;
	OK(ibv_get_cq_event(end->channel, &cq, &(void *){ 0 }));
	ibv_ack_cq_events(cq, 1);
	return waited;
}

static bool is_ever_prompt(struct end *end, int count, int period, int requests)
{
	for (int attempt = 0; attempt < 100; attempt++)
		if (time_to_event(end, count, period, requests) < 50 * MILLISECOND)
			return true;
	return false;
}

static void moderation(void)
{
	struct end end = looped_end();
	CHECK(device_attributes(&end).cq_mod_caps.max_cq_period >= 60000);
	for (int round = 0; round < 2; round++) {
		CHECK(time_to_event(&end, 4, 60000, 3) >= 60 * MILLISECOND);
		CHECK(is_ever_prompt(&end, 4, 60000, 4));
	}
	CHECK(time_to_event(&end, 0, 60000, 9) >= 60 * MILLISECOND);
	CHECK(is_ever_prompt(&end, 0, 0, 1));
	CHECK(!becomes_readable(end.channel->fd, 100));
	OK(ibv_destroy_qp(responder.qp));
	close_end(&end);
}

static void parent_domain(void)
{
	struct end end = open_end();
	struct ibv_pd *pd = end.pd;
	struct ibv_td *td = ibv_alloc_td(end.context, &(struct ibv_td_init_attr){ 0 });
	struct ibv_parent_domain_init_attr parts = { pd, td, IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS };
	CHECK(td && !ibv_alloc_parent_domain(end.context, &parts) && errno == EOPNOTSUPP);
	parts.comp_mask = 0;
	CHECK(end.pd = ibv_alloc_parent_domain(end.context, &parts));
	struct ibv_cq_init_attr_ex shape = { .cqe = 4, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = pd };
	CHECK(!ibv_create_cq_ex(end.context, &shape) && errno == EINVAL);
	shape.parent_domain = end.pd;
	CHECK(end.cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(end.context, &shape)));
	/* The queue pair is the parent's, and the region the plain domain's. */
	reconnect(&end);
	EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	OK(ibv_dereg_mr(end.mr) || ibv_destroy_qp(end.qp) || ibv_destroy_qp(responder.qp));
	EQUAL(ibv_dealloc_pd(end.pd), EBUSY);
	OK(ibv_destroy_cq(end.cq));
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	EQUAL(ibv_dealloc_td(td), EBUSY);
	OK(ibv_dealloc_pd(end.pd) || ibv_dealloc_td(td) || ibv_dealloc_pd(pd));
}

static void device_memory(void)
{
	struct end end = looped_end();
	struct ibv_alloc_dm_attr all = { .length = device_attributes(&end).max_dm_size };
	struct ibv_dm *dm = ibv_alloc_dm(end.context, &all);
	CHECK(dm && !ibv_alloc_dm(end.context, &(struct ibv_alloc_dm_attr){ .length = 4 }) && errno == ENOMEM);
	CHECK(!ibv_reg_dm_mr(end.pd, dm, 64, 128, ALL_RIGHTS) && errno == EINVAL);
	struct ibv_mr *mr = ibv_reg_dm_mr(end.pd, dm, 64, 128, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED);
	CHECK(mr);
	EQUAL(access_at(&end, IBV_WR_RDMA_WRITE, mr, (void *)8, 120), IBV_WC_SUCCESS);
	EQUAL(access_at(&end, IBV_WR_RDMA_WRITE, mr, (void *)9, 120), IBV_WC_REM_ACCESS_ERR);
	OK(ibv_memcpy_from_dm(end.buffer + 1000, dm, 72, 120));
	check_pattern(&end, 1000, 0, 120);
	OK(ibv_memcpy_to_dm(dm, 64, end.buffer + 300, 128));
	EQUAL(access_at(&end, IBV_WR_RDMA_READ, mr, NULL, 128), IBV_WC_SUCCESS);
	check_pattern(&end, 0, 300, 128);
	EQUAL(ibv_memcpy_to_dm(dm, all.length - 4, end.buffer, 8), EFAULT);
	EQUAL(ibv_free_dm(dm), EBUSY);
	OK(ibv_dereg_mr(mr) || ibv_free_dm(dm));
	/* Closing a context frees what it has. */
	CHECK(ibv_alloc_dm(end.context, &all));
	OK(ibv_close_device(end.context));
	CHECK(ibv_alloc_dm(open_context(), &all));
}

static uint8_t *map(void *address, size_t bytes)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
	void *start = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

static bool is_resident(void *page)
{
	unsigned char state;
	OK(mincore(page, PAGE, &state));
	return state & 1;
}

/* The middle of three pages is replaced, protected and unmapped under a region that has them all. */
static void follow_mappings(struct end *end, struct ibv_mr *mr, uint8_t *page)
{
	CHECK(mr && !is_resident(page));
	for (int round = 0; round < 2; round++) {
		EQUAL(access_at(end, IBV_WR_RDMA_WRITE, mr, page, PAGE), IBV_WC_SUCCESS);
		OK(memcmp(page, end->buffer, PAGE));
		OK(mprotect(page, PAGE, PROT_READ));
		EQUAL(access_at(end, IBV_WR_RDMA_WRITE, mr, page, 8), IBV_WC_REM_ACCESS_ERR);
		EQUAL(access_at(end, IBV_WR_RDMA_READ, mr, page, 8), IBV_WC_SUCCESS);
		OK(munmap(page, PAGE));
		EQUAL(access_at(end, IBV_WR_RDMA_WRITE, mr, page - PAGE, 3 * PAGE), IBV_WC_REM_ACCESS_ERR);
		EQUAL(access_at(end, IBV_WR_RDMA_READ, mr, page - PAGE, 3 * PAGE), IBV_WC_REM_ACCESS_ERR);
		post(end, IBV_WR_RDMA_WRITE, (struct ibv_sge){ (uintptr_t)page, 8, mr->lkey }, 0);
		EQUAL(next_completion(end->cq).status, IBV_WC_LOC_PROT_ERR);
		reconnect(end);
		map(page, PAGE);
	}
}

static void on_demand(void)
{
	struct end end = looped_end();
	uint8_t *pages = map(NULL, 3 * PAGE);
	struct ibv_mr *mr = ibv_reg_mr(end.pd, pages, 3 * PAGE, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND);
	follow_mappings(&end, mr, pages + PAGE);
	/* It stays on demand when only its memory changes. */
	pages = map(NULL, 3 * PAGE);
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages, 3 * PAGE, 0));
	follow_mappings(&end, mr, pages + PAGE);
}

static void implicit(void)
{
	struct end end = looped_end();
	CHECK(device_attributes(&end).odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT);
	struct ibv_mr *mr = ibv_reg_mr(end.pd, NULL, SIZE_MAX, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND);
	follow_mappings(&end, mr, map(NULL, 3 * PAGE) + PAGE);
	uintptr_t nowhere[] = { 0, 1ull << 55, (1ull << 63) - 8, -2 * PAGE, -8 };
	for (size_t index = 0; index < COUNT(nowhere); index++) {
		EQUAL(access_at(&end, IBV_WR_RDMA_WRITE, mr, (void *)nowhere[index], PAGE), IBV_WC_REM_ACCESS_ERR);
		EQUAL(access_at(&end, IBV_WR_RDMA_READ, mr, (void *)nowhere[index], PAGE), IBV_WC_REM_ACCESS_ERR);
	}
}

static void prefetch(void)
{
	struct end end = open_end();
	uint8_t *pages = map(NULL, 4 * PAGE);
	struct ibv_mr *mr = ibv_reg_mr(end.pd, pages, 4 * PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND);
	struct ibv_mr *read_only = ibv_reg_mr(end.pd, pages, 4 * PAGE, IBV_ACCESS_ON_DEMAND);
	CHECK(mr && read_only && !munmap(pages + 3 * PAGE, PAGE));
#define ADVISE(advice, flags, page, key) \
	ibv_advise_mr(end.pd, IBV_ADVISE_MR_ADVICE_##advice, flags, &(struct ibv_sge){ (uintptr_t)pages + (page) * PAGE + 1, 8, key }, 1)
	OK(ADVISE(PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, 0, mr->lkey));
	OK(ADVISE(PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, 1, mr->lkey));
	CHECK(!is_resident(pages) && is_resident(pages + PAGE) && !is_resident(pages + 2 * PAGE));
	OK(ADVISE(PREFETCH, 0, 3, mr->lkey));
	EQUAL(ADVISE(PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, 3, mr->lkey), EFAULT);
	EQUAL(ADVISE(PREFETCH, 0, 4, mr->lkey), EFAULT);
	EQUAL(ADVISE(PREFETCH_WRITE, 0, 0, read_only->lkey), EPERM);
	EQUAL(ADVISE(PREFETCH, 0, 0, end.mr->lkey), EINVAL);
	EQUAL(ADVISE(PREFETCH, 0, 0, 0), ENOENT);
}

static void ece(void)
{
	struct end end = open_end();
	struct ibv_ece own, wanted;
	OK(ibv_query_ece(end.qp, &own));
	CHECK(own.vendor_id == device_attributes(&end).orig_attr.vendor_id && own.options == 1);
#define ACCEPTED(vendor, options_) \
	(wanted = (struct ibv_ece){ vendor, options_ }, OK(ibv_set_ece(end.qp, &wanted)), wanted.options)
	EQUAL(ACCEPTED(own.vendor_id, 0), 0);
	EQUAL(ACCEPTED(own.vendor_id, ~0), 1);
	EQUAL(ACCEPTED(0x15b3, 6), 0);
	connect_to(&end, card_of(&end));
	EQUAL(ACCEPTED(own.vendor_id, 0), 1);
}

/* It came with rdma-core 45, and the installed headers may be older. */
enum { WITH_FLUSH = 1 << 11, ACCESS_FLUSH_GLOBAL = 1 << 8, WC_FLUSH = 8, GLOBAL = 1, PERSISTENT = 2, RANGE = 0, REGION = 1 };

static int flush_peer(struct end *end, uint64_t offset, size_t length, int type, int level)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	void (*wr_flush)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);
	memcpy(&wr_flush, (char *)qp + offsetof(struct ibv_qp_ex, wr_abort) + 2 * sizeof(void *), sizeof(wr_flush));
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	wr_flush(qp, end->peer.rkey, end->peer.address + offset, length, type, level);
	OK(ibv_wr_complete(qp));
	struct ibv_wc completion = next_completion(end->cq);
	CHECK(completion.status || (int)completion.opcode == WC_FLUSH);
	return completion.status;
}

/* Either end may be another kind of device. */
static void flush(void)
{
	struct end end = open_end();
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	shape.send_ops_flags |= WITH_FLUSH;
	CHECK(end.qp = ibv_create_qp_ex(end.context, &shape));
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER_BYTES, ALL_RIGHTS | ACCESS_FLUSH_GLOBAL));
	end.attr.qp_access_flags |= ACCESS_FLUSH_GLOBAL | ACCESS_FLUSH_GLOBAL << 1;
	connect_remotely(&end);
	if (server) {
		fill(&end);
		post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, 5000), 0);
		EQUAL(flush_peer(&end, 0, 5000, GLOBAL, RANGE), IBV_WC_SUCCESS);
	}
	meet();
	if (server) {
		EQUAL(flush_peer(&end, 2 * BUFFER_BYTES, 8, GLOBAL, REGION), IBV_WC_SUCCESS);
		EQUAL(flush_peer(&end, 0, 8, PERSISTENT, RANGE), IBV_WC_REM_ACCESS_ERR);
	}
	check_pattern(&end, 0, 0, 5000);
	meet();
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = {
		CASE(timestamps), CASE(moderation), CASE(parent_domain), CASE(device_memory), CASE(on_demand),
		CASE(implicit), CASE(prefetch), CASE(ece), CASE(flush),
	};
	return run_case(cases, COUNT(cases), arguments);
}
