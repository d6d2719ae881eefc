/* What the tests of memory that goes share: mapping pages, and playing the peer. It follows fixture.h. */
#include <sys/mman.h>
#include <sys/syscall.h>

#define PAGE ((size_t)getpagesize())

/* What memory holds that was never registered. */
enum { NEW = 'N' };

/* Root hides faults. */
static inline void become_ordinary(void)
{
	if (!geteuid())
		OK(setgid(4711) | setuid(4711));
}

static inline char *page_of(const void *address)
{
	return (char *)((uintptr_t)address & -PAGE);
}

static inline char *map(void *address, size_t bytes, int flags)
{
	char *memory = mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

/* A system call that passes no function of libc's, as those inside it do. The sixth argument is 0. */
static inline long unseen_call(long number, long a, long b, long c, long d, long e)
{
#if defined(__x86_64__)
	register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = 0;
	asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
	return number;
#else
	register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = b, x2 asm("x2") = c;
	register long x3 asm("x3") = d, x4 asm("x4") = e, x5 asm("x5") = 0;
	asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
	return x0;
#endif
}

/* Maps pages at `address`, and returns it, if nothing is there. */
static inline char *unseen_mmap(void *address, size_t bytes)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	return (char *)unseen_call(SYS_mmap, (long)address, bytes, PROT_READ | PROT_WRITE, flags, -1);
}

static inline size_t count_of(const volatile void *memory, size_t bytes, uint8_t value)
{
	size_t count = 0;
	for (size_t offset = 0; offset < bytes; offset++)
		count += ((const volatile uint8_t *)memory)[offset] == value;
	return count;
}

/* Makes a pair of queue pairs anew, since a refusal ends their connection. `end->qp` is the requester. */
static inline void loop_back(struct end *end)
{
	if (!end->qp->qp_context) {
		struct ibv_qp_init_attr_ex shape = qp_shape(end);
		CHECK(end->qp->qp_context = ibv_create_qp_ex(end->context, &shape));
	}
	/* Packets of the last connection may still be on their way, and must not pass for this one's. */
	end->attr.rq_psn = end->attr.sq_psn = (end->attr.sq_psn + (1 << 18)) % (1 << 24);
	struct end responder = *end;
	responder.qp = end->qp->qp_context;
	OK(move_to(end, IBV_QPS_RESET, IBV_QP_STATE));
	OK(move_to(&responder, IBV_QPS_RESET, IBV_QP_STATE));
	connect_locally(end, &responder);
}

/* Runs one request, and returns its status. An atomic adds 1. */
static inline int reach_from(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge local, void *address,
			     uint32_t key)
{
	if (end->qp->state != IBV_QPS_RTS)
		loop_back(end);
	struct ibv_send_wr *bad, request = {
		.sg_list = &local,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)address, key },
	};
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		request.wr.atomic = (typeof(request.wr.atomic)){ (uintptr_t)address, .compare_add = 1, .rkey = key };
	OK(ibv_post_send(end->qp, &request, &bad));
	int status = next_completion(end->cq).status;
	if (status != IBV_WC_SUCCESS)
		loop_back(end);
	return status;
}

/* The same, from the start of the end's buffer. */
static inline int reach(struct end *end, enum ibv_wr_opcode opcode, void *address, uint32_t key, uint32_t bytes)
{
	return reach_from(end, opcode, piece(end, 0, bytes), address, key);
}
