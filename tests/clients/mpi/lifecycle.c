/* Jobs that join, part and fail. The cases need set-ups of their own, so each is run by name. */
#include "harness.h"

enum { LAST_WORDS = 20000 };
static char *program;

/* The child has called MPI_Finalize long before the parent receives what it sent. */
static int child(MPI_Comm parent)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm joined;
    int sum;
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, parent);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &joined);
    MPI_Allreduce(&(int) {100}, &sum, 1, MPI_INT, MPI_SUM, joined);
    CHECK(sum == 1);
    MPI_Comm_disconnect(&joined);
    for (int i = 0; i < LAST_WORDS; i++) MPI_Send(&i, 1, MPI_INT, 0, 0, parent);
    MPI_Comm_free(&parent);
    return MPI_Finalize();
}

static void a_child_connects_and_its_last_words_arrive(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm children, joined;
    int sum;
    MPI_Comm_spawn(program, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, WORLD, &children, MPI_ERRCODES_IGNORE);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, rank == 0 ? MPI_ROOT : MPI_PROC_NULL, children);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &joined);
    MPI_Allreduce(&(int) {rank == 0}, &sum, 1, MPI_INT, MPI_SUM, joined);
    CHECK(sum == 100);
    MPI_Comm_disconnect(&joined);
    if (rank == 0) sleep(1);
    for (int i = 0, word; rank == 0 && i < LAST_WORDS; i++) {
        MPI_Recv(&word, 1, MPI_INT, 0, 0, children, MPI_STATUS_IGNORE);
        CHECK(word == i);
    }
    MPI_Comm_free(&children);
}

/* The sender's first calls are these, and it makes no other until the receiver has made a file. */
static void sends_arrive_while_their_sender_computes(void)
{
    for (int i = 0, word; i < LAST_WORDS; i++) {
        if (is_sender) MPI_Send(&i, 1, MPI_INT, partner, 0, WORLD);
        else MPI_Recv(&word, 1, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(is_sender || word == i);
    }
    if (!is_sender) fclose(fopen("arrived", "w"));
    while (access("arrived", F_OK)) usleep(10000);
}

/* The same for a send that is too long to leave within its call. */
static void a_buffered_send_arrives_while_its_sender_computes(void)
{
    static char message[1 << 20], attached[sizeof message + MPI_BSEND_OVERHEAD];
    if (is_sender) {
        MPI_Buffer_attach(attached, sizeof attached);
        MPI_Bsend(memset(message, 7, sizeof message), sizeof message, MPI_CHAR, partner, 0, WORLD);
    } else {
        MPI_Recv(message, sizeof message, MPI_CHAR, partner, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(message[sizeof message - 1] == 7);
        fclose(fopen("buffered", "w"));
    }
    while (access("buffered", F_OK)) usleep(10000);
    if (is_sender) MPI_Buffer_detach(&(void *) {0}, &(int) {0});
}

/* The link is open and has room, so nothing is queued. A device may still lose the packet. */
static void single_sends_arrive_while_their_sender_computes(void)
{
    for (int i = 0, word = 0; i < 100; i++) {
        char file[32];
        snprintf(file, sizeof file, "single%d", i);
        MPI_Barrier(WORLD);
        if (is_sender) MPI_Send(&i, 1, MPI_INT, partner, 0, WORLD);
        else MPI_Recv(&word, 1, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(is_sender || word == i);
        if (!is_sender) fclose(fopen(file, "w"));
        while (access(file, F_OK)) usleep(1000);
    }
}

/* Over sockets, the last ones of a burst wait for a batch that is never filled. */
static void a_burst_arrives_while_its_sender_computes(void)
{
    for (int count = 1; count < 80; count += 3) {
        int words[80];
        MPI_Request requests[80];
        char file[32];
        snprintf(file, sizeof file, "burst%d", count);
        MPI_Barrier(WORLD);
        for (int i = 0; i < count; i++) {
            words[i] = is_sender ? i : -1;
            if (is_sender) MPI_Isend(&words[i], 1, MPI_INT, partner, 0, WORLD, &requests[i]);
            else MPI_Recv(&words[i], 1, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(words[i] == i);
        }
        if (!is_sender) fclose(fopen(file, "w"));
        while (access(file, F_OK)) usleep(1000);
        for (int i = 0; is_sender && i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
}

/* It has more messages than its receiver has given credit for. */
static void a_long_burst_ends_while_its_receiver_computes(void)
{
    enum { COUNT = 6000 };
    static int words[COUNT];
    static MPI_Request requests[COUNT];
    MPI_Barrier(WORLD);
    for (int i = 0; is_sender && i < COUNT; i++) {
        words[i] = i;
        MPI_Isend(&words[i], 1, MPI_INT, partner, 0, WORLD, &requests[i]);
    }
    if (is_sender) {
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        fclose(fopen("long-burst", "w"));
    }
    while (access("long-burst", F_OK)) usleep(1000);
    for (int i = 0; !is_sender && i < COUNT; i++) {
        MPI_Recv(&words[i], 1, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(words[i] == i);
    }
}

/* The second communicator gets the number of the first. Open MPI's own PML forgives this. */
static void a_freed_communicator_leaves_no_message_to_the_next(void)
{
    for (int round = 0, heard; round < 2; round++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Send(&round, 1, MPI_INT, partner, 0, comm);
        MPI_Probe(partner, 0, comm, MPI_STATUS_IGNORE);
        if (round == 1) MPI_Recv(&heard, 1, MPI_INT, partner, 0, comm, MPI_STATUS_IGNORE);
        CHECK(round == 0 || heard == 1);
        MPI_Comm_free(&comm);
    }
}

/* The ranks have no device in common. */
static void an_error_names_its_cause(void)
{
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int error = MPI_Ssend(&rank, 1, MPI_INT, partner, 0, WORLD);
    MPI_Error_string(error, text, &len);
    printf("%s\n", text);
    CHECK(class_of(error) == MPI_ERR_OTHER && strstr(text, "tagwire: rank ") && strstr(text, ": no route"));
    exit(MPI_Finalize());
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_child_connects_and_its_last_words_arrive),
        CASE(sends_arrive_while_their_sender_computes),
        CASE(a_buffered_send_arrives_while_its_sender_computes),
        CASE(single_sends_arrive_while_their_sender_computes),
        CASE(a_burst_arrives_while_its_sender_computes),
        CASE(a_long_burst_ends_while_its_receiver_computes),
        CASE(a_freed_communicator_leaves_no_message_to_the_next),
        CASE(an_error_names_its_cause),
    };
    MPI_Comm parent;
    program = argv[0];
    start(MPI_THREAD_SINGLE);
    MPI_Comm_get_parent(&parent);
    return parent != MPI_COMM_NULL ? child(parent) : run_cases(cases, COUNT(cases), argv + 1);
}
