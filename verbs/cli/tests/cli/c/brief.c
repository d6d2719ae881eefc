/* Programs that are over in a moment, each in its own way. */
#include "fixture.h"
#include <signal.h>

static struct end one, other;

static void write_thrice(void)
{
	one = open_end(), other = open_end();
	connect_locally(&one, &other);
	for (int round = 0; round < 3; round++)
		OK(perform(&one, IBV_WR_RDMA_WRITE, 100));
}

static void tidy(void)
{
	write_thrice();
	close_end(&one);
	close_end(&other);
}

static void abrupt(void)
{
	write_thrice();
	_exit(0);
}

static void killed(void)
{
	write_thrice();
	raise(SIGKILL);
}

static void refused(void)
{
	write_thrice();
	one.peer.rkey ^= 0x100;
	EQUAL(perform(&one, IBV_WR_RDMA_WRITE, 100), IBV_WC_REM_ACCESS_ERR);
}

static void only_refused(void)
{
	one = open_end(), other = open_end();
	connect_locally(&one, &other);
	one.peer.rkey ^= 0x100;
	EQUAL(perform(&one, IBV_WR_RDMA_WRITE, 100), IBV_WC_REM_ACCESS_ERR);
}

/* Writes to a queue pair at `server` that is never heard from, once it gets SIGUSR1. */
static void unanswered(void)
{
	sigset_t go;
	OK(sigemptyset(&go) || sigaddset(&go, SIGUSR1) || sigprocmask(SIG_BLOCK, &go, NULL));
	one = open_end();
	struct card nobody = card_of(&one);
	EQUAL(inet_pton(AF_INET, server, &nobody.gid.raw[12]), 1);
	one.attr.timeout = 14;
	connect_to(&one, nobody);
	OK(printf("connected %d\n", getpid()) < 0 || fflush(stdout));
	OK(sigwait(&go, &(int){ 0 }));
	EQUAL(perform(&one, IBV_WR_RDMA_WRITE, 100), IBV_WC_RETRY_EXC_ERR);
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {
		CASE(tidy), CASE(abrupt), CASE(killed), CASE(refused), CASE(only_refused), CASE(unanswered),
	};
	return run_case(cases, COUNT(cases), arguments);
}
