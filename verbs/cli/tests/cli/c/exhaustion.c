/* Running out of memory, descriptors, threads and room for events. Each is an error, and the process lives. */
#include "fixture.h"
#include <malloc.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { MIB = 1 << 20, PORT = 7471, MOST_OBJECTS = 1 << 18, MOST_EVENTS = 1 << 18, REFUSED = 2 };

static struct end end;
static struct rdma_event_channel *channel;
static struct sockaddr_in here = { .sin_family = AF_INET };

static void limit(int resource, rlim_t value)
{
	struct rlimit limits;
	OK(getrlimit(resource, &limits));
	limits.rlim_cur = value;
	OK(setrlimit(resource, &limits));
}

/* Lets the process have this much more than it has. RLIMIT_DATA also binds the heaps that threads map ahead. */
static void allow(int resource, rlim_t bytes)
{
	char status[4096] = "";
	int file = open("/proc/self/status", O_RDONLY);
	CHECK(read(file, status, sizeof(status) - 1) > 0);
	close(file);
	limit(resource, (atol(strstr(status, resource == RLIMIT_AS ? "VmSize:" : "VmData:") + 7) << 10) + bytes);
}

/* Runs `body` in a child, which must exit. Returns its status. */
static int in_child(void (*body)(long), long argument)
{
	int status;
	if (!fork()) {
		limit(RLIMIT_CORE, 0);
		alarm(PATIENCE_SECONDS);
		body(argument);
		exit(0);
	}
	CHECK(wait(&status) > 0);
	if (!WIFEXITED(status))
		FAIL("%s with argument %ld\n", strsignal(WTERMSIG(status)), argument);
	return WEXITSTATUS(status);
}

static void *make_qp(void)
{
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	return ibv_create_qp_ex(end.context, &shape);
}

static void *make_large_qp(void)
{
	struct ibv_qp_init_attr shape = { .send_cq = end.cq, .recv_cq = end.cq, .cap = { 4096, 4096, 8, 8 }, .qp_type = IBV_QPT_UD };
	return ibv_create_qp(end.pd, &shape);
}

static void *make_ah(void)
{
	end.attr.ah_attr.grh.dgid = card_of(&end).gid;
	return ibv_create_ah(end.pd, &end.attr.ah_attr);
}

static void *make_id(void)
{
	struct rdma_cm_id *id;
	return rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ? NULL : id;
}

static void *make_addrinfo(void)
{
	struct rdma_addrinfo *found, hints = { .ai_dst_addr = (void *)&here, .ai_dst_len = sizeof(here) };
	return rdma_getaddrinfo(NULL, NULL, &hints, &found) ? NULL : found;
}

static int free_addrinfo(struct rdma_addrinfo *found) { return rdma_freeaddrinfo(found), 0; }
static void *make_cq(void) { return ibv_create_cq(end.context, 1024, NULL, NULL, 0); }
static void *make_srq(void) { return ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { 1024, 1 } }); }
static void *make_pd(void) { return ibv_alloc_pd(end.context); }
static void *make_mr(void) { return ibv_reg_mr(end.pd, end.buffer, 64, ALL_RIGHTS); }
static void *make_mw(void) { return ibv_alloc_mw(end.pd, IBV_MW_TYPE_2); }

#define KIND(make, destroy) { #make, make, (int (*)(void *))destroy }
static const struct {
	const char *name;
	void *(*make)(void);
	int (*destroy)(void *);
} kinds[] = {
	/* The largest comes first: whether the others leave the heap in long enough pieces is up to chance. */
	KIND(make_large_qp, ibv_destroy_qp), KIND(make_qp, ibv_destroy_qp), KIND(make_cq, ibv_destroy_cq),
	KIND(make_srq, ibv_destroy_srq), KIND(make_pd, ibv_dealloc_pd), KIND(make_mr, ibv_dereg_mr),
	KIND(make_mw, ibv_dealloc_mw), KIND(make_ah, ibv_destroy_ah), KIND(make_id, rdma_destroy_id),
	KIND(make_addrinfo, free_addrinfo),
};

