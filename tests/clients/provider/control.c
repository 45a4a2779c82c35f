/* What the provider promises of names, objects and waiting, where no outside suite looks. */
#include "harness.h"

static fi_addr_t source_of_message(struct node *from, fi_addr_t destination, struct node *to)
{
	struct fi_cq_tagged_entry entry;
	fi_addr_t source;
	OK(fi_recv(to->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(from->ep, NULL, 0, destination), from, to);
	EQUAL(next(to, from, &entry, &source), 1);
	return source;
}

TEST(an_unknown_source_is_an_error_that_carries_its_name)
{
	b->caps = FI_SOURCE | FI_SOURCE_ERR;
	open_node(a);
	open_node(b);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(a->ep, NULL, 0, introduce(a, b)), a, b);
	struct fi_cq_err_entry error = failure(b, a);
	EQUAL(error.err, FI_EADDRNOTAVAIL);
	EQUAL(introduce(b, b), 0);
	EQUAL(fi_av_insert(b->av, error.err_data, 1, NULL, 0, NULL), 1);
	EQUAL(source_of_message(a, 0, b), 1);
	source_of_message(b, 1, a);
}

TEST(a_directed_receive_passes_over_other_sources)
{
	b->caps = FI_SOURCE | FI_DIRECTED_RECV;
	open_pair(a, b);
	OK(fi_recv(b->ep, NULL, 0, NULL, introduce(b, b), b));
	EQUAL(source_of_message(a, 0, b), 0);
	RETRY(fi_inject(b->ep, NULL, 0, 1), a, b);
	TRUE(completion(b, a).op_context == b);
}

TEST(a_removed_index_is_refused_and_then_reused)
{
	a->caps = FI_SOURCE;
	open_pair(a, b);
	source_of_message(a, 0, b);
	OK(fi_av_remove(a->av, &(fi_addr_t){0}, 1, 0));
	EQUAL(fi_inject(a->ep, NULL, 0, 0), -FI_EINVAL);
	EQUAL(source_of_message(b, 0, a), FI_ADDR_NOTAVAIL);
	EQUAL(introduce(a, a), 0);
	EQUAL(source_of_message(a, 0, a), 0);
}

TEST(names_can_be_strings)
{
	a->addr_format = b->addr_format = FI_ADDR_STR;
	open_pair(a, b);
	char name[512], again[512], *names[] = {"nonsense", name};
	size_t len = 4;
	int errors[2];
	fi_addr_t addresses[2];
	EQUAL(fi_getname(&b->ep->fid, name, &len), -FI_ETOOSMALL);
	OK(fi_getname(&b->ep->fid, name, &len));
	EQUAL(fi_av_insert(a->av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
	TRUE(errors[0] == FI_EINVAL && !errors[1] && addresses[0] == FI_ADDR_NOTAVAIL);
	OK(fi_av_lookup(a->av, addresses[1], again, &len));
	OK(strcmp(name, again));
	source_of_message(a, addresses[1], b);
}

TEST(a_node_and_service_find_an_endpoint)
{
	a->service = "4711";
	b->caps = FI_SOURCE;
	open_node(a);
	open_node(b);
	fi_addr_t addresses[2];
	EQUAL(fi_av_insertsym(b->av, "127.0.0.1", 1, "4710", 2, addresses, 0, NULL), 2);
	source_of_message(b, addresses[1], a);
	EQUAL(source_of_message(a, introduce(a, b), b), addresses[1]);
}

TEST(names_can_be_socket_addresses)
{
	a->addr_format = b->addr_format = FI_SOCKADDR_IN;
	b->caps = FI_SOURCE;
	open_pair(a, b);
	EQUAL(source_of_message(a, 0, b), 0);
}

TEST(what_is_in_use_or_not_offered_is_refused)
{
	open_node(a);
	EQUAL(fi_close(&a->cq->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->av->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->domain->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->fabric->fid), -FI_EBUSY);
	EQUAL(fi_shutdown(a->ep, 0), -FI_ENOSYS);
	EQUAL(fi_passive_ep(a->fabric, a->info, &(struct fid_pep *){0}, NULL), -FI_ENOSYS);
	struct fid_ep *ep;
	OK(fi_endpoint(a->domain, a->info, &ep, NULL));
	EQUAL(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
	EQUAL(fi_enable(ep), -FI_ENOAV);
	OK(fi_close(&ep->fid));
}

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
	int ended = fi_cntr_wait(a->cntr, 2, 2000);
	/* On a busy machine the error may have come before the wait. */
	TRUE(ended == -FI_EAVAIL || (ended == -FI_ETIMEDOUT && fi_cntr_readerr(a->cntr)));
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

int main(void) {}
