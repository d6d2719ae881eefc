/* Questions about completion queues, events and their descriptors. */
#include "questions_traffic.h"

#include <pthread.h>
#include <sys/epoll.h>

/* Leaves two completions in the far end's queue. */
static void deliver_two(void)
{
	for (int count = 0; count < 2; count++) {
		SEND(IBV_WR_SEND, 8);
		succeed(&near);
	}
	usleep(1000 * QUIET_MS / 4);
}

QUESTION(completions_of_a_destroyed_qp)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	NEED(!ibv_destroy_qp(far.qp));
	say_completion(&far, 0);
}

QUESTION(resize_keeps_completions)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	SAY_CODE(ibv_resize_cq(far.cq, 1));
	SAY_CODE(ibv_resize_cq(far.cq, 1000));
	say_completions(&far, 2);
}

QUESTION(cq_overrun)
{
	open_device();
	NEED(far.cq = ibv_create_cq(context, 1, NULL, NULL, 0));
	open_ends(IBV_QPT_UD);
	join_ends();
	post_receives(&far, far.cq->cqe + 1, ROOM);
	for (int count = 0; count <= far.cq->cqe; count++)
		SEND(IBV_WR_SEND, 8);
	say_events(1);
}

QUESTION(srq_limit_and_last_request)
{
	connect_ends(IBV_QPT_RC, make_srq(DEPTH), ROOM);
	post_receives(&far, 1, ROOM);
	struct ibv_srq_attr attr = { .srq_limit = 3 };
	NEED(!ibv_modify_srq(far.srq, &attr, IBV_SRQ_LIMIT));
	deliver_two();
	say_events(1);
	NEED(!ibv_query_srq(far.srq, &attr) && !move(&far, IBV_QPS_ERR));
	SAY("%d", attr.srq_limit);
	say_events(0);
}

QUESTION(first_packet_in_rtr)
{
	open_ends(IBV_QPT_RC);
	bring_to(&near, IBV_QPS_RTS);
	bring_to(&far, IBV_QPS_RTR);
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completions(&near, 1);
	say_events(0);
}

QUESTION(drained_send_queue)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	near.attr.en_sqd_async_notify = 1;
	NEED(!move_with(&near, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	say_events(1);
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completion(&near, QUIET_MS);
	SAY_CODE(move_with(&near, IBV_QPS_RTS, IBV_QP_STATE));
	SEND(IBV_WR_RDMA_WRITE, 8);
	say_completions(&near, 2);
}

/* Takes the far end's event, if one comes. */
static void say_notified(int within_ms)
{
	struct ibv_cq *cq;
	void *owner;
	bool came = is_readable(far.channel->fd, within_ms);
	SAY_WHETHER(came);
	if (came) {
		NEED(!ibv_get_cq_event(far.channel, &cq, &owner) && cq == far.cq && owner == &far);
		ibv_ack_cq_events(cq, 1);
	}
}

/* The two kinds of event, of which the same is asked. */
enum { COMPLETION, ASYNCHRONOUS };

static int descriptor(int kind)
{
	return kind == COMPLETION ? far.channel->fd : context->async_fd;
}

static void raise_event(int kind)
{
	post_receives(&far, 1, ROOM);
	if (kind == COMPLETION)
		NEED(!ibv_req_notify_cq(far.cq, 0));
	else
		NEED(!ibv_modify_srq(far.srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	SEND(IBV_WR_SEND, 8);
	succeed(&near);
	succeed(&far);
}

QUESTION(one_event_for_each_arming)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 0) && !ibv_req_notify_cq(far.cq, 0));
	deliver_two();
	say_notified(PATIENCE_MS);
	say_notified(0);
	succeed(&far), succeed(&far);
	raise_event(COMPLETION), raise_event(COMPLETION);
	say_notified(PATIENCE_MS);
	say_notified(PATIENCE_MS);
	say_notified(0);
}

QUESTION(arming_a_cq_that_has_entries)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	deliver_two();
	NEED(!ibv_req_notify_cq(far.cq, 0));
	say_notified(QUIET_MS);
}

QUESTION(solicited_events)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	post_receives(&far, 2, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 1));
	deliver_two();
	say_notified(0);
	SEND(IBV_WR_SEND, 8, request.send_flags |= IBV_SEND_SOLICITED);
	say_notified(PATIENCE_MS);
}

QUESTION(failure_counts_as_solicited)
{
	connect_ends(IBV_QPT_RC, NULL, ROOM);
	NEED(!ibv_req_notify_cq(far.cq, 1) && !move(&far, IBV_QPS_ERR));
	say_completions(&far, 2);
	say_notified(QUIET_MS);
}

