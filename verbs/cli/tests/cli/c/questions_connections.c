/* Questions to librdmacm about connections, their queue pairs, datagram lookups and multicast. */
#include "questions_cm.h"

#include <rdma/rdma_verbs.h>

#define GROUP "224.0.0.200"
#define DEPTHS(responder, initiator) OFFER(.responder_resources = responder, .initiator_depth = initiator)
#define DATA(length) OFFER(.private_data = greeting, .private_data_len = length)

static const char greeting[256] = "hello";

static void connect_both(void)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	establish(NULL);
}

static void say_data(void)
{
	SAY("data=%d:%s", last.param.conn.private_data_len, last.param.conn.private_data_len ? (char *)last_data : "");
}

static void say_offer(void)
{
	struct rdma_conn_param offer = last.param.conn;

	SAY("depths=%d,%d flow=%d", offer.responder_resources, offer.initiator_depth, offer.flow_control);
	SAY("retries=%d,%d srq=%d", offer.retry_count, offer.rnr_retry_count, offer.srq);
}

/* Without the rights to flush, which only some devices have. */
enum { COMMON_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static void say_rights(struct ibv_qp *qp)
{
	struct ibv_qp_attr now = attributes_of(qp);

	SAY("rights=%#x depths=%d,%d", now.qp_access_flags & COMMON_RIGHTS, now.max_dest_rd_atomic, now.max_rd_atomic);
}

static struct ibv_qp *own_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr shape = shape_of(IBV_QPT_RC);
	struct ibv_qp *qp;

	NEED(shape.send_cq = shape.recv_cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0));
	NEED(qp = ibv_create_qp(id->pd, &shape));
	return qp;
}

/* As `prepare` and `request`, but the client only names its queue pair. */
static void request_by_number(struct ibv_ece *options)
{
	listen_on(own_address, RDMA_PS_TCP, 8);
	client = routed(new_id(), own_address, port_of(listener));
	if (options)
		SAY_ERRNO(rdma_set_local_ece(client, options));
	request(OFFER(.qp_num = own_qp(client)->qp_num, .responder_resources = 1, .initiator_depth = 1));
}

static void respond_by_number(void)
{
	NEED(!rdma_accept(server, OFFER(.qp_num = own_qp(server)->qp_num, .responder_resources = 1)));
	AWAIT(active, CONNECT_RESPONSE);
}

QUESTION(qp_made_by_the_id)
{
	struct ibv_qp_init_attr shape = shape_of(IBV_QPT_RC);
	struct rdma_cm_id *id = bound(new_id(), own_address);

	NEED(!rdma_create_qp(id, NULL, &shape));
	say_state(id->qp);
	SAY_WHETHER("queues", shape.send_cq == id->send_cq && id->send_cq != id->recv_cq && id->send_cq->cq_context == id);
	SAY_WHETHER("channels", id->send_cq_channel && id->send_cq_channel != id->recv_cq_channel);
	SAY_ERRNO(rdma_create_qp(id, NULL, &shape));
	rdma_destroy_qp(id);
	SAY_WHETHER("left", id->qp || id->send_cq || id->recv_cq || id->send_cq_channel || id->recv_cq_channel);
	say_state(with_qp(bound(id_on(&active, RDMA_PS_UDP), own_address))->qp);
}

QUESTION(qp_with_parts_that_do_not_fit)
{
	struct ibv_qp_init_attr shape = shape_of(IBV_QPT_RC);
	struct rdma_cm_id *id = bound(new_id(), own_address);

	SAY_ERRNO(rdma_create_qp(id, ibv_alloc_pd(ibv_open_device(id->verbs->device)), &shape));
	shape = shape_of(IBV_QPT_UD);
	SAY_ERRNO(rdma_create_qp(id, NULL, &shape));
	shape = shape_of(IBV_QPT_RC);
	id->recv_cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0);
	shape.recv_cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0);
	SAY_ERRNO(rdma_create_qp(id, NULL, &shape));
}

