/* A client that ends in the way that $ENDING names, and a server that must be told the truth. */
#include "fixture.h"
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MANY = 3000, BALLAST_BYTES = 64 << 20 };

static const char *ending;
static struct rdma_event_channel *channel;
static struct ibv_cq *sends, *receives;
static uint32_t send_depth = 1;

static void end_now(void)
{
	if (!strcmp(ending, "exit"))
		exit(0);
	if (!strcmp(ending, "_exit"))
		_exit(0);
	if (!strcmp(ending, "exec"))
		execlp("true", "true", NULL);
	if (!strcmp(ending, "crash"))
		*(volatile int *)0 = 0;
	/* As Ctrl-C does. */
	if (!strcmp(ending, "interrupt"))
		kill(0, SIGINT);
	/* As a job is cancelled, with the interface's owner in it. */
	if (!strcmp(ending, "kill_owner_too"))
		kill(atoi(getenv("OWNER")), SIGKILL);
	raise(SIGKILL);
}

static struct sockaddr *address(const char *ip)
{
	struct addrinfo *found;
	OK(getaddrinfo(ip, "7471", &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found));
	return found->ai_addr;
}

static struct rdma_cm_event next_event(void)
{
	struct rdma_cm_event *event;
	CHECK(becomes_readable(channel->fd, 1000 * PATIENCE_SECONDS));
	OK(rdma_get_cm_event(channel, &event));
	struct rdma_cm_event copy = *event;
	OK(rdma_ack_cm_event(event));
	return copy;
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event event = next_event();
	EQUAL(event.event, type);
	return event.id;
}

/* It has one receive posted. */
static void add_queue_pair(struct rdma_cm_id *id)
{
	CHECK(sends = sends ?: ibv_create_cq(id->verbs, 4, NULL, NULL, 0));
	CHECK(receives = receives ?: ibv_create_cq(id->verbs, 2 * MANY, NULL, NULL, 0));
	OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ NULL, sends, receives, NULL, { send_depth, 1, 1 }, IBV_QPT_RC }));
	OK(rdma_post_recvv(id, NULL, NULL, 0));
}

static void listen_at(const char *ip)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(id, address(ip)));
	OK(rdma_listen(id, 0));
}

static struct rdma_cm_id *request(const char *ip)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, address(ip), 1000 * PATIENCE_SECONDS));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_queue_pair(id);
	OK(rdma_connect(id, NULL));
	return id;
}

static void prepare(void)
{
	CHECK(channel = rdma_create_event_channel());
	if (!server)
		listen_at("::");
	meet();
}

static struct rdma_cm_id *establish(void)
{
	if (server) {
		request(getenv("RDMA_ADDRESS") ?: server);
	} else {
		struct rdma_cm_id *id = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
		add_queue_pair(id);
		OK(rdma_accept(id, NULL));
	}
	return expect(RDMA_CM_EVENT_ESTABLISHED);
}

/* The client has spoken, so it holds the ACK of the answer back for a reply that it will never send. */
static void last_message(void)
{
	prepare();
	struct rdma_cm_id *id = establish();
	meet();
	if (server) {
		struct ibv_wc completion;
		alarm(PATIENCE_SECONDS);
		OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
		while (!ibv_poll_cq(receives, 1, &completion))
			;
		end_now();
	}
	EQUAL(next_completion(receives).status, IBV_WC_SUCCESS);
	OK(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED));
	EQUAL(next_completion(sends).status, IBV_WC_SUCCESS);
	expect(RDMA_CM_EVENT_DISCONNECTED);
}

/* The truth has two sides: the client has no receive left for the second message. */
static void undelivered_message(void)
{
	prepare();
	struct rdma_cm_id *id = establish();
	if (!server) {
		OK(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED));
		EQUAL(next_completion(sends).status, IBV_WC_SUCCESS);
		OK(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED));
	}
	meet();
	if (server)
		end_now();
	expect(RDMA_CM_EVENT_DISCONNECTED);
	OK(rdma_disconnect(id));
	CHECK(next_completion(sends).status != IBV_WC_SUCCESS);
}

/* More than QP 1 has receives for. */
static void many_connections(void)
{
	prepare();
	for (int count = 0; server && count < MANY; count++)
		establish();
	/* An RTU that is lost or late lets the next request come first. */
	for (int count = 0; !server && count < MANY;) {
		struct rdma_cm_event event = next_event();
		if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			add_queue_pair(event.id);
			OK(rdma_accept(event.id, NULL));
		} else {
			EQUAL(event.event, RDMA_CM_EVENT_ESTABLISHED);
			count++;
		}
	}
	meet();
	if (server)
		end_now();
	for (int count = 0; count < MANY;)
		count += next_event().event == RDMA_CM_EVENT_DISCONNECTED;
}

