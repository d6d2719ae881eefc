/* A program with an allocator built in, as Valkey has. The library must free into it, and hear of its unmapping. */
#include "fixture.h"

#include "old_keys.h"

/* Each block is a mapping, behind a page that holds its size. */
void *malloc(size_t bytes)
{
	size_t *front = (size_t *)map(NULL, PAGE + bytes, 0);
	*front = bytes;
	return (char *)front + PAGE;
}

static size_t size_of(void *block)
{
	return *(size_t *)((char *)block - PAGE);
}

void free(void *block)
{
	if (block)
		OK(munmap((char *)block - PAGE, PAGE + size_of(block)));
}

void *calloc(size_t count, size_t bytes)
{
	return malloc(count * bytes);
}

void *realloc(void *old, size_t bytes)
{
	void *new = malloc(bytes);
	if (old)
		memcpy(new, old, bytes < size_of(old) ? bytes : size_of(old));
	free(old);
	return new;
}

int posix_memalign(void **block, size_t alignment, size_t bytes)
{
	*block = malloc(bytes);
	return 0;
}

int main(void)
{
	struct end end = open_end();
	struct ibv_mr *mr = ibv_reg_mr(end.pd, malloc(8), 8, ALL_RIGHTS);
	OK(reach(&end, IBV_WR_RDMA_READ, mr->addr, mr->rkey, 8));
	free(mr->addr);
	unseen_mmap(mr->addr, PAGE);
	EQUAL(reach(&end, IBV_WR_RDMA_READ, mr->addr, mr->rkey, 8), IBV_WC_REM_ACCESS_ERR);
	OK(ibv_dereg_mr(mr));
}
