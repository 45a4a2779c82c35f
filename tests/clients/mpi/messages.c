/* Point-to-point calls, with every byte checked. */
#include "harness.h"

#include <pthread.h>

/* A record has 13 bytes, so the chunks of a long message end within its fields. */
enum { RECORD = 13, GAP = 0xee };
enum layout { PACKED, SPREAD, LAYOUTS };
enum mode { STANDARD, SYNCHRONOUS, BUFFERED, READY, MODES };

static const int offsets[RECORD] = {0, 8, 9, 10, 11, 12, 13, 14, 15, 20, 21, 22, 23};
static const int extents[LAYOUTS] = {RECORD, 32};
/* These lie on each side of the limits for short sends, for chunks and for a window of them. */
static const int record_counts[] = {0, 1, 315, 316, 2520, 2521, 10083, 70001};

static MPI_Datatype record_type(enum layout layout)
{
    MPI_Aint places[LAYOUTS][3] = {{0, 1, 9}, {0, 8, 20}};
    MPI_Datatype fields[] = {MPI_CHAR, MPI_UINT64_T, MPI_UINT32_T}, record, type;
    MPI_Type_create_struct(3, (int[]) {1, 1, 1}, places[layout], fields, &record);
    MPI_Type_create_resized(record, 0, extents[layout], &type);
    MPI_Type_free(&record);
    MPI_Type_commit(&type);
    return type;
}

static MPI_Datatype types[LAYOUTS];

/* Room for `room` records, of which the first `count` are set from `seed`. */
static uint8_t *records(enum layout layout, int count, int room, int seed)
{
    size_t len = (size_t) room * extents[layout] + 1;
    uint8_t *bytes = memset(malloc(len), GAP, len);
    for (uint32_t i = 0; i < (uint32_t) count * RECORD; i++) {
        size_t place = layout == PACKED ? i : i / RECORD * extents[SPREAD] + offsets[i % RECORD];
        bytes[place] = ((i + seed) * 2654435761u) >> 24;
    }
    return bytes;
}

static void expect_records(const uint8_t *got, enum layout layout, int count, int room, int seed)
{
    uint8_t *expected = records(layout, count, room, seed);
    CHECK(!memcmp(got, expected, (size_t) room * extents[layout] + 1));
    free(expected);
}

enum style { BLOCKING, NONBLOCKING, PERSISTENT, STYLES };

