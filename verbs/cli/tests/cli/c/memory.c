/* Memory that goes while it is registered: an old key reaches the old pages or nothing, and the process lives. */
#include "fixture.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "old_keys.h"

/* The compiler would otherwise drop or refuse the uses of freed addresses, which are the point here. */
#pragma GCC diagnostic ignored "-Wuse-after-free"

enum { LARGE = 1 << 20, SMALL = 100 << 10 };

static struct end peer;

static struct ibv_mr *enter(void *memory, size_t bytes)
{
	if (!peer.context)
		peer = open_end();
	struct ibv_mr *mr = ibv_reg_mr(peer.pd, memory, bytes, ALL_RIGHTS | IBV_ACCESS_MW_BIND);
	CHECK(mr);
	return mr;
}

/* The status of a request for one word of the region. */
static int status_of(enum ibv_wr_opcode opcode, struct ibv_mr *mr, size_t offset)
{
	return reach(&peer, opcode, (char *)mr->addr + offset, mr->rkey, 8);
}

static void expect_reachable(struct ibv_mr *mr, size_t offset)
{
	uint64_t *word = (uint64_t *)((char *)mr->addr + offset);
	*word = 41;
	OK(status_of(IBV_WR_ATOMIC_FETCH_AND_ADD, mr, offset));
	EQUAL(*word, 42);
}

/* No kind of access gets through, by a peer or by a work request. */
static void expect_refused(struct ibv_mr *mr, size_t offset)
{
	enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_FETCH_AND_ADD };
	for (size_t index = 0; index < COUNT(opcodes); index++)
		EQUAL(status_of(opcodes[index], mr, offset), IBV_WC_REM_ACCESS_ERR);
	struct ibv_sge local = { (uintptr_t)mr->addr + offset, 8, mr->lkey };
	EQUAL(reach_from(&peer, IBV_WR_RDMA_WRITE, local, peer.buffer, peer.mr->rkey), IBV_WC_LOC_PROT_ERR);
	EQUAL(reach_from(&peer, IBV_WR_RDMA_READ, local, peer.buffer, peer.mr->rkey), IBV_WC_LOC_PROT_ERR);
}

/* The same, once new pages lie there. They come by a call that the library cannot see. */
static void expect_gone(struct ibv_mr *mr, size_t offset)
{
	char *word = (char *)mr->addr + offset, *page = page_of(word);
	bool is_ours = unseen_mmap(page, PAGE) == page;
	memset(word, NEW, 8);
	expect_refused(mr, offset);
	EQUAL(count_of(word, 8, NEW), 8);
	if (is_ours)
		OK(munmap(page, PAGE));
}

static char *map_file(int file, size_t bytes)
{
	OK(ftruncate(file, bytes));
	char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

static void *in_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	void *result;
	OK(pthread_create(&thread, NULL, body, argument));
	OK(pthread_join(thread, &result));
	return result;
}

