/* What the provider promises of transfers, where no outside suite looks. */
#include "harness.h"

static char context;

static ssize_t peek(struct node *node, uint64_t tag, void *context, void *into, uint64_t flags)
{
	struct iovec iov = {into, 8};
	struct fi_msg_tagged msg = {&iov, NULL, !!into, FI_ADDR_UNSPEC, tag, 0, context};
	return fi_trecvmsg(node->ep, &msg, flags);
}

TEST(all_64_bits_of_tag_and_data_arrive)
{
	open_pair(a, b);
	char got[8];
	OK(fi_trecv(b->ep, got, 8, NULL, FI_ADDR_UNSPEC, ~0ULL >> 1, 0, NULL));
	OK(fi_trecv(b->ep, got, 8, NULL, FI_ADDR_UNSPEC, ~0ULL, 0, &context));
	RETRY(fi_tinjectdata(a->ep, "hi", 3, ~1ULL, 0, ~0ULL), a, b);
	struct fi_cq_tagged_entry entry = completion(b, a);
	TRUE(entry.op_context == &context && entry.tag == ~0ULL && entry.data == ~1ULL);
	EQUAL(entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
	TRUE(entry.len == 3 && !strcmp(got, "hi"));
	OK(fi_cntr_wait(a->cntr, 1, 5000));
	EQUAL(fi_cq_read(a->cq, &entry, 1), -FI_EAGAIN);
}

TEST(each_format_fills_only_its_own_size)
{
	const size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, 3, 5, 6};
	for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
		struct node node = {.format = format};
		open_node(&node);
		OK(fi_send(node.ep, "x", 1, NULL, introduce(&node, &node), &context));
		uint64_t entry[7];
		memset(entry, 0xff, sizeof entry);
		EQUAL(next(&node, NULL, entry, NULL), 1);
		TRUE(entry[0] == (uintptr_t)&context && ~entry[words[format] - 1] && !~entry[words[format]]);
		close_node(&node);
	}
}

TEST(truncation_and_cancelling_are_error_entries)
{
	open_pair(a, b);
	char got[4];
	OK(fi_recv(b->ep, got, 4, NULL, FI_ADDR_UNSPEC, got));
	RETRY(fi_inject(a->ep, "too long", 9, 0), a, b);
	struct fi_cq_err_entry error = failure(b, a);
	TRUE(error.err == FI_ETRUNC && error.len == 4 && error.olen == 5 && error.op_context == got);
	TRUE(strstr(fi_cq_strerror(b->cq, error.prov_errno, error.err_data, NULL, 0), "9 bytes"));
	OK(fi_recv(b->ep, got, 4, NULL, FI_ADDR_UNSPEC, &context));
	OK(fi_cancel(&b->ep->fid, &context));
	error = failure(b, a);
	TRUE(error.err == FI_ECANCELED && error.op_context == &context);
}

