/*
 * One process with an xroce device and a kernel's, joined by a wire. xroce0 has SOFT, and rxe1 has HARD.
 * Only the loader's choice of library tells this from a program for two adapters.
 */
#include "fixture.h"
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>

#define HARD "198.18.30.1"
#define SOFT "198.18.30.2"
enum { PATIENCE_MS = 1000 * PATIENCE_SECONDS };

static const char *name_of(struct ibv_context *context)
{
	return ibv_get_device_name(context->device);
}

static struct ibv_context *open_named(const char *name)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	struct ibv_context *context = NULL;
	CHECK(devices && !devices[count] && !strcmp(devices[0]->name, "xroce0"));
	for (int index = 0; index < count; index++) {
		CHECK(ibv_get_device_guid(devices[index]));
		EQUAL(ibv_get_device_index(devices[index]) >= 0, index > 0);
		if (!strcmp(ibv_get_device_name(devices[index]), name))
			context = ibv_open_device(devices[index]);
	}
	ibv_free_device_list(devices);
	CHECK(context);
	return context;
}

static struct card card_at(struct end *end, const char *address)
{
	struct card card = card_of(end);
	struct ibv_gid_entry entries[16];
	in_addr_t wanted = inet_addr(address);
	for (ssize_t index = ibv_query_gid_table(end->context, entries, COUNT(entries), 0); index-- > 0;) {
		if (!memcmp(entries[index].gid.raw + 12, &wanted, 4) && entries[index].gid_type == IBV_GID_TYPE_ROCE_V2) {
			end->attr.ah_attr.grh.sgid_index = entries[index].gid_index;
			card.gid = entries[index].gid;
			return card;
		}
	}
	FAIL("%s lacks %s\n", name_of(end->context), address);
}

static void move_data(struct end *from, struct end *to)
{
	struct ibv_cq *cq;
	void *context;
	fill(from);
	memset(to->buffer, 0, BUFFER_BYTES);
	OK(perform(from, IBV_WR_RDMA_WRITE, 9001));
	check_pattern(to, 0, 0, 9001);
	memset(from->buffer, 0, BUFFER_BYTES);
	OK(perform(from, IBV_WR_RDMA_READ, 9001));
	check_pattern(from, 0, 0, 9001);

	memset(to->buffer, 0, BUFFER_BYTES);
	post_receive(to);
	OK(ibv_req_notify_cq(to->cq, 0));
	OK(perform(from, IBV_WR_SEND, 3000));
	OK(ibv_get_cq_event(to->channel, &cq, &context));
	CHECK(cq == to->cq);
	ibv_ack_cq_events(cq, 1);
	EQUAL(next_completion(cq).byte_len, 3000);
	check_pattern(to, 0, 0, 3000);
}

/* Destroying the queue waits for ever unless its owner got the acknowledgement. */
static void overrun(struct end *end)
{
	struct ibv_async_event event;
	struct ibv_qp_init_attr_ex shape = qp_shape(end);
	struct end small = *end;
	CHECK(shape.send_cq = shape.recv_cq = small.cq = ibv_create_cq(end->context, 1, NULL, NULL, 0));
	CHECK(small.qp = ibv_create_qp_ex(end->context, &shape));
	OK(move_to(&small, IBV_QPS_INIT, TO_INIT));
	for (int count = 0; count < 8; count++)
		post_receive(&small);
	OK(move_to(&small, IBV_QPS_ERR, IBV_QP_STATE));
	OK(ibv_get_async_event(end->context, &event));
	CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == small.cq);
	ibv_ack_async_event(&event);
	OK(ibv_destroy_qp(small.qp));
	OK(ibv_destroy_cq(small.cq));
}

static void verbs(void)
{
	OK(ibv_fork_init());
	struct end soft = end_on(open_named("xroce0")), hard = end_on(open_named("rxe1"));
	struct card soft_card = card_at(&soft, SOFT), hard_card = card_at(&hard, HARD);
	connect_to(&soft, hard_card);
	connect_to(&hard, soft_card);
	move_data(&soft, &hard);
	move_data(&hard, &soft);

	struct ibv_qp_init_attr_ex mixed = qp_shape(&soft);
	mixed.recv_cq = hard.cq;
	CHECK(!ibv_create_qp_ex(soft.context, &mixed) && errno == ENOENT);

	overrun(&soft);
	overrun(&hard);
	close_end(&soft);
	close_end(&hard);
}

