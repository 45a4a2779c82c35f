/* What the tests of our own promises share. Each case has a process of its own. */
#pragma once

#include <sched.h>

#include "harness.h"

enum { LARGE = 1 << 20 };
static unsigned char outgoing[LARGE], incoming[LARGE];
static psm2_mq_tag_t any;
static char last_error[PSM2_ERRSTRING_MAXLEN];

static inline psm2_error_t note_error(psm2_ep_t ep, const psm2_error_t error, const char *text,
                                      psm2_error_token_t token)
{
    (void)ep, (void)token;
    strcpy(last_error, text);
    return error;
}

static inline psm2_mq_req_t start_send(endpoint from, psm2_epaddr_t to, uint32_t len)
{
    psm2_mq_req_t request;
    OK(psm2_mq_isend2(from.mq, to, 0, &any, outgoing, len, NULL, &request));
    return request;
}

static inline psm2_mq_req_t start_receive(endpoint at, psm2_epaddr_t from)
{
    psm2_mq_req_t request;
    memset(incoming, 0, LARGE);
    OK(psm2_mq_irecv2(at.mq, from, &any, &any, 0, incoming, LARGE, NULL, &request));
    return request;
}

static inline psm2_mq_status2_t finish(psm2_mq_req_t request)
{
    psm2_mq_status2_t status;
    OK(psm2_mq_wait2(&request, &status));
    return status;
}

/* Returns the sender. */
static inline psm2_epaddr_t receive(endpoint at, uint32_t len)
{
    psm2_mq_status2_t status = finish(start_receive(at, PSM2_MQ_ANY_ADDR));
    OK(status.error_code);
    EQUAL(status.nbytes, len);
    EQUAL(memcmp(incoming, outgoing, len), 0);
    return status.msg_peer;
}

static inline psm2_error_t try_connect(endpoint from, psm2_epid_t id, int64_t timeout)
{
    psm2_epaddr_t address = NULL;
    psm2_error_t error, worst = psm2_ep_connect(from.ep, 1, &id, NULL, &error, &address, timeout);
    EQUAL(!address, worst != PSM2_OK);
    EQUAL(error, worst == PSM2_TIMEOUT ? PSM2_EPID_UNKNOWN : worst);
    return worst;
}

typedef struct {
    const char *name;
    void (*run)(void);
} test_case;

#define CASE(function) {#function, function}

/* Runs the cases whose names contain `wanted`, and returns the status to exit with. */
static inline int run_cases(const test_case *cases, size_t count, const char *wanted)
{
    int ran = 0, failures = 0, status;
    REQUIRE(getenv("PSM2_DEVICES"));
    fill(outgoing, LARGE, 1);
    for (size_t at = 0; at < count; at++) {
        if (!strstr(cases[at].name, wanted)) continue;
        fflush(stdout);
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            cases[at].run();
            exit(0);
        }
        EQUAL(waitpid(child, &status, 0), child);
        printf("%s: %s\n", status ? "FAILED" : "ok", cases[at].name);
        failures += status != 0;
        ran++;
    }
    return failures != 0 || ran == 0;
}