QUESTION(qp_with_one_queue_in_both_fields)
{
	struct rdma_cm_id *id = bound(new_id(), own_address);

	id->send_cq_channel = id->recv_cq_channel = ibv_create_comp_channel(id->verbs);
	id->send_cq = id->recv_cq = ibv_create_cq(id->verbs, 8, NULL, id->recv_cq_channel, 0);
	SAY_WHETHER("used", with_qp(id)->qp->send_cq == id->recv_cq);
	rdma_destroy_qp(id);
	SAY_WHETHER("left", id->recv_cq || id->recv_cq_channel);
	SAY_ERRNO(rdma_destroy_id(id));
}

QUESTION(qp_with_the_ids_shared_queue)
{
	prepare(RDMA_PS_TCP);
	rdma_destroy_qp(client);
	struct ibv_pd *before = client->pd;
	SAY_ERRNO(rdma_create_srq_ex(client, &(struct ibv_srq_init_attr_ex){ .attr = { 4, 1 } }));
	if (client->srq)
		rdma_destroy_srq(client);
	SAY_ERRNO(rdma_create_srq(client, ibv_alloc_pd(client->verbs), &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }));
	SAY_WHETHER("same_pd", client->pd == before);
	SAY_WHETHER("used", with_qp(client)->qp->srq == client->srq);
	request(NULL);
	SAY_FIELD(last.param.conn, srq);
}

QUESTION(qp_of_the_program_in_the_id)
{
	listen_on(own_address, RDMA_PS_TCP, 8);
	client = routed(new_id(), own_address, port_of(listener));
	client->qp = own_qp(client);
	request(DEPTHS(1, 1));
	server->qp = own_qp(server);
	SAY_ERRNO(rdma_accept(server, DEPTHS(1, 1)));
	say_event(active);
	say_event(passive);
	say_rights(client->qp);
	say_rights(server->qp);
}

static void say_masks(struct rdma_cm_id *id)
{
	for (int state = IBV_QPS_INIT, mask; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attributes = { .qp_state = state };
		if (rdma_init_qp_attr(id, &attributes, &mask))
			SAY_CODE(errno);
		else
			SAY("%#x", mask);
	}
}

static struct ibv_qp_attr advice(struct rdma_cm_id *id, enum ibv_qp_state state, int *mask)
{
	struct ibv_qp_attr attributes = { .qp_state = state };

	NEED(!rdma_init_qp_attr(id, &attributes, mask));
	return attributes;
}

QUESTION(rights_before_the_reply)
{
	int mask;

	request_by_number(NULL);
	SAY("bound=%#x", advice(bound(new_id(), own_address), IBV_QPS_INIT, &mask).qp_access_flags & COMMON_RIGHTS);
	SAY("connecting=%#x", advice(client, IBV_QPS_INIT, &mask).qp_access_flags & COMMON_RIGHTS);
}

QUESTION(attributes_before_connecting)
{
	say_masks(new_id());
	say_masks(bound(new_id(), own_address));
	say_masks(routed(new_id(), own_address, UNUSED_PORT));
}

QUESTION(attributes_of_a_datagram_id)
{
	say_masks(bound(id_on(&active, RDMA_PS_UDP), own_address));
}

QUESTION(attributes_while_connecting)
{
	int mask;

	request_by_number(NULL);
	say_masks(client);
	say_masks(server);
	respond_by_number();
	say_masks(client);
	SAY_ERRNO(rdma_init_qp_attr(client, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, &mask));
	SAY_ERRNO(rdma_establish(client));
	say_event(passive);
	say_stray_event(active);
	SAY_ERRNO(rdma_establish(client));
	NEED(!rdma_disconnect(client));
	AWAIT(passive, DISCONNECTED);
	NEED(!rdma_disconnect(server));
	AWAIT(active, DISCONNECTED);
	say_masks(client);
}