/* Each call takes one page from the middle of a region, whose other pages go on working. */
static void mappings(void)
{
	char *memory = map(NULL, 16 * PAGE, 0), *elsewhere = map(NULL, 2 * PAGE, 0);
	struct ibv_mr *mr = enter(memory, 16 * PAGE);
	OK(munmap(memory + PAGE, 1));
	expect_gone(mr, PAGE);
	OK(syscall(SYS_munmap, memory + 3 * PAGE, PAGE));
	expect_gone(mr, 4 * PAGE - 8);
	map(memory + 5 * PAGE, PAGE, MAP_FIXED);
	expect_gone(mr, 5 * PAGE);
	/* By number, since UCX's hook drops the last argument. */
	CHECK(syscall(SYS_mremap, memory + 7 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) != -1);
	expect_gone(mr, 7 * PAGE);
	CHECK(syscall(SYS_mremap, elsewhere + PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, memory + 9 * PAGE) != -1);
	expect_gone(mr, 9 * PAGE);
	CHECK(mremap(memory + 11 * PAGE, PAGE, 64 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
	expect_gone(mr, 11 * PAGE);
	OK(madvise(memory + 13 * PAGE, PAGE, MADV_DONTNEED));
	expect_gone(mr, 13 * PAGE);
	CHECK(mremap(memory + 14 * PAGE, 2 * PAGE, PAGE, 0) != MAP_FAILED);
	expect_gone(mr, 15 * PAGE);
	for (int page = 0; page < 16; page += 2)
		expect_reachable(mr, page * PAGE);
	/* A WRITE that would end on a lost page does not begin. */
	memory[0] = NEW;
	EQUAL(reach(&peer, IBV_WR_RDMA_WRITE, memory, mr->rkey, PAGE + 1), IBV_WC_REM_ACCESS_ERR);
	EQUAL(memory[0], NEW);
}

static void failed_replacement(void)
{
	size_t huge = 1 << 30;
	char *memory = (char *)(((uintptr_t)map(NULL, 2 * huge, MAP_NORESERVE) + huge) & -huge);
	struct ibv_mr *mr = enter(memory, PAGE);
	/* Where there are no such pages, some kernels have removed the old mapping by the time that they fail. */
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_HUGETLB | 30 << MAP_HUGE_SHIFT;
	if (mmap(memory, huge, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED && !msync(memory, PAGE, MS_ASYNC))
		expect_reachable(mr, 0);
	else
		expect_gone(mr, 0);
}

static void private_file(void)
{
	int file = memfd_create("private", 0);
	OK(ftruncate(file, PAGE));
	struct ibv_mr *mr = enter(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0), PAGE);
	OK(madvise(mr->addr, PAGE, MADV_DONTNEED));
	expect_gone(mr, 0);
}

static atomic_int handled;

static void map_and_unmap(int signal)
{
	OK(munmap(map(NULL, PAGE, 0), PAGE));
	handled += signal != 0;
}

static void detach_nothing(void)
{
	shmdt(&handled);
}

/* The calls are made where the library's own locks may be held. */
static void awkward_callers(void)
{
	OK(pthread_atfork(detach_nothing, detach_nothing, detach_nothing));
	enter(map(NULL, PAGE, 0), PAGE);
	if (!fork())
		_exit(0);
	CHECK(wait(NULL) > 0);
	signal(SIGALRM, map_and_unmap);
	ualarm(100, 100);
	while (handled < 2000)
		map_and_unmap(0);
	ualarm(0, 0);
}

static void harmless_calls(void)
{
	char *memory = map(NULL, 4 * PAGE, 0), *shared = map_file(memfd_create("shared", 0), PAGE);
	struct ibv_mr *mr = enter(memory, PAGE), *shared_mr = enter(shared, PAGE);
	OK(munmap(memory + PAGE, 3 * PAGE));
	CHECK(mremap(memory, PAGE, 2 * PAGE, MREMAP_MAYMOVE) == memory);
	CHECK(munmap(memory + 1, 8) == -1 && errno == EINVAL);
	CHECK(mmap(memory, PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
	CHECK(mmap(memory, PAGE, 0, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED);
	OK(madvise(shared, PAGE, MADV_DONTNEED));
	if (!fork())
		_exit(munmap(memory, PAGE));
	int status;
	CHECK(wait(&status) > 0 && status == 0);
	expect_reachable(mr, 0);
	expect_reachable(shared_mr, 0);
}

static void unseen_unmapping(void)
{
	char *memory = map(NULL, PAGE, 0);
	struct ibv_mr *mr = enter(memory, PAGE);
	expect_reachable(mr, 0);
	OK(unseen_call(SYS_munmap, (long)memory, PAGE, 0, 0, 0));
	expect_refused(mr, 0);
	CHECK(map(memory, PAGE, 0) == memory);
	expect_gone(mr, 0);
}

static void large_blocks(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, LARGE / 4));
	char *block = malloc(LARGE);
	struct ibv_mr *mr = enter(block, LARGE);
	CHECK(realloc(block, LARGE / 2) == block);
	expect_reachable(mr, LARGE / 2 - 8);
	CHECK(realloc(block, LARGE / 2 + 2 * PAGE) == block);
	CHECK(!realloc(block, 1ul << 62) && errno == ENOMEM);
	expect_reachable(mr, 0);
	expect_gone(mr, LARGE / 2 + PAGE);
	expect_gone(mr, LARGE - 8);
	char *moved = reallocarray(block, 64, LARGE);
	CHECK(moved && moved != block);
	expect_gone(mr, 0);

	mr = enter(aligned_alloc(LARGE, LARGE), LARGE);
	errno = EDOM;
	free(mr->addr);
	EQUAL(errno, EDOM);
	expect_gone(mr, 0);
	expect_gone(mr, LARGE - 8);
}

/* Registration caches count on this. */
static void *reuse_a_block(void *unused)
{
	char *block = malloc(5000), *above = malloc(5000);
	struct ibv_mr *mr = enter(block, 5000);
	free(block);
	CHECK(malloc(5000) == block);
	expect_reachable(mr, 0);
	return above;
}

static void small_blocks(void)
{
	enter(map(NULL, PAGE, 0), PAGE);
	reuse_a_block(NULL);
	in_thread(reuse_a_block, NULL);

	/* The pages go with a later `free`, of another block. */
	char *blocks[1000], *room = malloc(SMALL), *old_break = sbrk(0);
	size_t count = 0;
	CHECK(mallopt(M_TRIM_THRESHOLD, SMALL));
	while ((char *)sbrk(0) < old_break + 32 * SMALL)
		CHECK(count < COUNT(blocks) && (blocks[count++] = malloc(SMALL)));
	/* What the library allocates must not come to lie on top. */
	CHECK(realloc(room, 1) == room);
	struct ibv_mr *mr = enter(blocks[count - 2], SMALL);
	while (count)
		free(blocks[--count]);
	CHECK(sbrk(0) < mr->addr);
	while (sbrk(0) < mr->addr + 2 * SMALL)
		CHECK(malloc(SMALL));
	expect_refused(mr, PAGE);
}

static void *shrink_a_heap(void *unused)
{
	char *blocks[16], *room = malloc(SMALL);
	for (size_t index = 0; index < COUNT(blocks); index++)
		blocks[index] = malloc(SMALL);
	CHECK(realloc(room, 1) == room);
	struct ibv_mr *mr = enter(blocks[14], SMALL);
	for (size_t index = 0; index < COUNT(blocks); index++)
		free(blocks[index]);
	unsigned char is_resident;
	OK(mincore(page_of(mr->addr + PAGE), PAGE, &is_resident) | (is_resident & 1));
	expect_refused(mr, PAGE);
	return NULL;
}

/* Frees enough for glibc to unmap the thread's second heap. */
static void *free_a_heap(void *unused)
{
	static char *blocks[800];
	for (size_t index = 0; index < COUNT(blocks); index++)
		blocks[index] = malloc(SMALL);
	char *last = blocks[COUNT(blocks) - 1];
	struct ibv_mr *mr = ibv_reg_mr(peer.pd, last, SMALL, ALL_RIGHTS);
	for (size_t index = 0; index < COUNT(blocks); index++)
		free(blocks[index]);
	CHECK(unseen_mmap(page_of(last), PAGE) != page_of(last));
	OK(ibv_dereg_mr(mr));
	return NULL;
}

static void thread_heaps(void)
{
	enter(map(NULL, PAGE, 0), PAGE);
	CHECK(mallopt(M_TRIM_THRESHOLD, SMALL));
	in_thread(shrink_a_heap, NULL);
	in_thread(free_a_heap, NULL);
}

static void *register_the_stack(void *unused)
{
	uint64_t word;
	struct ibv_mr *mr = enter(&word, sizeof(word));
	expect_reachable(mr, 0);
	return mr;
}

static void thread_stacks(void)
{
	expect_refused(in_thread(register_the_stack, NULL), 0);
}

static void unloading(void)
{
	void *library = dlopen("libm.so.6", RTLD_NOW);
	CHECK(library);
	struct ibv_mr *mr = enter(page_of(dlsym(library, "signgam")), 8);
	OK(dlclose(library));
	expect_gone(mr, 0);
}

static void program_break(void)
{
	expect_reachable(enter(map(NULL, PAGE, 0), PAGE), 0);
	for (int by_increment = 0; by_increment < 2; by_increment++) {
		char *start = page_of(sbrk(4 * PAGE)) + PAGE, *end = sbrk(0);
		struct ibv_mr *mr = enter(start, 2 * PAGE);
		CHECK(sbrk(0) == end);
		CHECK(by_increment ? sbrk(start + 8 - end) == end : !brk(start + 8));
		OK(brk(end));
		expect_reachable(mr, 0);
		expect_gone(mr, PAGE);
	}
}

static void segments(void)
{
	int ids[] = { shmget(IPC_PRIVATE, 2 * PAGE, 0600), shmget(IPC_PRIVATE, PAGE, 0600) };
	char *detached = shmat(ids[0], NULL, 0), *replaced = map(NULL, 2 * PAGE, 0);
	struct ibv_mr *first = enter(detached + PAGE, PAGE), *second = enter(replaced, 2 * PAGE);
	CHECK(shmat(ids[1], replaced, SHM_REMAP) == replaced);
	OK(shmctl(ids[0], IPC_RMID, NULL) | shmctl(ids[1], IPC_RMID, NULL));
	expect_reachable(first, 0);
	OK(shmdt(detached));
	expect_gone(first, 0);
	expect_gone(second, 0);
	expect_reachable(second, PAGE);
}

static void protection(void)
{
	char *memory = map(NULL, 2 * PAGE, 0);
	struct ibv_mr *mr = enter(memory, 2 * PAGE);
	OK(mprotect(memory + PAGE, PAGE, PROT_READ));
	OK(reach(&peer, IBV_WR_RDMA_READ, memory, mr->rkey, 2 * PAGE));
	EQUAL(reach(&peer, IBV_WR_RDMA_WRITE, memory + 3, mr->rkey, PAGE + 5), IBV_WC_REM_ACCESS_ERR);
	EQUAL(status_of(IBV_WR_ATOMIC_CMP_AND_SWP, mr, PAGE), IBV_WC_REM_ACCESS_ERR);
	OK(mprotect(memory, 2 * PAGE, PROT_NONE));
	expect_refused(mr, 0);
	OK(mprotect(memory, 2 * PAGE, PROT_READ | PROT_WRITE));
	expect_reachable(mr, PAGE);
}

/* Has another process cut a registered file. */
static void *survive_truncation(void *unused)
{
	int file = memfd_create("cut", 0);
	struct ibv_mr *mr = enter(map_file(file, 2 * PAGE), 2 * PAGE);
	if (!fork())
		_exit(ftruncate(file, PAGE));
	CHECK(wait(NULL) > 0);
	expect_refused(mr, PAGE);
	expect_reachable(mr, 0);
	return NULL;
}

static void truncation(void)
{
	survive_truncation(NULL);

	sigset_t all;
	sigfillset(&all);
	OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
	in_thread(survive_truncation, NULL);

	int file = memfd_create("regrown", 0);
	struct ibv_mr *mr = enter(map_file(file, 3 * PAGE), 3 * PAGE);
	OK(ftruncate(file, PAGE) | ftruncate(file, 3 * PAGE));
	expect_gone(mr, PAGE);
	expect_reachable(mr, 0);

	char path[32];
	sprintf(path, "/proc/self/fd/%d", file);
	for (int by_stream = 0; by_stream < 2; by_stream++) {
		mr = enter(map_file(file, PAGE), PAGE);
		CHECK(by_stream ? !!fopen(path, "w") : open(path, O_WRONLY | O_TRUNC) >= 0);
		OK(ftruncate(file, PAGE));
		expect_gone(mr, 0);
	}
}

static void on_timer(union sigval is_done)
{
	protection();
	*(atomic_bool *)is_done.sival_ptr = true;
}

/* glibc starts a timer's thread with every signal blocked. */
static void timer_thread(void)
{
	static atomic_bool is_done;
	timer_t timer;
	struct sigevent event = { .sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_timer,
				  .sigev_value.sival_ptr = &is_done };
	OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 }, NULL));
	for (time_t start = time(NULL); !is_done; usleep(1000))
		CHECK(time(NULL) - start < PATIENCE_SECONDS);
}

