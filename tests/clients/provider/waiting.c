/* What the provider promises of blocking calls and wait objects. */
#include "harness.h"

#include <sys/epoll.h>
#include <sys/resource.h>

static void *send_soon(void *sender)
{
	struct node *node = sender;
	usleep(50000);
	OK(fi_send(node->ep, NULL, 0, NULL, 0, NULL));
	completion(node, NULL);
	return NULL;
}

TEST(every_wait_object_wakes_for_a_message)
{
	enum fi_wait_obj kinds[] = {FI_WAIT_UNSPEC, FI_WAIT_YIELD, FI_WAIT_FD, FI_WAIT_SET};
	for (int i = 0; i < 4; i++) {
		struct node sender = {0}, sleeper = {.wait_obj = kinds[i], .threading = FI_THREAD_DOMAIN};
		open_pair(&sender, &sleeper);
		struct fi_cq_tagged_entry entry;
		struct fid *cq = &sleeper.cq->fid;
		struct pollfd fd = {.events = POLLIN};
		pthread_t thread;
		EQUAL(fi_cq_sread(sleeper.cq, &entry, 1, NULL, 10), -FI_EAGAIN);
		OK(fi_recv(sleeper.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		OK(pthread_create(&thread, NULL, send_soon, &sender));
		if (kinds[i] == FI_WAIT_FD) {
			OK(fi_control(cq, FI_GETWAIT, &fd.fd));
			for (int wakes = 0; fi_cq_read(sleeper.cq, &entry, 1) != 1; wakes++) {
				TRUE(wakes < 1000);
				if (fi_trywait(sleeper.fabric, &cq, 1) == 0)
					EQUAL(poll(&fd, 1, 10000), 1);
			}
		} else if (kinds[i] == FI_WAIT_SET) {
			OK(fi_wait(sleeper.wait_set, 10000));
			EQUAL(fi_cq_read(sleeper.cq, &entry, 1), 1);
		} else {
			EQUAL(fi_cq_sread(sleeper.cq, &entry, 1, NULL, 10000), 1);
		}
		/* A lossy device tells the sender that it is done only while this side runs. */
		while (pthread_tryjoin_np(thread, NULL))
			progress(&sleeper);
		close_node(&sender);
		close_node(&sleeper);
	}
}

static void *count_soon(void *cntr)
{
	usleep(50000);
	OK(fi_cntr_add(cntr, 1));
	usleep(50000);
	OK(fi_cntr_adderr(cntr, 1));
	return NULL;
}

TEST(another_thread_ends_a_wait_on_a_counter)
{
	open_node(a);
	pthread_t thread;
	EQUAL(fi_cntr_wait(a->cntr, 1, 10), -FI_ETIMEDOUT);
	OK(pthread_create(&thread, NULL, count_soon, a->cntr));
	OK(fi_cntr_wait(a->cntr, 1, -1));
	EQUAL(fi_cntr_wait(a->cntr, 2, -1), -FI_EAVAIL);
	OK(pthread_join(thread, NULL));
}

TEST(a_poll_set_names_what_has_news)
{
	open_pair(a, b);
	struct fid_poll *set;
	void *ready[2];
	OK(fi_poll_open(b->domain, &(struct fi_poll_attr){0}, &set));
	OK(fi_poll_add(set, &b->cq->fid, 0));
	OK(fi_poll_add(set, &b->cntr->fid, 0));
	EQUAL(fi_poll(set, ready, 2), 0);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(a->ep, NULL, 0, 0), a, b);
	while (!fi_poll(set, ready, 2))
		progress(a);
	TRUE(ready[0] == b);
	OK(fi_poll_del(set, &b->cq->fid, 0));
	EQUAL(fi_poll(set, ready, 2), 0);
	OK(fi_close(&set->fid));
}

TEST(an_error_from_before_a_wait_ends_it_once)
{
	open_pair(a, b);
	OK(fi_write(a->ep, "x", 1, NULL, 0, 0, 99, NULL));
	EQUAL(failure(a, b).err, FI_ENOKEY);
	EQUAL(fi_cntr_wait(a->cntr, 1, -1), -FI_EAVAIL);
	EQUAL(fi_cntr_wait(a->cntr, 1, 1), -FI_ETIMEDOUT);
	OK(fi_cntr_seterr(a->cntr, 0));
	EQUAL(fi_cntr_wait(a->cntr, 1, 1), -FI_ETIMEDOUT);
}

static void ignore(int signal) {}

TEST(a_periodic_signal_ends_a_read_and_does_not_prolong_a_wait)
{
	a->wait_obj = FI_WAIT_SET;
	b->wait_obj = FI_WAIT_UNSPEC;
	open_pair(a, b);
	OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL));
	ualarm(10000, 10000);
	EQUAL(fi_cq_sread(b->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
	double start = seconds(CLOCK_MONOTONIC);
	EQUAL(fi_cntr_wait(a->cntr, 1, 50), -FI_ETIMEDOUT);
	EQUAL(fi_wait(a->wait_set, 50), -FI_ETIMEDOUT);
	TRUE(seconds(CLOCK_MONOTONIC) - start >= 0.1);
	ualarm(0, 0);
}

TEST(a_blocked_read_keeps_the_rest_of_its_domain_running)
{
	a->wait_obj = FI_WAIT_UNSPEC;
	open_node(a);
	struct node sibling = *a;
	open_endpoint(&sibling);
	OK(fi_recv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_sendmsg(sibling.ep, &(struct fi_msg){.addr = introduce(a, a)}, FI_DELIVERY_COMPLETE));
	EQUAL(fi_cq_sread(a->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), 1);
	close_endpoint(&sibling);
}

/* The kernel lets at most 100 paths through three levels of epoll lead to one socket. */
TEST(many_queues_of_a_domain_can_sleep_in_epolls)
{
	enum { QUEUES = 110 };
	static struct node nodes[QUEUES];
	struct rlimit limit;
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	a->wait_obj = FI_WAIT_FD;
	open_node(a);
	int epoll = epoll_create1(0), descriptor;
	for (int i = 0; i < QUEUES; i++) {
		nodes[i] = *a;
		open_endpoint(&nodes[i]);
		OK(fi_control(&nodes[i].cq->fid, FI_GETWAIT, &descriptor));
		OK(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN}));
	}
	for (int i = 0; i < QUEUES; i++)
		RETRY(fi_trywait(a->fabric, &(struct fid *){&nodes[i].cq->fid}, 1), &nodes[i], NULL);
	for (int i = 0; i < QUEUES; i++)
		close_endpoint(&nodes[i]);
	close(epoll);
}

int main(void) {}