static void open_everything(void)
{
	end = open_end();
	CHECK(channel = rdma_create_event_channel());
	here.sin_port = htons(PORT);
	memcpy(&here.sin_addr, card_of(&end).gid.raw + 12, 4);
}

/* Makes objects of a kind until that is refused, and destroys them. Returns how many they were. */
static size_t exhaust(size_t kind, void **made)
{
	size_t count = 0;
	while ((made[count] = kinds[kind].make()))
		CHECK(++count < MOST_OBJECTS);
	if (errno != ENOMEM)
		FAIL("%s: %s\n", kinds[kind].name, strerror(errno));
	for (size_t index = 0; index < count; index++)
		OK(kinds[kind].destroy(made[index]));
	return count;
}

static void *made[4][MOST_OBJECTS];

static void exhaust_each_kind(long resource)
{
	/* Or it would take long to fill the heaps that threads have mapped ahead. */
	if (resource == RLIMIT_AS)
		mallopt(M_ARENA_MAX, 1);
	open_everything();
	allow(resource, 8 * MIB);
	for (size_t kind = 0; kind < COUNT(kinds); kind++) {
		if (exhaust(kind, made[0]) < 2)
			FAIL("%s does not work after the shortage before it\n", kinds[kind].name);
	}
}

static void until_refused(void)
{
	OK(in_child(exhaust_each_kind, RLIMIT_AS));
	OK(in_child(exhaust_each_kind, RLIMIT_DATA));
}

static pthread_barrier_t limited;

static void *exhaust_in_thread(void *number)
{
	pthread_barrier_wait(&limited);
	for (int round = 0; round < 8; round++)
		exhaust(((size_t)number + round) % 4, made[(size_t)number]);
	return NULL;
}

static void in_threads(void)
{
	pthread_t threads[COUNT(made)];
	open_everything();
	pthread_barrier_init(&limited, NULL, COUNT(threads) + 1);
	for (size_t number = 0; number < COUNT(threads); number++)
		OK(pthread_create(&threads[number], NULL, exhaust_in_thread, (void *)number));
	allow(RLIMIT_DATA, 16 * MIB);
	pthread_barrier_wait(&limited);
	for (size_t number = 0; number < COUNT(threads); number++)
		OK(pthread_join(threads[number], NULL));
}

/* Takes every byte that malloc or the kernel will give. Returns the blocks as a list. */
static void **use_up_memory(void)
{
	void **list = NULL, **block;
	allow(RLIMIT_DATA, 4 * MIB);
	for (size_t bytes = MIB; bytes >= sizeof(list); bytes -= bytes > 1024 ? bytes / 2 : 8) {
		for (; (block = malloc(bytes)); list = block)
			*block = list;
	}
	while (mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {}
	return list;
}

static void give_back(void **list)
{
	for (void **next; list; list = next)
		next = *list, free(list);
}

/* In a sweep, a call may fail for want of what is limited. */
static int wanting;
#define TRY(success) ((success) ? (void)0 : errno == wanting ? exit(REFUSED) : FAIL("%s: %s\n", #success, strerror(errno)))

static struct rdma_cm_id *next_id(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	TRY(!rdma_get_cm_event(channel, &event));
	struct rdma_cm_id *id = event->id;
	errno = -event->status;
	TRY(event->event == type);
	OK(rdma_ack_cm_event(event));
	return id;
}

static struct rdma_cm_id *with_queue_pair(struct rdma_cm_id *id)
{
	TRY(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1 } }));
	return id;
}

static struct rdma_cm_id *routed(void)
{
	struct rdma_cm_id *id;
	TRY(id = make_id());
	TRY(!rdma_resolve_addr(id, NULL, (void *)&here, 1000 * PATIENCE_SECONDS));
	next_id(RDMA_CM_EVENT_ADDR_RESOLVED);
	TRY(!rdma_resolve_route(id, 1000));
	return with_queue_pair(next_id(RDMA_CM_EVENT_ROUTE_RESOLVED));
}

