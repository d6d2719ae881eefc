/* Questions to librdmacm about an id's queue pair: how it is made, and the attributes that it gets. */
#include "questions_cm.h"

#include <rdma/rdma_verbs.h>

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