QUESTION(request_and_reply_carry)
{
	prepare(RDMA_PS_TCP);
	request(OFFER(greeting, 6, 2, 4, 1, 5, 6));
	say_offer();
	say_data();
	SAY_WHETHER("names", last.param.conn.qp_num == client->qp->qp_num && last.listen_id == listener);
	SAY_WHETHER("inherits", server->context == listener->context && server->channel == passive);
	SAY_WHETHER("ports", port_of(server) == port_of(listener) && rdma_get_dst_port(server) == rdma_get_src_port(client));
	NEED(!rdma_accept(with_qp(server), OFFER(greeting, 3, 2, 1, 1, 2, 3)));
	say_event(active);
	say_offer();
	say_data();
	say_event(passive);
	say_offer();
	say_data();
	say_rights(client->qp);
	say_rights(server->qp);
}

QUESTION(retries_above_seven)
{
	prepare(RDMA_PS_TCP);
	request(OFFER(.flow_control = 2, .retry_count = 10, .rnr_retry_count = 9));
	say_offer();
	establish(OFFER(.rnr_retry_count = 4));
	struct ibv_qp_attr near = attributes_of(client->qp), far = attributes_of(server->qp);
	SAY("client=%d,%d server=%d,%d", near.retry_cnt, near.rnr_retry, far.retry_cnt, far.rnr_retry);
}

QUESTION(rnr_timer_by_default)
{
	connect_both();
	SAY("%d %d", attributes_of(client->qp).min_rnr_timer, attributes_of(server->qp).min_rnr_timer);
}

QUESTION(ack_timeout_by_default)
{
	connect_both();
	SAY("%d %d", attributes_of(client->qp).timeout, attributes_of(server->qp).timeout);
}

QUESTION(options_reach_the_queue_pairs)
{
	listen_on(own_address, RDMA_PS_TCP, 8);
	client = new_id();
	NEED(!set_byte(client, RDMA_OPTION_ID_TOS, 96) && !set_byte(client, RDMA_OPTION_ID_ACK_TIMEOUT, 20));
	with_qp(routed(client, own_address, port_of(listener)));
	request(NULL);
	NEED(!set_byte(server, RDMA_OPTION_ID_ACK_TIMEOUT, 12));
	establish(NULL);
	struct ibv_qp_attr near = attributes_of(client->qp), far = attributes_of(server->qp);
	SAY("class=%d,%d", near.ah_attr.grh.traffic_class, far.ah_attr.grh.traffic_class);
	SAY("timeout=%d,%d", near.timeout, far.timeout);
}

QUESTION(depths_at_their_limits)
{
	struct ibv_device_attr device;

	prepare(RDMA_PS_TCP);
	NEED(!ibv_query_device(client->verbs, &device));
	SAY_ERRNO(rdma_connect(client, DEPTHS(device.max_qp_rd_atom + 1, 0)));
	SAY_ERRNO(rdma_connect(client, DEPTHS(0, device.max_qp_init_rd_atom + 1)));
	request(DEPTHS(2, RDMA_MAX_INIT_DEPTH));
	SAY_WHETHER("most", last.param.conn.responder_resources == device.max_qp_init_rd_atom);
	SAY_ERRNO(rdma_accept(with_qp(server), DEPTHS(device.max_qp_rd_atom + 1, 0)));
	NEED(!rdma_accept(server, DEPTHS(4, RDMA_MAX_INIT_DEPTH)));
	say_event(active);
	say_rights(client->qp);
	say_rights(server->qp);
}

