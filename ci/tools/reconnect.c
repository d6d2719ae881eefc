/*
 * What a connection costs while many are open, and others close at random.
 *
 * Usage: reconnect OPEN [ADDRESS]    without an address it is the server, for one client
 * The client opens OPEN connections, closes half of them at random and opens as many, ten times over. Then it prints the
 * median microseconds to close one at random and open another.
 */
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define NEED(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

enum { PORT = 7471, SHUFFLES = 10, SAMPLES = 2001 };

static struct sockaddr_in address = { AF_INET };
static struct rdma_event_channel *channel;

static struct rdma_cm_event next_event(void)
{
	struct rdma_cm_event *event;
	NEED(!rdma_get_cm_event(channel, &event));
	struct rdma_cm_event copy = *event;
	rdma_ack_cm_event(event);
	return copy;
}

static void add_queue_pair(struct rdma_cm_id *id)
{
	static struct ibv_cq *cq;
	NEED(cq = cq ?: ibv_create_cq(id->verbs, 16, NULL, NULL, 0));
	NEED(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ NULL, cq, cq, NULL, { 1, 1, 1, 1 }, IBV_QPT_RC }));
}

static void close_connection(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	rdma_destroy_id(id);
}

static struct rdma_cm_id *open_connection(void)
{
	struct rdma_cm_id *id;
	NEED(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	NEED(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 2000));
	NEED(next_event().event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, 2000));
	NEED(next_event().event == RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_queue_pair(id);
	NEED(!rdma_connect(id, NULL) && next_event().event == RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static void serve(void)
{
	struct rdma_cm_id *listener;
	NEED(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	NEED(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 0));
	for (long open = 0;;) {
		struct rdma_cm_event event = next_event();
		if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			add_queue_pair(event.id);
			NEED(!rdma_accept(event.id, NULL));
			open++;
		} else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
			close_connection(event.id);
			if (--open == 0)
				return;
		}
	}
}

static double microseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

int main(int count, char **arguments)
{
	address.sin_port = htons(PORT);
	NEED(count > 1 && (channel = rdma_create_event_channel()));
	if (count == 2)
		return serve(), 0;
	int open = atoi(arguments[1]);
	struct rdma_cm_id **ids = calloc(open, sizeof(*ids));
	NEED(open > 1 && ids && inet_pton(AF_INET, arguments[2], &address.sin_addr) == 1);
	for (int shuffle = 0; shuffle <= SHUFFLES; shuffle++) {
		for (int index = 1; index < open; index++)
			if (ids[index] && rand() % 2)
				close_connection(ids[index]), ids[index] = NULL;
		for (int index = 0; index < open; index++)
			ids[index] = ids[index] ?: open_connection();
	}
	static double samples[SAMPLES];
	for (int sample = 0; sample < SAMPLES; sample++) {
		int index = rand() % open;
		double start = microseconds();
		close_connection(ids[index]);
		ids[index] = open_connection();
		samples[sample] = microseconds() - start;
	}
	qsort(samples, SAMPLES, sizeof(*samples), compare);
	printf("%.0f\n", samples[SAMPLES / 2]);
}
