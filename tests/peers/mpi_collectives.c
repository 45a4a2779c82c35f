/* Times collectives as `tagwire bench` does, on any number of ranks. It aborts on a wrong result.
 *
 *   mpi_collectives SECONDS TEST BYTES [TEST BYTES...]
 *
 * It prints "TEST BYTES NANOSECONDS" for each, the mean time of a call. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks;
static void *out, *in;

typedef void pattern(size_t size, uint64_t number);

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void barrier(size_t size, uint64_t number) {
    MPI_Barrier(MPI_COMM_WORLD);
}

static void allreduce(size_t size, uint64_t number) {
    double *from = out, *into = in;
    size_t last = size / 8 - 1;
    from[0] = number + rank;
    from[last] = number + last + rank;
    MPI_Allreduce(from, into, size / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    uint64_t sum = ranks * number + ranks * (ranks - 1) / 2;
    if (into[0] != sum || into[last] != sum + ranks * last) fail("a wrong sum");
}

static void alltoall(size_t size, uint64_t number) {
    uint64_t *from = out, *into = in, first = number * ranks * ranks;
    size_t words = size / 8;
    for (int to = 0; to < ranks; to++)
        from[to * words] = from[(to + 1) * words - 1] = first + rank * ranks + to;
    MPI_Alltoall(from, size, MPI_BYTE, into, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int source = 0; source < ranks; source++) {
        uint64_t sent = first + source * ranks + rank;
        if (into[source * words] != sent || into[(source + 1) * words - 1] != sent) fail("a wrong part");
    }
}

/* One more call comes first, untimed, which brings the ranks into step. */
static double time_calls(pattern *run, size_t size, long calls) {
    static uint64_t number;
    run(size, ++number);
    double seconds = -MPI_Wtime();
    for (long i = 0; i < calls; i++) run(size, ++number);
    seconds += MPI_Wtime();
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return seconds;
}

static void measure(const char *test, size_t size, double length) {
    pattern *run = !strcmp(test, "barrier") ? barrier : !strcmp(test, "allreduce") ? allreduce : alltoall;
    size_t room = (run == alltoall ? ranks * size : size) + 8;
    if (!(out = malloc(room)) || !(in = malloc(room))) fail("no memory");
    for (size_t i = 0; i < room / 8; i++) ((double *)out)[i] = ((double *)in)[i] = 1;
    long burst = 1, calls = 0;
    while (time_calls(run, size, burst) < length / 10) burst *= 2;
    double seconds = 0;
    for (; seconds < length; calls += burst) seconds += time_calls(run, size, burst);
    if (rank == 0) printf("%s %zu %.1f\n", test, size, 1e9 * seconds / calls);
    free(out);
    free(in);
}

int main(int count, char **words) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int at = 2; at + 1 < count; at += 2) measure(words[at], atol(words[at + 1]), atof(words[1]));
    MPI_Finalize();
    return 0;
}