static sigjmp_buf after_fault;
static void *volatile fault_address;

static void on_fault(int signal, siginfo_t *info, void *context)
{
	sigset_t mask;
	sigprocmask(SIG_BLOCK, NULL, &mask);
	fault_address = sigismember(&mask, SIGUSR1) ? info->si_addr : NULL;
	siglongjmp(after_fault, 1);
}

static void must_not_run(int signal)
{
	_exit(3);
}

/* The program's handlers, from before and after, get its faults and none of the device's. */
static void handlers(void)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND }, seen;
	sigaddset(&action.sa_mask, SIGUSR1);
	OK(sigaction(SIGSEGV, &action, NULL));
	protection();
	CHECK(signal(SIGBUS, must_not_run) == SIG_DFL);
	survive_truncation(NULL);
	CHECK(signal(SIGBUS, SIG_DFL) == must_not_run);
	OK(sigaction(SIGSEGV, NULL, &seen));
	CHECK(seen.sa_sigaction == on_fault && (seen.sa_flags & action.sa_flags) == action.sa_flags);
	/* As Python's subprocess does. */
	if (!vfork())
		_exit(signal(SIGSEGV, SIG_DFL) == SIG_ERR);
	CHECK(wait(NULL) > 0);

	volatile char *closed = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!sigsetjmp(after_fault, 1))
		closed[5] = 1;
	CHECK(fault_address == closed + 5);
	protection();

	/* That handler was for one fault. With none, a fault ends the process, and so does the signal. */
	for (int is_sent = 0, status; is_sent < 2; is_sent++) {
		if (!fork()) {
			setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
			is_sent ? raise(SIGSEGV) : (*closed = 1);
			_exit(0);
		}
		CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
	}
}