static void listen_here(void)
{
	struct rdma_cm_id *listener;
	TRY(listener = make_id());
	TRY(!rdma_bind_addr(listener, (void *)&here));
	TRY(!rdma_listen(listener, 0));
}

static void accept_next(void)
{
	TRY(!rdma_accept(with_queue_pair(next_id(RDMA_CM_EVENT_CONNECT_REQUEST)), NULL));
	next_id(RDMA_CM_EVENT_ESTABLISHED);
}

/* A process whose request meets a listener that has no memory. It is repeated, and accepted later. */
static void request_from_child(int go)
{
	if (fork())
		return;
	alarm(PATIENCE_SECONDS);
	CHECK(channel = rdma_create_event_channel());
	struct rdma_cm_id *id = routed();
	EQUAL(read(go, &(char){ 0 }, 1), 1);
	OK(rdma_connect(id, NULL));
	EQUAL(write(go, "", 1), 1);
	next_id(RDMA_CM_EVENT_ESTABLISHED);
	exit(0);
}

static void memory_used_up(void)
{
	int go[2], status;
	open_everything();
	struct end peer = open_end();
	connect_locally(&end, &peer);
	listen_here();
	struct rdma_cm_id *connected = routed(), *unconnected = routed();
	OK(rdma_connect(connected, NULL));
	accept_next();
	next_id(RDMA_CM_EVENT_ESTABLISHED);
	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, go));
	request_from_child(go[1]);

	void **hoard = use_up_memory();
	for (size_t kind = 0; kind < COUNT(kinds); kind++)
		EQUAL(exhaust(kind, made[0]), 0);
	CHECK(!ibv_create_comp_channel(end.context) && errno == ENOMEM);
	CHECK(!rdma_create_event_channel() && errno == ENOMEM);
	CHECK(!ibv_open_device(end.context->device) && errno == ENOMEM);
	CHECK(rdma_connect(unconnected, NULL) && errno == ENOMEM);
	EQUAL(ibv_resize_cq(end.cq, 4096), ENOMEM);
	EQUAL(write(go[0], "", 1), 1);
	EQUAL(read(go[0], &(char){ 0 }, 1), 1);

	/* A first READ, a refusal and its event each take a little. */
	struct ibv_async_event event;
	EQUAL(perform(&end, IBV_WR_RDMA_READ, 9000), IBV_WC_SUCCESS);
	end.peer.rkey ^= 0x100;
	EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_REM_ACCESS_ERR);
	OK(ibv_get_async_event(peer.context, &event));
	ibv_ack_async_event(&event);
	close_end(&peer);

	give_back(hoard);
	accept_next();
	CHECK(wait(&status) > 0 && status == 0);
	next_id(RDMA_CM_EVENT_DISCONNECTED);
	use_up_memory();
	OK(rdma_disconnect(connected));
	next_id(RDMA_CM_EVENT_DISCONNECTED);
	close_end(&end);
}

/* Opens the device, connects to itself, and moves a message. */
static void converse_with_itself(void)
{
	struct ibv_device **devices;
	struct ibv_context *context;
	union ibv_gid gid;
	TRY(devices = ibv_get_device_list(NULL));
	TRY(context = ibv_open_device(devices[0]));
	OK(ibv_query_gid(context, 1, 0, &gid));
	here.sin_port = htons(PORT);
	memcpy(&here.sin_addr, gid.raw + 12, 4);
	TRY(channel = rdma_create_event_channel());
	listen_here();
	struct rdma_cm_id *id = routed();
	TRY(!rdma_connect(id, NULL));
	/* A request that there is no memory for waits. */
	errno = ENOMEM;
	TRY(becomes_readable(channel->fd, wanting == ENOMEM ? 1000 : -1));
	accept_next();
	struct ibv_send_wr *bad, write = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
	OK(ibv_post_send(id->qp, &write, &bad));
	EQUAL(next_completion(id->send_cq).status, IBV_WC_SUCCESS);
}