static void say_read(struct ibv_qp *reader, struct rdma_cm_id *target)
{
	static char bytes[8];
	struct ibv_mr *region = ibv_reg_mr(target->pd, bytes, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
	struct ibv_sge piece = { (uintptr_t)bytes, 8, region->lkey };
	struct ibv_send_wr work = { .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
				    .wr.rdma = { piece.addr, region->rkey } }, *bad;

	NEED(!ibv_post_send(reader, &work, &bad));
	say_completion(reader->send_cq, PATIENCE_MS);
}

QUESTION(depths_withheld_by_the_server)
{
	prepare(RDMA_PS_TCP);
	request(DEPTHS(1, 1));
	establish(DEPTHS(0, 1));
	say_rights(server->qp);
	say_rights(client->qp);
}

/* The reader gives itself a depth, so that the responder has to do the refusing. */
QUESTION(read_that_the_offer_withheld)
{
	listen_on(own_address, RDMA_PS_TCP, 8);
	client = routed(new_id(), own_address, port_of(listener));
	struct ibv_qp *reader = own_qp(client);
	request(OFFER(.qp_num = reader->qp_num, .initiator_depth = 1));
	NEED(!rdma_accept(with_qp(server), DEPTHS(0, 0)));
	AWAIT(active, CONNECT_RESPONSE);
	for (int state = IBV_QPS_INIT, mask; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attributes = advice(client, state, &mask);
		attributes.max_rd_atomic = 1;
		NEED(!ibv_modify_qp(reader, &attributes, mask));
	}
	say_outcome(rdma_establish(client), passive);
	say_read(reader, server);
}

QUESTION(depths_withheld_by_the_client)
{
	prepare(RDMA_PS_TCP);
	request(DEPTHS(0, 0));
	establish(DEPTHS(1, 1));
	say_rights(server->qp);
	say_rights(client->qp);
	say_read(client->qp, server);
}

QUESTION(private_data_too_long)
{
	prepare(RDMA_PS_TCP);
	SAY_ERRNO(rdma_connect(client, DATA(57)));
	client = with_qp(routed(new_id(), own_address, port_of(listener)));
	request(DATA(56));
	SAY_ERRNO(rdma_reject(server, greeting, 149));
	SAY_ERRNO(rdma_accept(with_qp(server), DATA(197)));
	say_state(server->qp);
	say_event(active);
}

QUESTION(calls_without_a_connection)
{
	prepare(RDMA_PS_TCP);
	struct rdma_cm_id *early = with_qp(resolved(new_id(), own_address, UNUSED_PORT));
	SAY_ERRNO(rdma_connect(early, NULL));
	SAY_ERRNO(rdma_connect(listener, OFFER(.qp_num = 99)));
	SAY_ERRNO(rdma_connect(routed(new_id(), own_address, UNUSED_PORT), NULL));
	SAY_ERRNO(rdma_accept(client, NULL));
	SAY_ERRNO(rdma_reject(client, NULL, 0));
	SAY_ERRNO(rdma_establish(client));
	SAY_ERRNO(rdma_notify(client, IBV_EVENT_COMM_EST));
	SAY_ERRNO(rdma_disconnect(new_id()));
	SAY_ERRNO(rdma_disconnect(client));
	say_state(client->qp);
}

QUESTION(calls_on_a_connection)
{
	connect_both();
	SAY_ERRNO(rdma_connect(client, NULL));
	SAY_ERRNO(rdma_listen(client, 1));
	SAY_ERRNO(rdma_notify(server, IBV_EVENT_COMM_EST));
	SAY_ERRNO(rdma_notify(server, IBV_EVENT_QP_FATAL));
	SAY_ERRNO(rdma_reject(server, NULL, 0));
	SAY_ERRNO(rdma_accept(server, NULL));
	say_state(server->qp);
}

QUESTION(notify_establishes)
{
	request_by_number(NULL);
	SAY_ERRNO(rdma_notify(server, IBV_EVENT_COMM_EST));
	respond_by_number();
	say_outcome(rdma_notify(server, IBV_EVENT_COMM_EST), passive);
	SAY_ERRNO(rdma_establish(client));
	say_stray_event(passive);
}

QUESTION(rejected_by_the_program)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	SAY_ERRNO(rdma_reject(server, greeting, 148));
	say_event(active);
	say_data();
	say_state(client->qp);
	SAY_ERRNO(rdma_reject(server, NULL, 0));
	SAY_ERRNO(rdma_accept(server, OFFER(.qp_num = 99)));
	SAY_ERRNO(rdma_connect(client, NULL));
	say_stray_event(passive);
}

