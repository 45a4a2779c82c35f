/* What the PSM2 test programs share: checks, and a job of two processes. */
#pragma once

#include <psm2.h>
#include <psm2_am.h>
#include <psm2_mq.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SECOND 1000000000LL

#define EQUAL(found, expected)                                                              \
    do {                                                                                    \
        long long found_ = (long long)(found), expected_ = (long long)(expected);           \
        if (found_ != expected_) {                                                          \
            fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", __FILE__, __LINE__, #found,    \
                    found_, expected_);                                                     \
            exit(1);                                                                        \
        }                                                                                   \
    } while (0)
#define REQUIRE(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, PSM2_OK)

static const psm2_uuid_t JOB_KEY = "a key for tests";

typedef struct {
    psm2_ep_t ep;
    psm2_mq_t mq;
    psm2_epid_t id;
} endpoint;

static inline void start_library(void)
{
    int major = PSM2_VERNO_MAJOR, minor = PSM2_VERNO_MINOR;
    OK(psm2_init(&major, &minor));
}

static inline endpoint open_endpoint(const psm2_uuid_t key)
{
    endpoint opened;
    struct psm2_ep_open_opts options;
    OK(psm2_ep_open_opts_get_defaults(&options));
    OK(psm2_ep_open(key, &options, &opened.ep, &opened.id));
    OK(psm2_mq_init(opened.ep, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &opened.mq));
    return opened;
}

static inline psm2_epaddr_t connect_to(endpoint from, psm2_epid_t id)
{
    psm2_epaddr_t address;
    psm2_error_t error;
    OK(psm2_ep_connect(from.ep, 1, &id, NULL, &error, &address, 60 * SECOND));
    OK(error);
    return address;
}

typedef struct {
    int rank;
    /* In rank 0, the process of rank 1. */
    pid_t child;
    /* A socket between the two. */
    int line;
    endpoint own;
    /* By rank. */
    psm2_epid_t ids[2];
} job;

/* Returns in two processes, each with an endpoint and both ids. */
static inline job start_job(void)
{
    int lines[2];
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, lines), 0);
    fflush(stdout);
    job started = {.child = fork()};
    REQUIRE(started.child >= 0);
    int rank = started.rank = started.child == 0;
    if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    started.line = lines[rank];
    close(lines[!rank]);
    start_library();
    started.own = open_endpoint(JOB_KEY);
    started.ids[rank] = started.own.id;
    EQUAL(write(started.line, &started.ids[rank], 8), 8);
    EQUAL(read(started.line, &started.ids[!rank], 8), 8);
    return started;
}

/* Waits for the other rank without calling the library. */
static inline void meet(const job *job)
{
    char byte = 0;
    EQUAL(write(job->line, &byte, 1), 1);
    EQUAL(read(job->line, &byte, 1), 1);
}

/* Only rank 0 returns, once rank 1 has succeeded. */
static inline void end_job(const job *job)
{
    OK(psm2_finalize());
    if (job->rank == 1) exit(0);
    int status;
    EQUAL(waitpid(job->child, &status, 0), job->child);
    EQUAL(status, 0);
}

static inline void fill(unsigned char *bytes, size_t len, uint32_t seed)
{
    for (size_t at = 0; at < len; at++) bytes[at] = (seed = seed * 1664525 + 1013904223) >> 24;
}

static inline unsigned digest(const void *bytes, size_t len)
{
    uint32_t hash = 2166136261;
    for (size_t at = 0; at < len; at++)
        hash = (hash ^ ((const unsigned char *)bytes)[at]) * 16777619;
    return hash;
}
