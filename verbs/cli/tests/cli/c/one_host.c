/* Processes on one host that are stopped, change their memory, crowd a core or behave as daemons do. */
#include "fixture.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "old_keys.h"

enum { LONG = 1 << 20, OLD = 'o', MOST = 254 };

/* What the processes of a case share. */
static struct {
	pthread_barrier_t barrier;
	pid_t processes[MOST];
	struct card cards[MOST][MOST];
} *common;

static void together(void)
{
	pthread_barrier_wait(&common->barrier);
}

/* Runs `body` in so many children, and `conduct` here meanwhile. All must succeed. */
static void play(int count, void (*body)(int me), void (*conduct)(void))
{
	pthread_barrierattr_t attributes;
	common = mmap(NULL, sizeof(*common), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	OK(pthread_barrierattr_init(&attributes) | pthread_barrierattr_setpshared(&attributes, 1));
	OK(pthread_barrier_init(&common->barrier, &attributes, count));
	for (int me = 0; me < count; me++) {
		pid_t child = fork();
		if (!child) {
			alarm(4 * PATIENCE_SECONDS);
			common->processes[me] = getpid();
			body(me);
			exit(0);
		}
		common->processes[me] = child;
	}
	if (conduct)
		conduct();
	for (int status; wait(&status) > 0;) {
		if (status)
			kill(0, SIGKILL);
	}
}

static void await_stop(pid_t process)
{
	char path[32], state = 0;
	snprintf(path, sizeof(path), "/proc/%d/stat", process);
	for (time_t start = time(NULL); state != 'T'; usleep(1000)) {
		FILE *file = fopen(path, "r");
		CHECK(time(NULL) - start < PATIENCE_SECONDS && fscanf(file, "%*d %*s %c", &state) == 1);
		fclose(file);
	}
	/* That was its first thread. */
	usleep(50000);
}

static void stop(int which)
{
	OK(kill(common->processes[which], SIGSTOP));
	await_stop(common->processes[which]);
}

static void resume(int which)
{
	OK(kill(common->processes[which], SIGCONT));
}

/* An end of an ordinary user, whose buffer is a long mapping that its peer may pull from. */
static struct end long_end(void)
{
	become_ordinary();
	OK(prctl(PR_SET_DUMPABLE, 1));
	struct end end = open_end();
	end.buffer = (uint8_t *)map(NULL, LONG, 0);
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, LONG, ALL_RIGHTS));
	end.attr.path_mtu = IBV_MTU_4096, end.attr.timeout = 14, end.attr.retry_cnt = 0;
	return end;
}

/* Connects two processes. After a WRITE each way, each has said what it takes. */
static void pair_up(struct end *end, int me)
{
	common->cards[me][0] = card_of(end);
	together();
	connect_to(end, common->cards[!me][0]);
	together();
	EQUAL(perform(end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	together();
}

static void replace(struct end *end)
{
	memset(map(end->buffer, LONG, MAP_FIXED), NEW, LONG);
}

static void write_to_stopped(int me)
{
	struct end end = long_end();
	pair_up(&end, me);
	for (int round = 1; round <= 3 && !me; round++) {
		/* One packet, more than the ring holds, and a pull. Each stop outlasts the only timeout. */
		uint32_t count = round == 2 ? 16 : 1, bytes = round == 1 ? 8 : LONG / count;
		memset(end.buffer, round, LONG);
		stop(1);
		for (uint32_t index = 0; index < count; index++)
			post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, bytes), IBV_SEND_SIGNALED);
		usleep(400000);
		resume(1);
		while (count--)
			EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
	}
	together();
	EQUAL(count_of(end.buffer, LONG, 3), LONG);
}

static void stopped_peer(void)
{
	play(2, write_to_stopped, NULL);
}

static enum { UNMAP, DEREGISTER, FLUSH, WAYS } recall;

static void write_and_recall(int me)
{
	struct end end = long_end();
	pair_up(&end, me);
	if (!me) {
		stop(1);
		post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, LONG), IBV_SEND_SIGNALED);
		if (recall == UNMAP)
			replace(&end);
		else
			OK(recall == FLUSH ? move_to(&end, IBV_QPS_ERR, IBV_QP_STATE) : ibv_dereg_mr(end.mr));
		memset(end.buffer, NEW, LONG);
		resume(1);
		EQUAL(next_completion(end.cq).status, recall == FLUSH ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_PROT_ERR);
		usleep(100000);
	}
	together();
	/* Where pulling is refused, a part has left before. Its bytes are the old ones. */
	CHECK(!me || !count_of(end.buffer, LONG, NEW));
}

