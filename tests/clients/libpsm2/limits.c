/* Peers that are slow, late or gone, and the variables with which sites prepare for them. */
#include "cases.h"

enum { SHORT_SEND = 1000 };

static psm2_mq_tag_t tag_of(uint32_t number)
{
    return (psm2_mq_tag_t){.tag0 = number};
}

static void send_numbered(const job *job, psm2_epaddr_t to, uint32_t count)
{
    for (uint32_t number = 0; number < count; number++) {
        psm2_mq_tag_t tag = tag_of(number);
        OK(psm2_mq_send2(job->own.mq, to, 0, &tag, outgoing + number, SHORT_SEND));
    }
}

static void receive_numbered(const job *job, uint32_t count)
{
    for (uint32_t number = 0; number < count; number++) {
        psm2_mq_req_t request;
        OK(psm2_mq_irecv(job->own.mq, 0, 0, 0, incoming, SHORT_SEND, NULL, &request));
        psm2_mq_status2_t status = finish(request);
        OK(status.error_code);
        EQUAL(status.msg_tag.tag0, number);
        EQUAL(memcmp(incoming, outgoing + number, SHORT_SEND), 0);
    }
}

/* Two ranks that move nothing outside their own calls. */
static job start_unhelped_pair(psm2_epaddr_t *peer)
{
    setenv("PSM2_RCVTHREAD", "0", 1);
    job pair = start_job();
    *peer = connect_to(pair.own, pair.ids[!pair.rank]);
    OK(psm2_mq_send2(pair.own.mq, *peer, 0, &any, NULL, 0));
    receive(pair.own, 0);
    char byte = 0;
    EQUAL(write(pair.line, &byte, 1), 1);
    while (recv(pair.line, &byte, 1, MSG_DONTWAIT) != 1) psm2_poll(pair.own.ep);
    return pair;
}

static void short_sends_to_a_busy_peer_complete_and_outlive_the_sender(void)
{
    psm2_epaddr_t peer;
    job pair = start_unhelped_pair(&peer);
    if (pair.rank == 1) send_numbered(&pair, peer, 10000);
    meet(&pair);
    if (pair.rank == 0) {
        /* Longer than psm2_finalize waits for sends that have not completed. */
        usleep(2500000);
        receive_numbered(&pair, 10000);
    }
    end_job(&pair);
}

static void a_flood_past_the_budget_is_held_back(void)
{
    setenv("TAGWIRE_SEND_BUDGET", "64K", 1);
    setenv("TAGWIRE_UNEXPECTED_BUDGET", "256K", 1);
    psm2_epaddr_t peer;
    job pair = start_unhelped_pair(&peer);
    if (pair.rank == 1) {
        send_numbered(&pair, peer, 5000);
    } else {
        usleep(100000);
        receive_numbered(&pair, 5000);
    }
    end_job(&pair);
}

static void a_close_with_a_timeout_reports_what_it_loses(void)
{
    psm2_epaddr_t peer;
    job pair = start_unhelped_pair(&peer);
    if (pair.rank == 1) {
        FILE *messages = tmpfile();
        int errors = dup(STDERR_FILENO);
        send_numbered(&pair, peer, 40000);
        dup2(fileno(messages), STDERR_FILENO);
        psm2_error_t closed = psm2_ep_close(pair.own.ep, PSM2_EP_CLOSE_GRACEFUL, SECOND);
        dup2(errors, STDERR_FILENO);
        EQUAL(closed, PSM2_EP_CLOSE_TIMEOUT);
        REQUIRE(lseek(fileno(messages), 0, SEEK_END) > 0);
    }
    meet(&pair);
    end_job(&pair);
}

