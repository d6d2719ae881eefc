/* What librdmacm promises and no stock program checks. */
#include "fixture.h"
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <sys/wait.h>

enum { PORT = 7471 };

#define FAILS_WITH(call, code) (EQUAL(call, -1), EQUAL(errno, code))

static struct sockaddr *address(const char *ip, int port)
{
	struct sockaddr_in *result = calloc(1, sizeof(*result));
	*result = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port) };
	EQUAL(inet_pton(AF_INET, ip, &result->sin_addr), 1);
	return (struct sockaddr *)result;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel ? channel : rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	return id;
}

/* The next event, which must be of this type. */
static struct rdma_cm_event *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(becomes_readable(channel->fd, 1000 * PATIENCE_SECONDS));
	OK(rdma_get_cm_event(channel, &event));
	if (event->event != type)
		FAIL("got %s (%d), not %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
	return event;
}

static void expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event(id->channel, type);
	CHECK(event->id == id);
	OK(rdma_ack_cm_event(event));
}

static void add_queue_pair(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr shape = { .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 64 } };
	OK(rdma_create_qp(id, NULL, &shape));
	CHECK(shape.send_cq && shape.send_cq == id->send_cq && shape.recv_cq && shape.recv_cq == id->recv_cq);
}

static struct rdma_cm_id *listening(void)
{
	struct rdma_cm_id *id = new_id(NULL);
	OK(rdma_bind_addr(id, address("0.0.0.0", PORT)));
	OK(rdma_listen(id, 4));
	return id;
}

static struct rdma_cm_id *route(struct rdma_cm_id *id, const char *ip, int port)
{
	OK(rdma_resolve_addr(id, NULL, address(ip, port), 1000 * PATIENCE_SECONDS));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_queue_pair(id);
	return id;
}

static struct rdma_cm_id *next_request(struct rdma_cm_id *listener)
{
	struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;
	CHECK(event->listen_id == listener && id->verbs);
	OK(rdma_ack_cm_event(event));
	return id;
}

static void destroy(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	OK(rdma_destroy_id(id));
}

static void check_private_data(struct rdma_cm_event *event, const char *text, int room)
{
	EQUAL(event->param.conn.private_data_len, room);
	OK(strcmp(event->param.conn.private_data, text));
}

static void refusal(void)
{
	if (!server) {
		struct rdma_cm_id *listener = listening();
		meet();
		struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
		check_private_data(event, "let me in", 56);
		EQUAL(event->param.conn.responder_resources, 2);
		EQUAL(event->param.conn.initiator_depth, 3);
		FAILS_WITH(rdma_reject(event->id, (char[149]){ 0 }, 149), EINVAL);
		OK(rdma_reject(event->id, "not today", 10));
	} else {
		meet();
		struct rdma_cm_id *id = route(new_id(NULL), server, PORT);
		OK(rdma_connect(id, &(struct rdma_conn_param){ "let me in", 10, 3, 2 }));
		struct rdma_cm_event *event = next_event(id->channel, RDMA_CM_EVENT_REJECTED);
		EQUAL(event->status, 28);
		check_private_data(event, "not today", 148);
	}
	meet();
}

/* The server only opens its device, and makes no call of librdmacm. */
static void no_listener(void)
{
	if (!server)
		open_end();
	meet();
	if (server) {
		struct rdma_cm_id *id = route(new_id(NULL), server, PORT);
		OK(rdma_connect(id, NULL));
		EQUAL(next_event(id->channel, RDMA_CM_EVENT_REJECTED)->status, 8);
	}
	meet();
}

static void absent_host(void)
{
	struct rdma_cm_id *id = new_id(NULL);
	OK(rdma_resolve_addr(id, NULL, address("198.18.0.99", PORT), 200));
	EQUAL(next_event(id->channel, RDMA_CM_EVENT_ADDR_ERROR)->status, -ETIMEDOUT);
	FAILS_WITH(rdma_resolve_route(id, 1000), EINVAL);
}

static void ports(void)
{
	struct rdma_cm_id *first = new_id(NULL), *second = new_id(NULL), *third = new_id(NULL);
	OK(rdma_bind_addr(first, address("0.0.0.0", 0)));
	int port = ntohs(rdma_get_src_port(first));
	CHECK(port && !first->verbs);
	FAILS_WITH(rdma_bind_addr(second, address("198.18.0.1", port)), EADDRINUSE);
	FAILS_WITH(rdma_bind_addr(second, address("198.18.0.99", port)), EADDRNOTAVAIL);
	OK(rdma_destroy_id(first));

	for (struct rdma_cm_id **id = (struct rdma_cm_id *[]){ second, third, NULL }; *id; id++) {
		OK(rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 }, sizeof(int)));
		OK(rdma_bind_addr(*id, address("198.18.0.1", port)));
	}
	CHECK(second->verbs == rdma_get_devices(NULL)[0]);
	FAILS_WITH(rdma_listen(second, 1), EADDRINUSE);
	OK(rdma_destroy_id(third));
	OK(rdma_listen(second, 1));
}

