// Listens on an address, has its interface deleted and made anew, and then listens and connects there.
#include <arpa/inet.h>
#include <assert.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct rdma_event_channel *channel;

static void await(enum rdma_cm_event_type wanted) {
    for (enum rdma_cm_event_type type = -1; type != wanted;) {
        struct rdma_cm_event *event;
        assert(!rdma_get_cm_event(channel, &event));
        type = event->event;
        rdma_ack_cm_event(event);
    }
}

static struct rdma_cm_id *listen_on(struct sockaddr *address) {
    struct rdma_cm_id *id;
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(id, address) && !rdma_listen(id, 1));
    return id;
}

int main(int count, char **arguments) {
    struct sockaddr_in address = {AF_INET, htons(7000), {inet_addr(arguments[1])}};
    channel = rdma_create_event_channel();
    struct rdma_cm_id *id = listen_on((struct sockaddr *)&address);
    assert(!system("ip link delete eth0"));
    await(RDMA_CM_EVENT_DEVICE_REMOVAL);
    rdma_destroy_id(id);

    char plug[200];
    snprintf(plug, sizeof plug,
             "ip link add eth0 up type veth peer name far && ip link set far up && ip address add %s/24 dev eth0",
             arguments[1]);
    assert(!system(plug));
    listen_on((struct sockaddr *)&address);

    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 5000));
    await(RDMA_CM_EVENT_ADDR_RESOLVED);
    assert(!rdma_resolve_route(id, 5000));
    await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    assert(!rdma_create_qp(id, NULL, &wanted) && !rdma_connect(id, NULL));
    await(RDMA_CM_EVENT_CONNECT_REQUEST);
}
