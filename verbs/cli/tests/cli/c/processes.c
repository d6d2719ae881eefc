/* fork, exec, exit and cancellation, with connections alive. */
#include "fixture.h"
#include <dirent.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static void await(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

static void ping(struct end *end)
{
	if (server)
		EQUAL(perform(end, IBV_WR_SEND, 3000), IBV_WC_SUCCESS);
	else
		receive(end, 3000);
}

static void just_exit(struct end *end)
{
}

static void execute(struct end *end)
{
	/* Whatever the library opened must be gone. The sockets left are those of the side channel. */
	execlp("sh", "sh", "-c", "test $(ls -l /proc/$$/fd | grep -cE 'bpf|eventfd|socket:') -le 2", NULL);
	FAIL("cannot execute sh\n");
}

/* Runtimes with destructors do this to a child without being asked. */
static void tidy_up(struct end *end)
{
	struct ibv_wc completion;
	CHECK(ibv_poll_cq(end->cq, 1, &completion) < 0);
	close_end(end);
}

static struct ibv_srq *shared;

/* Programs print the id of the request that was refused, so there must be one. */
static void post_in_vain(struct end *end)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *bad_send = NULL;
	struct ibv_recv_wr own = { 0 }, common = { 0 }, *bad_receive = NULL;
	EQUAL(ibv_post_send(end->qp, &send, &bad_send), EIO);
	CHECK(bad_send == &send);
	EQUAL(ibv_post_recv(end->qp, &own, &bad_receive), EIO);
	CHECK(bad_receive == &own);
	EQUAL(ibv_post_srq_recv(shared, &common, &bad_receive), EIO);
	CHECK(bad_receive == &common);
}

static void children(void)
{
	void (*const behaviours[])(struct end *) = { just_exit, execute, tidy_up, post_in_vain };
	struct end end = open_end();
	CHECK(shared = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } }));
	connect_remotely(&end);
	for (size_t index = 0; index < COUNT(behaviours); index++) {
		pid_t child = fork();
		if (!child) {
			behaviours[index](&end);
			exit(0);
		}
		ping(&end);
		await(child);
		ping(&end);
	}
	meet();
	OK(ibv_destroy_srq(shared));
	close_end(&end);
}

/* As a daemon starts: a process opens the device, forks and exits, and its child makes the connection. */
static void child_opens_the_device(void)
{
	pid_t supervisor = getpid();
	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	pid_t parent = fork();
	if (parent) {
		int status;
		await(parent);
		CHECK(wait(&status) > 0);
		EQUAL(status, 0);
		return;
	}
	open_end();
	if (fork())
		exit(0);
	alarm(PATIENCE_SECONDS);
	while (getppid() != supervisor)
		usleep(1000);
	struct end end = open_end();
	connect_remotely(&end);
	ping(&end);
	meet();
}

/* The receiver is gone the moment it has its message, and the sender will not send it twice. */
static void exit_at_once(void)
{
	struct end end = open_end();
	struct ibv_wc completion;
	end.attr.retry_cnt = 0;
	end.attr.timeout = 20;
	connect_remotely(&end);
	if (server) {
		meet();
		EQUAL(perform(&end, IBV_WR_SEND, 8), IBV_WC_SUCCESS);
		return;
	}
	post_receive(&end);
	meet();
	for (time_t start = time(NULL); !ibv_poll_cq(end.cq, 1, &completion);)
		CHECK(time(NULL) - start < PATIENCE_SECONDS);
}

static void *wait_for_completion(void *end)
{
	ibv_get_cq_event(((struct end *)end)->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 });
	return NULL;
}

static void *wait_for_event(void *end)
{
	ibv_get_async_event(((struct end *)end)->context, &(struct ibv_async_event){ 0 });
	return NULL;
}

static void cancel_waiting_threads(void)
{
	void *(*const waiters[])(void *) = { wait_for_completion, wait_for_event };
	struct end end = open_end();
	for (size_t index = 0; index < COUNT(waiters); index++) {
		pthread_t thread;
		void *result;
		OK(pthread_create(&thread, NULL, waiters[index], &end));
		usleep(20000);
		OK(pthread_cancel(thread));
		OK(pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
	}
	close_end(&end);
}

static int refusal;

static void *post_too_early(void *end)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND }, *bad;
	pthread_cancel(pthread_self());
	refusal = ibv_post_send(((struct end *)end)->qp, &request, &bad);
	pthread_testcancel();
	return NULL;
}

/* Posting is no cancellation point, even when it prints why it failed. */
static void cancel_posting_thread(void)
{
	struct end end = open_end();
	pthread_t thread;
	void *result;
	OK(pthread_create(&thread, NULL, post_too_early, &end));
	OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
	EQUAL(refusal, EINVAL);
	close_end(&end);
}

/* SPDK and OpenMP pin their threads before they open a device. */
static void pinned_thread(void)
{
	cpu_set_t all, one = {}, found;
	OK(sched_getaffinity(0, sizeof(all), &all));
	CPU_SET(sched_getcpu(), &one);
	OK(sched_setaffinity(0, sizeof(one), &one));
	open_context();
	int others = 0;
	DIR *threads = opendir("/proc/self/task");
	for (struct dirent *entry; (entry = readdir(threads));) {
		int id = atoi(entry->d_name);
		if (id && !sched_getaffinity(id, sizeof(found), &found)) {
			CHECK(CPU_EQUAL(&found, id == getpid() ? &one : &all));
			others += id != getpid();
		}
	}
	CHECK(others);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = {
		CASE(children), CASE(child_opens_the_device), CASE(exit_at_once), CASE(cancel_waiting_threads),
		CASE(cancel_posting_thread), CASE(pinned_thread),
	};
	return run_case(cases, COUNT(cases), arguments);
}
