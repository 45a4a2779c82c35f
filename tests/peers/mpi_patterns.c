/* What programs do besides ping-pongs, for two ranks of any MPI. It aborts on a wrong result. */
#define SAMPLES 8
#define SAMPLE_SECONDS 0.006
#include "timing.h"

#define WORLD MPI_COMM_WORLD
enum { LONGEST = 1 << 20, BURST = 16 };

static uint64_t *out, *in, *exposed;
static MPI_Datatype column;
static MPI_Win window;

static void expect(uint64_t got, uint64_t wanted) {
    if (got != wanted) {
        fprintf(stderr, "got %llu, not %llu\n", (unsigned long long)got, (unsigned long long)wanted);
        MPI_Abort(WORLD, 1);
    }
}

/* A program sends what it has just computed, so the bytes are in its own cache. */
static void compute(size_t words, size_t stride, uint64_t round) {
    for (size_t i = 0; i < words; i++) out[i * stride] = round + i;
}

/* And it reads what it receives: here, a word of each cache line. */
static void consume(size_t words, size_t stride, uint64_t round) {
    for (size_t i = 0; i < words; i += 8 / stride) expect(in[i * stride], round + i);
}

static int barrier(size_t size, uint64_t round) {
    MPI_Barrier(WORLD);
    return 1;
}

static int allreduce(size_t size, uint64_t round) {
    compute(size / 8, 1, round);
    MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_SUM, WORLD);
    expect(in[size / 8 - 1], 2 * (round + size / 8 - 1));
    return 1;
}

static int broadcast(size_t size, uint64_t round) {
    in[0] = rank == round % 2 ? round : 0;
    MPI_Bcast(in, size, MPI_BYTE, round % 2, WORLD);
    expect(in[0], round);
    return 1;
}

static int alltoall(size_t size, uint64_t round) {
    compute(2 * size / 8, 1, round);
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
    expect(in[peer * size / 8], round + rank * size / 8);
    return 1;
}

static void swap(int count, MPI_Datatype type) {
    MPI_Request requests[2];
    MPI_Irecv(in, count, type, peer, 1, WORLD, &requests[0]);
    MPI_Isend(out, count, type, peer, 1, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static int exchange(size_t size, uint64_t round) {
    compute(size / 8, 1, round);
    swap(size, MPI_BYTE);
    consume(size / 8, 1, round);
    return 1;
}

static int exchange_columns(size_t size, uint64_t round) {
    compute(size / 8, 2, round);
    swap(1, column);
    consume(size / 8, 2, round);
    return 1;
}

/* Each rank in turn learns of a burst of messages by probing, and then receives them. */
static int probe_for_any(size_t size, uint64_t round) {
    for (int sender = 0; sender < 2; sender++)
        for (int i = 0; i < BURST; i++) {
            MPI_Status status;
            out[0] = round + i;
            if (rank == sender) {
                MPI_Send(out, size, MPI_BYTE, peer, i, WORLD);
                continue;
            }
            for (int found = 0; !found;) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
            MPI_Recv(in, size, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, WORLD, MPI_STATUS_IGNORE);
            expect(in[0], round + i);
        }
    return 2 * BURST;
}

static int put_between_fences(size_t size, uint64_t round) {
    size_t half = round % 2 * size / 8;
    compute(size / 8, 1, round);
    MPI_Put(out, size, MPI_BYTE, peer, half, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect(exposed[half], round);
    return 1;
}

static int get_and_flush(size_t size, uint64_t round) {
    in[0] = 0;
    MPI_Get(in, size, MPI_BYTE, peer, LONGEST / 16, size, MPI_BYTE, window);
    MPI_Win_flush(peer, window);
    expect(in[0], exposed[LONGEST / 16]);
    return 1;
}

static int fetch_and_add(size_t size, uint64_t round) {
    static uint64_t next;
    MPI_Fetch_and_op(&(uint64_t){1}, in, MPI_UINT64_T, peer, LONGEST / 8 - 1, MPI_SUM, window);
    MPI_Win_flush(peer, window);
    if (next) expect(in[0], next);
    next = in[0] + 1;
    return 1;
}

static void measure_columns(const char *name, size_t size) {
    MPI_Type_vector(size / 8, 1, 2, MPI_UINT64_T, &column);
    MPI_Type_commit(&column);
    measure(name, "ns", exchange_columns, size);
    MPI_Type_free(&column);
}

/* The window is over the program's own memory. One that MPI allocates needs no transport here. */
static void measure_window(void) {
    MPI_Win_create(exposed, LONGEST, 8, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    measure("put_fence_8", "ns", put_between_fences, 8);
    measure("put_fence_64k", "ns", put_between_fences, 64 << 10);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    MPI_Win_lock_all(0, window);
    measure("get_8", "ns", get_and_flush, 8);
    measure("fetch_add", "ns", fetch_and_add, 8);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

int main(void) {
    start();
    out = buffer_of(2 * LONGEST);
    in = buffer_of(2 * LONGEST);
    exposed = buffer_of(LONGEST);

    measure("barrier", "ns", barrier, 0);
    measure("allreduce_8", "ns", allreduce, 8);
    measure("allreduce_1k", "ns", allreduce, 1 << 10);
    measure("bcast_8", "ns", broadcast, 8);
    measure("alltoall_64", "ns", alltoall, 64);
    measure("exchange_8", "ns", exchange, 8);
    measure("exchange_4k", "ns", exchange, 4 << 10);
    measure("exchange_64k", "ns", exchange, 64 << 10);
    measure("exchange_1m", "ns", exchange, LONGEST);
    measure_columns("strided_1k", 1 << 10);
    measure_columns("strided_1m", LONGEST);
    measure("probe_any", "ns", probe_for_any, 8);
    measure_window();
    MPI_Finalize();
    return 0;
}