static struct sockaddr *at(const char *address, int port)
{
	static __thread struct sockaddr_in made[2];
	static __thread int turn;
	made[++turn % 2] = (struct sockaddr_in){ AF_INET, htons(port), { inet_addr(address) } };
	return (struct sockaddr *)&made[turn % 2];
}

static struct ibv_qp_init_attr small_qp(void)
{
	return (struct ibv_qp_init_attr){ .cap = { 4, 4, 1, 1 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
}

/* By poll, so that the one descriptor must stand for both sources. */
static struct rdma_cm_event *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(becomes_readable(channel->fd, PATIENCE_MS));
	OK(rdma_get_cm_event(channel, &event));
	if (event->event != type)
		FAIL("%s with status %d, not %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
	return event;
}

static void expect_of(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = expect(id->channel, type);
	CHECK(event->id == id);
	OK(rdma_ack_cm_event(event));
}

static void expect_of_both(struct rdma_cm_id *one, struct rdma_cm_id *other, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *first = expect(one->channel, type), *second = expect(one->channel, type);
	CHECK((first->id == one && second->id == other) || (first->id == other && second->id == one));
	OK(rdma_ack_cm_event(first) || rdma_ack_cm_event(second));
}

/* The header's helpers check that each queue has the program's id as its context. */
static void send_text(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	char text[] = "across", got[sizeof(text)] = "";
	struct ibv_mr *source = rdma_reg_msgs(from, text, sizeof(text)), *target = rdma_reg_msgs(to, got, sizeof(got));
	struct ibv_wc completion;
	CHECK(source && target && to->recv_cq->cq_context == to);
	OK(rdma_post_recv(to, NULL, got, sizeof(got), target));
	OK(rdma_post_send(from, NULL, text, sizeof(text), source, 0));
	CHECK(rdma_get_recv_comp(to, &completion) == 1 && !completion.status && !strcmp(got, text));
	CHECK(rdma_get_send_comp(from, &completion) == 1 && !completion.status);
	OK(rdma_dereg_mr(source) || rdma_dereg_mr(target));
}

static void connect_across(struct rdma_cm_id *listener, const char *source, const char *target)
{
	struct rdma_event_channel *first = rdma_create_event_channel();
	struct rdma_conn_param offer = { "hello", 6, .retry_count = 7, .rnr_retry_count = 7 };
	struct ibv_qp_init_attr shape = small_qp();
	struct rdma_cm_id *client;
	bool is_hard = !strcmp(source, HARD);
	OK(rdma_create_id(first, &client, &offer, RDMA_PS_TCP));
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 19 }, 1));
	OK(rdma_resolve_addr(client, at(source, 0), at(target, ntohs(rdma_get_src_port(listener))), PATIENCE_MS));
	/* An event that waits goes with its id. */
	CHECK(becomes_readable(first->fd, PATIENCE_MS));
	OK(rdma_migrate_id(client, listener->channel));
	CHECK(!becomes_readable(first->fd, 0));
	rdma_destroy_event_channel(first);
	expect_of(client, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!strcmp(name_of(client->verbs), is_hard ? "rxe1" : "xroce0") && client->context == &offer);
	OK(rdma_resolve_route(client, PATIENCE_MS));
	expect_of(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK(!becomes_readable(listener->channel->fd, 0));
	OK(rdma_create_qp(client, NULL, &shape));
	OK(rdma_connect(client, &offer));

	struct rdma_cm_event *request = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *accepted = request->id;
	CHECK(request->listen_id == listener && !strcmp(request->param.conn.private_data, "hello"));
	CHECK(accepted->context == listener->context && accepted->channel == listener->channel);
	CHECK(!strcmp(name_of(accepted->verbs), is_hard ? "xroce0" : "rxe1"));
	EQUAL(rdma_get_dst_port(accepted), rdma_get_src_port(client));
	EQUAL(accepted->route.addr.dst_sin.sin_addr.s_addr, inet_addr(source));
	shape = small_qp();
	OK(rdma_create_qp(accepted, NULL, &shape));
	OK(rdma_accept(accepted, &offer));
	OK(rdma_ack_cm_event(request));
	expect_of_both(client, accepted, RDMA_CM_EVENT_ESTABLISHED);

	struct ibv_qp_attr attributes;
	OK(ibv_query_qp(client->qp, &attributes, IBV_QP_TIMEOUT, &shape));
	EQUAL(attributes.timeout, 19);
	send_text(client, accepted);
	send_text(accepted, client);
	OK(rdma_disconnect(client));
	/* Its own event, if that has come, goes with it. */
	rdma_destroy_ep(client);
	expect_of(accepted, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(accepted);
}

/* The rejection would have librdmacm change the queue pair's state. */
static void give_up(struct rdma_event_channel *channel)
{
	struct ibv_qp_init_attr shape = small_qp();
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, at(HARD, 0), at(SOFT, 9), PATIENCE_MS));
	expect_of(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, PATIENCE_MS));
	expect_of(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	OK(rdma_create_qp(id, NULL, &shape) || rdma_connect(id, NULL));
	/* What is freed is overwritten. */
	mallopt(M_PERTURB, 0x5a);
	OK(ibv_destroy_qp(id->qp));
	id->qp = NULL;
	expect_of(id, RDMA_CM_EVENT_REJECTED);
	OK(rdma_destroy_id(id));
}

