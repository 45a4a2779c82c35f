// Rounds of many plain messages: floods, wildcards, cancels, and the end of the job.

#include "program.h"

#include <stdlib.h>

enum { NEVER_SENT = 30000, TAGS = 100 };

// So many messages from each sender, whose bytes and lengths follow from their place in it.
struct burst {
    int count, longest;
    uint64_t key;
};

static struct burst draw_burst(int most_messages, int most_bytes) {
    struct burst burst;
    burst.count = 1 + below(&shared, most_messages);
    burst.longest = draw_length(&shared, most_bytes / burst.count);
    burst.key = draw(&shared);
    return burst;
}

static uint64_t key_of(const struct burst *burst, int sender, int index) {
    return burst->key + (uint64_t)index * MAX_RANKS + sender;
}

static int length_of(const struct burst *burst, int index) {
    return index % 4 ? burst->longest : index * 37 % (burst->longest + 1);
}

static void check(const struct burst *burst, int index, const uint8_t *bytes,
                  const MPI_Status *status) {
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    EXPECT(status->MPI_TAG, index % TAGS);
    EXPECT(length, length_of(burst, index));
    verify(bytes, length, key_of(burst, status->MPI_SOURCE, index));
}

// Keeps up to `window` sends pending. A window of one makes blocking sends from a single buffer.
static void send_burst(const struct burst *burst, int to, int window, MPI_Comm comm) {
    uint8_t *buffers = allocate((size_t)window * burst->longest);
    MPI_Request *requests = allocate(window * sizeof *requests);
    for (int i = 0; i < window; i++) requests[i] = MPI_REQUEST_NULL;
    for (int i = 0; i < burst->count; i++) {
        uint8_t *bytes = buffers + (size_t)(i % window) * burst->longest;
        int length = length_of(burst, i);
        MPI_Wait(&requests[i % window], MPI_STATUS_IGNORE);
        fill(bytes, length, key_of(burst, rank, i));
        if (window == 1) MPI_Send(bytes, length, MPI_BYTE, to, i % TAGS, comm);
        else MPI_Isend(bytes, length, MPI_BYTE, to, i % TAGS, comm, &requests[i % window]);
    }
    for (int i = 0; i < window; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free(requests);
    free(buffers);
}

// Keeps up to `window` receives posted.
static void receive_burst(const struct burst *burst, int from, int window) {
    uint8_t *buffers = allocate((size_t)window * burst->longest);
    MPI_Request *requests = allocate(window * sizeof *requests);
    for (int i = 0; i < burst->count + window; i++) {
        uint8_t *bytes = buffers + (size_t)(i % window) * burst->longest;
        if (i >= window) {
            MPI_Status status;
            MPI_Wait(&requests[i % window], &status);
            EXPECT(status.MPI_SOURCE, from);
            check(burst, i - window, bytes, &status);
        }
        if (i < burst->count)
            MPI_Irecv(bytes, burst->longest, MPI_BYTE, from, i % 3 ? i % TAGS : MPI_ANY_TAG, traffic,
                      &requests[i % window]);
    }
    free(requests);
    free(buffers);
}

static int draw_window(const struct burst *burst) {
    return one_in(&own, 2) ? 1 : 1 + below(&own, burst->count);
}

// All send to one rank, which is late and then takes one sender at a time.
void flood(void) {
    struct burst burst = draw_burst(1500, 2 << 20);
    int target = below(&shared, size);
    if (rank != target) {
        send_burst(&burst, target, draw_window(&burst), traffic);
        return;
    }
    compute(20000);
    for (int i = 1; i < size; i++) receive_burst(&burst, (rank + i) % size, draw_window(&burst));
}

// One rank takes whatever comes, and each sender's messages must come in their order.
void wildcards(void) {
    struct burst burst = draw_burst(60, 1 << 20);
    int target = below(&shared, size), arrived[MAX_RANKS] = {0};
    uint8_t *bytes = allocate(burst.longest);
    if (rank != target) send_burst(&burst, target, draw_window(&burst), open_to_all);
    for (int left = burst.count * (size - 1); rank == target && left > 0; left--) {
        MPI_Status status = {.MPI_SOURCE = MPI_ANY_SOURCE, .MPI_TAG = MPI_ANY_TAG};
        if (one_in(&own, 3)) {
            MPI_Message claimed;
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, open_to_all, &claimed, &status);
            MPI_Mrecv(bytes, burst.longest, MPI_BYTE, &claimed, &status);
        } else {
            if (one_in(&own, 2)) MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, open_to_all, &status);
            MPI_Recv(bytes, burst.longest, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, open_to_all,
                     &status);
        }
        check(&burst, arrived[status.MPI_SOURCE]++, bytes, &status);
    }
    free(bytes);
    // Keeps the next such round's messages out of this one.
    MPI_Barrier(notes);
}

