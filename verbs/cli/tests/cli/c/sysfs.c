/* A device's files, as each of libc's calls sees them. */
#include "fixture.h"
#include <dirent.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>

#define CLASS "/sys/class/infiniband"
#define PORT CLASS "/xroce0/ports/1"
#define SAME(actual, expected) CHECK(!strcmp(actual, expected))

int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t bytes);

/* The text of a file, which is then closed, or null if it cannot be read. */
static const char *text_of(int fd)
{
	static char text[64];
	CHECK(fd >= 0);
	ssize_t length = read(fd, text, sizeof(text) - 1);
	OK(close(fd));
	return length < 0 ? NULL : (text[length] = 0, text);
}

static void calls(void)
{
	char text[PATH_MAX] = "";
	struct stat status;
	struct statx extended;
	struct dirent **entries;
	glob_t matches;

	SAME(text_of(open("//sys/./class/infiniband/xroce0/ports//1/state", O_RDONLY | O_NOFOLLOW)), "4: ACTIVE\n");
	SAME(text_of(openat(open("/sys/class", O_PATH), "infiniband/xroce0/node_type", O_RDONLY)), "1: CA\n");
	SAME(text_of(open(CLASS "/../net/eth0/mtu", O_RDONLY)), "4200\n");
	SAME(fgets(text, sizeof(text), fopen(PORT "/link_layer", "re")), "Ethernet\n");
	SAME(fgets(text, sizeof(text), freopen(PORT "/pkeys/0", "r", stdin)), "0xffff\n");
	EQUAL(ibv_read_sysfs_file(PORT, "lid", text, sizeof(text)), 3);
	CHECK(!fopen(PORT "/state", "r+") && errno == EACCES);
	CHECK(!fopen(CLASS "/xroce1/node_type", "r") && errno == ENOENT);
	CHECK(!opendir(PORT "/state") && errno == ENOTDIR);

	SAME(text_of(openat(dirfd(opendir(PORT)), "gid_attrs/types/0", O_RDONLY)), "RoCE v2\n");
	EQUAL(scandir(CLASS, &entries, NULL, alphasort), 3);
	SAME(entries[2]->d_name, "xroce0");
	OK(glob(CLASS "/*/ports/*/gid_attrs/*/7", 0, NULL, &matches));
	EQUAL(matches.gl_pathc, 2);
	SAME(matches.gl_pathv[1], PORT "/gid_attrs/types/7");

	CHECK(!stat(CLASS "/xroce0", &status) && S_ISDIR(status.st_mode));
	CHECK(!lstat(CLASS "/xroce0", &status) && S_ISLNK(status.st_mode));
	CHECK(!statx(AT_FDCWD, PORT "/rate", 0, STATX_MODE, &extended) && S_ISREG(extended.stx_mode));
	EQUAL(extended.stx_size, getpagesize());
	CHECK(stat(PORT "/rate/", &status) && errno == ENOTDIR);
	OK(access(PORT "/counters", R_OK | X_OK));
	CHECK(readlink(PORT, text, sizeof(text)) < 0 && errno == EINVAL);
	SAME(realpath(CLASS "/xroce0/../..", text), "/sys/devices/virtual");
	SAME(text_of(open(realpath(PORT "/sm_sl", NULL), O_RDONLY)), "0\n");
	CHECK(!realpath(PORT "/nothing", text) && errno == ENOENT);

	OK(fchdir(open(PORT, O_RDONLY)));
	SAME(text_of(open("phys_state", O_RDONLY)), "5: LinkUp\n");
	SAME(getcwd(text, sizeof(text)), "/sys/devices/virtual/infiniband/xroce0/ports/1");
}

static const char *gid_file(const char *directory, int index)
{
	char path[128];
	snprintf(path, sizeof(path), PORT "/%s/%d", directory, index);
	return text_of(open(path, O_RDONLY));
}

/* The table reads the same before the device is open and after, and is the one that verbs give. */
static void gids(void)
{
	union ibv_gid before[16], gid;
	struct ibv_gid_entry entry;
	for (size_t index = 0; index < COUNT(before); index++)
		EQUAL(inet_pton(AF_INET6, strndupa(gid_file("gids", index), 39), &before[index]), 1);
	struct ibv_context *context = open_context();
	for (size_t index = 0; index < COUNT(before); index++) {
		OK(ibv_query_gid(context, 1, index, &gid));
		OK(memcmp(&gid, &before[index], sizeof(gid)));
		const char *type = gid_file("gid_attrs/types", index);
		if (!type)
			CHECK(errno == EINVAL && ibv_query_gid_ex(context, 1, index, &entry, 0) == ENODATA);
		else if (!ibv_query_gid_ex(context, 1, index, &entry, 0))
			SAME(type, entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2\n" : "IB/RoCE v1\n");
		else
			FAIL("GID %zu has a type and no entry\n", index);
	}
}

static void *read_sent_bytes(void *expected)
{
	for (int round = 0, count; round < 5; round++) {
		FILE *file = fopen(PORT "/hw_counters/sent_bytes", "r");
		CHECK(file && fscanf(file, "%d", &count) == 1 && !fclose(file));
		EQUAL(count, *(int *)expected);
	}
	return NULL;
}

/* A file that stays open has a new value whenever it is read from its start. */
static void counters(void)
{
	char text[32] = "";
	int words = open(PORT "/counters/port_xmit_data", O_RDONLY), bytes = open(PORT "/hw_counters/sent_bytes", O_RDONLY);
	EQUAL(read(words, text, sizeof(text)), 2);
	OK(lseek(words, 0, SEEK_SET));

	struct end end = open_end();
	connect_to(&end, card_of(&end));
	EQUAL(perform(&end, IBV_WR_RDMA_WRITE, 4000), IBV_WC_SUCCESS);
	CHECK(pread(bytes, text, sizeof(text), 0) > 0 && atoi(text) >= 4000);
	int sent = atoi(text);
	EQUAL(atoi(text_of(words)), sent / 4);

	pthread_t readers[24];
	for (size_t index = 0; index < COUNT(readers); index++)
		OK(pthread_create(&readers[index], NULL, read_sent_bytes, &sent));
	for (size_t index = 0; index < COUNT(readers); index++)
		OK(pthread_join(readers[index], NULL));

	/* Its number now belongs to another file. */
	int other = fileno(tmpfile());
	EQUAL(pwrite(other, "mine", 4, 0), 4);
	SAME(text_of(dup2(other, bytes)), "mine");
}

static bool is_forbidden;

void *malloc(size_t bytes)
{
	extern void *__libc_malloc(size_t);
	if (is_forbidden)
		abort();
	return __libc_malloc(bytes);
}

/* Other paths cost no allocation, however like ours they look. */
static void other_paths(void)
{
	struct stat status;
	int usr = open("/usr", O_PATH);
	CHECK(opendir(PORT) && !chdir(PORT) && !chdir("/usr/include"));
	is_forbidden = true;
	errno = EDOM;
	CHECK(open("/usr/include/infiniband/verbs.h", O_RDONLY) >= 0);
	OK(stat("infiniband/verbs.h", &status));
	OK(faccessat(usr, "include", R_OK, 0));
	OK(access("/sys/class/net", R_OK));
	EQUAL(errno, EDOM);
	is_forbidden = false;
}

int main(int count, char **arguments)
{
	const struct test_case cases[] = { CASE(calls), CASE(gids), CASE(counters), CASE(other_paths) };
	return run_case(cases, COUNT(cases), arguments);
}
