/* Questions to librdmacm about how a connection is made, refused and ended. */
#include "questions_cm.h"

static void say_offer(void)
{
	struct rdma_conn_param offer = last.param.conn;

	SAY("depths=%d,%d flow=%d", offer.responder_resources, offer.initiator_depth, offer.flow_control);
	SAY("retries=%d,%d srq=%d", offer.retry_count, offer.rnr_retry_count, offer.srq);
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