static void exchange(enum style style, enum mode mode, enum layout layout, int count)
{
    typeof(MPI_Send) *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    typeof(MPI_Isend) *nonblocking[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    typeof(MPI_Isend) *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    int room = count + 3;
    MPI_Datatype type = types[layout];
    MPI_Request request;
    MPI_Status status;
    uint8_t *bytes = records(layout, 0, room, 0);
    if (style == PERSISTENT && is_sender)
        persistent[mode](bytes, count, type, partner, 7, WORLD, &request);
    else if (style == PERSISTENT)
        MPI_Recv_init(bytes, room, type, partner, 7, WORLD, &request);

    for (int seed = 0; seed < (style == PERSISTENT ? 2 : 1); seed++) {
        if (is_sender) {
            uint8_t *fresh = records(layout, count, room, seed);
            memcpy(bytes, fresh, (size_t) room * extents[layout]);
            free(fresh);
            MPI_Recv(NULL, 0, MPI_BYTE, partner, 8, WORLD, MPI_STATUS_IGNORE);
            if (style == BLOCKING) blocking[mode](bytes, count, type, partner, 7, WORLD);
            if (style == NONBLOCKING) nonblocking[mode](bytes, count, type, partner, 7, WORLD, &request);
            if (style == PERSISTENT) MPI_Start(&request);
            if (style != BLOCKING) MPI_Wait(&request, MPI_STATUS_IGNORE);
            memset(bytes, 0, (size_t) room * extents[layout]);
            continue;
        }
        bool blocks = style == BLOCKING && mode != READY;
        if (style == PERSISTENT) MPI_Start(&request);
        else if (!blocks) MPI_Irecv(bytes, room, type, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
        MPI_Send(NULL, 0, MPI_BYTE, partner, 8, WORLD);
        if (blocks) MPI_Recv(bytes, room, type, partner, 7, WORLD, &status);
        else MPI_Wait(&request, &status);
        CHECK(status.MPI_SOURCE == partner && status.MPI_TAG == 7 && count_of(&status, type) == count);
        expect_records(bytes, layout, count, room, seed);
    }
    if (style == PERSISTENT) MPI_Request_free(&request);
    free(bytes);
}

static void every_mode_size_and_layout(void)
{
    int room = 4 << 20;
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    for (int style = 0; style < STYLES; style++)
        for (int mode = 0; mode < MODES; mode++)
            for (int both = 0; both < LAYOUTS * LAYOUTS; both++)
                for (size_t i = 0; i < COUNT(record_counts); i++) {
                    enum layout layout = is_sender ? both / LAYOUTS : both % LAYOUTS;
                    /* The longest takes most of the time, and its path is the same in each mode. */
                    if (i + 1 < COUNT(record_counts) || mode == (style + both) % MODES)
                        exchange(style, mode, layout, record_counts[i]);
                }
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static void a_synchronous_send_waits_for_its_receive(void)
{
    for (int count = 1; count < 10000; count *= 5000) {
        uint8_t *bytes = records(SPREAD, is_sender ? count : 0, count, 1);
        MPI_Request request;
        int is_done = 0;
        if (is_sender) MPI_Issend(bytes, count, types[SPREAD], partner, 0, WORLD, &request);
        else MPI_Probe(partner, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        for (int i = 0; is_sender && i < 1000; i++) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        CHECK(!is_done);
        MPI_Barrier(WORLD);
        if (!is_sender) MPI_Irecv(bytes, count, types[SPREAD], partner, 0, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        expect_records(bytes, SPREAD, count, count, 1);
        free(bytes);
    }
}

static void a_short_buffer_is_filled_and_not_overrun(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int both = 0; both < LAYOUTS * LAYOUTS; both++)
        for (int count = 10; count <= 100000; count *= 100) {
            enum layout layout = is_sender ? both / LAYOUTS : both % LAYOUTS;
            uint8_t *bytes = records(layout, is_sender ? count : 0, count, 2);
            if (is_sender) {
                CHECK(!MPI_Send(bytes, count, types[layout], partner, 0, WORLD));
            } else {
                int error = MPI_Recv(bytes, count / 3, types[layout], partner, 0, WORLD, MPI_STATUS_IGNORE);
                CHECK(class_of(error) == MPI_ERR_TRUNCATE);
                expect_records(bytes, layout, count / 3, count, 2);
            }
            free(bytes);
        }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void probed_messages_can_be_received_in_any_order(void)
{
    const int counts[] = {20000, 1, 30000, 0, 1000};
    uint8_t *bytes[COUNT(counts)];
    MPI_Request requests[COUNT(counts)];
    MPI_Message messages[COUNT(counts)];
    for (size_t i = 0; i < COUNT(counts); i++) {
        bytes[i] = records(SPREAD, is_sender ? counts[i] : 0, counts[i], i);
        if (is_sender) {
            MPI_Isend(bytes[i], counts[i], types[SPREAD], partner, 3, WORLD, &requests[i]);
            continue;
        }
        MPI_Status seen, claimed;
        for (int found = 0; !found;) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &seen);
        MPI_Mprobe(seen.MPI_SOURCE, seen.MPI_TAG, WORLD, &messages[i], &claimed);
        CHECK(seen.MPI_SOURCE == partner && seen.MPI_TAG == 3);
        CHECK(count_of(&seen, types[SPREAD]) == counts[i] && count_of(&claimed, types[SPREAD]) == counts[i]);
    }
    for (size_t i = COUNT(counts); !is_sender && i-- > 0;) {
        requests[i] = MPI_REQUEST_NULL;
        if (i > 1) MPI_Mrecv(bytes[i], counts[i], types[SPREAD], &messages[i], MPI_STATUS_IGNORE);
        else MPI_Imrecv(bytes[i], counts[i], types[SPREAD], &messages[i], &requests[i]);
    }
    for (size_t i = 0; i < COUNT(counts); i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        expect_records(bytes[i], SPREAD, counts[i], counts[i], i);
        free(bytes[i]);
    }
}

static void a_wildcard_outlasts_collectives_and_can_be_cancelled(void)
{
    for (enum layout layout = 0; layout < LAYOUTS; layout++) {
        uint8_t *bytes = records(layout, 0, 2, 0);
        MPI_Request request;
        MPI_Status status;
        int sum, is_cancelled;
        MPI_Irecv(bytes, 2, types[layout], MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        CHECK(is_cancelled && sum == ranks * (ranks - 1) / 2);
        expect_records(bytes, layout, 0, 2, 0);
        free(bytes);
    }
}

static void a_transfer_outlives_its_handles(void)
{
    const int count = 30000;
    MPI_Comm comm;
    MPI_Request request;
    MPI_Datatype type = record_type(SPREAD);
    uint8_t *bytes = records(SPREAD, is_sender ? count : 0, count, 4);
    MPI_Comm_dup(WORLD, &comm);
    if (is_sender) MPI_Isend(bytes, count, type, partner, 0, comm, &request);
    else MPI_Irecv(bytes, count, type, partner, 0, comm, &request);
    MPI_Type_free(&type);
    MPI_Comm_free(&comm);
    if (is_sender) MPI_Request_free(&request);
    else MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    expect_records(bytes, SPREAD, count, count, 4);
    free(bytes);
}

/* Both sides send all before they receive any, so none of these calls may wait for a receive. */
static void a_flood_keeps_its_order(void)
{
    enum { MESSAGES = 50000 };
    static int numbers[MESSAGES];
    static MPI_Request requests[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        numbers[i] = i;
        MPI_Isend(&numbers[i], 1, MPI_INT, partner, i % 3, WORLD, &requests[i]);
    }
    for (int i = 0, number; i < MESSAGES; i++) {
        MPI_Recv(&number, 1, MPI_INT, partner, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
        CHECK(number == i);
    }
    for (int i = 0; i < MESSAGES; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

static void *converse(void *argument)
{
    int tag = (intptr_t) argument;
    for (int round = 0; round < 40; round++) {
        int count = record_counts[(round + tag) % (COUNT(record_counts) - 1)];
        enum layout layout = round % LAYOUTS;
        uint8_t *out = records(layout, count, count, round + tag), *in = records(layout, 0, count, 0);
        MPI_Sendrecv(out, count, types[layout], partner, tag, in, count, types[layout], partner, tag,
                     WORLD, MPI_STATUS_IGNORE);
        expect_records(in, layout, count, count, round + tag);
        free(out);
        free(in);
    }
    return NULL;
}

static void threads_converse_at_once(void)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_create(&threads[i], NULL, converse, (void *) i));
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

enum { CLAIMERS = 4, CLAIMS = 500 };
static _Atomic int times_heard[CLAIMERS * CLAIMS];

static void *claim_and_cancel(void *argument)
{
    for (int i = 0, number, is_cancelled; i < CLAIMS; i++) {
        MPI_Message message;
        MPI_Request unwanted;
        MPI_Status status;
        MPI_Irecv(NULL, 0, MPI_INT, partner, 2, WORLD, &unwanted);
        MPI_Send(&(int) {(intptr_t) argument * CLAIMS + i}, 1, MPI_INT, partner, 1, WORLD);
        MPI_Mprobe(MPI_ANY_SOURCE, 1, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Cancel(&unwanted);
        MPI_Mrecv(&number, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&unwanted, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        CHECK(is_cancelled);
        times_heard[number]++;
    }
    return NULL;
}

static void threads_claim_and_cancel_at_once(void)
{
    pthread_t threads[CLAIMERS];
    for (size_t i = 0; i < CLAIMERS; i++) CHECK(!pthread_create(&threads[i], NULL, claim_and_cancel, (void *) i));
    for (size_t i = 0; i < CLAIMERS; i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < COUNT(times_heard); i++) CHECK(times_heard[i] == 1);
}

/* With THREADS set, it runs under MPI_THREAD_MULTIPLE, and has two more cases. */
int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(every_mode_size_and_layout),
        CASE(a_synchronous_send_waits_for_its_receive),
        CASE(a_short_buffer_is_filled_and_not_overrun),
        CASE(probed_messages_can_be_received_in_any_order),
        CASE(a_wildcard_outlasts_collectives_and_can_be_cancelled),
        CASE(a_transfer_outlives_its_handles),
        CASE(a_flood_keeps_its_order),
        CASE(threads_converse_at_once),
        CASE(threads_claim_and_cancel_at_once),
    };
    bool has_threads = getenv("THREADS");
    start(has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    for (enum layout layout = 0; layout < LAYOUTS; layout++) types[layout] = record_type(layout);
    return run_cases(cases, COUNT(cases) - (has_threads ? 0 : 2), argv + 1);
}