static void windows_and_reregistration(void)
{
	char *memory = map(NULL, PAGE, 0);
	struct ibv_mr *mr = enter(memory, PAGE);
	struct ibv_mw *window = ibv_alloc_mw(peer.pd, IBV_MW_TYPE_1);
	loop_back(&peer);
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED,
				    .bind_info = { mr, (uintptr_t)memory, PAGE, REMOTE_RIGHTS } };
	OK(ibv_bind_mw(peer.qp, window, &bind));
	OK(next_completion(peer.cq).status);
	OK(reach(&peer, IBV_WR_RDMA_READ, memory, window->rkey, 8));
	map(memory, PAGE, MAP_FIXED);
	EQUAL(reach(&peer, IBV_WR_RDMA_READ, memory, window->rkey, 8), IBV_WC_REM_ACCESS_ERR);
	OK(ibv_dealloc_mw(window));

	/* New rights do not bring the old key to the new pages, but a new translation does, and is watched. */
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_RIGHTS) && errno == EFAULT);
	expect_gone(mr, 0);
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, map(NULL, PAGE, 0), PAGE, 0));
	expect_reachable(mr, 0);
	OK(munmap(mr->addr, PAGE));
	expect_gone(mr, 0);
}

static void registration(void)
{
	char *memory = map(NULL, 2 * PAGE, 0);
	unsigned char resident[2];
	enter(memory + PAGE - 1, 2);
	OK(mincore(memory, 2 * PAGE, resident));
	CHECK(resident[0] & resident[1] & 1);

	OK(mprotect(memory, PAGE, PROT_WRITE));
	expect_reachable(enter(memory, PAGE), 0);
	CHECK(ibv_reg_mr(peer.pd, memory, PAGE, IBV_ACCESS_REMOTE_READ));

	int file = memfd_create("short", 0);
	char *beyond = map_file(file, 2 * PAGE);
	OK(ftruncate(file, PAGE));
	CHECK(!ibv_reg_mr(peer.pd, beyond, 2 * PAGE, 0) && errno == EFAULT);
	CHECK(!ibv_reg_mr(peer.pd, map(NULL, 1ul << 44, MAP_NORESERVE), 1ul << 44, ALL_RIGHTS) && errno == ENOMEM);

	/* It opens no file. */
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 }));
	enter(memory, PAGE);
}