static void connections(void)
{
	int count;
	struct ibv_context **contexts = rdma_get_devices(&count);
	CHECK(contexts && count == 3 && !strcmp(name_of(contexts[0]), "xroce0") && !strncmp(name_of(contexts[2]), "rxe", 3));
	rdma_free_devices(contexts);

	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener, *other;
	OK(rdma_create_id(channel, &listener, &count, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, at("0.0.0.0", 0)));
	OK(rdma_listen(listener, 4));
	CHECK(!listener->verbs);
	connect_across(listener, HARD, SOFT);
	connect_across(listener, SOFT, HARD);
	give_up(channel);

	/* The listener has its port on each side, and gives both back. */
	int port = ntohs(rdma_get_src_port(listener));
	OK(rdma_create_id(channel, &other, NULL, RDMA_PS_TCP));
	CHECK(rdma_bind_addr(other, at(HARD, port)) && errno == EADDRNOTAVAIL);
	CHECK(rdma_bind_addr(other, at(SOFT, port)) && errno == EADDRINUSE);
	CHECK(rdma_bind_addr(other, at("198.18.31.9", port)) && errno == EADDRNOTAVAIL);
	OK(rdma_destroy_id(listener));
	OK(rdma_bind_addr(other, at(HARD, port)));
	CHECK(!strcmp(name_of(other->verbs), "rxe1"));
	OK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	CHECK(rdma_bind_addr(listener, at("0.0.0.0", port)) && errno == EADDRNOTAVAIL);
	OK(rdma_destroy_id(other) || rdma_destroy_id(listener));

	OK(rdma_create_id(channel, &other, NULL, RDMA_PS_IB) || rdma_destroy_id(other));
	rdma_destroy_event_channel(channel);

	/* The system's librdmacm is loaded by now, and its name must still lead to xroce. */
	CHECK(dlsym(dlopen("librdmacm.so.1", RTLD_NOW), "rdma_create_id") == rdma_create_id);
}

static void *serve_one(void *listener)
{
	struct rdma_cm_id *id;
	OK(rdma_get_request(listener, &id));
	OK(rdma_accept(id, NULL));
	EQUAL(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static void endpoints(void)
{
	struct rdma_addrinfo *info, hints = { .ai_flags = RAI_PASSIVE, .ai_family = AF_INET, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr shape = small_qp();
	struct rdma_cm_id *listener, *client, *accepted;
	OK(rdma_getaddrinfo(NULL, "7500", &hints, &info));
	OK(rdma_create_ep(&listener, info, NULL, &shape) || rdma_listen(listener, 0));
	rdma_freeaddrinfo(info);
	for (int is_hard = 0; is_hard < 2; is_hard++) {
		pthread_t thread;
		hints = (struct rdma_addrinfo){ .ai_port_space = RDMA_PS_TCP, .ai_src_addr = at(is_hard ? HARD : SOFT, 0) };
		hints.ai_src_len = sizeof(struct sockaddr_in);
		shape = small_qp();
		OK(pthread_create(&thread, NULL, serve_one, listener));
		OK(rdma_getaddrinfo(is_hard ? SOFT : HARD, "7500", &hints, &info));
		OK(rdma_create_ep(&client, info, NULL, &shape) || rdma_connect(client, NULL));
		OK(pthread_join(thread, (void **)&accepted));
		CHECK(!strcmp(name_of((is_hard ? client : accepted)->verbs), "rxe1"));
		send_text(client, accepted);
		send_text(accepted, client);
		rdma_freeaddrinfo(info);
		rdma_destroy_ep(client);
		rdma_destroy_ep(accepted);
	}
	rdma_destroy_ep(listener);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = { CASE(verbs), CASE(connections), CASE(endpoints) };
	return run_case(cases, COUNT(cases), arguments);
}