static void check_options(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr;
	OK(ibv_query_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT, &(struct ibv_qp_init_attr){ 0 }));
	EQUAL(attr.qp_state, IBV_QPS_RTS);
	EQUAL(attr.ah_attr.grh.traffic_class, 0x68);
	EQUAL(attr.timeout, 19);
}

/* The client ends without a word, which the server must still hear of. */
static void options_and_exit(void)
{
	if (!server) {
		struct rdma_cm_id *listener = listening();
		meet();
		struct rdma_cm_id *id = next_request(listener);
		add_queue_pair(id);
		OK(rdma_accept(id, &(struct rdma_conn_param){ "welcome", 8 }));
		expect(id, RDMA_CM_EVENT_ESTABLISHED);
		check_options(id);
		expect(id, RDMA_CM_EVENT_DISCONNECTED);
		expect(id, RDMA_CM_EVENT_TIMEWAIT_EXIT);
		return;
	}
	meet();
	struct rdma_cm_id *id = new_id(NULL);
	OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 0x68 }, 1));
	OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 19 }, 1));
	OK(rdma_connect(route(id, server, PORT), NULL));
	check_private_data(next_event(id->channel, RDMA_CM_EVENT_ESTABLISHED), "welcome", 196);
	check_options(id);
}

static void migration(void)
{
	struct rdma_event_channel *old = rdma_create_event_channel(), *new = rdma_create_event_channel();
	struct rdma_cm_id *id = new_id(old);
	struct rdma_cm_event *event;
	OK(fcntl(old->fd, F_SETFL, O_NONBLOCK));
	OK(rdma_resolve_addr(id, NULL, address("198.18.0.1", PORT), 1000));
	CHECK(becomes_readable(old->fd, 1000 * PATIENCE_SECONDS));
	OK(rdma_migrate_id(id, new));
	CHECK(id->channel == new && !becomes_readable(old->fd, 0));
	FAILS_WITH(rdma_get_cm_event(old, &event), EAGAIN);
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);

	OK(rdma_migrate_id(id, NULL));
	OK(rdma_resolve_route(id, 1000));
	EQUAL(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
	EQUAL(id->route.path_rec->mtu, IBV_MTU_4096);
	add_queue_pair(id);
	FAILS_WITH(rdma_connect(id, NULL), ECONNREFUSED);
	destroy(id);
}

static void *destroy_id(void *id)
{
	OK(rdma_destroy_id(id));
	return NULL;
}

static void destruction(void)
{
	struct rdma_cm_id *id = new_id(NULL);
	struct rdma_event_channel *channel = id->channel;
	OK(rdma_resolve_addr(id, NULL, address("198.18.0.1", PORT), 1000));
	struct rdma_cm_event *event = next_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	pthread_t thread;
	OK(pthread_create(&thread, NULL, destroy_id, id));
	usleep(100 * 1000);
	EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
	OK(rdma_ack_cm_event(event));
	OK(pthread_join(thread, NULL));
	CHECK(!becomes_readable(channel->fd, 0));

	/* A request that its listener never took is refused with it. */
	struct rdma_cm_id *listener = listening(), *client = route(new_id(NULL), "198.18.0.1", PORT);
	OK(rdma_connect(client, NULL));
	CHECK(becomes_readable(listener->channel->fd, 1000 * PATIENCE_SECONDS));
	OK(rdma_destroy_id(listener));
	EQUAL(next_event(client->channel, RDMA_CM_EVENT_REJECTED)->status, 28);
}