static void recalled_write(void)
{
	for (recall = 0; recall < WAYS; recall++)
		play(2, write_and_recall, NULL);
}

/* The reader is stopped from before its request is taken until the memory has gone. */
static void read_too_late(int me)
{
	struct end end = long_end();
	pair_up(&end, me);
	if (me) {
		raise(SIGSTOP);
		usleep(100000);
		replace(&end);
		resume(0);
	} else {
		await_stop(common->processes[1]);
		post(&end, IBV_WR_RDMA_READ, piece(&end, 0, LONG), IBV_SEND_SIGNALED);
		raise(SIGSTOP);
		EQUAL(next_completion(end.cq).status, IBV_WC_REM_ACCESS_ERR);
		EQUAL(count_of(end.buffer, LONG, NEW), 0);
	}
	together();
}

static void resume_target(void)
{
	await_stop(common->processes[0]);
	resume(1);
}

static void recalled_read(void)
{
	play(2, read_too_late, resume_target);
}

static void read_what_is_not_paged_in(int me)
{
	struct end end = long_end();
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, LONG, ALL_RIGHTS | (me ? IBV_ACCESS_ON_DEMAND : 0)));
	pair_up(&end, me);
	OK(me ? mprotect(end.buffer, LONG, PROT_NONE) : 0);
	together();
	CHECK(me || perform(&end, IBV_WR_RDMA_READ, LONG) == IBV_WC_REM_ACCESS_ERR);
	together();
}

static void absent_read(void)
{
	play(2, read_what_is_not_paged_in, NULL);
}

static void forbid_pulls(int me)
{
	struct end end = long_end();
	pair_up(&end, me);
	OK(prctl(PR_SET_DUMPABLE, 0));
	together();
	for (int round = 1; round <= 3 && !me; round++) {
		memset(end.buffer, round, LONG);
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, LONG), IBV_WC_SUCCESS);
		memset(end.buffer, 0, LONG);
		EQUAL(perform(&end, IBV_WR_RDMA_READ, LONG), IBV_WC_SUCCESS);
		EQUAL(count_of(end.buffer, LONG, round), LONG);
	}
	together();
}

static void pulling_refused_later(void)
{
	play(2, forbid_pulls, NULL);
}

static void send_and_leave(int me)
{
	struct end end = long_end();
	struct ibv_sge all = piece(&end, 0, LONG / 4);
	pair_up(&end, me);
	OK(ibv_post_recv(end.qp, &(struct ibv_recv_wr){ .sg_list = &all, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }));
	together();
	if (!me) {
		memset(end.buffer, OLD, LONG);
		post(&end, IBV_WR_SEND, all, 0);
		OK(recall == FLUSH ? move_to(&end, IBV_QPS_ERR, IBV_QP_STATE) : ibv_destroy_qp(end.qp));
		memset(end.buffer, NEW, LONG);
		return;
	}
	EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
	EQUAL(count_of(end.buffer, LONG, OLD), LONG / 4);
}

static void last_message_is_pulled(void)
{
	for (recall = DEREGISTER; recall < WAYS; recall++)
		play(2, send_and_leave, NULL);
}

static enum { CLOSE, CLOSE_RANGE, CLOSE_FROM, NO_DESCRIPTORS, OTHER_USER, OTHER_ROOT, HABITS } habit;

static void behave_as_daemon(int me)
{
	struct end end = open_end();
	int files[64];
	switch (habit) {
	case CLOSE:
		for (int descriptor = 3; descriptor < 1024; descriptor++)
			close(descriptor);
		break;
	case CLOSE_RANGE:
		OK(close_range(3, ~0u, 0));
		break;
	case CLOSE_FROM:
		closefrom(3);
		break;
	case OTHER_USER:
		OK(setgid(4711 + me) | setuid(4711 + me));
		break;
	case OTHER_ROOT:
		OK(chroot("/usr/share") | chdir("/"));
	default:
	}
	for (size_t index = 0; index < COUNT(files); index++)
		CHECK((files[index] = memfd_create("log", 0)) >= 0);
	if (habit == NO_DESCRIPTORS) {
		OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }));
		while (dup(0) >= 0) {}
	}
	OK(ibv_req_notify_cq(end.cq, 0));
	pair_up(&end, me);
	CHECK(becomes_readable(end.channel->fd, 0));
	for (size_t index = 0; index < COUNT(files); index++)
		EQUAL(lseek(files[index], 0, SEEK_END), 0);
	/* Its own descriptors are still its to close. */
	closefrom(3);
	CHECK(fcntl(files[COUNT(files) - 1], F_GETFD) < 0);
}

