/* What the provider promises of the application's threads, and of its own. */
#include "harness.h"

#include <stdatomic.h>
#include <sys/resource.h>

enum { ROUNDS = 2000 };

static void *insert_and_remove(void *argument)
{
	struct node *node = argument;
	char name[56], found[56];
	OK(fi_getname(&node->ep->fid, name, &(size_t){sizeof name}));
	for (int i = 0; i < 10 * ROUNDS; i++) {
		fi_addr_t address = introduce(node, node);
		OK(fi_av_lookup(node->av, address, found, &(size_t){sizeof found}));
		OK(memcmp(name, found, sizeof name));
		OK(fi_av_remove(node->av, &address, 1, 0));
	}
	return NULL;
}

TEST(control_calls_are_safe_under_any_threading_model)
{
	a->threading = FI_THREAD_DOMAIN;
	open_node(a);
	struct node sibling = *a;
	open_endpoint(&sibling);
	pthread_t thread;
	OK(pthread_create(&thread, NULL, insert_and_remove, &sibling));
	insert_and_remove(a);
	OK(pthread_join(thread, NULL));
	close_endpoint(&sibling);
}

static atomic_int working;

static void *add_ones(void *argument)
{
	struct node *worker = argument;
	for (int i = 0; i < ROUNDS; i++)
		RETRY(fi_inject_atomic(worker->ep, &(uint64_t){1}, 1, 0, 0, 1, FI_UINT64, FI_SUM), worker, NULL);
	OK(fi_cntr_wait(worker->cntr, ROUNDS, -1));
	working--;
	return NULL;
}

/* Chapel's pattern, which goes beyond what FI_THREAD_DOMAIN allows. */
TEST(workers_on_their_own_contexts_run_beside_a_polling_handler)
{
	enum { WORKERS = 3 };
	a->threading = FI_THREAD_DOMAIN;
	open_node(a);
	introduce(a, a);
	uint64_t sum = 0;
	struct fid_mr *mr = expose(a, &sum, 8);
	struct fid_ep *scalable;
	struct fid_poll *set;
	struct node workers[WORKERS];
	pthread_t threads[WORKERS];
	a->info->ep_attr->tx_ctx_cnt = working = WORKERS;
	OK(fi_scalable_ep(a->domain, a->info, &scalable, NULL));
	OK(fi_scalable_ep_bind(scalable, &a->av->fid, 0));
	OK(fi_poll_open(a->domain, &(struct fi_poll_attr){0}, &set));
	OK(fi_poll_add(set, &a->cq->fid, 0));
	for (int i = 0; i < WORKERS; i++) {
		struct node *worker = &workers[i];
		OK(fi_tx_context(scalable, i, NULL, &worker->ep, NULL));
		OK(fi_cq_open(a->domain, &(struct fi_cq_attr){0}, &worker->cq, NULL));
		OK(fi_cntr_open(a->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &worker->cntr, NULL));
		OK(fi_ep_bind(worker->ep, &worker->cq->fid, FI_TRANSMIT));
		OK(fi_ep_bind(worker->ep, &worker->cntr->fid, FI_WRITE));
		OK(fi_enable(worker->ep));
		OK(pthread_create(&threads[i], NULL, add_ones, worker));
	}
	while (working)
		EQUAL(fi_poll(set, (void *[1]){0}, 1), 0);
	for (int i = 0; i < WORKERS; i++) {
		OK(pthread_join(threads[i], NULL));
		close_endpoint(&workers[i]);
	}
	EQUAL(sum, WORKERS * ROUNDS);
	OK(fi_close(&set->fid));
	OK(fi_close(&scalable->fid));
	OK(fi_close(&mr->fid));
}

static void *echo(void *argument)
{
	struct node *node = argument;
	struct fi_cq_tagged_entry entry;
	for (int i = 0; i < ROUNDS / 10; i++) {
		OK(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		EQUAL(fi_cq_sread(node->cq, &entry, 1, NULL, -1), 1);
		RETRY(fi_inject(node->ep, NULL, 0, 0), node, NULL);
	}
	return NULL;
}

TEST(a_sleeper_hears_what_the_progress_thread_completed)
{
	a->wait_obj = b->wait_obj = FI_WAIT_UNSPEC;
	a->progress = b->progress = FI_PROGRESS_AUTO;
	open_pair(a, b);
	pthread_t thread;
	OK(pthread_create(&thread, NULL, echo, b));
	RETRY(fi_inject(a->ep, NULL, 0, 0), a, NULL);
	echo(a);
	OK(pthread_join(thread, NULL));
	EQUAL(fi_cntr_read(b->cntr), ROUNDS / 10);
}

TEST(the_progress_thread_sleeps_and_takes_no_signal)
{
	a->progress = FI_PROGRESS_AUTO;
	open_node(a);
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
	OK(kill(getpid(), SIGUSR1));
	struct rusage before, after;
	OK(getrusage(RUSAGE_SELF, &before));
	usleep(200000);
	OK(getrusage(RUSAGE_SELF, &after));
	TRUE(after.ru_nvcsw - before.ru_nvcsw < 30);
	EQUAL(sigwaitinfo(&set, NULL), SIGUSR1);
}

int main(void) {}
