/*
 * A server offers a book, and a client writes records into it by RDMA. The client reconnects whenever that fails.
 *
 *     logbook serve ADDRESS
 *     logbook write ADDRESS
 */
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECORDS = 500, BOOK_BYTES = RECORDS * sizeof(uint64_t), ATTEMPTS = 30 };

/* What the server tells each client as it accepts. */
struct offer {
	uint64_t address;
	uint32_t key;
};

static void require(bool holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static struct rdma_cm_id *endpoint(const char *address, int flags)
{
	struct rdma_addrinfo *place, hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr shape = { .cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;
	require(!rdma_getaddrinfo(address, "7471", &hints, &place), "rdma_getaddrinfo");
	require(!rdma_create_ep(&id, place, NULL, &shape), "rdma_create_ep");
	rdma_freeaddrinfo(place);
	return id;
}

static int serve(const char *address)
{
	struct rdma_cm_id *listener = endpoint(address, RAI_PASSIVE), *client = NULL, *next;
	uint64_t *book = calloc(1, BOOK_BYTES);
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	struct ibv_mr *region = ibv_reg_mr(listener->pd, book, BOOK_BYTES, rights);
	require(region && !rdma_listen(listener, 8), "listening");
	struct offer offer = { (uintptr_t)book, region->rkey };
#ifdef FREE_TOO_EARLY
	free(book);
#endif
	for (;;) {
		if (rdma_get_request(listener, &next))
			continue;
		if (client)
			rdma_destroy_ep(client);
		client = next;
		/* If this fails, the client tries again. */
		rdma_accept(client, &(struct rdma_conn_param){ &offer, sizeof(offer), .responder_resources = 1 });
	}
}

static bool completes(struct rdma_cm_id *id)
{
	struct ibv_wc completion;
	return rdma_get_send_comp(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS;
}

/* Writes the records that are missing, and then reads the book back into `copy`. Returns whether it got that far. */
static bool resume(struct rdma_cm_id *id, int *written, uint64_t *copy)
{
	struct offer offer;
	memcpy(&offer, id->event->param.conn.private_data, sizeof(offer));
	struct ibv_mr *region = rdma_reg_msgs(id, copy, BOOK_BYTES);
	require(region, "rdma_reg_msgs");
	for (; *written < RECORDS; ++*written, usleep(1000)) {
		*copy = *written + 1;
		uint64_t place = offer.address + *written * sizeof(*copy);
		if (rdma_post_write(id, NULL, copy, sizeof(*copy), region, 0, place, offer.key) || !completes(id))
			break;
	}
	bool is_done = *written == RECORDS &&
		       !rdma_post_read(id, NULL, copy, BOOK_BYTES, region, 0, offer.address, offer.key) && completes(id);
	rdma_dereg_mr(region);
	return is_done;
}

static int write_records(const char *address)
{
	static uint64_t copy[RECORDS];
	int written = 0, connections = 0;
	for (int failures = 0, is_done = false; !is_done; usleep(100000)) {
		struct rdma_cm_id *id = endpoint(address, 0);
		if (!rdma_connect(id, &(struct rdma_conn_param){ .initiator_depth = 1, .retry_count = 7 })) {
			connections++;
			is_done = resume(id, &written, copy);
		} else {
			require(++failures < ATTEMPTS, "rdma_connect");
		}
		rdma_destroy_ep(id);
	}
	for (uint64_t record = 0; record < RECORDS; record++)
		require(copy[record] == record + 1, "a record is wrong");
	printf("%d records are right, after %d reconnections\n", RECORDS, connections - 1);
	return 0;
}

int main(int count, char **words)
{
	if (count == 3)
		return strcmp(words[1], "serve") ? write_records(words[2]) : serve(words[2]);
	fputs("usage: logbook serve|write ADDRESS\n", stderr);
	return 2;
}
