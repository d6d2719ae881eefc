/*
 * What the questions to librdmacm share. One process is both sides, each with a channel of its own, so that
 * the order of events on a channel does not depend on timing.
 *
 * The host has no default route, and an interface `plain` with PLAIN_ADDRESS/24 that is no RDMA device.
 */
#include "questions.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <sys/time.h>

#define PLAIN_ADDRESS "198.19.255.1"

enum { PATIENCE_MS = 4000, SILENCE_MS = 150, UNUSED_PORT = 7001 };

static struct rdma_event_channel *passive, *active;
static struct rdma_cm_id *listener, *client, *server;
/* A copy of the latest event, which has been acknowledged. */
static struct rdma_cm_event last;
static unsigned char last_data[256];

#define SAY_WHETHER(label, condition) SAY("%s=%s", label, (condition) ? "yes" : "no")
#define SAY_FIELD(record, field) SAY(#field "=%d", (int)(record).field)
#define OFFER(...) (&(struct rdma_conn_param){ __VA_ARGS__ })
#define at(text, port) parse_address(&(struct sockaddr_in6){ 0 }, text, port)

static inline struct sockaddr *parse_address(struct sockaddr_in6 *room, const char *text, int port)
{
	bool six = strchr(text, ':');
	void *host = six ? (void *)&room->sin6_addr : &((struct sockaddr_in *)room)->sin_addr;

	room->sin6_family = six ? AF_INET6 : AF_INET;
	room->sin6_port = htons(port);
	NEED(inet_pton(room->sin6_family, text, host) == 1);
	return (struct sockaddr *)room;
}

/* An address on the device's network that no host has. */
static inline struct sockaddr absent_host(void)
{
	struct sockaddr_in address = *(struct sockaddr_in *)at(own_address, 1);

	address.sin_addr.s_addr = htonl((ntohl(address.sin_addr.s_addr) & ~255) | 253);
	return *(struct sockaddr *)memcpy(&(struct sockaddr){ 0 }, &address, sizeof(address));
}

static inline void say_host(const char *label, int family, const void *host)
{
	char text[INET6_ADDRSTRLEN];

	inet_ntop(family, host, text, sizeof(text));
	char *own = strstr(text, own_address);
	if (own && !strcmp(own, own_address))
		strcpy(own, "own");
	SAY("%s=%s", label, strncmp(text, "fe80:", 5) ? text : "link-local");
}

static inline void say_address(const char *label, const struct sockaddr *address)
{
	if (address && address->sa_family == AF_INET)
		say_host(label, AF_INET, &((struct sockaddr_in *)address)->sin_addr);
	else if (address && address->sa_family == AF_INET6)
		say_host(label, AF_INET6, &((struct sockaddr_in6 *)address)->sin6_addr);
	else
		SAY("%s=none", label);
}

static inline int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

static inline void say_id(struct rdma_cm_id *id)
{
	SAY_WHETHER("device", id->verbs);
	SAY_WHETHER("pd", id->pd);
	SAY_FIELD(*id, port_num);
	say_address("local", rdma_get_local_addr(id));
	SAY_WHETHER("port", port_of(id));
	if (rdma_get_dst_port(id))
		say_address("peer", rdma_get_peer_addr(id));
	SAY_FIELD(id->route, num_paths);
}

static inline bool is_readable(struct rdma_event_channel *channel, int limit_ms)
{
	return poll(&(struct pollfd){ channel->fd, POLLIN }, 1, limit_ms) == 1;
}

static inline bool take_any(struct rdma_event_channel *channel, int limit_ms)
{
	struct rdma_cm_event *event;

	if (!is_readable(channel, limit_ms) || rdma_get_cm_event(channel, &event))
		return false;
	last = *event;
	if (last.param.conn.private_data_len)
		memcpy(last_data, last.param.conn.private_data, last.param.conn.private_data_len);
	rdma_ack_cm_event(event);
	return true;
}

/* Passes over TIMEWAIT_EXIT, whose place among the events is a matter of speed. */
static inline bool take(struct rdma_event_channel *channel, int limit_ms)
{
	while (take_any(channel, limit_ms))
		if (last.event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
			return true;
	return false;
}

static inline void say_type(const struct rdma_cm_event *event)
{
	const char *name = event ? rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_") : "nothing";

	if (!event || !event->status)
		SAY("%s", name);
	else if (event->status < 0)
		SAY("%s(-%s)", name, code_name(-event->status));
	else
		SAY("%s(%d)", name, event->status);
}

#define say_event(channel) say_type(take(channel, PATIENCE_MS) ? &last : NULL)
#define say_stray_event(channel) say_type(take(channel, SILENCE_MS) ? &last : NULL)
#define AWAIT(channel, type) NEED(take(channel, PATIENCE_MS) && last.event == RDMA_CM_EVENT_##type)

/* For a call whose outcome is an event, unless it fails at once. */
#define say_outcome(call, channel) ((call) ? (void)SAY_CODE(errno) : say_event(channel))

static inline void say_event_of_either_side(void)
{
	struct pollfd sides[] = { { passive->fd, POLLIN }, { active->fd, POLLIN } };

	poll(sides, 2, PATIENCE_MS);
	say_type(take(sides[0].revents ? passive : active, 0) ? &last : NULL);
}

static inline struct rdma_cm_id *id_on(struct rdma_event_channel **channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	if (channel && !*channel)
		NEED(*channel = rdma_create_event_channel());
	NEED(!rdma_create_id(channel ? *channel : NULL, &id, channel, space));
	return id;
}

static inline struct rdma_cm_id *new_id(void)
{
	return id_on(&active, RDMA_PS_TCP);
}

static inline struct rdma_cm_id *bound(struct rdma_cm_id *id, const char *address)
{
	NEED(!rdma_bind_addr(id, at(address, 0)));
	return id;
}

static inline void listen_on(const char *address, enum rdma_port_space space, int backlog)
{
	listener = bound(id_on(&passive, space), address);
	NEED(!rdma_listen(listener, backlog));
}

static inline struct rdma_cm_id *resolved(struct rdma_cm_id *id, const char *address, int port)
{
	NEED(!rdma_resolve_addr(id, NULL, at(address, port), PATIENCE_MS));
	if (id->channel == active)
		AWAIT(active, ADDR_RESOLVED);
	return id;
}

static inline struct rdma_cm_id *routed(struct rdma_cm_id *id, const char *address, int port)
{
	NEED(!rdma_resolve_route(resolved(id, address, port), PATIENCE_MS));
	if (id->channel == active)
		AWAIT(active, ROUTE_RESOLVED);
	return id;
}

static inline struct ibv_qp_init_attr shape_of(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){ .qp_type = type, .sq_sig_all = 1, .cap = { 4, 4, 1, 1 } };
}