static void daemons(void)
{
	for (habit = 0; habit < HABITS; habit++)
		play(2, behave_as_daemon, NULL);
}

/* By a way that no library sees. The device is lost then, but its threads must not spin. */
static void closed_unseen(void)
{
	struct end end = open_end();
	connect_to(&end, card_of(&end));
	EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	OK(unseen_call(SYS_close_range, 3, ~0u, 0, 0, 0));
	clock_t before = clock();
	sleep(1);
	CHECK(clock() - before < CLOCKS_PER_SEC / 4);
	_exit(0);
}

static void *outlive_main(void *main_thread)
{
	OK(pthread_join((pthread_t)main_thread, NULL));
	struct end end = long_end();
	pair_up(&end, server != NULL);
	/* Nobody can pull from a process whose first thread has gone. */
	EQUAL(perform(&end, IBV_WR_RDMA_WRITE, LONG), IBV_WC_SUCCESS);
	together();
	return NULL;
}

static void leave_main(int me)
{
	pthread_t thread;
	server = me ? "" : NULL;
	become_ordinary();
	/* One has xroce's threads before its main one leaves, and the other only afterwards. */
	if (me)
		open_context();
	OK(pthread_create(&thread, NULL, outlive_main, (void *)pthread_self()));
	pthread_exit(NULL);
}

static void last_thread(void)
{
	play(2, leave_main, NULL);
}

/* Both spin on one core, one on its queue and the other on its memory, and neither ever yields by itself. */
static void spin_in_real_time(int me)
{
	cpu_set_t first;
	CPU_ZERO(&first);
	CPU_SET(0, &first);
	OK(sched_setaffinity(0, sizeof(first), &first));
	OK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ me ? 10 : 20 }));
	struct end end = open_end();
	pair_up(&end, me);
	for (int round = 1; round <= 100 && !me; round++) {
		struct ibv_wc completion;
		end.buffer[0] = round;
		post(&end, IBV_WR_RDMA_WRITE, piece(&end, 0, 1), IBV_SEND_SIGNALED);
		while (!ibv_poll_cq(end.cq, 1, &completion)) {}
		EQUAL(completion.status, IBV_WC_SUCCESS);
	}
	while (*(volatile uint8_t *)end.buffer != 100) {}
	together();
}

static void real_time(void)
{
	play(2, spin_in_real_time, NULL);
}

static int crowd;

static void write_to_all(int me)
{
	become_ordinary();
	struct end end = open_end();
	struct ibv_qp *pairs[MOST];
	CHECK(end.cq = ibv_create_cq(end.context, MOST, NULL, NULL, 0));
	for (int other = 0; other < crowd; other++) {
		struct ibv_qp_init_attr_ex shape = qp_shape(&end);
		shape.cap = (struct ibv_qp_cap){ 1, 1, 1, 1 };
		CHECK(pairs[other] = end.qp = ibv_create_qp_ex(end.context, &shape));
		common->cards[me][other] = card_of(&end);
	}
	end.attr.timeout = 14, end.buffer[me] = me + 1;
	together();
	for (int other = 0; other < crowd; other++)
		end.qp = pairs[other], connect_to(&end, common->cards[other][me]);
	together();
	for (int other = 0; other < crowd; other++) {
		end.qp = pairs[other], end.peer = common->cards[other][me], end.peer.address += me;
		post(&end, IBV_WR_RDMA_WRITE, piece(&end, me, 1), IBV_SEND_SIGNALED);
	}
	for (int other = 0; other < crowd; other++)
		EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
	together();
	for (int other = 0; other < crowd; other++)
		EQUAL(end.buffer[other], other + 1);
}

/* With as many descriptors for each peer as 1024 are for 254. The argument is the number of processes. */
static void all_to_all(void)
{
	rlim_t descriptors = 64 + (crowd = atoi(server)) * (1024 - 64) / MOST;
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ descriptors, descriptors }));
	play(crowd, write_to_all, NULL);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(stopped_peer), CASE(recalled_write), CASE(recalled_read), CASE(pulling_refused_later),
		CASE(last_message_is_pulled), CASE(daemons), CASE(closed_unseen), CASE(last_thread), CASE(real_time),
		CASE(absent_read), CASE(all_to_all),
	};
	/* A child that fails takes the others with it, and nothing else. */
	CHECK(!setpgid(0, 0) || getpgrp() == getpid());
	return run_case(cases, COUNT(cases), arguments);
}