static void a_closed_peer_leaves_receives_posted(void)
{
    start_library();
    endpoint ours = open_endpoint(JOB_KEY), theirs = open_endpoint(JOB_KEY);
    psm2_epaddr_t peer = connect_to(ours, theirs.id);
    psm2_mq_req_t posted[2] = {start_receive(ours, peer)};
    OK(psm2_ep_close(theirs.ep, PSM2_EP_CLOSE_GRACEFUL, 0));
    while (psm2_mq_send2(ours.mq, peer, PSM2_MQ_FLAG_SENDSYNC, &any, NULL, 0) == PSM2_OK) continue;
    posted[1] = start_receive(ours, peer);
    for (int round = 0; round < 50; round++, usleep(1000))
        EQUAL(psm2_mq_iprobe2(ours.mq, peer, &any, &any, NULL), PSM2_MQ_NO_COMPLETIONS);
    for (int at = 0; at < 2; at++) {
        EQUAL(psm2_mq_test(&posted[at], NULL), PSM2_MQ_NO_COMPLETIONS);
        OK(psm2_mq_cancel(&posted[at]));
        OK(finish(posted[at]).error_code);
    }
}

static void the_next_send_after_a_lost_link_connects_again(void)
{
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_epaddr_t address = connect_to(from, to.id), back = connect_to(to, from.id);
    psm2_mq_req_t cut = start_send(to, back, LARGE), posted = start_receive(to, PSM2_MQ_ANY_ADDR);
    psm2_error_t error;
    OK(psm2_ep_disconnect2(to.ep, 1, &back, NULL, &error, PSM2_EP_DISCONNECT_FORCE, 0));
    REQUIRE(finish(cut).error_code != PSM2_OK);
    int failures = 0;
    while (psm2_mq_send2(from.mq, address, PSM2_MQ_FLAG_SENDSYNC, &any, outgoing, 8) != PSM2_OK)
        REQUIRE(++failures <= 2);
    EQUAL(finish(posted).nbytes, 8);
}

static void over_a_million_receives_can_be_posted(void)
{
    setenv("PSM2_MQ_RECVREQS_MAX", "2000000", 1);
    start_library();
    endpoint own = open_endpoint(JOB_KEY);
    psm2_mq_req_t last;
    for (uint64_t tag = 0; tag < 1100000; tag++)
        OK(psm2_mq_irecv(own.mq, tag, ~0ull, 0, NULL, 0, NULL, &last));
    OK(psm2_mq_send(own.mq, connect_to(own, own.id), 0, 1099999, NULL, 0));
    OK(finish(last).error_code);
}

static void a_raised_threshold_completes_long_sends_without_their_receives(void)
{
    setenv("PSM2_MQ_RNDV_SHM_THRESH", "1048576", 1);
    setenv("PSM2_MQ_RNDV_HFI_THRESH", " 1M ", 1);
    job pair = start_job();
    psm2_epaddr_t peer = connect_to(pair.own, pair.ids[!pair.rank]);
    OK(psm2_mq_send2(pair.own.mq, peer, 0, &any, outgoing, LARGE));
    receive(pair.own, LARGE);
    end_job(&pair);
}

static void a_card_with_no_free_context_fails_the_open(void)
{
    setenv("PSM2_DEVICES", "self,shm,hfi1-model", 1);
    setenv("TAGWIRE_HFI1_MODEL", "contexts=0", 1);
    start_library();
    OK(psm2_error_register_handler(NULL, note_error));
    REQUIRE(psm2_ep_open(JOB_KEY, NULL, &(psm2_ep_t){0}, &(psm2_epid_t){0}) != PSM2_OK);
    REQUIRE(strstr(last_error, "context"));
}

