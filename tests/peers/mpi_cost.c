/* The work in one 8-byte MPI message, for callgrind. Rank 0 sends and rank 1 receives.
 *
 * The ranks hand a baton back and forth outside MPI, so no counted call ever waits. Each figure is
 * counted several times, and each count is dumped under the figure's name. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { BATCH = 64, DEPTH = 4096, REPEATS = 4 };
enum figure { POSTED, DEEP, WAITING };

static int rank;
static atomic_int *baton;
static uint64_t words[DEPTH];
static MPI_Request requests[DEPTH];

static void hand_over(void) {
    atomic_store(baton, !rank);
    while (atomic_load(baton) != rank) usleep(100);
}

static int tag_of(enum figure figure, int message) {
    return figure == DEEP ? DEPTH - 1 - message : message % BATCH;
}

static void send_batch(enum figure figure, int first) {
    for (int i = 0; i < BATCH; i++) words[i] = first + i;
    CALLGRIND_TOGGLE_COLLECT;
    for (int i = 0; i < BATCH; i++)
        MPI_Isend(words + i, 8, MPI_BYTE, 1, tag_of(figure, first + i), MPI_COMM_WORLD, requests + i);
    MPI_Waitall(BATCH, requests, MPI_STATUSES_IGNORE);
    CALLGRIND_TOGGLE_COLLECT;
    hand_over();
}

static void post(int count) {
    CALLGRIND_TOGGLE_COLLECT;
    for (int tag = 0; tag < count; tag++)
        MPI_Irecv(words + tag, 8, MPI_BYTE, 0, tag, MPI_COMM_WORLD, requests + tag);
    CALLGRIND_TOGGLE_COLLECT;
}

static void receive_batch(enum figure figure, int first) {
    if (figure == POSTED) post(BATCH);
    if (figure == DEEP && first == 0) post(DEPTH);
    hand_over();
    CALLGRIND_TOGGLE_COLLECT;
    if (figure == WAITING) {
        for (int i = 0; i < BATCH; i++) {
            MPI_Status found;
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found);
            MPI_Recv(words + i, 8, MPI_BYTE, found.MPI_SOURCE, found.MPI_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    } else {
        MPI_Waitall(BATCH, requests + (figure == DEEP ? DEPTH - BATCH - first : 0), MPI_STATUSES_IGNORE);
    }
    CALLGRIND_TOGGLE_COLLECT;
    for (int message = first; message < first + BATCH; message++) {
        if (words[tag_of(figure, message)] != (uint64_t)message) MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    MPI_Win window;
    MPI_Aint size;
    int unit;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate_shared(rank ? 0 : sizeof *baton, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &baton, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &baton);
    if (rank == 0) atomic_store(baton, 1);
    for (int i = 0; i < 200; i++) MPI_Barrier(MPI_COMM_WORLD);
    while (atomic_load(baton) != rank) usleep(100);

    static const char *const received[] = {"receive", "deep_receive", "probe_receive"};
    for (enum figure figure = POSTED; figure <= WAITING; figure++) {
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            for (int first = 0; first < DEPTH; first += BATCH) {
                int is_last = figure == WAITING && repeat == REPEATS - 1 && first + BATCH == DEPTH;
                (rank ? receive_batch : send_batch)(figure, first);
                if (rank && is_last) atomic_store(baton, 0);
            }
            CALLGRIND_DUMP_STATS_AT(rank ? received[figure] : figure == POSTED ? "send" : "unused");
        }
    }
    MPI_Win_free(&window);
    return MPI_Finalize();
}
