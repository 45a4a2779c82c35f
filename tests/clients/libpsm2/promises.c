/* What tagwire promises where the real library is no guide. */
#include <pthread.h>

#include "cases.h"

static void one_thread_serves_several_endpoints(void)
{
    setenv("PSM2_RCVTHREAD", "0", 1);
    start_library();
    endpoint all[3];
    for (int at = 0; at < 3; at++) all[at] = open_endpoint(JOB_KEY);
    int count = 4;
    OK(psm2_ep_query(&count, (psm2_epinfo_t[4]){0}));
    EQUAL(count, 3);
    for (int at = 0; at < 3; at++) {
        endpoint from = all[at], to = all[(at + 1) % 3];
        psm2_epaddr_t address = connect_to(from, to.id);
        psm2_mq_req_t request = start_send(from, address, LARGE);
        EQUAL(receive(to, LARGE), connect_to(to, from.id));
        OK(finish(request).error_code);
        EQUAL(psm2_mq_send(to.mq, address, 0, 0, NULL, 0), PSM2_PARAM_ERR);
    }
    OK(psm2_finalize());
}

static void the_link_is_described(void)
{
    job pair = start_job();
    psm2_epaddr_t peer = connect_to(pair.own, pair.ids[!pair.rank]);
    char name[32];
    int shares;
    psm2_info_query_arg_t link[] = {{.mq = pair.own.mq}, {.epaddr = peer}, {.length = sizeof name}};
    OK(psm2_info_query(PSM2_INFO_QUERY_DEVICE_NAME, name, 3, link));
    EQUAL(strcmp(name, strrchr(getenv("PSM2_DEVICES"), ',') + 1), 0);
    OK(psm2_ep_epid_share_memory(pair.own.ep, pair.ids[!pair.rank], &shares));
    EQUAL(shares, !strcmp(name, "shm"));
    link[2].length = strlen(name);
    EQUAL(psm2_info_query(PSM2_INFO_QUERY_DEVICE_NAME, name, 3, link), PSM2_PARAM_ERR);
    meet(&pair);
    end_job(&pair);
}

static void another_key_is_refused(void)
{
    start_library();
    OK(psm2_error_register_handler(NULL, note_error));
    endpoint ours = open_endpoint(JOB_KEY), theirs = open_endpoint((psm2_uuid_t){"another key"});
    REQUIRE(try_connect(ours, theirs.id, 2 * SECOND) != PSM2_OK);
    REQUIRE(strstr(last_error, "cannot connect"));
    EQUAL(psm2_ep_epid_lookup2(theirs.ep, ours.id, &(psm2_epconn_t){0}), PSM2_EPID_UNKNOWN);
}

static void only_the_receive_thread_answers_for_a_busy_peer(void)
{
    setenv("PSM_RCVTHREAD", "0", 1);
    job pair = start_job();
    if (pair.rank == 0) EQUAL(try_connect(pair.own, pair.ids[1], SECOND / 3), PSM2_TIMEOUT);
    meet(&pair);
    unsetenv("PSM_RCVTHREAD");
    endpoint helped = open_endpoint(JOB_KEY);
    if (pair.rank == 1) {
        psm2_mq_req_t request = start_receive(helped, PSM2_MQ_ANY_ADDR);
        EQUAL(write(pair.line, &helped.id, 8), 8);
        while (psm2_mq_test(&request, NULL) != PSM2_OK) usleep(100000);
        EQUAL(memcmp(incoming, outgoing, LARGE), 0);
    } else {
        psm2_epid_t id;
        EQUAL(read(pair.line, &id, 8), 8);
        OK(psm2_mq_send(helped.mq, connect_to(helped, id), 0, 0, outgoing, LARGE));
    }
    meet(&pair);
    end_job(&pair);
}

static void a_dead_peer_fails_its_requests(void)
{
    setenv("TAGWIRE_SILENCE_TIMEOUT", "5s", 1);
    job pair = start_job();
    psm2_epaddr_t peer = connect_to(pair.own, pair.ids[!pair.rank]);
    psm2_mq_req_t send = start_send(pair.own, peer, LARGE), posted;
    OK(psm2_mq_irecv2(pair.own.mq, peer, &(psm2_mq_tag_t){.tag0 = 1}, &(psm2_mq_tag_t){.tag0 = 1},
                      0, NULL, 0, NULL, &posted));
    meet(&pair);
    if (pair.rank == 1) raise(SIGKILL);
    REQUIRE(finish(send).error_code != PSM2_OK);
    REQUIRE(psm2_mq_wait2(&posted, NULL) != PSM2_OK);
    REQUIRE(psm2_mq_send(pair.own.mq, peer, 0, 0, NULL, 0) != PSM2_OK);
    OK(psm2_finalize());
}