/* The client has posted far more than can leave while it ends. */
static void flood(void)
{
	send_depth = 4096;
	prepare();
	struct rdma_cm_id *id = establish();
	struct ibv_mr *region = rdma_reg_write(id, malloc(BALLAST_BYTES), BALLAST_BYTES);
	CHECK(region);
	struct card card = { .address = (uintptr_t)region->addr, .rkey = region->rkey };
	trade(&card, sizeof(card));
	if (server) {
		for (uint32_t count = 0; count < send_depth; count++)
			OK(rdma_post_write(id, NULL, region->addr, BALLAST_BYTES, region, 0, card.address, card.rkey));
		end_now();
	}
	expect(RDMA_CM_EVENT_DISCONNECTED);
}

/* Each has a request of the other's that it has not answered. */
static void half_open(void)
{
	prepare();
	if (server) {
		listen_at("::");
		request(server);
		expect(RDMA_CM_EVENT_CONNECT_REQUEST);
		end_now();
	}
	char client[INET_ADDRSTRLEN];
	struct rdma_cm_id *requested = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
	struct sockaddr_in *from = (void *)rdma_get_peer_addr(requested);
	request(inet_ntop(AF_INET, &from->sin_addr, client, sizeof(client)));
	CHECK(expect(RDMA_CM_EVENT_REJECTED) != requested);
	/* A request has no events until it is accepted. */
	if (!rdma_accept(requested, &(struct rdma_conn_param){ .qp_num = 99 }))
		CHECK(expect(RDMA_CM_EVENT_REJECTED) == requested);
}

/* The client adopts orphans, has memory to spare, and waits to be killed. */
static void unseen(void)
{
	sigset_t signals;
	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	OK(sigprocmask(SIG_BLOCK, &signals, NULL));
	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	CHECK(memset(malloc(BALLAST_BYTES), 1, BALLAST_BYTES));
	prepare();
	establish();
	int adopts;
	CHECK(!prctl(PR_GET_CHILD_SUBREAPER, &adopts) && adopts);
	CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
	CHECK(!sigpending(&signals) && !sigismember(&signals, SIGCHLD));
	EQUAL(write(STDOUT_FILENO, "connected\n", 10), 10);
	expect(RDMA_CM_EVENT_DISCONNECTED);
}

/* A burst is left for a later step, and on one host the first frame waits for a lane. */
static void post_and_destroy(enum ibv_qp_type type)
{
	struct end end = open_end();
	struct ibv_qp_init_attr_ex shape = qp_shape(&end);
	shape.qp_type = type, shape.send_ops_flags = IBV_QP_EX_WITH_SEND;
	CHECK(end.qp = ibv_create_qp_ex(end.context, &shape));
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND };
	if (type == IBV_QPT_RC) {
		connect_remotely(&end);
	} else {
		struct card card = card_of(&end);
		trade(&card, sizeof(card));
		aim_at(&end, card);
		OK(move_to(&end, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
		OK(move_to(&end, IBV_QPS_RTR, IBV_QP_STATE));
		OK(move_to(&end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
		send.wr.ud.ah = ibv_create_ah(end.pd, &end.attr.ah_attr), send.wr.ud.remote_qpn = card.qp_num;
	}
	for (int count = 0; !server && count < DEPTH; count++)
		post_receive(&end);
	meet();
	for (int count = 0; count < DEPTH; count++)
		server ? OK(ibv_post_send(end.qp, &send, &bad)) : EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
	OK(ibv_destroy_qp(end.qp));
	if (server)
		end_now();
}

static void datagrams_then_destroy(void)
{
	post_and_destroy(IBV_QPT_UD);
}

static void sends_then_destroy(void)
{
	post_and_destroy(IBV_QPT_RC);
}

/* The SEND waits for nothing that is shared, but for answers to its own queue pair. */
static void backlog_then_destroy(enum ibv_wr_opcode opcode, uint32_t bytes)
{
	struct end end = open_end();
	connect_remotely(&end);
	post_receive(&end);
	meet();
	if (server) {
		for (int count = 1; count < DEPTH; count++)
			post(&end, opcode, piece(&end, 0, bytes), 0);
		post(&end, IBV_WR_SEND, piece(&end, 0, 8), 0);
		OK(ibv_destroy_qp(end.qp));
		end_now();
	}
	EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
}

/* More packets than one queue pair may have in flight. */
static void writes_then_destroy(void)
{
	backlog_then_destroy(IBV_WR_RDMA_WRITE, BUFFER_BYTES);
}

/* More READs than may be outstanding. */
static void reads_then_destroy(void)
{
	backlog_then_destroy(IBV_WR_RDMA_READ, 8);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(last_message), CASE(undelivered_message), CASE(many_connections), CASE(half_open), CASE(unseen),
		CASE(flood), CASE(datagrams_then_destroy), CASE(sends_then_destroy), CASE(writes_then_destroy),
		CASE(reads_then_destroy),
	};
	ending = getenv("ENDING");
	/* A group of its own to interrupt, and no core file. */
	setpgid(0, 0);
	signal(SIGINT, SIG_DFL);
	OK(prctl(PR_SET_DUMPABLE, 0));
	return run_case(cases, COUNT(cases), arguments);
}
