/*
 * Usage: churn SECONDS SEED
 *
 * Threads map, register, unmap and reuse memory, while others READ and WRITE with the keys, old and current.
 * No byte of the new contents may be read or changed, and a key must work for as long as its memory is there.
 * It prints what it did.
 */
#include "fixture.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/shm.h>

#include "old_keys.h"

#pragma GCC diagnostic ignored "-Wuse-after-free"

enum { OWNERS = 3, PEERS = 2, KEYS = 4, BYTES = 160 << 10, OLD = 'o', WRITTEN = 'w' };
enum way { MUNMAP, BY_NUMBER, FIXED, MREMAP, DISCARD, FREE, REALLOC, SHMDT, TRUNCATE, WAYS };

/* The latest keys of each owner. `version` is odd while the memory is there. */
static struct target {
	pthread_mutex_t lock;
	char *address;
	uint32_t key;
	atomic_ulong version;
} targets[OWNERS][KEYS];

static struct end peers[PEERS];
static atomic_ulong rounds, reuses, served, refused;
static atomic_bool is_over;
static unsigned seed;

static char *acquire(enum way way, int file)
{
	if (way == FREE || way == REALLOC)
		return malloc(BYTES);
	if (way == SHMDT) {
		int id = shmget(IPC_PRIVATE, BYTES, 0600);
		char *memory = shmat(id, NULL, 0);
		OK(shmctl(id, IPC_RMID, NULL));
		return memory;
	}
	return way == TRUNCATE ? mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : map(NULL, BYTES, 0);
}

/* Takes the pages away. Returns the address if it has new ones already. */
static char *release(enum way way, char *memory, int file)
{
	switch (way) {
	case MUNMAP:
		OK(munmap(memory, BYTES));
		return NULL;
	case BY_NUMBER:
		OK(syscall(SYS_munmap, memory, BYTES));
		return NULL;
	case FIXED:
		return map(memory, BYTES, MAP_FIXED);
	case MREMAP:
		OK(munmap(mremap(memory, BYTES, 4 * BYTES, MREMAP_MAYMOVE), 4 * BYTES));
		return NULL;
	case DISCARD:
		OK(madvise(memory, BYTES, MADV_DONTNEED));
		return memory;
	case FREE:
		free(memory);
		return NULL;
	case REALLOC:
		free(realloc(memory, 4 * BYTES));
		return NULL;
	case SHMDT:
		OK(shmdt(memory));
		return NULL;
	default:
		OK(ftruncate(file, 0) | ftruncate(file, BYTES));
		return memory;
	}
}

static void *own(void *index)
{
	unsigned random = seed * 16 + (uintptr_t)index;
	struct ibv_mr *regions[KEYS] = { 0 };
	int file = memfd_create("churn", 0);
	OK(ftruncate(file, BYTES));
	for (unsigned round = 0; !is_over; round++, rounds++) {
		struct target *target = &targets[(uintptr_t)index][round % KEYS];
		struct ibv_mr **region = &regions[round % KEYS];
		enum way way = rand_r(&random) % WAYS;
		char *memory = acquire(way, file);
		memset(memory, OLD, BYTES);
		if (*region)
			OK(ibv_dereg_mr(*region));
		CHECK(*region = ibv_reg_mr(peers[0].pd, memory, BYTES, ALL_RIGHTS));
		pthread_mutex_lock(&target->lock);
		target->address = memory, target->key = (*region)->rkey, target->version++;
		pthread_mutex_unlock(&target->lock);
		usleep(rand_r(&random) % 300);

		target->version++;
		/* malloc maps by a call that the library cannot see, and tends to get the same address. */
		char *in_place = release(way, memory, file), *new = in_place ?: malloc(BYTES - PAGE);
		memset(new, NEW, BYTES - PAGE);
		reuses += new < memory + BYTES && memory < new + BYTES;
		usleep(rand_r(&random) % 300);
		if (count_of(new, BYTES - PAGE, NEW) != BYTES - PAGE)
			FAIL("an old key changed new contents, after way %d\n", way);
		if (in_place)
			OK(munmap(new, BYTES) | ftruncate(file, 0) | ftruncate(file, BYTES));
		else
			free(new);
	}
	return NULL;
}

static void *probe(void *index)
{
	unsigned random = seed * 16 + OWNERS + (uintptr_t)index;
	struct end *end = &peers[(uintptr_t)index];
	while (!is_over) {
		struct target *target = &targets[rand_r(&random) % OWNERS][rand_r(&random) % KEYS];
		uint32_t bytes = 1 + rand_r(&random) % (8 << rand_r(&random) % 14), key;
		pthread_mutex_lock(&target->lock);
		char *address = target->address + rand_r(&random) % (BYTES - bytes);
		unsigned long version = target->version;
		key = target->key;
		pthread_mutex_unlock(&target->lock);

		memset(end->buffer, WRITTEN, bytes);
		int status = reach(end, rand_r(&random) % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, address, key, bytes);
		if (memchr(end->buffer, NEW, bytes))
			FAIL("an old key read new contents\n");
		if (status != IBV_WC_SUCCESS) {
			EQUAL(status, IBV_WC_REM_ACCESS_ERR);
			if (version % 2 && version == target->version)
				FAIL("a key was refused while its memory was there\n");
		}
		*(status == IBV_WC_SUCCESS ? &served : &refused) += 1;
	}
	return NULL;
}

int main(int count, char **arguments)
{
	EQUAL(count, 3);
	become_ordinary();
	seed = atoi(arguments[2]);
	/* Every block is a mapping. In a heap its pages would stay, and an adapter's old key would reach them too. */
	CHECK(mallopt(M_MMAP_THRESHOLD, 4096) && mallopt(M_TRIM_THRESHOLD, 0) && mallopt(M_TOP_PAD, 0));
	peers[0] = open_end();
	for (int index = 1; index < PEERS; index++) {
		struct end *end = &peers[index];
		*end = peers[0];
		CHECK(end->cq = ibv_create_cq(end->context, DEPTH, NULL, NULL, 0));
		CHECK(end->buffer = malloc(BUFFER_BYTES));
		CHECK(end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER_BYTES, ALL_RIGHTS));
		struct ibv_qp_init_attr_ex shape = qp_shape(end);
		CHECK(end->qp = ibv_create_qp_ex(end->context, &shape));
	}
	pthread_t threads[OWNERS + PEERS];
	for (uintptr_t index = 0; index < COUNT(threads); index++)
		OK(pthread_create(&threads[index], NULL, index < OWNERS ? own : probe,
				  (void *)(index < OWNERS ? index : index - OWNERS)));
	/* A slow machine gets more time, so that the run means something. */
	time_t start = time(NULL), seconds = atoi(arguments[1]);
	while (time(NULL) - start < seconds || served < 100 || refused < 100 || reuses < 100) {
		CHECK(time(NULL) - start < seconds + PATIENCE_SECONDS);
		usleep(100000);
	}
	is_over = true;
	for (size_t index = 0; index < COUNT(threads); index++)
		OK(pthread_join(threads[index], NULL));
	printf("%lu regions went and %lu addresses were reused; %lu requests were served and %lu refused\n",
	       (long)rounds, (long)reuses, (long)served, (long)refused);
}