QUESTION(rejected_then_disconnected)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	NEED(!rdma_reject(server, NULL, 0));
	AWAIT(active, REJECTED);
	SAY_ERRNO(rdma_disconnect(client));
	SAY_ERRNO(rdma_disconnect(server));
	say_stray_event(active);
}

QUESTION(rejected_by_the_client)
{
	request_by_number(NULL);
	respond_by_number();
	say_outcome(rdma_reject(client, greeting, 6), passive);
	say_data();
}

QUESTION(rejected_for_want_of_a_listener)
{
	say_outcome(rdma_connect(with_qp(routed(new_id(), own_address, UNUSED_PORT)), NULL), active);
	say_data();
	client = with_qp(routed(id_on(NULL, RDMA_PS_TCP), own_address, UNUSED_PORT));
	SAY_ERRNO(rdma_connect(client, NULL));
	say_type(client->event);
}

QUESTION(request_for_a_port_about_to_listen)
{
	listener = bound(id_on(&passive, RDMA_PS_TCP), own_address);
	NEED(!rdma_connect(with_qp(routed(new_id(), own_address, port_of(listener))), NULL));
	is_readable(active, SILENCE_MS);
	NEED(!rdma_listen(listener, 1));
	say_event_of_either_side();
}

QUESTION(request_beyond_the_backlog)
{
	listen_on(own_address, RDMA_PS_TCP, 1);
	struct rdma_cm_id *second = with_qp(routed(new_id(), own_address, port_of(listener)));
	client = with_qp(routed(new_id(), own_address, port_of(listener)));
	NEED(!rdma_connect(client, NULL) && is_readable(passive, PATIENCE_MS) && !rdma_connect(second, NULL));
	say_stray_event(active);
	say_event(passive);
}

QUESTION(abandoned_before_the_accept)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	with_qp(server);
	rdma_destroy_qp(client);
	rdma_destroy_id(client);
	say_stray_event(passive);
	SAY_ERRNO(rdma_accept(server, NULL));
	say_state(server->qp);
	say_stray_event(passive);
}

QUESTION(abandoned_after_the_accept)
{
	request_by_number(NULL);
	respond_by_number();
	rdma_destroy_id(client);
	say_event(passive);
}

QUESTION(abandoned_by_the_server)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	rdma_destroy_id(server);
	say_event(active);
	client = with_qp(routed(new_id(), own_address, port_of(listener)));
	NEED(!rdma_connect(client, NULL) && is_readable(passive, PATIENCE_MS));
	rdma_destroy_id(listener);
	SAY_WHETHER("left", is_readable(passive, 0));
	say_event(active);
}

QUESTION(listener_destroyed_first)
{
	prepare(RDMA_PS_TCP);
	request(NULL);
	rdma_destroy_id(listener);
	establish(NULL);
	SAY_ERRNO(rdma_bind_addr(new_id(), at(own_address, port_of(server))));
}

QUESTION(disconnect_by_both)
{
	connect_both();
	post_receive(client);
	SAY_ERRNO(rdma_disconnect(client));
	say_completion(client->recv_cq, PATIENCE_MS);
	say_event(passive);
	say_state(server->qp);
	SAY_ERRNO(rdma_disconnect(server));
	say_state(server->qp);
	say_event(active);
	SAY_ERRNO(rdma_disconnect(client));
	say_type(take_any(active, PATIENCE_MS) ? &last : NULL);
	say_type(take_any(passive, PATIENCE_MS) ? &last : NULL);
	SAY_ERRNO(rdma_disconnect(client));
}

QUESTION(disconnect_by_one)
{
	connect_both();
	say_outcome(rdma_disconnect(server), active);
	say_stray_event(passive);
}