TEST(peek_claims_and_discards)
{
	open_pair(a, b);
	struct fi_context claim;
	char got[8];
	OK(peek(b, 1, &claim, NULL, FI_PEEK));
	EQUAL(failure(b, a).err, FI_ENOMSG);
	OK(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
	RETRY(fi_tinject(a->ep, "first", 6, 0, 1), a, b);
	RETRY(fi_tinject(a->ep, "second", 7, 0, 1), a, b);
	RETRY(fi_tinject(a->ep, NULL, 0, 0, 2), a, b);
	EQUAL(completion(b, a).tag, 2);

	OK(peek(b, 1, &claim, NULL, FI_PEEK | FI_CLAIM));
	EQUAL(completion(b, a).len, 6);
	OK(peek(b, 1, &context, NULL, FI_PEEK | FI_DISCARD));
	EQUAL(completion(b, a).len, 7);
	OK(peek(b, 1, &context, NULL, FI_PEEK));
	EQUAL(failure(b, a).err, FI_ENOMSG);
	OK(peek(b, 1, &claim, got, FI_CLAIM));
	TRUE(completion(b, a).op_context == &claim && !strcmp(got, "first"));
}

/* A rank may send any number of small messages before its peer posts the first receive. */
TEST(injects_outlast_the_receivers_budget)
{
	open_node(a);
	setenv("FI_TAGWIRE_UNEXPECTED_BUDGET", "64K", 1);
	open_node(b);
	unsetenv("FI_TAGWIRE_UNEXPECTED_BUDGET");
	introduce(a, b);
	int message[256];
	for (message[0] = 0; message[0] < 5000; message[0]++)
		RETRY(fi_inject(a->ep, message, sizeof message, 0), a, b);
	for (int expected = 0; expected < 5000; expected++) {
		OK(fi_recv(b->ep, message, sizeof message, NULL, FI_ADDR_UNSPEC, NULL));
		completion(b, a);
		EQUAL(message[0], expected);
	}
	EQUAL(fi_inject(a->ep, message, a->info->tx_attr->inject_size + 1, 0), -FI_EMSGSIZE);
}

TEST(selective_completion_reports_only_what_asks)
{
	a->cq_binding = FI_SELECTIVE_COMPLETION;
	open_pair(a, b);
	struct iovec halves[] = {{"ab", 2}, {"cd", 3}};
	char got[5];
	OK(fi_send(a->ep, "x", 1, NULL, 0, NULL));
	OK(fi_sendmsg(a->ep, &(struct fi_msg){halves, NULL, 2, 0, &context}, FI_COMPLETION));
	TRUE(completion(a, b).op_context == &context);
	EQUAL(fi_cntr_read(a->cntr), 2);
	for (int i = 0; i < 2; i++) {
		OK(fi_recvv(b->ep, (struct iovec[]){{got, 1}, {got + 1, 4}}, NULL, 2, FI_ADDR_UNSPEC, NULL));
		completion(b, a);
	}
	OK(strcmp(got, "abcd"));
}

TEST(a_bad_access_fails_alone)
{
	open_pair(a, b);
	uint64_t words[2] = {7, 8}, got = 0;
	struct fid_mr *mr, *twin;
	OK(fi_mr_reg(b->domain, words, sizeof words, FI_REMOTE_READ, 0, 5, 0, &mr, NULL));
	EQUAL(fi_mr_reg(b->domain, words, 8, FI_REMOTE_READ, 0, 5, 0, &twin, NULL), -FI_ENOKEY);
	OK(fi_read(a->ep, &got, 8, NULL, 0, 0, 6, NULL));
	EQUAL(failure(a, b).err, FI_ENOKEY);
	OK(fi_read(a->ep, &got, 8, NULL, 0, 9, 5, NULL));
	EQUAL(failure(a, b).err, FI_EACCES);
	OK(fi_write(a->ep, &got, 8, NULL, 0, 0, 5, NULL));
	EQUAL(failure(a, b).err, FI_EACCES);
	OK(fi_read(a->ep, &got, 8, NULL, 0, 8, 5, NULL));
	EQUAL(completion(a, b).flags, FI_RMA | FI_READ);
	TRUE(got == 8 && words[0] == 7 && fi_cntr_readerr(a->cntr) == 3);
	OK(fi_close(&mr->fid));
	OK(fi_read(a->ep, &got, 8, NULL, 0, 8, 5, NULL));
	EQUAL(failure(a, b).err, FI_ENOKEY);
}

TEST(atomics_match_the_c_compiler_while_the_target_sleeps)
{
	b->progress = FI_PROGRESS_AUTO;
	open_pair(a, b);
	long double target = 1.0L / 3, factor = 1.0L / 7, old;
	struct fid_mr *mr;
	size_t count;
	OK(fi_mr_reg(b->domain, &target, sizeof target, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	EQUAL(fi_atomicvalid(a->ep, FI_DOUBLE, FI_BXOR, &count), -FI_EOPNOTSUPP);
	EQUAL(fi_atomicvalid(a->ep, FI_INT8, FI_CSWAP, &count), -FI_EOPNOTSUPP);
#ifdef __x86_64__
	OK(fi_fetch_atomic(a->ep, &factor, 1, NULL, &old, NULL, 0, 0, 1, FI_LONG_DOUBLE, FI_PROD, NULL));
	EQUAL(completion(a, NULL).flags, FI_ATOMIC | FI_READ);
	TRUE(old == 1.0L / 3 && target == old * factor);
#endif
	OK(fi_write(a->ep, &factor, sizeof factor, NULL, 0, 0, 1, NULL));
	completion(a, NULL);
	TRUE(target == factor);
	OK(fi_close(&mr->fid));
}

TEST(a_trigger_waits_for_its_threshold)
{
	a->caps = FI_TRIGGER;
	open_pair(a, b);
	struct fi_triggered_context trigger = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {a->cntr, 5}};
	struct iovec late = {"late", 5};
	char got[8];
	OK(fi_sendmsg(a->ep, &(struct fi_msg){&late, NULL, 1, 0, &trigger}, FI_TRIGGER));
	RETRY(fi_inject(a->ep, "early", 6, 0), a, b);
	OK(fi_recv(b->ep, got, 8, NULL, FI_ADDR_UNSPEC, NULL));
	EQUAL(completion(b, a).len, 6);
	OK(fi_cntr_add(a->cntr, 4));
	OK(fi_recv(b->ep, got, 8, NULL, FI_ADDR_UNSPEC, NULL));
	EQUAL(completion(b, a).len, 5);
	TRUE(completion(a, b).op_context == &trigger);
}

int main(void) {}
