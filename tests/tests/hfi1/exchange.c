/* Two PSM2 processes exchange messages of 0 bytes to 1 MiB, and check every byte.
 * The argument is the number of rounds. It is built against the vendor's libpsm2. */

#include <netdb.h>
#include <psm2.h>
#include <psm2_mq.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LARGEST = 1 << 20, SHORT = 256, DEADLINE_SECONDS = 100 };

#define REQUIRE(condition)                                          \
    do {                                                            \
        if (!(condition)) {                                         \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                                \
        }                                                           \
    } while (0)

static psm2_mq_t queue;
static psm2_epaddr_t peer;
static int rank;
static unsigned messages;
static unsigned char outgoing[LARGEST], incoming[LARGEST + 1], expected[LARGEST];

/* The library looks this host up and writes to the system's log. A test should do neither. */
struct hostent *gethostbyname(const char *name)
{
    (void)name;
    return NULL;
}

void __vsyslog_chk(int priority, int flag, const char *format, va_list values)
{
    (void)priority, (void)flag;
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
}

static void fill(unsigned char *bytes, uint32_t len, uint32_t seed)
{
    for (uint32_t at = 0; at < len; at++) {
        seed = seed * 1664525 + 1013904223;
        bytes[at] = seed >> 24;
    }
}

/* The library's own wait would spin, and starve the thread that plays the card. */
static psm2_mq_status_t finish(psm2_ep_t endpoint, psm2_mq_req_t *request)
{
    psm2_mq_status_t status;
    while (psm2_mq_test(request, &status) != PSM2_OK)
        if (psm2_poll(endpoint) == PSM2_OK_NO_PROGRESS)
            usleep(20);
    REQUIRE(status.error_code == PSM2_OK);
    return status;
}

static void exchange(psm2_ep_t endpoint, uint32_t len)
{
    psm2_mq_req_t send, receive;
    uint64_t tag = ++messages;
    fill(outgoing, len, 2 * tag + rank);
    fill(expected, len, 2 * tag + !rank);
    memset(incoming, 0xee, len + 1);
    REQUIRE(psm2_mq_irecv(queue, tag, ~0ULL, 0, incoming, len, NULL, &receive) == PSM2_OK);
    REQUIRE(psm2_mq_isend(queue, peer, 0, tag, outgoing, len, NULL, &send) == PSM2_OK);
    finish(endpoint, &send);
    psm2_mq_status_t status = finish(endpoint, &receive);
    REQUIRE(status.msg_tag == tag && status.msg_length == len && status.nbytes == len);
    REQUIRE(memcmp(incoming, expected, len) == 0 && incoming[len] == 0xee);
}

int main(int count, char **arguments)
{
    int pipes[2][2];
    REQUIRE(count == 2 && pipe(pipes[0]) == 0 && pipe(pipes[1]) == 0);
    psm2_uuid_t job = {0};
    pid_t parent = getpid(), child = fork();
    REQUIRE(child >= 0);
    rank = child == 0;
    memcpy(job, &parent, sizeof parent);
    alarm(DEADLINE_SECONDS);
    close(pipes[rank][1]);
    REQUIRE(setenv("MPI_LOCALRANKID", rank ? "1" : "0", 1) == 0 && setenv("MPI_LOCALNRANKS", "2", 1) == 0);

    int major = PSM2_VERNO_MAJOR, minor = PSM2_VERNO_MINOR;
    struct psm2_ep_open_opts options;
    psm2_ep_t endpoint;
    psm2_epid_t ours, theirs;
    psm2_error_t error;
    REQUIRE(psm2_init(&major, &minor) == PSM2_OK);
    REQUIRE(psm2_ep_open_opts_get_defaults(&options) == PSM2_OK);
    options.affinity = PSM2_EP_OPEN_AFFINITY_SKIP;
    /* In turn, since a context that they share lives in the process that was first. */
    REQUIRE(rank == 0 || read(pipes[rank][0], &theirs, sizeof theirs) == sizeof theirs);
    REQUIRE(psm2_ep_open(job, &options, &endpoint, &ours) == PSM2_OK);
    REQUIRE(psm2_mq_init(endpoint, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &queue) == PSM2_OK);
    REQUIRE(write(pipes[!rank][1], &ours, sizeof ours) == sizeof ours);
    REQUIRE(rank == 1 || read(pipes[rank][0], &theirs, sizeof theirs) == sizeof theirs);
    REQUIRE(psm2_ep_connect(endpoint, 1, &theirs, NULL, &error, &peer, 60000000000) == PSM2_OK);

    for (int round = atoi(arguments[1]); round > 0; round--) {
        for (uint32_t len = 0; len < SHORT; len++)
            exchange(endpoint, len);
        for (uint32_t len = 256; len <= LARGEST; len *= 2) {
            exchange(endpoint, len - 1);
            exchange(endpoint, len);
        }
    }
    printf("rank %d checked %u messages\n", rank, messages);

    REQUIRE(psm2_mq_finalize(queue) == PSM2_OK);
    REQUIRE(psm2_ep_close(endpoint, PSM2_EP_CLOSE_GRACEFUL, 5000000000) == PSM2_OK);
    REQUIRE(psm2_finalize() == PSM2_OK);
    int status = 0;
    REQUIRE(rank == 1 || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