static bool cancel(MPI_Request *request, MPI_Status *status) {
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, status);
    MPI_Test_cancelled(status, &cancelled);
    return cancelled;
}

static void expect_silence(int source) {
    int found;
    MPI_Iprobe(source, NEVER_SENT, traffic, &found, MPI_STATUS_IGNORE);
    EXPECT(found, false);
}

static void cancel_unmatched_receives(void) {
    enum { MOST = 200 };
    MPI_Request requests[MOST];
    MPI_Status status;
    uint8_t *bytes = allocate(MOST);
    int count = below(&own, MOST);
    for (int i = 0; i < count; i++) {
        int source = one_in(&own, 4) ? MPI_ANY_SOURCE : below(&own, size);
        MPI_Irecv(&bytes[i], 1, MPI_BYTE, source, NEVER_SENT + i % 7, traffic, &requests[i]);
    }
    expect_silence(MPI_ANY_SOURCE);
    while (count > 0) {
        MPI_Request *next = &requests[below(&own, count)];
        EXPECT(cancel(next, &status), true);
        *next = requests[--count];
    }
    for (int i = 0; i < MOST; i++) EXPECT(bytes[i], UNTOUCHED);
    free(bytes);
}

// A receive that is cancelled as its message comes either gets it or leaves it for the next.
void cancels(void) {
    cancel_unmatched_receives();
    struct burst burst = draw_burst(40, 1 << 20);
    int from = below(&shared, size), to = other_than(&shared, from);
    if (rank == from) send_burst(&burst, to, draw_window(&burst), traffic);
    for (int i = 0; rank == to && i < burst.count; i++) {
        uint8_t *bytes = allocate(burst.longest);
        MPI_Request request;
        MPI_Status status;
        MPI_Irecv(bytes, burst.longest, MPI_BYTE, from, i % TAGS, traffic, &request);
        if (one_in(&own, 2)) expect_silence(from);
        if (cancel(&request, &status)) {
            for (int j = 0; j < burst.longest; j++) EXPECT(bytes[j], UNTOUCHED);
            MPI_Recv(bytes, burst.longest, MPI_BYTE, from, i % TAGS, traffic, &status);
        }
        check(&burst, i, bytes, &status);
        free(bytes);
    }
}

// One rank stays. It comes late for what the others sent, and goes on listening after their end.
void early_finish(void) {
    struct burst burst = draw_burst(3000, 4 << 20);
    int last = below(&shared, size);
    if (rank != last) {
        send_burst(&burst, last, draw_window(&burst), traffic);
        return;
    }
    MPI_Request requests[MAX_RANKS];
    MPI_Status status;
    for (int from = 0; from < size; from++)
        MPI_Irecv(NULL, 0, MPI_BYTE, from, NEVER_SENT, traffic, &requests[from]);
    compute(300000);
    for (int i = 1; i < size; i++) receive_burst(&burst, (rank + i) % size, draw_window(&burst));
    for (int i = 0; i < 10 * size; i++) {
        compute(10000);
        expect_silence(i % size);
    }
    for (int from = 0; from < size; from++) EXPECT(cancel(&requests[from], &status), true);
}
