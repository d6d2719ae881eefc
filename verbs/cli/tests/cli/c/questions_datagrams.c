/* Questions to librdmacm about datagram lookups and multicast. */
#include "questions_cm.h"

#define GROUP "224.0.0.200"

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
