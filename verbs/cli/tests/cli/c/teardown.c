/*
 * Threads destroy everything in a random order, while traffic runs and other threads wait for events. Each call must end
 * in success or EBUSY. The program keeps only to the rule that it names no object that it has destroyed.
 */
#include "fixture.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

enum { ROUNDS = 40, DESTROYERS = 3, CONNECTIONS = 3, MAX_THINGS = 32, PORT = 7471 };

static struct thing {
	void *object;
	int (*destroy)(void *);
	/* What a user does with it, over and over. */
	void (*use)(void *);
	/* Held for writing by whoever tries to destroy it. */
	pthread_rwlock_t lock;
} things[MAX_THINGS];
static int thing_count;
static atomic_int living;

#define ADD(object, destroy, use) add(object, (int (*)(void *))destroy, (void (*)(void *))use)

static void *add(void *object, int (*destroy)(void *), void (*use)(void *))
{
	CHECK(object);
	things[thing_count++] = (struct thing){ object, destroy, use, PTHREAD_RWLOCK_INITIALIZER };
	living++;
	return object;
}

static void *use_things(void *unused)
{
	for (unsigned turn = 0; living; turn++) {
		struct thing *thing = &things[turn % thing_count];
		if (thing->use && !pthread_rwlock_tryrdlock(&thing->lock)) {
			if (thing->object)
				thing->use(thing->object);
			pthread_rwlock_unlock(&thing->lock);
		}
	}
	return NULL;
}

static void *destroy_things(void *seed)
{
	unsigned random = (uintptr_t)seed;
	for (time_t start = time(NULL); living; usleep(rand_r(&random) % 200)) {
		struct thing *thing = &things[rand_r(&random) % thing_count];
		CHECK(time(NULL) - start < PATIENCE_SECONDS);
		pthread_rwlock_wrlock(&thing->lock);
		int code = thing->object ? thing->destroy(thing->object) : EBUSY;
		if (code == 0)
			thing->object = NULL, living--;
		else
			EQUAL(code, EBUSY);
		pthread_rwlock_unlock(&thing->lock);
	}
	return NULL;
}

static void tear_down(uintptr_t round)
{
	pthread_t threads[1 + DESTROYERS];
	for (size_t index = 0; index < COUNT(threads); index++)
		OK(pthread_create(&threads[index], NULL, index ? destroy_things : use_things, (void *)(round * 8 + index)));
	for (size_t index = 0; index < COUNT(threads); index++)
		OK(pthread_join(threads[index], NULL));
	thing_count = 0;
}

static void end_waiter(pthread_t waiter)
{
	pthread_cancel(waiter);
	OK(pthread_join(waiter, NULL));
}

/* What requests name. Keys outlive their regions, and requests then fail. */
static struct ibv_sge room;
static uint32_t remote_key;

/* Posts are refused when a queue is full, and flushed when its peer has gone. */
static void post_requests(struct ibv_qp *qp)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	struct ibv_send_wr *bad, request = { .sg_list = &room, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
					     .wr.rdma = { room.addr, remote_key } };
	if (!qp->srq)
		ibv_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &room, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 });
	for (size_t index = 0; index < COUNT(opcodes); index++) {
		request.opcode = opcodes[index];
		ibv_post_send(qp, &request, &bad);
	}
}

static void post_shared_receive(struct ibv_srq *srq)
{
	ibv_post_srq_recv(srq, &(struct ibv_recv_wr){ .sg_list = &room, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 });
}

/* The queue may overrun while it waits to be destroyed. */
static void poll_and_arm(struct ibv_cq *cq)
{
	OK(ibv_req_notify_cq(cq, 0));
	ibv_poll_cq(cq, DEPTH, (struct ibv_wc[DEPTH]){ 0 });
}

static void *take_completion_events(void *channel)
{
	for (struct ibv_cq *cq; !ibv_get_cq_event(channel, &cq, &(void *){ 0 });)
		ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void *take_async_events(void *context)
{
	for (struct ibv_async_event event; !ibv_get_async_event(context, &event);)
		ibv_ack_async_event(&event);
	return NULL;
}

static struct ibv_pd *add_domain(struct ibv_context *context)
{
	static char memory[BUFFER_BYTES];
	struct ibv_pd *pd = ADD(ibv_alloc_pd(context), ibv_dealloc_pd, NULL);
	struct ibv_mr *mr = ADD(ibv_reg_mr(pd, memory, sizeof(memory), ALL_RIGHTS), ibv_dereg_mr, NULL);
	room = (struct ibv_sge){ (uintptr_t)memory, sizeof(memory), mr->lkey }, remote_key = mr->rkey;
	return pd;
}

static void verbs_objects(void)
{
	struct end model = open_end();
	for (int round = 0; round < ROUNDS; round++) {
		struct end ends[2] = { model, model };
		struct ibv_context *context = open_context();
		struct ibv_pd *pd = add_domain(context);
		struct ibv_comp_channel *channel = ADD(ibv_create_comp_channel(context), ibv_destroy_comp_channel, NULL);
		struct ibv_srq_init_attr shared = { .attr = { DEPTH, 1 } };
		struct ibv_srq *srq = ADD(ibv_create_srq(pd, &shared), ibv_destroy_srq, post_shared_receive);
		for (int side = 0; side < 2; side++) {
			struct end *end = &ends[side];
			end->pd = pd;
			end->cq = ADD(ibv_create_cq(context, 4 * DEPTH, NULL, channel, 0), ibv_destroy_cq, poll_and_arm);
			struct ibv_qp_init_attr_ex shape = qp_shape(end);
			shape.srq = side ? srq : NULL;
			end->qp = ADD(ibv_create_qp_ex(context, &shape), ibv_destroy_qp, post_requests);
		}
		connect_locally(&ends[0], &ends[1]);
		ADD(ibv_create_ah(pd, &ends[0].attr.ah_attr), ibv_destroy_ah, NULL);
		ADD(ibv_alloc_mw(pd, IBV_MW_TYPE_2), ibv_dealloc_mw, NULL);

		pthread_t waiters[2];
		OK(pthread_create(&waiters[0], NULL, take_completion_events, channel));
		OK(pthread_create(&waiters[1], NULL, take_async_events, context));
		tear_down(round);
		OK(ibv_close_device(context));
		end_waiter(waiters[0]), end_waiter(waiters[1]);
	}
}

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(channel, &event));
	EQUAL(event->event, type);
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

