/* Times a pattern between two ranks on one host, and prints "name unit value hop" per sample.
 *
 * A hypervisor moves virtual CPUs between cache domains, which changes latency several-fold from
 * one second to the next. So each sample comes with `hop`, the bare cache-line latency between the
 * two ranks around it, and only samples with a like hop should be compared.
 *
 * Define SAMPLES and SAMPLE_SECONDS before including this. */
#pragma once

#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int rank, peer;
static struct { _Alignas(128) atomic_long turn; } *lines;

/* Each pattern runs one round and returns how many messages the round counts for. */
typedef int pattern(size_t size, uint64_t round);

static double time_rounds(pattern *run, size_t size, long rounds, long *messages) {
    static uint64_t round;
    *messages = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (long i = 0; i < rounds; i++) *messages += run(size, ++round);
    seconds += MPI_Wtime();
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    /* A one-sided operation of the slower rank may need the other to stay in MPI. */
    MPI_Barrier(MPI_COMM_WORLD);
    return seconds;
}

static void share_cache_lines(void) {
    char name[40];
    snprintf(name, sizeof name, "/mpi-yardstick-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    int fd = shm_open(name, O_CREAT | O_RDWR, 0600);
    if (fd < 0 || ftruncate(fd, 4096) ||
        (lines = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) {
        perror(name);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    shm_unlink(name);
}

static double hop_ns(void) {
    enum { WARM_UP = 100, HOPS = 2000 };
    static long turn;
    double start = 0;
    for (int i = -WARM_UP; i < HOPS; i++) {
        if (i == 0) start = MPI_Wtime();
        if (++turn % 2 == rank) atomic_store_explicit(&lines[rank].turn, turn, memory_order_release);
        else while (atomic_load_explicit(&lines[peer].turn, memory_order_acquire) < turn) {}
    }
    return (MPI_Wtime() - start) * 1e9 / HOPS;
}

static double in_unit(const char *unit, double ns_per_message, size_t size) {
    if (!strcmp(unit, "Mmsg/s")) return 1e3 / ns_per_message;
    return strcmp(unit, "GB/s") ? ns_per_message : size / ns_per_message;
}

static void measure(const char *name, const char *unit, pattern *run, size_t size) {
    long rounds = 1, messages;
    time_rounds(run, size, 2, &messages);
    while (time_rounds(run, size, rounds, &messages) < SAMPLE_SECONDS) rounds *= 2;
    for (int i = 0; i < SAMPLES; i++) {
        double before = hop_ns();
        double seconds = time_rounds(run, size, rounds, &messages);
        double hop = (before + hop_ns()) / 2;
        if (rank == 0)
            printf("%s %s %.3f %.0f\n", name, unit, in_unit(unit, 1e9 * seconds / messages, size), hop);
    }
}

static void start(void) {
    int ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    peer = 1 - rank;
    if (ranks != 2) {
        fprintf(stderr, "needs exactly 2 ranks\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    share_cache_lines();
}

/* Page-aligned, and touched. */
static void *buffer_of(size_t size) {
    void *buffer = aligned_alloc(4096, size);
    if (!buffer) {
        perror("aligned_alloc");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    return memset(buffer, 1, size);
}
