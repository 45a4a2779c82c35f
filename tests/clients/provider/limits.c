/* A program that reaches a limit is held back, and costs stay in proportion. */
#include "harness.h"

enum { MANY = 1100000 };

TEST(injects_are_taken_up_to_the_budget_and_then_held_back)
{
	setenv("FI_TAGWIRE_SEND_BUDGET", "1M", 1);
	open_pair(a, b);
	unsetenv("FI_TAGWIRE_SEND_BUDGET");
	int message[256] = {0};
	ssize_t result;
	while (!(result = fi_inject(a->ep, message, sizeof message, 0)))
		message[0]++;
	EQUAL(result, -FI_EAGAIN);
	int taken = message[0];
	TRUE(taken > 512 && taken < 2048);
	for (int expected = 0; expected < taken; expected++) {
		OK(fi_recv(b->ep, message, sizeof message, NULL, FI_ADDR_UNSPEC, NULL));
		completion(b, a);
		EQUAL(message[0], expected);
	}
	source_of_message(a, 0, b);
}

TEST(two_that_flood_each_other_before_they_receive_both_finish)
{
	enum { EACH = 4000 };
	setenv("FI_TAGWIRE_SEND_BUDGET", "256K", 1);
	setenv("FI_TAGWIRE_UNEXPECTED_BUDGET", "256K", 1);
	open_pair(a, b);
	unsetenv("FI_TAGWIRE_SEND_BUDGET");
	unsetenv("FI_TAGWIRE_UNEXPECTED_BUDGET");
	for (int i = 0; i < EACH; i++) {
		RETRY(fi_inject(a->ep, &i, sizeof i, 0), a, b);
		RETRY(fi_inject(b->ep, &i, sizeof i, 0), b, a);
	}
	for (int i = 0, word; i < 2 * EACH; i++) {
		struct node *to = i % 2 ? a : b, *from = i % 2 ? b : a;
		OK(fi_recv(to->ep, &word, sizeof word, NULL, FI_ADDR_UNSPEC, NULL));
		completion(to, from);
		EQUAL(word, i / 2);
	}
}

TEST(a_flood_of_one_sided_operations_is_held_back)
{
	enum { EACH = 20000 };
	setenv("FI_TAGWIRE_SEND_BUDGET", "256K", 1);
	a->cq_binding = FI_SELECTIVE_COMPLETION;
	open_pair(a, b);
	unsetenv("FI_TAGWIRE_SEND_BUDGET");
	static uint64_t words[2], old[EACH], seen[EACH], one = 1;
	struct fid_mr *mr = expose(b, words, sizeof words);
	int taken = 0;
	while (taken < EACH && !fi_read(a->ep, &seen[taken], 8, NULL, 0, 0, 1, NULL))
		taken++;
	TRUE(taken > 100 && taken < EACH);
	for (int i = 0; i < EACH; i++) {
		RETRY(fi_fetch_atomic(a->ep, &one, 1, NULL, &old[i], NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL), a, b);
		RETRY(fi_read(a->ep, &seen[i], 8, NULL, 0, 0, 1, NULL), a, b);
		RETRY(fi_inject_write(a->ep, &(uint64_t){i}, 8, 0, 8, 1), a, b);
	}
	while (fi_cntr_read(a->cntr) < taken + 3 * EACH)
		progress(b);
	for (int i = 0; i < EACH; i++)
		TRUE(old[i] == i && seen[i] == i + 1);
	EQUAL(words[1], EACH - 1);
	OK(fi_close(&mr->fid));
}

TEST(over_a_million_one_sided_operations_need_no_setting)
{
	a->cq_binding = FI_SELECTIVE_COMPLETION;
	open_pair(a, b);
	static uint64_t words[2], seen, old, one = 1;
	struct fid_mr *mr = expose(b, words, sizeof words);
	for (int i = 0; i < MANY; i++) {
		RETRY(fi_fetch_atomic(a->ep, &one, 1, NULL, &old, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL), a, b);
		RETRY(fi_inject_write(a->ep, &(uint64_t){i}, 8, 0, 8, 1), a, b);
		RETRY(fi_read(a->ep, &seen, 8, NULL, 0, 8, 1, NULL), a, b);
	}
	while (fi_cntr_read(a->cntr) < 3 * MANY)
		progress(b);
	TRUE(words[0] == MANY && old == MANY - 1 && seen == MANY - 1);
	OK(fi_close(&mr->fid));
}

/* If a cancel scanned the receives, this would take hours. */
TEST(over_a_million_receives_can_be_posted_and_cancelled)
{
	/* No device has a part in it, so one run is enough. */
	if (!strstr(getenv("TAGWIRE_DEVICES") ?: "shm", "shm"))
		return;
	open_node(a);
	static char contexts[MANY];
	for (int i = 0; i < MANY; i++)
		OK(fi_trecv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, i, 0, &contexts[i]));
	for (int i = MANY - 1; i >= 0; i -= 11) {
		OK(fi_trecv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, MANY, 0, a));
		OK(fi_cancel(&a->ep->fid, b));
		OK(fi_cancel(&a->ep->fid, a));
		OK(fi_cancel(&a->ep->fid, &contexts[i]));
		TRUE(failure(a, NULL).op_context == a);
		TRUE(failure(a, NULL).op_context == &contexts[i]);
	}
	RETRY(fi_tinject(a->ep, NULL, 0, introduce(a, a), MANY - 2), a, NULL);
	TRUE(completion(a, NULL).op_context == &contexts[MANY - 2]);
}

TEST(a_receive_can_be_cancelled_long_after_an_earlier_cancel)
{
	open_node(a);
	static char contexts[3000];
	OK(fi_cancel(&a->ep->fid, a));
	for (int i = 0; i < 3000; i++)
		OK(fi_trecv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, &contexts[i / 2]));
	for (int i = 2999; i >= 0; i--) {
		OK(fi_cancel(&a->ep->fid, &contexts[i / 2]));
		TRUE(failure(a, NULL).op_context == &contexts[i / 2]);
	}
}

int main(void) {}
