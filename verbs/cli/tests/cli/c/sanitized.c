/* Registers memory and tidies everything away. With an argument it then uses the memory that it freed. */
#include <infiniband/verbs.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(*list);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	char *volatile memory = malloc(4096);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 4096, IBV_ACCESS_LOCAL_WRITE);
	if (ibv_dereg_mr(mr) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd) || ibv_close_device(context))
		return 1;
	ibv_free_device_list(list);
	free(memory);
	return argc > 1 ? *memory : 0;
}