static void *take_cm_events(void *channel)
{
	for (struct rdma_cm_event *event; !rdma_get_cm_event(channel, &event);)
		OK(rdma_ack_cm_event(event));
	return NULL;
}

static int destroy_channel(struct rdma_event_channel *channel)
{
	return rdma_destroy_event_channel(channel), 0;
}

/* Some go without a word, and some say goodbye. */
static int destroy_connection(struct rdma_cm_id *id)
{
	if (id->qp->qp_num % 2)
		rdma_disconnect(id);
	rdma_destroy_qp(id);
	return rdma_destroy_id(id);
}

static void use_connection(struct rdma_cm_id *id)
{
	post_requests(id->qp);
}

static void connections(void)
{
	struct sockaddr_in address = { AF_INET, htons(PORT), { htonl(INADDR_LOOPBACK) } };
	for (int round = 0; round < ROUNDS; round++) {
		struct rdma_event_channel *channels[2];
		struct rdma_cm_id *listener, *id;
		for (int side = 0; side < 2; side++)
			channels[side] = ADD(rdma_create_event_channel(), destroy_channel, NULL);
		OK(rdma_create_id(channels[0], &listener, NULL, RDMA_PS_TCP));
		OK(rdma_bind_addr(listener, (struct sockaddr *)&address) || rdma_listen(listener, 0));
		ADD(listener, rdma_destroy_id, NULL);
		struct ibv_context **contexts = rdma_get_devices(NULL);
		struct ibv_pd *pd = add_domain(*contexts);
		struct ibv_cq *cq = ADD(ibv_create_cq(*contexts, 16 * DEPTH, NULL, NULL, 0), ibv_destroy_cq, poll_and_arm);
		struct ibv_qp_init_attr shape = { NULL, cq, cq, NULL, { DEPTH, DEPTH, 1, 1 }, IBV_QPT_RC };
		rdma_free_devices(contexts);

		/* The last request is left unaccepted, and its client posts nothing. */
		for (int index = 0; index <= CONNECTIONS; index++) {
			OK(rdma_create_id(channels[1], &id, NULL, RDMA_PS_TCP));
			OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
			OK(rdma_resolve_route(await(channels[1], RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
			OK(rdma_create_qp(await(channels[1], RDMA_CM_EVENT_ROUTE_RESOLVED), pd, &shape) || rdma_connect(id, NULL));
			ADD(id, destroy_connection, (index < CONNECTIONS ? use_connection : NULL));
			id = await(channels[0], RDMA_CM_EVENT_CONNECT_REQUEST);
			OK(rdma_create_qp(id, pd, &shape));
			ADD(id, destroy_connection, (index < CONNECTIONS ? use_connection : NULL));
			if (index < CONNECTIONS) {
				OK(rdma_accept(id, NULL));
				await(channels[1], RDMA_CM_EVENT_ESTABLISHED), await(channels[0], RDMA_CM_EVENT_ESTABLISHED);
			}
		}
		pthread_t waiters[2];
		for (int side = 0; side < 2; side++)
			OK(pthread_create(&waiters[side], NULL, take_cm_events, channels[side]));
		tear_down(round);
		end_waiter(waiters[0]), end_waiter(waiters[1]);
	}
}

static void *ask_for_event(void *channel)
{
	EQUAL(rdma_get_cm_event(channel, &(struct rdma_cm_event *){ 0 }), -1);
	EQUAL(errno, EAGAIN);
	return NULL;
}

/* rping's event thread may come back to a channel that has gone, or first run when it has. */
static void late_waiter(void)
{
	struct rdma_event_channel *known = rdma_create_event_channel();
	pthread_t thread;
	OK(fcntl(known->fd, F_SETFL, O_NONBLOCK));
	OK(pthread_create(&thread, NULL, ask_for_event, known) || pthread_join(thread, NULL));
	rdma_destroy_event_channel(known);
	ask_for_event(known);

	struct rdma_event_channel *channel = rdma_create_event_channel();
	rdma_destroy_event_channel(channel);
	EQUAL(rdma_get_cm_event(channel, &(struct rdma_cm_event *){ 0 }), -1);
	EQUAL(errno, EBADF);
}

/* Neither end destroys anything, and one outlasts the other. */
static void plain_exit(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	if (!server)
		usleep(500000);
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = { CASE(verbs_objects), CASE(connections), CASE(late_waiter), CASE(plain_exit) };
	return run_case(cases, COUNT(cases), arguments);
}
