/* What the provider promises of transfers, where no outside suite looks. */
#include "harness.h"

static char context;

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

TEST(peeking_does_not_starve_other_entries)
{
	open_pair(a, b);
	struct fi_cq_tagged_entry entry;
	OK(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, &context));
	RETRY(fi_tinject(a->ep, NULL, 0, 0, 2), a, b);
	for (;; failure(b, a)) {
		progress(a);
		OK(peek(b, 1, NULL, NULL, FI_PEEK));
		if (fi_cq_read(b->cq, &entry, 1) == 1)
			break;
	}
	TRUE(entry.op_context == &context);
}

TEST(an_error_can_be_read_first_and_from_behind_a_success)
{
	open_node(a);
	struct fi_cq_err_entry error = {0};
	OK(fi_send(a->ep, NULL, 0, NULL, introduce(a, a), a));
	OK(fi_cntr_wait(a->cntr, 1, -1));
	OK(fi_trecv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, &context));
	OK(fi_cancel(&a->ep->fid, &context));
	EQUAL(fi_cq_readerr(a->cq, &error, 0), 1);
	TRUE(error.err == FI_ECANCELED && error.op_context == &context);
	EQUAL(fi_cq_readerr(a->cq, &error, 0), -FI_EAGAIN);
	TRUE(completion(a, NULL).op_context == a);
}

TEST(match_complete_waits_for_the_receive)
{
	open_pair(a, b);
	struct fi_cq_tagged_entry entry;
	OK(fi_tsendmsg(a->ep, &(struct fi_msg_tagged){.tag = 1, .context = &context}, FI_MATCH_COMPLETE));
	source_of_message(a, 0, b);
	source_of_message(b, 0, a);
	EQUAL(fi_cq_read(a->cq, &entry, 1), -FI_EAGAIN);
	OK(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	TRUE(completion(a, b).op_context == &context);
}

TEST(a_failed_call_sends_what_fi_more_held_back)
{
	open_pair(a, b);
	source_of_message(a, 0, b);
	source_of_message(b, 0, a);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &context));
	OK(fi_sendmsg(a->ep, &(struct fi_msg){0}, FI_MORE));
	EQUAL(fi_sendmsg(a->ep, &(struct fi_msg){0}, FI_PEEK), -FI_EBADFLAGS);
	TRUE(completion(b, NULL).op_context == &context);
}

TEST(a_send_after_a_long_write_finds_it_done)
{
	enum { LEN = 8 << 20 };
	static char from[LEN], to[LEN];
	a->orders = FI_ORDER_SAW | FI_ORDER_SAR | FI_ORDER_WAS | FI_ORDER_RAS;
	open_pair(a, b);
	struct fid_mr *mr = expose(b, to, LEN);
	/* A send that nobody receives must hold up neither. */
	OK(fi_tsend(a->ep, from, LEN, NULL, 0, 1, NULL));
	for (char round = 1; round < 4; round++) {
		memset(from, round, LEN);
		RETRY(fi_write(a->ep, from, LEN, NULL, 0, 0, 1, NULL), a, b);
		source_of_message(a, 0, b);
		OK(memcmp(from, to, LEN));
		completion(a, b);
	}
	OK(fi_close(&mr->fid));
}

/* The order of calls in Sandia OpenSHMEM. */
TEST(counters_and_a_shared_context_bind_after_enabling)
{
	b->caps = FI_RMA_EVENT;
	open_pair(a, b);
	uint64_t word = 5, one = 1, old;
	struct fid_cntr *reads, *writes;
	struct fid_stx *shared;
	struct fid_mr *mr = expose(b, &word, 8);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &context));
	OK(fi_stx_context(b->domain, NULL, &shared, NULL));
	OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){0}, &reads, NULL));
	OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){0}, &writes, NULL));
	OK(fi_ep_bind(b->ep, &shared->fid, 0));
	OK(fi_ep_bind(b->ep, &reads->fid, FI_REMOTE_READ));
	OK(fi_ep_bind(b->ep, &writes->fid, FI_REMOTE_WRITE));
	OK(fi_ep_bind(b->ep, &b->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_ep_bind(b->ep, &b->av->fid, 0));
	OK(fi_enable(b->ep));
	EQUAL(fi_ep_bind(b->ep, &reads->fid, FI_REMOTE_WRITE), -FI_EINVAL);

	for (int i = 0; i < 2; i++) {
		OK(fi_atomic(a->ep, &one, 1, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL));
		completion(a, b);
	}
	EQUAL(fi_cntr_read(writes), 2);
	OK(fi_fetch_atomic(a->ep, &one, 1, NULL, &old, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL));
	completion(a, b);
	TRUE(old == 7 && word == 8);
	EQUAL(fi_cntr_read(reads), 1);
	RETRY(fi_inject(a->ep, NULL, 0, 0), a, b);
	TRUE(completion(b, a).op_context == &context);

	OK(fi_close(&b->ep->fid));
	struct fid *rest[] = {&mr->fid, &shared->fid, &reads->fid, &writes->fid};
	for (int i = 0; i < 4; i++)
		OK(fi_close(rest[i]));
	OK(fi_endpoint(b->domain, b->info, &b->ep, NULL));
}

TEST(deferred_work_runs_in_a_chain_unless_it_is_cancelled)
{
	a->caps = FI_TRIGGER;
	open_pair(a, b);
	struct fid_cntr *go, *done;
	OK(fi_cntr_open(a->domain, &(struct fi_cntr_attr){0}, &go, NULL));
	OK(fi_cntr_open(a->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &done, NULL));
	struct fi_op_tagged sends[] = {{a->ep, {.tag = 1}}, {a->ep, {.tag = 2}}, {a->ep, {.tag = 3}}};
	struct fi_op_cntr add = {go, 10};
	struct fi_deferred_work work[] = {
		{.threshold = 1, go, done, FI_OP_TSEND, .op.tagged = &sends[0]},
		{.threshold = 1, done, NULL, FI_OP_CNTR_ADD, .op.cntr = &add},
		{.threshold = 11, go, done, FI_OP_TSEND, .op.tagged = &sends[1]},
		{.threshold = 5, go, NULL, FI_OP_TSEND, .op.tagged = &sends[2]},
		{.threshold = 50, go, NULL, FI_OP_CNTR_SET, .op.cntr = &add},
	};
	for (int i = 0; i < 5; i++)
		OK(fi_control(&a->domain->fid, FI_QUEUE_WORK, &work[i]));
	OK(fi_control(&a->domain->fid, FI_CANCEL_WORK, &work[3]));
	EQUAL(fi_control(&a->domain->fid, FI_CANCEL_WORK, &work[3]), -FI_ENOENT);
	source_of_message(a, 0, b);
	EQUAL(fi_cntr_read(done), 0);

	OK(fi_cntr_add(go, 1));
	for (int tag = 1; tag <= 2; tag++) {
		OK(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, NULL));
		EQUAL(completion(b, a).tag, tag);
	}
	OK(fi_cntr_wait(done, 2, -1));
	EQUAL(fi_cntr_read(go), 11);
	EQUAL(fi_cq_read(a->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
	OK(fi_control(&a->domain->fid, FI_FLUSH_WORK, NULL));
	OK(fi_cntr_set(go, 50));
	EQUAL(fi_cntr_read(go), 50);
	OK(fi_close(&go->fid));
	OK(fi_close(&done->fid));
}

int main(void) {}
