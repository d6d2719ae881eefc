/* Processes that share an interface. */
#include "fixture.h"
#include <signal.h>

static volatile sig_atomic_t stopping;

static void stop(int signal)
{
	stopping = 1;
}

/* Until SIGTERM, the client writes a new pattern, reads it back and checks it. It prints a line each time. */
static void verify(void)
{
	struct end end = open_end();
	signal(SIGTERM, stop);
	connect_remotely(&end);
	alarm(4 * PATIENCE_SECONDS);
	while (!server && !stopping)
		sleep(1);
	for (uint32_t round = getpid() << 16, *words = (uint32_t *)end.buffer; !stopping; round++) {
		for (uint32_t index = 0; index < BUFFER_BYTES / 4; index++)
			words[index] = round * 2654435761u + index;
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, BUFFER_BYTES), IBV_WC_SUCCESS);
		memset(end.buffer, 0, BUFFER_BYTES);
		EQUAL(perform(&end, IBV_WR_RDMA_READ, BUFFER_BYTES), IBV_WC_SUCCESS);
		for (uint32_t index = 0; index < BUFFER_BYTES / 4; index++)
			EQUAL(words[index], round * 2654435761u + index);
		EQUAL(write(STDOUT_FILENO, "right\n", 6), 6);
	}
	close_end(&end);
}

/* The client waits to be killed. The server, which sends nothing, must hear of it. */
static void outlive(void)
{
	struct end end = open_end();
	connect_remotely(&end);
	post_receive(&end);
	/* With this each has a link to the other. */
	if (server)
		EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
	meet();
	EQUAL(write(STDOUT_FILENO, "connected\n", 10), 10);
	EQUAL(next_completion(end.cq).status, IBV_WC_WR_FLUSH_ERR);
}

/* The parent keeps the device, and its child opens it too and connects to the parent. */
static void child_joins_its_parent(void)
{
	struct end end = open_end();
	struct card card = card_of(&end);
	int cards[2];
	OK(pipe(cards));
	if (!fork()) {
		struct end own = open_end();
		struct card own_card = card_of(&own);
		CHECK(own_card.qp_num != card.qp_num);
		connect_to(&own, card);
		EQUAL(write(cards[1], &own_card, sizeof(own_card)), sizeof(own_card));
		EQUAL(perform(&own, IBV_WR_SEND, 100), IBV_WC_SUCCESS);
		exit(0);
	}
	close(cards[1]);
	EQUAL(read(cards[0], &card, sizeof(card)), sizeof(card));
	connect_to(&end, card);
	receive(&end, 100);
	EQUAL(read(cards[0], &card, 1), 0);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = { CASE(verify), CASE(outlive), CASE(child_joins_its_parent) };
	return run_case(cases, COUNT(cases), arguments);
}