/* Raises a limit step by step, until everything works. Before that, something must be refused. */
static void sweep(void (*body)(long), long first, long step)
{
	int status, refusals = 0;
	while ((status = in_child(body, first + refusals * step)) == REFUSED)
		CHECK(++refusals < 4000);
	if (status != 0 || refusals < 3)
		FAIL("status %d at %ld, after %d refusals\n", status, first + refusals * step, refusals);
}

static void with_address_space(long bytes)
{
	allow(RLIMIT_AS, bytes);
	converse_with_itself();
}

static void with_data(long bytes)
{
	allow(RLIMIT_DATA, bytes);
	converse_with_itself();
}

static void address_space_sweep(void)
{
	wanting = ENOMEM;
	long step = 3 * MIB + 4096;
	sweep(with_address_space, 0, step);
	setenv("XROCE_DEVICES", "lo", 1);
	sweep(with_address_space, 0, step / 8);
	sweep(with_data, 0, step / 8);
}

static void with_descriptors(long count)
{
	limit(RLIMIT_NOFILE, count);
	converse_with_itself();
}

static void descriptor_sweep(void)
{
	wanting = EMFILE;
	sweep(with_descriptors, 0, 1);
	setenv("XROCE_DEVICES", "lo", 1);
	sweep(with_descriptors, 0, 1);
}

/* The limit does not bind root, and counts all of a user's processes. */
static void with_threads(long count)
{
	OK(setuid(100000 + getpid()));
	limit(RLIMIT_NPROC, count);
	converse_with_itself();
}

static void thread_sweep(void)
{
	wanting = ENOMEM;
	setenv("XROCE_DEVICES", "lo", 1);
	sweep(with_threads, 1, 1);
}

static void unread_events(void)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	void *context;
	end = open_end();
	OK(move_to(&end, IBV_QPS_ERR, IBV_QP_STATE));
	for (int count = 0; count < MOST_EVENTS + 3; count++) {
		OK(ibv_req_notify_cq(end.cq, 0));
		post_receive(&end);
		EQUAL(next_completion(end.cq).status, IBV_WC_WR_FLUSH_ERR);
		if (count == MOST_EVENTS - 1)
			CHECK(!becomes_readable(end.context->async_fd, 0));
	}
	OK(ibv_get_async_event(end.context, &event));
	CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == end.cq);
	ibv_ack_async_event(&event);
	CHECK(!becomes_readable(end.context->async_fd, 0));
	OK(ibv_get_cq_event(end.channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);

	/* Each failure of a queue pair on a shared receive queue is an asynchronous event. */
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	CHECK((shape.srq = make_srq()) && (end.qp = ibv_create_qp_ex(end.context, &shape)));
	for (int count = 0; count < MOST_EVENTS + 3; count++) {
		OK(move_to(&end, IBV_QPS_ERR, IBV_QP_STATE));
		OK(move_to(&end, IBV_QPS_RESET, IBV_QP_STATE));
	}
	int taken = 0;
	OK(fcntl(end.context->async_fd, F_SETFL, O_NONBLOCK));
	for (; !ibv_get_async_event(end.context, &event); taken++)
		ibv_ack_async_event(&event);
	EQUAL(errno, EOVERFLOW);
	EQUAL(taken, MOST_EVENTS);
	CHECK(ibv_get_async_event(end.context, &event) && errno == EAGAIN);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(until_refused), CASE(in_threads), CASE(memory_used_up), CASE(address_space_sweep),
		CASE(descriptor_sweep), CASE(thread_sweep), CASE(unread_events),
	};
	return run_case(cases, COUNT(cases), arguments);
}
