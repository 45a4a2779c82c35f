/* Programs that hang or fail, for tagwire to explain, and one that does neither. */
#include "harness.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>

static char message[4 << 20];

static void wrong_tag(void)
{
    if (is_sender) MPI_Send(message, 4, MPI_CHAR, partner, 7, WORLD);
    else MPI_Recv(message, 4, MPI_CHAR, partner, 8, WORLD, MPI_STATUS_IGNORE);
}

static void two_sends(void)
{
    MPI_Send(message, sizeof message, MPI_CHAR, partner, 0, WORLD);
}

static void one_send(void)
{
    if (is_sender) MPI_Ssend(message, 4, MPI_CHAR, partner, 0, WORLD);
    else pause();
}

static void no_descriptors(void)
{
    if (!is_sender) pause();
    /* This has Open MPI fetch the peer's address while it can, and sends nothing. */
    MPI_Request request;
    MPI_Send_init(message, 4, MPI_CHAR, partner, 0, WORLD, &request);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit) {128, 128});
    while (open("/dev/null", O_RDONLY) >= 0) continue;
    one_send();
}

static void death(void)
{
    MPI_Request request;
    if (is_sender) MPI_Irecv(message, 4, MPI_CHAR, partner, 0, WORLD, &request);
    /* Unlike a barrier, this needs an open link. Without one, a death looks like a close. */
    if (is_sender) MPI_Recv(NULL, 0, MPI_CHAR, partner, 1, WORLD, MPI_STATUS_IGNORE);
    else MPI_Ssend(NULL, 0, MPI_CHAR, partner, 1, WORLD);
    if (is_sender) MPI_Wait(&request, MPI_STATUS_IGNORE);
    else raise(SIGKILL);
}

static void computing(void)
{
    MPI_Request request;
    MPI_Irecv(message, 4, MPI_CHAR, partner, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    if (is_sender) MPI_Wait(&request, MPI_STATUS_IGNORE);
    else pause();
}

/* It ends with no barrier, whose messages would be counted too. */
static void workload(void)
{
    for (int i = 0; i < 503; i++) {
        int len = i < 500 ? 16 : sizeof message;
        if (is_sender) MPI_Send(message, len, MPI_CHAR, partner, 5, WORLD);
        else MPI_Recv(message, len, MPI_CHAR, partner, 5, WORLD, MPI_STATUS_IGNORE);
    }
    exit(MPI_Finalize());
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(wrong_tag), CASE(two_sends), CASE(one_send), CASE(no_descriptors), CASE(death),
        CASE(computing), CASE(workload),
    };
    start(MPI_THREAD_SINGLE);
    return run_cases(cases, COUNT(cases), argv + 1);
}