QUESTION(disconnect_by_destroying)
{
	connect_both();
	rdma_destroy_qp(server);
	rdma_destroy_id(server);
	say_event(active);
	say_state(client->qp);
	SAY_ERRNO(rdma_disconnect(client));
}

QUESTION(disconnect_while_connecting)
{
	request_by_number(NULL);
	SAY_ERRNO(rdma_disconnect(client));
	SAY_ERRNO(rdma_disconnect(server));
	respond_by_number();
	SAY_ERRNO(rdma_disconnect(client));
	SAY_ERRNO(rdma_disconnect(server));
	say_stray_event(active);
	say_stray_event(passive);
}

static void *serve_one_connection(void *unused)
{
	AWAIT(passive, CONNECT_REQUEST);
	server = with_qp(last.id);
	NEED(!rdma_accept(server, DATA(6)));
	AWAIT(passive, ESTABLISHED);
	AWAIT(passive, DISCONNECTED);
	rdma_disconnect(server);
	return NULL;
}

QUESTION(synchronous_connection)
{
	pthread_t thread;

	listen_on(own_address, RDMA_PS_TCP, 8);
	client = with_qp(routed(id_on(NULL, RDMA_PS_TCP), own_address, port_of(listener)));
	NEED(!pthread_create(&thread, NULL, serve_one_connection, NULL));
	SAY_ERRNO(rdma_connect(client, NULL));
	say_type(client->event);
	SAY("%s", (char *)client->event->param.conn.private_data);
	SAY_ERRNO(rdma_disconnect(client));
	say_type(client->event);
}

static void say_remote_ece(struct rdma_cm_id *id)
{
	struct ibv_ece found;

	if (rdma_get_remote_ece(id, &found))
		SAY_CODE(errno);
	else
		SAY("%#x:%#x", found.vendor_id, found.options);
}

QUESTION(ece_arguments)
{
	struct rdma_cm_id *id = bound(new_id(), own_address);

	say_remote_ece(id);
	SAY_ERRNO(rdma_set_local_ece(id, &(struct ibv_ece){ 0, 1 }));
	SAY_ERRNO(rdma_set_local_ece(id, &(struct ibv_ece){ 1, 1, 1 }));
	SAY_ERRNO(rdma_set_local_ece(with_qp(id), &(struct ibv_ece){ 1, 1 }));
	say_remote_ece(id);
}

QUESTION(ece_exchange)
{
	request_by_number(&(struct ibv_ece){ 0x123456, 0x89abcdef });
	say_remote_ece(server);
	SAY_ERRNO(rdma_set_local_ece(server, &(struct ibv_ece){ 0x654321, 0x42 }));
	respond_by_number();
	say_remote_ece(client);
}

QUESTION(ece_rejection)
{
	request_by_number(NULL);
	say_outcome(rdma_reject_ece(server, NULL, 0), active);
}

static void say_destination(void)
{
	SAY("qkey=%#x global=%d", last.param.ud.qkey, last.param.ud.ah_attr.is_global);
	say_host("dgid", AF_INET6, &last.param.ud.ah_attr.grh.dgid);
	SAY_FIELD(last.param.ud.ah_attr.grh, hop_limit);
}

static void send_datagram(struct rdma_cm_id *id, struct rdma_ud_param to)
{
	struct ibv_send_wr work = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(id->pd, &to.ah_attr), to.qp_num, to.qkey } };
	struct ibv_send_wr *bad;

	NEED(work.wr.ud.ah && !ibv_post_send(id->qp, &work, &bad));
}

QUESTION(lookup_answered)
{
	prepare(RDMA_PS_UDP);
	SAY_ERRNO(rdma_connect(with_qp(routed(id_on(&active, RDMA_PS_UDP), own_address, UNUSED_PORT)), DATA(181)));
	request(DATA(180));
	say_data();
	say_id(server);
	post_receive(with_qp(server));
	say_outcome(rdma_accept(server, DATA(136)), active);
	say_data();
	say_destination();
	send_datagram(client, last.param.ud);
	say_completion(server->recv_cq, PATIENCE_MS);
	say_stray_event(passive);
}