static void shared_receives(void)
{
	struct rdma_cm_id *listener = listening(), *client = route(new_id(NULL), "198.18.0.1", PORT);
	OK(rdma_connect(client, NULL));
	struct rdma_cm_id *accepted = next_request(listener);
	OK(rdma_create_srq(accepted, NULL, &(struct ibv_srq_init_attr){ .attr = { 8, 1 } }));
	struct ibv_qp_init_attr_ex shape = { .qp_type = IBV_QPT_RC, .cap = { 1 } };
	OK(rdma_create_qp_ex(accepted, &shape));
	CHECK(accepted->qp->srq == accepted->srq && shape.srq == accepted->srq && shape.pd == accepted->pd);
	char inbox[6] = "";
	struct ibv_mr *region = rdma_reg_msgs(accepted, inbox, sizeof(inbox));
	OK(rdma_post_recv(accepted, NULL, inbox, sizeof(inbox), region));
	OK(rdma_accept(accepted, NULL));

	/* The client confirms only when it takes its event, so this notice comes first. */
	OK(rdma_notify(accepted, IBV_EVENT_COMM_EST));
	expect(accepted, RDMA_CM_EVENT_ESTABLISHED);
	FAILS_WITH(rdma_notify(accepted, IBV_EVENT_COMM_EST), EISCONN);
	expect(client, RDMA_CM_EVENT_ESTABLISHED);

	OK(rdma_post_send(client, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	EQUAL(rdma_get_recv_comp(accepted, &(struct ibv_wc){ 0 }), 1);
	OK(strcmp(inbox, "hello"));
	rdma_destroy_ep(accepted);
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
}

/* The client keeps its queue pair to itself and never calls rdma_establish, as if the RTU were lost. */
static void first_packet(void)
{
	struct rdma_cm_id *listener = listening(), *client = route(new_id(NULL), "198.18.0.1", PORT);
	struct end end = { .qp = client->qp };
	client->qp = NULL;
	OK(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = end.qp->qp_num, .retry_count = 7 }));
	struct rdma_cm_id *accepted = next_request(listener);
	add_queue_pair(accepted);
	OK(rdma_accept(accepted, NULL));
	expect(client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	for (int mask, state = IBV_QPS_RTR; state <= IBV_QPS_RTS; state++) {
		end.attr.qp_state = state;
		OK(rdma_init_qp_attr(client, &end.attr, &mask));
		OK(move_to(&end, state, mask));
	}
	CHECK(!becomes_readable(listener->channel->fd, 100));
	post(&end, IBV_WR_RDMA_WRITE, (struct ibv_sge){ 0 }, IBV_SEND_INLINE);
	expect(accepted, RDMA_CM_EVENT_ESTABLISHED);
}

/* Reads from `owner`'s side of a connection, whose region allows it. */
static void check_read(struct rdma_cm_id *reader, struct rdma_cm_id *owner, bool granted)
{
	static uint64_t word, copy;
	struct ibv_qp_attr attr;
	struct ibv_wc completion;
	OK(ibv_query_qp(owner->qp, &attr, IBV_QP_ACCESS_FLAGS, &(struct ibv_qp_init_attr){ 0 }));
	/* Older headers have no name for IBV_ACCESS_FLUSH_GLOBAL. */
	EQUAL(attr.qp_access_flags, granted ? REMOTE_RIGHTS | 1 << 8 : IBV_ACCESS_REMOTE_WRITE);
	struct ibv_mr *source = rdma_reg_read(owner, &word, 8), *target = rdma_reg_msgs(reader, &copy, 8);
	word = 7, copy = 0;
	OK(rdma_post_read(reader, NULL, &copy, 8, target, IBV_SEND_SIGNALED, (uintptr_t)&word, source->rkey));
	EQUAL(rdma_get_send_comp(reader, &completion), 1);
	EQUAL(completion.status == IBV_WC_SUCCESS, granted);
	EQUAL(copy, granted ? 7 : 0);
}

/* Each side in turn offers responder resources or none, while the other asks for some. */
static void rights(void)
{
	struct rdma_cm_id *listener = listening();
	for (int variant = 0; variant < 4; variant++) {
		int owner = variant / 2, granted = variant % 2;
		struct rdma_conn_param offers[2] = { { NULL, 0, 1, 1, .retry_count = 7 }, { NULL, 0, 1, 1 } };
		offers[owner].responder_resources = granted;
		struct rdma_cm_id *ids[2] = { route(new_id(NULL), "198.18.0.1", PORT) };
		OK(rdma_connect(ids[0], &offers[0]));
		add_queue_pair(ids[1] = next_request(listener));
		OK(rdma_accept(ids[1], &offers[1]));
		expect(ids[0], RDMA_CM_EVENT_ESTABLISHED);
		expect(ids[1], RDMA_CM_EVENT_ESTABLISHED);
		check_read(ids[!owner], ids[owner], granted);
	}
}

/* The client takes no event, so its connection manager asks for more time and never confirms. */
static void unconfirmed(void)
{
	struct rdma_cm_id *listener = listening(), *client = route(new_id(NULL), "198.18.0.1", PORT);
	OK(rdma_connect(client, NULL));
	struct rdma_cm_id *accepted = next_request(listener);
	OK(rdma_migrate_id(accepted, NULL));
	add_queue_pair(accepted);
	alarm(PATIENCE_SECONDS);
	FAILS_WITH(rdma_accept(accepted, NULL), ETIMEDOUT);
}

static void closed_context(void)
{
	struct rdma_cm_id *id = route(new_id(NULL), "198.18.0.1", PORT);
	OK(ibv_close_device(id->verbs));
	destroy(id);
	destroy(route(new_id(NULL), "198.18.0.1", PORT));
}

static void inherited_channel(void)
{
	struct rdma_cm_id *id = new_id(NULL);
	OK(rdma_resolve_addr(id, NULL, address("198.18.0.1", PORT), 1000));
	CHECK(becomes_readable(id->channel->fd, 1000 * PATIENCE_SECONDS));
	if (!fork()) {
		FAILS_WITH(rdma_get_cm_event(id->channel, &(struct rdma_cm_event *){ NULL }), EIO);
		exit(0);
	}
	int status;
	CHECK(wait(&status) > 0 && status == 0);
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

static int open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void cycles(void)
{
	struct rdma_cm_id *listener = listening();
	int descriptors = 0;
	for (int cycle = 0; cycle < 200; cycle++) {
		struct rdma_event_channel *channel = rdma_create_event_channel();
		struct rdma_cm_id *client = route(new_id(channel), "198.18.0.1", PORT);
		OK(rdma_connect(client, NULL));
		struct rdma_cm_id *accepted = next_request(listener);
		EQUAL(rdma_get_dst_port(accepted), rdma_get_src_port(client));
		add_queue_pair(accepted);
		OK(rdma_accept(accepted, NULL));
		expect(client, RDMA_CM_EVENT_ESTABLISHED);
		expect(accepted, RDMA_CM_EVENT_ESTABLISHED);
		OK(rdma_disconnect(client));
		expect(accepted, RDMA_CM_EVENT_DISCONNECTED);
		destroy(accepted);
		expect(client, RDMA_CM_EVENT_DISCONNECTED);
		destroy(client);
		rdma_destroy_event_channel(channel);
		if (cycle == 0)
			descriptors = open_descriptors();
	}
	EQUAL(open_descriptors(), descriptors);
}

/* A listener on loopback takes this host's requests on every device, and no other host's. */
static void loopback_listener(void)
{
	if (server) {
		meet();
		struct rdma_cm_id *id = route(new_id(NULL), server, PORT);
		OK(rdma_connect(id, NULL));
		expect(id, RDMA_CM_EVENT_REJECTED);
	} else {
		struct rdma_cm_id *listener = new_id(NULL);
		OK(rdma_bind_addr(listener, address("127.0.0.1", PORT)) || rdma_listen(listener, 1));
		OK(rdma_connect(route(new_id(NULL), "127.0.0.1", PORT), NULL));
		next_request(listener);
		meet();
	}
	meet();
}

/* qperf names its port before it listens. Another process owns the interface, and must pass the request on. */
static void about_to_listen(void)
{
	struct rdma_cm_id *id = new_id(NULL);
	int pipes[2];
	uint16_t port;
	OK(pipe(pipes));
	if (fork() == 0) {
		OK(rdma_bind_addr(id = new_id(NULL), address("0.0.0.0", 0)));
		port = ntohs(rdma_get_src_port(id));
		EQUAL(write(pipes[1], &port, sizeof(port)), sizeof(port));
		usleep(100000);
		OK(rdma_listen(id, 1));
		OK(rdma_reject(next_request(id), NULL, 0));
		exit(0);
	}
	EQUAL(read(pipes[0], &port, sizeof(port)), sizeof(port));
	OK(rdma_connect(route(id, "127.0.0.1", port), NULL));
	EQUAL(next_event(id->channel, RDMA_CM_EVENT_REJECTED)->status, 28);
}

static int held_locks(void)
{
	char command[80];
	int count = -1;
	sprintf(command, "cat /proc/%d/fdinfo/* 2>/dev/null | grep -c ^lock:", getpid());
	EQUAL(fscanf(popen(command, "r"), "%d", &count), 1);
	return count;
}

/* The kernel searches its locks one by one, so gaps among the chosen ports would slow every connection. */
static void scattered_ports(void)
{
	static struct rdma_cm_id *ids[2000];
	struct rdma_event_channel *channel = rdma_create_event_channel();
	for (int round = 0; round < 4; round++) {
		for (size_t index = 0; index < COUNT(ids); index++)
			if (!ids[index])
				OK(rdma_bind_addr(ids[index] = new_id(channel), address("0.0.0.0", 0)));
		for (size_t index = 0; index < COUNT(ids); index++)
			if (rand() % 2)
				OK(rdma_destroy_id(ids[index])), ids[index] = NULL;
	}
	CHECK(held_locks() < 32);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(refusal), CASE(no_listener), CASE(absent_host), CASE(ports),
		CASE(options_and_exit), CASE(migration), CASE(destruction), CASE(shared_receives),
		CASE(first_packet), CASE(closed_context), CASE(inherited_channel), CASE(cycles),
		CASE(rights), CASE(unconfirmed), CASE(loopback_listener), CASE(about_to_listen),
		CASE(scattered_ports),
	};
	return run_case(cases, COUNT(cases), arguments);
}
