/* Questions to librdmacm about event channels, and the calls that wait on them. */
#include "questions_cm.h"

#include <sys/epoll.h>

static void say_readiness(int descriptor)
{
	struct pollfd asked = { descriptor, POLLIN | POLLOUT };

	poll(&asked, 1, 0);
	SAY("%s%s", asked.revents & POLLIN ? "readable" : "empty", asked.revents & POLLOUT ? "+writable" : "");
}

/* Leaves an event of a new id waiting on the active channel. */
static struct rdma_cm_id *cause_event(void)
{
	struct rdma_cm_id *id = new_id();

	NEED(!rdma_resolve_addr(id, NULL, at(own_address, 1), PATIENCE_MS) && is_readable(active, PATIENCE_MS));
	return id;
}

QUESTION(channel_under_poll)
{
	new_id();
	SAY_WHETHER("cloexec", fcntl(active->fd, F_GETFD) & FD_CLOEXEC);
	SAY_WHETHER("nonblocking", fcntl(active->fd, F_GETFL) & O_NONBLOCK);
	say_readiness(active->fd);
	cause_event();
	say_readiness(active->fd);
	say_event(active);
	say_readiness(active->fd);
	rdma_destroy_id(cause_event());
	say_readiness(active->fd);
}

QUESTION(channel_under_edge_triggered_epoll)
{
	struct epoll_event seen = { EPOLLIN | EPOLLET };
	int set = epoll_create1(0);

	new_id();
	NEED(!epoll_ctl(set, EPOLL_CTL_ADD, active->fd, &seen));
	for (int round = 0; round < 2; round++) {
		cause_event();
		SAY("%d", epoll_wait(set, &seen, 1, PATIENCE_MS));
		SAY("%d", epoll_wait(set, &seen, 1, 0));
	}
}

static volatile sig_atomic_t signals;

static void count_signal(int number)
{
	signals++;
}

/* Repeats, since the first signal may come before the call blocks. */
static void interrupt_often(int flags)
{
	timer_t timer;
	struct sigevent how = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = flags }, NULL);
	NEED(!timer_create(CLOCK_MONOTONIC, &how, &timer));
	NEED(!timer_settime(timer, 0, &(struct itimerspec){ { 0, 30000000 }, { 0, 30000000 } }, NULL));
}

QUESTION(channel_under_o_async)
{
	signal(SIGIO, count_signal);
	new_id();
	SAY_ERRNO(fcntl(active->fd, F_SETOWN, getpid()) || fcntl(active->fd, F_SETFL, O_ASYNC));
	NEED(!rdma_resolve_addr(new_id(), NULL, at(own_address, 1), PATIENCE_MS));
	NEED(is_readable(active, PATIENCE_MS) || signals);
	usleep(SILENCE_MS * 1000);
	SAY_WHETHER("signal", signals);
}

QUESTION(channel_that_does_not_block)
{
	struct rdma_cm_event *event;

	new_id();
	fcntl(active->fd, F_SETFL, O_NONBLOCK);
	SAY_ERRNO(rdma_get_cm_event(active, &event));
	cause_event();
	SAY_ERRNO(rdma_get_cm_event(active, &event));
	SAY_ERRNO(rdma_get_cm_event(active, &event));
}

QUESTION(channel_under_signals)
{
	struct sockaddr host = absent_host();
	struct rdma_cm_event *event;

	client = new_id();
	interrupt_often(0);
	SAY_ERRNO(rdma_get_cm_event(active, &event));
	interrupt_often(SA_RESTART);
	NEED(!rdma_resolve_addr(client, NULL, &host, SILENCE_MS));
	SAY_ERRNO(rdma_get_cm_event(active, &event));
}

static void say_synchronous_waits(void (*arrange)(struct rdma_cm_id *))
{
	struct sockaddr host = absent_host();

	listener = bound(id_on(NULL, RDMA_PS_TCP), own_address);
	client = id_on(NULL, RDMA_PS_TCP);
	NEED(!rdma_listen(listener, 1));
	arrange(listener);
	arrange(client);
	SAY_ERRNO(rdma_get_request(listener, &server));
	SAY_ERRNO(rdma_resolve_addr(client, NULL, &host, PATIENCE_MS / 2));
	say_type(client->event);
}

static void stop_blocking(struct rdma_cm_id *id)
{
	fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
}

static void start_signals(struct rdma_cm_id *id)
{
	interrupt_often(0);
}

QUESTION(synchronous_id_that_does_not_block)
{
	say_synchronous_waits(stop_blocking);
}

QUESTION(synchronous_id_under_signals)
{
	say_synchronous_waits(start_signals);
}

QUESTION(migrate_with_a_waiting_event)
{
	struct rdma_cm_id *id = cause_event();

	NEED(passive = rdma_create_event_channel());
	SAY_ERRNO(rdma_migrate_id(id, active));
	SAY_ERRNO(rdma_migrate_id(id, passive));
	SAY_WHETHER("left", is_readable(active, 0));
	say_event(passive);
	SAY_ERRNO(rdma_migrate_id(id, NULL));
	SAY_ERRNO(rdma_migrate_id(id, NULL));
	SAY_ERRNO(rdma_resolve_route(id, PATIENCE_MS));
	say_type(id->event);
}

static void *acknowledge_late(void *event)
{
	usleep(SILENCE_MS * 1000);
	signals++;
	rdma_ack_cm_event(event);
	return NULL;
}

QUESTION(destroy_waits_for_the_acknowledgement)
{
	struct rdma_cm_id *id = cause_event();
	struct rdma_cm_event *event;
	pthread_t thread;

	NEED(!rdma_get_cm_event(active, &event) && !pthread_create(&thread, NULL, acknowledge_late, event));
	SAY_ERRNO(rdma_destroy_id(id));
	SAY_WHETHER("waited", signals);
}