static void a_disconnect_waits_for_sends_and_can_be_undone(void)
{
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_epaddr_t address = connect_to(from, to.id);
    psm2_mq_req_t request = start_send(from, address, LARGE);
    psm2_error_t error;
    EQUAL(psm2_ep_disconnect(from.ep, 1, &address, NULL, &error, SECOND / 20), PSM2_TIMEOUT);
    EQUAL(error, PSM2_TIMEOUT);
    psm2_epaddr_t back = receive(to, LARGE);
    OK(psm2_ep_disconnect(from.ep, 1, &address, NULL, &error, 0));
    REQUIRE(!address && error == PSM2_OK);
    OK(finish(request).error_code);
    EQUAL(psm2_ep_epid_lookup2(from.ep, to.id, &(psm2_epconn_t){0}), PSM2_EPID_UNKNOWN);

    OK(psm2_mq_send2(to.mq, back, 0, &any, outgoing, 8));
    receive(from, 8);
    request = start_send(from, address = connect_to(from, to.id), LARGE);
    OK(psm2_ep_disconnect2(from.ep, 1, &address, NULL, &error, PSM2_EP_DISCONNECT_FORCE, 0));
    EQUAL(finish(request).error_code, PSM2_EPID_NETWORK_ERROR);
}

static void a_close_gives_up_and_old_handles_are_errors(void)
{
    setenv("PSM2_CLOSE_TIMEOUT", "1", 1);
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_epaddr_t address = connect_to(from, to.id);
    psm2_mq_req_t request = start_send(from, address, LARGE);
    EQUAL(psm2_ep_close(from.ep, PSM2_EP_CLOSE_GRACEFUL, 0), PSM2_EP_CLOSE_TIMEOUT);
    EQUAL(psm2_ep_close(from.ep, PSM2_EP_CLOSE_FORCE, 0), PSM2_EP_WAS_CLOSED);
    EQUAL(psm2_poll(from.ep), PSM2_EP_WAS_CLOSED);
    EQUAL(psm2_mq_wait(&request, NULL), PSM2_EP_WAS_CLOSED);
    EQUAL(psm2_mq_send(from.mq, address, 0, 0, NULL, 0), PSM2_EP_WAS_CLOSED);
    EQUAL(psm2_am_request_short(address, 0, NULL, 0, NULL, 0, 0, NULL, NULL), PSM2_EP_WAS_CLOSED);
}

static void the_threshold_chooses_the_protocol_and_the_statistics_tell(void)
{
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_epaddr_t address = connect_to(from, to.id);
    for (int option = PSM2_MQ_RNDV_HFI_SZ; option <= PSM2_MQ_RNDV_SHM_SZ; option++)
        OK(psm2_mq_setopt(from.mq, option, &(uint32_t){100}));
    OK(finish(start_send(from, address, 100)).error_code);
    psm2_mq_req_t request = start_send(from, address, 101), first;
    OK(psm2_mq_send(from.mq, address, 0, 7, NULL, 0));
    OK(psm2_mq_irecv(to.mq, 7, ~0ull, 0, NULL, 0, NULL, &first));
    finish(first);
    psm2_poll(from.ep);
    EQUAL(psm2_mq_test(&request, NULL), PSM2_MQ_NO_COMPLETIONS);
    receive(to, 100);
    receive(to, 101);
    OK(finish(request).error_code);

    psm2_mq_stats_t sent, received;
    psm2_mq_get_stats(from.mq, &sent);
    psm2_mq_get_stats(to.mq, &received);
    REQUIRE(sent.tx_num == 3 && sent.tx_eager_num == 2 && sent.tx_eager_bytes == 100);
    REQUIRE(sent.tx_rndv_num == 1 && sent.tx_rndv_bytes == 101);
    REQUIRE(received.rx_sys_bytes == 100 && received.rx_user_bytes == 101);
    EQUAL(received.rx_sys_num + received.rx_user_num, 3);
    EQUAL(sent.tx_shm_num, strstr(getenv("PSM2_DEVICES"), ",shm") ? 3 : 0);
    EQUAL(received.rx_shm_num, sent.tx_shm_num);
}

