// Has its interface deleted and made anew. Ids on its address hear of that, and a wildcard listener just goes on.
#include <arpa/inet.h>
#include <assert.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct rdma_event_channel *channel;

static struct rdma_cm_id *await(enum rdma_cm_event_type wanted) {
    struct rdma_cm_event *event;
    assert(!rdma_get_cm_event(channel, &event) && event->event == wanted);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static struct rdma_cm_id *bind_to(struct sockaddr_in address) {
    struct rdma_cm_id *id;
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&address));
    return id;
}

// Returns whether a listener got the request.
static int reaches(struct sockaddr_in address) {
    struct rdma_cm_id *id;
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 5000));
    await(RDMA_CM_EVENT_ADDR_RESOLVED);
    assert(!rdma_resolve_route(id, 5000));
    await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    struct rdma_cm_event *event;
    assert(!rdma_create_qp(id, NULL, &wanted) && !rdma_connect(id, NULL) && !rdma_get_cm_event(channel, &event));
    return event->event == RDMA_CM_EVENT_CONNECT_REQUEST;
}

int main(int count, char **arguments) {
    struct sockaddr_in address = {AF_INET, htons(7000), {inet_addr(arguments[1])}}, any = {AF_INET, htons(7001)};
    channel = rdma_create_event_channel();
    struct rdma_cm_id *everywhere = bind_to(any);
    assert(!rdma_listen(everywhere, 1) && !rdma_listen(bind_to(address), 1));
    bind_to((struct sockaddr_in){AF_INET, 0, address.sin_addr});
    assert(!system("ip link delete eth0"));
    for (int left = 2; left > 0; left--) {
        struct rdma_cm_id *id = await(RDMA_CM_EVENT_DEVICE_REMOVAL);
        assert(id != everywhere && !rdma_destroy_id(id));
    }

    char plug[200];
    snprintf(plug, sizeof plug,
             "ip link add eth0 up type veth peer name far && ip link set far up && ip address add %s/24 dev eth0",
             arguments[1]);
    assert(!system(plug));
    assert(!rdma_listen(bind_to(address), 1) && reaches(address));
    address.sin_port = any.sin_port;
    for (int tries = 0; !reaches(address); tries++)
        assert(tries < 100 && !usleep(100000));
}