QUESTION(lookup_then_disconnect)
{
	prepare(RDMA_PS_UDP);
	request(NULL);
	NEED(!rdma_accept(with_qp(server), NULL));
	AWAIT(active, ESTABLISHED);
	SAY_ERRNO(rdma_disconnect(client));
	say_state(client->qp);
	SAY_ERRNO(rdma_disconnect(server));
}

QUESTION(lookup_refused)
{
	prepare(RDMA_PS_UDP);
	request(NULL);
	say_outcome(rdma_reject(server, greeting, 6), active);
	say_data();
	client = routed(id_on(&active, RDMA_PS_UDP), own_address, port_of(listener));
	request(NULL);
	rdma_destroy_id(server);
	say_event(active);
	say_outcome(rdma_connect(routed(id_on(&active, RDMA_PS_UDP), own_address, UNUSED_PORT), NULL), active);
}

QUESTION(lookup_refused_synchronously)
{
	SAY_ERRNO(rdma_connect(routed(id_on(NULL, RDMA_PS_UDP), own_address, UNUSED_PORT), NULL));
}

static struct rdma_cm_id *member(void)
{
	return with_qp(bound(id_on(&active, RDMA_PS_UDP), own_address));
}

static int join(struct rdma_cm_id *id, uint32_t mask, uint32_t flags)
{
	return rdma_join_multicast_ex(id, &(struct rdma_cm_join_mc_attr_ex){ mask, flags, at(GROUP, 0) }, NULL);
}

QUESTION(multicast_join_and_leave)
{
	struct rdma_cm_id *id = member();

	say_outcome(rdma_join_multicast(id, at(GROUP, 0), &last), active);
	SAY_WHETHER("context", last.param.ud.private_data == &last);
	SAY("qp=%#x", last.param.ud.qp_num);
	say_destination();
	SAY_ERRNO(rdma_leave_multicast(id, at(GROUP, 0)));
	SAY_ERRNO(rdma_leave_multicast(id, at(GROUP, 0)));
	NEED(!rdma_join_multicast(id, at(GROUP, 0), NULL) && is_readable(active, PATIENCE_MS));
	SAY_ERRNO(rdma_leave_multicast(id, at(GROUP, 0)));
	SAY_WHETHER("left", is_readable(active, 0));
}

QUESTION(multicast_join_twice)
{
	struct rdma_cm_id *id = member();

	say_outcome(join(id, 3, RDMA_MC_JOIN_FLAG_FULLMEMBER), active);
	say_outcome(join(id, 3, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER), active);
}

QUESTION(multicast_bad_joins)
{
	struct rdma_cm_id *id = member();

	SAY_ERRNO(join(id, 7, 0));
	SAY_ERRNO(join(id, 1, 0));
	SAY_ERRNO(join(id, 3, RDMA_MC_JOIN_FLAG_RESERVED));
	SAY_ERRNO(rdma_join_multicast(id, at("0.0.0.0", 0), NULL));
	SAY_ERRNO(join(id_on(&active, RDMA_PS_UDP), 3, 0));
	SAY_ERRNO(join(bound(id_on(&active, RDMA_PS_UDP), "0.0.0.0"), 3, 0));
	SAY_ERRNO(join(bound(new_id(), own_address), 3, 0));
	SAY_ERRNO(join(routed(id_on(&active, RDMA_PS_UDP), own_address, 1), 3, 0));
}

/* As mckey does it. */
QUESTION(multicast_after_resolving_the_group)
{
	struct rdma_cm_id *id = id_on(&active, RDMA_PS_UDP);

	say_outcome(rdma_resolve_addr(id, at(own_address, 0), at(GROUP, 0), PATIENCE_MS), active);
	say_outcome(join(id, 3, RDMA_MC_JOIN_FLAG_FULLMEMBER), active);
}