static void a_receiver_that_is_behind_gets_whole_statuses(void)
{
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_epaddr_t address = connect_to(from, to.id), back = connect_to(to, from.id);
    for (uint32_t at = 0; at < 20; at++) {
        psm2_mq_tag_t tag = {.tag = {at, 5, at % 2}};
        OK(psm2_mq_send2(from.mq, address, 0, &tag, outgoing + at, at));
    }
    for (uint32_t at = 0; at < 20; at++) {
        psm2_mq_status2_t status = finish(start_receive(to, back));
        REQUIRE(status.msg_peer == back && status.nbytes == at && status.msg_length == at);
        REQUIRE(!memcmp(status.msg_tag.tag, (uint32_t[]){at, 5, at % 2}, 12));
        REQUIRE(status.error_code == PSM2_OK && !memcmp(incoming, outgoing + at, at));
    }
}

static int replies;

static int reply_twice(psm2_am_token_t token, psm2_amarg_t *args, int count, void *payload,
                       uint32_t len)
{
    (void)args, (void)count, (void)payload, (void)len;
    for (int time = 0; time < 2; time++) {
        psm2_error_t code = psm2_am_reply_short(token, 0, NULL, 0, NULL, 0, 0, NULL, NULL);
        EQUAL(code, replies++ == 0 ? PSM2_OK : PSM2_AM_INVALID_REPLY);
    }
    return 0;
}

static void bad_calls_name_their_fault(void)
{
    start_library();
    OK(psm2_error_register_handler(NULL, note_error));
    endpoint own = open_endpoint(JOB_KEY);
    psm2_epaddr_t self = connect_to(own, own.id);
#define REFUSED(call, word) \
    do { EQUAL(call, PSM2_PARAM_ERR); REQUIRE(strstr(last_error, word)); } while (0)
    REFUSED(psm2_mq_send(own.mq, NULL, 0, 0, NULL, 0), "destination");
    REFUSED(psm2_mq_send(own.mq, self, 0, 0, NULL, 1), "buffer");
    REFUSED(psm2_mq_irecv2(own.mq, NULL, &any, NULL, 0, NULL, 0, NULL, NULL), "selector");
    REFUSED(psm2_am_request_short(self, 0, NULL, 0, outgoing, 8129, 0, NULL, NULL), "8128");
    REFUSED(psm2_am_request_short(self, 0, NULL, -1, NULL, 0, 0, NULL, NULL), "arguments");
    psm2_mq_req_t request = start_send(own, self, 0), stale = request;
    finish(request);
    REFUSED(psm2_mq_wait(&stale, NULL), "no operation");
    EQUAL(psm2_setopt(PSM2_COMPONENT_AM, NULL, PSM2_AM_OPT_NARGS, &(int){1}, 4), PSM2_OPT_READONLY);
    setenv("PSM_PKEY", "blue", 1);
    REFUSED(psm2_ep_open(JOB_KEY, NULL, &(psm2_ep_t){0}, &(psm2_epid_t){0}), "PSM_PKEY");

    OK(psm2_am_register_handlers(own.ep, &(psm2_am_handler_fn_t){reply_twice}, 1, &(int){0}));
    OK(psm2_am_request_short(self, 0, NULL, 0, NULL, 0, 0, NULL, NULL));
    while (replies < 4) psm2_poll(own.ep);
    for (int count = 2; count <= 257; count++)
        EQUAL(psm2_am_register_handlers(own.ep, &(psm2_am_handler_fn_t){reply_twice}, 1, &(int){0}),
              count <= 256 ? PSM2_OK : PSM2_EP_NO_RESOURCES);
}

static void a_truncated_rendezvous_tells_its_length(void)
{
    start_library();
    endpoint from = open_endpoint(JOB_KEY), to = open_endpoint(JOB_KEY);
    psm2_mq_req_t posted;
    OK(psm2_mq_irecv(to.mq, 0, 0, 0, incoming, 5, NULL, &posted));
    OK(finish(start_send(from, connect_to(from, to.id), LARGE)).error_code);
    psm2_mq_status2_t status = finish(posted);
    REQUIRE(status.error_code == PSM2_MQ_TRUNCATION && status.nbytes == 5);
    EQUAL(status.msg_length, LARGE);
}