static int get_event(int kind)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	return kind ? ibv_get_async_event(context, &event) : ibv_get_cq_event(far.channel, &cq, &(void *){ 0 });
}

#define FOR_EACH_KIND \
	connect_ends(IBV_QPT_RC, make_srq(DEPTH), 0); \
	for (int kind = 0; kind < 2; kind++)

static void say_readiness(int kind)
{
	struct pollfd asked = { descriptor(kind), POLLIN | POLLOUT | POLLPRI };
	NEED(poll(&asked, 1, 0) >= 0);
	SAY("%x", asked.revents);
}

QUESTION(descriptors_under_poll)
{
	FOR_EACH_KIND {
		say_readiness(kind);
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
		say_readiness(kind);
		NEED(!get_event(kind));
		say_readiness(kind);
	}
}

QUESTION(descriptors_that_do_not_block)
{
	FOR_EACH_KIND {
		SAY("%x/%x", fcntl(descriptor(kind), F_GETFD), fcntl(descriptor(kind), F_GETFL) & O_NONBLOCK);
		NEED(!fcntl(descriptor(kind), F_SETFL, O_NONBLOCK));
		SAY_ERRNO(get_event(kind));
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
		SAY_ERRNO(get_event(kind));
		SAY_ERRNO(get_event(kind));
	}
}

QUESTION(descriptors_under_edge_triggered_epoll)
{
	FOR_EACH_KIND {
		int set = epoll_create1(0);
		struct epoll_event event = { EPOLLIN | EPOLLET };
		NEED(!epoll_ctl(set, EPOLL_CTL_ADD, descriptor(kind), &event));
		/* The second event comes while the first is still there. */
		for (int count = 0; count < 2; count++) {
			raise_event(kind);
			SAY("%d", epoll_wait(set, &event, 1, 5 * QUIET_MS));
			SAY("%d", epoll_wait(set, &event, 1, 0));
		}
	}
}

QUESTION(descriptors_raise_sigio)
{
	sigset_t set;
	sigemptyset(&set), sigaddset(&set, SIGIO), sigprocmask(SIG_BLOCK, &set, NULL);
	FOR_EACH_KIND {
		NEED(!fcntl(descriptor(kind), F_SETOWN, getpid()) && !fcntl(descriptor(kind), F_SETFL, O_ASYNC));
		for (int count = 0; count < 2; count++) {
			raise_event(kind);
			SAY_WHETHER(sigtimedwait(&set, NULL, &(struct timespec){ 0, 5000000 * QUIET_MS }) == SIGIO);
		}
	}
}

static void ignore(int signal)
{
}

static pthread_t waiter;

static void *interrupt_then_raise(void *kind)
{
	for (int count = 0; count < 5; count++) {
		usleep(1000 * QUIET_MS / 5);
		pthread_kill(waiter, SIGUSR1);
	}
	raise_event(*(int *)kind);
	return NULL;
}

QUESTION(waits_under_signals)
{
	waiter = pthread_self();
	FOR_EACH_KIND {
		for (int restart = 0; restart < 2; restart++) {
			struct sigaction action = { .sa_handler = ignore, .sa_flags = restart ? SA_RESTART : 0 };
			pthread_t thread;
			NEED(!sigaction(SIGUSR1, &action, NULL));
			NEED(!pthread_create(&thread, NULL, interrupt_then_raise, &kind));
			int code = get_event(kind) ? errno : 0;
			SAY_CODE(code);
			pthread_join(thread, NULL);
			NEED(!code || !get_event(kind));
		}
	}
}

QUESTION(events_of_a_destroyed_owner)
{
	FOR_EACH_KIND {
		raise_event(kind);
		NEED(is_readable(descriptor(kind), PATIENCE_MS));
	}
	NEED(!ibv_destroy_qp(far.qp) && !ibv_destroy_cq(far.cq) && !ibv_destroy_srq(far.srq));
	SAY_WHETHER(is_readable(descriptor(COMPLETION), 0));
	SAY_WHETHER(is_readable(descriptor(ASYNCHRONOUS), 0));
}

static void *destroy_cq(void *unused)
{
	return (void *)(intptr_t)ibv_destroy_cq(far.cq);
}

QUESTION(destruction_waits_for_acknowledgement)
{
	connect_ends(IBV_QPT_RC, NULL, 0);
	raise_event(COMPLETION);
	pthread_t thread;
	NEED(!get_event(COMPLETION) && !ibv_destroy_qp(far.qp) && !pthread_create(&thread, NULL, destroy_cq, NULL));
	usleep(1000 * QUIET_MS);
	NEED(pthread_tryjoin_np(thread, NULL) == EBUSY);
	ibv_ack_cq_events(far.cq, 1);
	void *code;
	pthread_join(thread, &code);
	SAY_CODE((intptr_t)code);
}