static atomic_int unmappings;

static void count_unmapping(int type, void *event, void *argument)
{
	unmappings++;
}

/* UCX patches libc's functions for its registration cache. Both it and the device must hear of each call. */
static void beside_ucx(void)
{
	enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
	void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_GLOBAL);
	CHECK(library);
	int (*set_handler)(int, int, void *, void *) = dlsym(library, "ucm_set_event_handler");
	OK((signed char)set_handler(UCM_EVENT_VM_UNMAPPED, 0, count_unmapping, NULL));
	CHECK(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"));
	void *volatile block = malloc(64 * LARGE);
	unmappings = 0;
	free(block);
	CHECK(unmappings > 0);
	void (*cases[])(void) = { large_blocks, mappings, segments, program_break };
	for (size_t index = 0; index < COUNT(cases); index++) {
		unmappings = 0;
		cases[index]();
		CHECK(unmappings > 0);
	}
	protection();
	truncation();
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(mappings),      CASE(harmless_calls), CASE(unseen_unmapping), CASE(large_blocks),
		CASE(small_blocks),  CASE(thread_heaps),   CASE(thread_stacks),    CASE(unloading),
		CASE(program_break), CASE(segments),       CASE(protection),       CASE(truncation),
		CASE(handlers),      CASE(registration),   CASE(beside_ucx),       CASE(windows_and_reregistration),
		CASE(private_file),  CASE(timer_thread),   CASE(awkward_callers),  CASE(failed_replacement),
	};
	become_ordinary();
	return run_case(cases, COUNT(cases), arguments);
}
