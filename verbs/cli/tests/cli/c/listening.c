/* Preloaded into a stock server, to say when it listens. Nothing outside it shows that. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	__typeof__(rdma_listen) *next = dlsym(RTLD_NEXT, "rdma_listen");
	int result = next(id, backlog);

	if (result == 0)
		fputs("rdma_listen has returned\n", stderr);
	return result;
}
