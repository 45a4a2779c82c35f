/* What the provider promises when endpoints close, die, come back or are removed. */
#include "harness.h"

#include <sys/wait.h>

static void *close_in_thread(void *node)
{
	close_node(node);
	return NULL;
}

TEST(a_close_delivers_what_was_injected_however_late_the_receiver)
{
	enum { MESSAGES = 3000 };
	a->closes_patiently = 1;
	open_pair(a, b);
	int message[1000];
	for (message[0] = 0; message[0] < MESSAGES; message[0]++)
		OK(fi_inject(a->ep, message, sizeof message, 0));
	pthread_t thread;
	OK(pthread_create(&thread, NULL, close_in_thread, a));
	usleep(100000);
	for (int expected = 0; expected < MESSAGES; expected++) {
		OK(fi_recv(b->ep, message, sizeof message, NULL, FI_ADDR_UNSPEC, NULL));
		completion(b, NULL);
		EQUAL(message[0], expected);
	}
	while (pthread_tryjoin_np(thread, NULL))
		progress(b);
}

TEST(a_close_does_not_wait_for_a_send_that_never_completed)
{
	static char bytes[8 << 20];
	a->closes_patiently = 1;
	b->progress = FI_PROGRESS_AUTO;
	open_pair(a, b);
	OK(fi_tsend(a->ep, bytes, sizeof bytes, NULL, 0, 1, NULL));
	source_of_message(a, 0, b);
	double start = seconds(CLOCK_MONOTONIC);
	close_node(a);
	TRUE(seconds(CLOCK_MONOTONIC) - start < 8);
}

TEST(a_peer_that_closes_leaves_receives_posted_and_peeks_empty)
{
	a->closes_patiently = 1;
	b->caps = FI_DIRECTED_RECV;
	b->progress = FI_PROGRESS_AUTO;
	b->wait_obj = FI_WAIT_UNSPEC;
	open_pair(a, b);
	source_of_message(a, 0, b);
	OK(fi_trecv(b->ep, NULL, 0, NULL, 0, 1, 0, a));
	close_node(a);
	EQUAL(fi_cq_sread(b->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 100), -FI_EAGAIN);
	OK(fi_trecvmsg(b->ep, &(struct fi_msg_tagged){.addr = 0}, FI_PEEK));
	EQUAL(failure(b, NULL).err, FI_ENOMSG);
	OK(fi_cancel(&b->ep->fid, a));
	EQUAL(failure(b, NULL).err, FI_ECANCELED);
}

TEST(removing_an_address_frees_its_connection)
{
	/* Only these devices have a descriptor for each connection. */
	if (strstr(getenv("TAGWIRE_DEVICES") ?: "", "udp"))
		return;
	open_pair(a, b);
	/* The first sleep opens descriptors of its own, so these two never sleep. */
	int alone = open_descriptors();
	source_of_message(a, 0, b);
	source_of_message(b, 0, a);
	TRUE(open_descriptors() > alone);
	fi_addr_t twin = introduce(a, b);
	OK(fi_av_remove(a->av, &(fi_addr_t){0}, 1, 0));
	source_of_message(a, twin, b);
	OK(fi_av_remove(a->av, &twin, 1, 0));
	while (open_descriptors() > alone)
		progress(a), progress(b);
	source_of_message(a, introduce(a, b), b);
}

static fi_addr_t insert_service(struct node *node, const char *service)
{
	fi_addr_t address;
	EQUAL(fi_av_insertsvc(node->av, "127.0.0.1", service, &address, 0, NULL), 1);
	return address;
}

TEST(a_send_to_an_absent_service_does_not_block)
{
	open_node(a);
	fi_addr_t server = insert_service(a, "4712");
	EQUAL(fi_inject(a->ep, NULL, 0, server), -FI_EAGAIN);
	source_of_message(a, introduce(a, a), a);
	b->service = "4712";
	open_node(b);
	source_of_message(a, server, b);
}

TEST(a_service_is_found_again_after_its_server_was_killed)
{
	b->service = "4713";
	b->progress = FI_PROGRESS_AUTO;
	pid_t first = fork();
	if (!first) {
		open_node(b);
		pause();
	}
	open_node(a);
	fi_addr_t server = insert_service(a, "4713");
	RETRY(fi_sendmsg(a->ep, &(struct fi_msg){.addr = server}, FI_DELIVERY_COMPLETE), a, NULL);
	completion(a, NULL);
	OK(kill(first, SIGKILL));
	EQUAL(waitpid(first, NULL, 0), first);
	RETRY(fi_sendmsg(a->ep, &(struct fi_msg){.addr = server}, FI_DELIVERY_COMPLETE), a, NULL);
	TRUE(failure(a, NULL).err != FI_ECANCELED);
	open_node(b);
	source_of_message(a, server, b);
}

TEST(closing_a_region_is_over_by_the_close_timeout)
{
	enum { LEN = 32 << 20 };
	static char from[LEN], to[LEN], untouched[LEN];
	open_pair(a, b);
	memset(from, 1, LEN);
	struct fid_mr *mr = expose(b, to, LEN);
	OK(fi_write(a->ep, from, LEN, NULL, 0, 0, 1, NULL));
	while (!*(volatile char *)to && !*(volatile char *)&to[LEN - 1])
		progress(a), progress(b);
	/* The writer stalls here. Either the close succeeds, or it says that it must be repeated. */
	int closed;
	while ((closed = fi_close(&mr->fid)) == -FI_EBUSY)
		progress(a);
	OK(closed);
	memset(to, 0, LEN);
	while (fi_cntr_read(a->cntr) + fi_cntr_readerr(a->cntr) == 0)
		progress(b);
	OK(memcmp(to, untouched, LEN));
}

int main(void) {}