static void a_connect_ends_at_the_first_error_or_the_variable(void)
{
    setenv("PSM2_RCVTHREAD", "0", 1);
    setenv("TAGWIRE_SILENCE_TIMEOUT", "1h", 1);
    job pair = start_job();
    if (pair.rank == 0) {
        endpoint stranger = open_endpoint((psm2_uuid_t){"another key"});
        psm2_epid_t ids[] = {pair.ids[1], stranger.id};
        psm2_error_t errors[2];
        /* A datagram device does not answer a wrong key at all. */
        if (try_connect(pair.own, stranger.id, SECOND) != PSM2_TIMEOUT) {
            psm2_error_t worst = psm2_ep_connect(pair.own.ep, 2, ids, NULL, errors, (psm2_epaddr_t[2]){0}, 0);
            REQUIRE(worst != PSM2_OK && worst == errors[1]);
            EQUAL(errors[0], PSM2_EPID_UNKNOWN);
        } else {
            puts("not run: the first error of a connect, as this device gives none");
        }
        setenv("PSM2_CONNECT_TIMEOUT", "0.1", 1);
        EQUAL(try_connect(open_endpoint(JOB_KEY), pair.ids[1], 0), PSM2_TIMEOUT);
    }
    meet(&pair);
    end_job(&pair);
}

static void count(void *counter)
{
    ++*(int *)counter;
}

static void a_lost_peers_completion_does_not_wait_for_a_slow_one(void)
{
    start_library();
    endpoint own = open_endpoint(JOB_KEY), peers[2];
    int completed[2] = {0};
    for (int at = 0; at < 2; at++) {
        peers[at] = open_endpoint(JOB_KEY);
        psm2_epaddr_t to = connect_to(own, peers[at].id);
        OK(psm2_am_request_short(to, 0, NULL, 0, NULL, 0, 0, count, &completed[at]));
    }
    OK(psm2_ep_close(peers[1].ep, PSM2_EP_CLOSE_FORCE, 0));
    while (!completed[1]) psm2_poll(own.ep);
    EQUAL(completed[0], 0);
}

static int requests, replies;

static int answer(psm2_am_token_t token, psm2_amarg_t *args, int count, void *payload, uint32_t len)
{
    (void)count, (void)payload;
    EQUAL(args[0].u64, len ? replies++ : requests++);
    if (!len) OK(psm2_am_reply_short(token, 0, args, 1, outgoing, 8000, 0, NULL, NULL));
    return 0;
}

static void two_floods_of_requests_get_every_reply_and_completion(void)
{
    enum { REQUESTS = 3000 };
    setenv("TAGWIRE_SEND_BUDGET", "64K", 1);
    setenv("TAGWIRE_UNEXPECTED_BUDGET", "256K", 1);
    job pair = start_job();
    OK(psm2_am_register_handlers(pair.own.ep, &(psm2_am_handler_fn_t){answer}, 1, &(int){0}));
    psm2_epaddr_t peer = connect_to(pair.own, pair.ids[!pair.rank]);
    int completed = 0;
    for (psm2_amarg_t number = {.u64 = 0}; number.u64 < REQUESTS; number.u64++)
        OK(psm2_am_request_short(peer, 0, &number, 1, NULL, 0, 0, count, &completed));
    while (requests + replies + completed < 3 * REQUESTS)
        if (psm2_poll(pair.own.ep) != PSM2_OK) sched_yield();
    OK(psm2_mq_send2(pair.own.mq, peer, 0, &any, NULL, 0));
    receive(pair.own, 0);
    end_job(&pair);
}

int main(int count, char **words)
{
    const test_case cases[] = {
        CASE(short_sends_to_a_busy_peer_complete_and_outlive_the_sender),
        CASE(a_flood_past_the_budget_is_held_back),
        CASE(a_close_with_a_timeout_reports_what_it_loses),
        CASE(a_closed_peer_leaves_receives_posted),
        CASE(the_next_send_after_a_lost_link_connects_again),
        CASE(over_a_million_receives_can_be_posted),
        CASE(a_raised_threshold_completes_long_sends_without_their_receives),
        CASE(a_card_with_no_free_context_fails_the_open),
        CASE(a_connect_ends_at_the_first_error_or_the_variable),
        CASE(a_lost_peers_completion_does_not_wait_for_a_slow_one),
        CASE(two_floods_of_requests_get_every_reply_and_completion),
    };
    return run_cases(cases, COUNT(cases), count > 1 ? words[1] : "");
}