static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr shape = shape_of(id->qp_type);

	NEED(!rdma_create_qp(id, NULL, &shape));
	return id;
}

static inline struct ibv_qp_attr attributes_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attributes;
	int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT |
		   IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_QP_RD_ATOMIC |
		   IBV_QP_MAX_DEST_RD_ATOMIC;

	NEED(!ibv_query_qp(qp, &attributes, mask, &(struct ibv_qp_init_attr){ 0 }));
	return attributes;
}

static inline void say_state(struct ibv_qp *qp)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };

	SAY("%s", names[attributes_of(qp).qp_state]);
}

static inline int set_byte(struct rdma_cm_id *id, int name, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

static inline int set_flag(struct rdma_cm_id *id, int name, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

/* A listener, and a client with a queue pair that has only to connect. */
static inline void prepare(enum rdma_port_space space)
{
	listen_on(own_address, space, 8);
	client = with_qp(routed(id_on(&active, space), own_address, port_of(listener)));
}

static inline void request(struct rdma_conn_param *offer)
{
	NEED(!rdma_connect(client, offer));
	AWAIT(passive, CONNECT_REQUEST);
	server = last.id;
}

static inline void establish(struct rdma_conn_param *offer)
{
	NEED(!rdma_accept(with_qp(server), offer));
	AWAIT(active, ESTABLISHED);
	AWAIT(passive, ESTABLISHED);
}

static inline void say_completion(struct ibv_cq *cq, int limit_ms)
{
	struct ibv_wc completion;

	for (int waited = 0; waited < limit_ms; waited += 2, usleep(2000))
		if (ibv_poll_cq(cq, 1, &completion) == 1) {
			SAY("status=%d", completion.status);
			return;
		}
	SAY("no completion");
}

static inline void post_receive(struct rdma_cm_id *id)
{
	static char room[256];
	struct ibv_mr *region = ibv_reg_mr(id->pd, room, sizeof(room), IBV_ACCESS_LOCAL_WRITE);

	NEED(region);
	struct ibv_sge piece = { (uintptr_t)room, sizeof(room), region->lkey };
	struct ibv_recv_wr receive = { .sg_list = &piece, .num_sge = 1 }, *bad;
	NEED(!ibv_post_recv(id->qp, &receive, &bad));
}

#define DEPTHS(responder, initiator) OFFER(.responder_resources = responder, .initiator_depth = initiator)
#define DATA(length) OFFER(.private_data = greeting, .private_data_len = length)

static const char greeting[256] = "hello";

static inline void connect_both(void)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	establish(NULL);
}

static inline void say_data(void)
{
	SAY("data=%d:%s", last.param.conn.private_data_len, last.param.conn.private_data_len ? (char *)last_data : "");
}

/* Without the rights to flush, which only some devices have. */
enum { COMMON_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static inline void say_rights(struct ibv_qp *qp)
{
	struct ibv_qp_attr now = attributes_of(qp);

	SAY("rights=%#x depths=%d,%d", now.qp_access_flags & COMMON_RIGHTS, now.max_dest_rd_atomic, now.max_rd_atomic);
}

static inline struct ibv_qp *own_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr shape = shape_of(IBV_QPT_RC);
	struct ibv_qp *qp;

	NEED(shape.send_cq = shape.recv_cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0));
	NEED(qp = ibv_create_qp(id->pd, &shape));
	return qp;
}

/* As `prepare` and `request`, but the client only names its queue pair. */
static inline void request_by_number(struct ibv_ece *options)
{
	listen_on(own_address, RDMA_PS_TCP, 8);
	client = routed(new_id(), own_address, port_of(listener));
	if (options)
		SAY_ERRNO(rdma_set_local_ece(client, options));
	request(OFFER(.qp_num = own_qp(client)->qp_num, .responder_resources = 1, .initiator_depth = 1));
}

static inline void respond_by_number(void)
{
	NEED(!rdma_accept(server, OFFER(.qp_num = own_qp(server)->qp_num, .responder_resources = 1)));
	AWAIT(active, CONNECT_RESPONSE);
}
