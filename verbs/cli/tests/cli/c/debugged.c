/* Threads that move data, for a sanitizer or valgrind to watch; and bugs, for them to find. */
#include "fixture.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <semaphore.h>
#include <sys/wait.h>

enum { MESSAGES = 150, ROOM = BUFFER_BYTES / 2 };

static struct end end;

/* It passes from the thread that posts to the one that polls through the queue pair alone. */
struct job {
	uint32_t length;
};

static uint32_t length_of(int message)
{
	static const uint32_t lengths[] = { 7, 100, 1001, 4096, 20003 };
	return lengths[message % COUNT(lengths)];
}

static void post_job(enum ibv_wr_opcode opcode, struct ibv_sge local)
{
	struct job *job = malloc(sizeof(*job));
	job->length = local.length;
	struct ibv_send_wr *bad, request = {
		.wr_id = (uintptr_t)job,
		.sg_list = &local,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED | (opcode == IBV_WR_SEND && local.length < 128 ? IBV_SEND_INLINE : 0),
		.wr.rdma = { end.peer.address, end.peer.rkey },
	};
	OK(ibv_post_send(end.qp, &request, &bad));
}

static sem_t credits;

/* Only the first half of each message was ever written, as a struct's padding is not. */
static void *send_messages(void *unused)
{
	for (int message = 0; message < MESSAGES; message++) {
		uint32_t length = length_of(message);
		OK(sem_wait(&credits));
		post_job(IBV_WR_SEND, piece(&end, ROOM - length / 2, length));
	}
	return NULL;
}

static uint8_t *inbox;
static struct ibv_mr *inbox_mr;

static void expect_message(void)
{
	struct ibv_sge room = { (uintptr_t)inbox, ROOM, inbox_mr->lkey };
	OK(ibv_post_recv(end.qp, &(struct ibv_recv_wr){ .sg_list = &room, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }));
}

static struct ibv_wc await_completion(void)
{
	struct ibv_wc completion;
	struct ibv_cq *cq;
	while (OK(ibv_req_notify_cq(end.cq, 0)), !ibv_poll_cq(end.cq, 1, &completion)) {
		OK(ibv_get_cq_event(end.channel, &cq, &(void *){ 0 }));
		ibv_ack_cq_events(cq, 1);
	}
	EQUAL(completion.status, IBV_WC_SUCCESS);
	return completion;
}

static void *take_completions(void *unused)
{
	for (int sent = 0, received = 0; sent < MESSAGES || received < MESSAGES;) {
		struct ibv_wc completion = await_completion();
		if (completion.opcode == IBV_WC_RECV) {
			uint32_t length = length_of(received++);
			EQUAL(completion.byte_len, length);
			for (size_t index = 0; index < length / 2; index++)
				EQUAL(inbox[index], pattern(ROOM - length / 2 + index));
			expect_message();
		} else {
			struct job *job = (struct job *)completion.wr_id;
			EQUAL(job->length, length_of(sent++));
			free(job);
			OK(sem_post(&credits));
		}
	}
	return NULL;
}

/* Objects come and go meanwhile. */
static void *churn(void *unused)
{
	for (int round = 0; round < 3; round++) {
		struct end other = open_end();
		connect_to(&other, card_of(&other));
		EQUAL(perform(&other, IBV_WR_RDMA_READ, 2000), IBV_WC_SUCCESS);
		close_end(&other);
		free(other.buffer);
	}
	return NULL;
}

static void *await_async_event(void *unused)
{
	struct ibv_async_event event;
	while (!ibv_get_async_event(end.context, &event))
		ibv_ack_async_event(&event);
	return NULL;
}

static void move_data(void)
{
	void *(*const bodies[])(void *) = { await_async_event, send_messages, take_completions, churn };
	pthread_t threads[COUNT(bodies)];
	end = open_end();
	CHECK(inbox_mr = ibv_reg_mr(end.pd, inbox = malloc(ROOM), ROOM, ALL_RIGHTS));
	fill(&end);
	memcpy(end.buffer + ROOM, inbox, ROOM);
	connect_remotely(&end);
	expect_message();
	OK(sem_init(&credits, 0, 4));

	for (size_t index = 0; index < COUNT(threads); index++)
		OK(pthread_create(&threads[index], NULL, bodies[index], NULL));
	for (size_t index = 1; index < COUNT(threads); index++)
		OK(pthread_join(threads[index], NULL));
	OK(pthread_cancel(threads[0]) || pthread_join(threads[0], NULL));

	post_job(IBV_WR_RDMA_READ, (struct ibv_sge){ (uintptr_t)inbox, ROOM, inbox_mr->lkey });
	free((void *)await_completion().wr_id);
	OK(memcmp(inbox, end.buffer, ROOM));
	meet();
	OK(ibv_dereg_mr(inbox_mr));
	close_end(&end);
	free(inbox), free(end.buffer);
}

/* The connection is left for the library to end. */
static void *greet(void *unused)
{
	static struct rdma_cm_id *listener, *id;
	struct rdma_addrinfo *address, hints = { .ai_flags = server ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr shape = { .cap = { 1, 1, 1, 1, 16 }, .sq_sig_all = 1 };
	struct ibv_wc completion;
	static char greeting[8];
	static struct ibv_mr *mr;
	OK(rdma_getaddrinfo(server ?: "0.0.0.0", "7471", &hints, &address));
	OK(rdma_create_ep(server ? &id : &listener, address, NULL, &shape));
	rdma_freeaddrinfo(address);
	OK(server ? 0 : rdma_listen(listener, 1));
	meet();
	OK(server ? 0 : rdma_get_request(listener, &id));
	CHECK(mr = rdma_reg_msgs(id, greeting, sizeof(greeting)));
	OK(rdma_post_recv(id, NULL, greeting, sizeof(greeting), mr));
	OK(server ? rdma_connect(id, NULL) : rdma_accept(id, NULL));
	OK(rdma_post_send(id, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	EQUAL(rdma_get_send_comp(id, &completion) + rdma_get_recv_comp(id, &completion), 2);
	OK(strcmp(greeting, "hello"));
	meet();
	return NULL;
}

static void correct(void)
{
	pthread_t thread;
	printf("begun, ");
	move_data();
	OK(pthread_create(&thread, NULL, greet, NULL) || pthread_join(thread, NULL));
	puts("and done");
}

static void forked(void)
{
	int status;
	churn(NULL);
	if (!fork())
		churn(NULL), exit(0);
	CHECK(wait(&status) > 0 && status == 0);
}

static char *volatile block;

static void *write_block(void *unused)
{
	*block = 1;
	return (void *)(intptr_t)ibv_poll_cq(end.cq, 1, &(struct ibv_wc){ 0 });
}

static void *forget_block(void *unused)
{
	block = malloc(4321);
	return block = NULL;
}

/* `free` reaches the tool through the library, and calling verbs orders no threads. */
static void buggy(void)
{
	pthread_t threads[3];
	end = open_end();
	OK(pthread_create(&threads[0], NULL, forget_block, NULL) || pthread_join(threads[0], NULL));
	block = malloc(16);
	OK(pthread_create(&threads[1], NULL, write_block, NULL));
	usleep(100000);
	OK(ibv_poll_cq(end.cq, 1, &(struct ibv_wc){ 0 }));
	*block = 2;
	OK(pthread_join(threads[1], NULL));
	free(block);
	free(block = calloc(1, 100));
	printf("%d\n", *block);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = { CASE(correct), CASE(forked), CASE(buggy) };
	return run_case(cases, COUNT(cases), arguments);
}