static psm2_error_t defer(psm2_ep_t ep, const psm2_error_t error, const char *text,
                          psm2_error_token_t token)
{
    (void)ep, (void)error, (void)text;
    return psm2_error_defer(token);
}

static void paths_warn_once_and_a_deferred_error_is_fatal(void)
{
    FILE *messages = tmpfile();
    pid_t child = fork();
    if (child == 0) {
        dup2(fileno(messages), STDERR_FILENO);
        start_library();
        OK(psm2_error_register_handler(NULL, defer));
        for (int at = 0; at < 4; at++) {
            setenv("PSM2_PATH_REC", (const char *[]){"none", "opp", "umad", "sa"}[at], 1);
            open_endpoint(JOB_KEY);
        }
        exit(0);
    }
    int status;
    char line[PSM2_ERRSTRING_MAXLEN];
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(WEXITSTATUS(status), 255);
    rewind(messages);
    REQUIRE(fgets(line, sizeof line, messages) && strstr(line, "paths are static"));
    REQUIRE(fgets(line, sizeof line, messages) && strstr(line, "PSM2_PATH_REC=sa"));
}

enum { THREADS = 3, ROUNDS = 3000 };
static endpoint common;

static void *talk_to_oneself(void *number)
{
    psm2_epaddr_t self = connect_to(common, common.id);
    uint64_t tag = (size_t)number;
    for (int round = 0; round < ROUNDS * (number ? 1 : 10); round++) {
        int found = -1;
        psm2_mq_req_t request;
        OK(psm2_mq_irecv(common.mq, tag, ~0ull, 0, &found, sizeof found, NULL, &request));
        OK(psm2_mq_send(common.mq, self, 0, tag, &round, sizeof round));
        finish(request);
        EQUAL(found, round);
    }
    return NULL;
}

static void threads_share_an_endpoint(void)
{
    start_library();
    common = open_endpoint(JOB_KEY);
    pthread_t threads[THREADS];
    for (size_t at = 1; at < THREADS; at++)
        EQUAL(pthread_create(&threads[at], NULL, talk_to_oneself, (void *)at), 0);
    talk_to_oneself(NULL);
    for (int at = 1; at < THREADS; at++) EQUAL(pthread_join(threads[at], NULL), 0);
}

static void affinity_changes_only_when_forced(void)
{
    start_library();
    cpu_set_t before, after;
    struct psm2_ep_open_opts options;
    EQUAL(sched_getaffinity(0, sizeof before, &before), 0);
    OK(psm2_ep_open_opts_get_defaults(&options));
    for (; options.affinity <= PSM2_EP_OPEN_AFFINITY_FORCE; options.affinity++) {
        OK(psm2_ep_open(JOB_KEY, &options, &(psm2_ep_t){0}, &(psm2_epid_t){0}));
        EQUAL(sched_getaffinity(0, sizeof after, &after), 0);
        bool is_forced = options.affinity == PSM2_EP_OPEN_AFFINITY_FORCE;
        EQUAL(CPU_COUNT(&after), is_forced ? 1 : CPU_COUNT(&before));
    }
}

int main(int count, char **words)
{
    const test_case cases[] = {
        CASE(one_thread_serves_several_endpoints),
        CASE(the_link_is_described),
        CASE(another_key_is_refused),
        CASE(only_the_receive_thread_answers_for_a_busy_peer),
        CASE(a_dead_peer_fails_its_requests),
        CASE(a_disconnect_waits_for_sends_and_can_be_undone),
        CASE(a_close_gives_up_and_old_handles_are_errors),
        CASE(the_threshold_chooses_the_protocol_and_the_statistics_tell),
        CASE(a_receiver_that_is_behind_gets_whole_statuses),
        CASE(bad_calls_name_their_fault),
        CASE(a_truncated_rendezvous_tells_its_length),
        CASE(paths_warn_once_and_a_deferred_error_is_fatal),
        CASE(threads_share_an_endpoint),
        CASE(affinity_changes_only_when_forced),
    };
    return run_cases(cases, COUNT(cases), count > 1 ? words[1] : "");
}
