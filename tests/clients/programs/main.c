// Runs the program of each seed on its command line, and lets ranks finish early after the last.

#include "program.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROUNDS = 8, ROUND_SECONDS = 40, BUFFERED_BYTES = 32 << 20 };

int rank, size;
uint64_t shared, own;
MPI_Comm traffic, notes, open_to_all;

static char place[128] = "start-up";

static const struct round {
    const char *name;
    void (*run)(void);
} rounds[] = {
    {"ordered exchange", ordered_exchange},
    {"ordered exchange", ordered_exchange},
    {"shuffled exchange", shuffled_exchange},
    {"wildcards", wildcards},
    {"flood", flood},
    {"cancels", cancels},
    {"collectives", collectives},
    {"epochs", epochs},
};

uint64_t draw(uint64_t *stream) {
    uint64_t value = *stream += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

int below(uint64_t *stream, int bound) { return draw(stream) % bound; }

bool one_in(uint64_t *stream, int chances) { return below(stream, chances) == 0; }

int other_than(uint64_t *stream, int excluded) {
    return (excluded + 1 + below(stream, size - 1)) % size;
}

int draw_length(uint64_t *stream, int most) {
    int scale = 1 << below(stream, one_in(stream, 4) ? 22 : 14);
    int length = one_in(stream, 2) ? scale - 1 + below(stream, 3) : below(stream, scale + 1);
    return length % (most + 1);
}

// Sleeping leaves the cores to the other ranks, and MPI cannot tell it from work.
void compute(int most_microseconds) { usleep(below(&own, most_microseconds)); }

void fail(const char *format, ...) {
    char what[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", place, what);
    _exit(1);
}

void *allocate(size_t length) {
    void *memory = malloc(length + 1);
    if (!memory) fail("out of memory");
    return memset(memory, UNTOUCHED, length);
}

void fill(uint8_t *bytes, size_t length, uint64_t key) {
    uint64_t word = 0;
    for (size_t i = 0; i < length; i++, word >>= 8) {
        if (i % 8 == 0) word = draw(&key);
        bytes[i] = word;
    }
}

void verify(const uint8_t *bytes, size_t length, uint64_t key) {
    uint64_t word = 0;
    for (size_t i = 0; i < length; i++, word >>= 8) {
        if (i % 8 == 0) word = draw(&key);
        if (bytes[i] != (uint8_t)word)
            fail("byte %zu of %zu is %#x, not %#x", i, length, bytes[i], (uint8_t)word);
    }
}

// Ranks hang together, so each waits for the others to say where they are before it ends the job.
static void report_hang(int signal) {
    (void)signal;
    char line[sizeof place + 16];
    ssize_t written = write(STDERR_FILENO, line, stpcpy(stpcpy(line, place), ": hangs\n") - line);
    if (written > 0) sleep(2);
    _exit(1);
}

static void begin(const char *seed, const char *round) {
    snprintf(place, sizeof place, "seed %s, rank %d of %d, %s", seed, rank, size, round);
    alarm(ROUND_SECONDS);
}

static void run_program(const char *seed) {
    begin(seed, "start");
    shared = strtoull(seed, NULL, 10);
    shared = draw(&shared);
    own = shared ^ (uint64_t)(rank + 1) << 48;
    for (int i = 0; i < ROUNDS; i++) {
        const struct round *round = &rounds[below(&shared, sizeof rounds / sizeof *rounds)];
        begin(seed, round->name);
        if (one_in(&own, 6)) compute(4000);
        round->run();
    }
}

int main(int count, char **seeds) {
    signal(SIGALRM, report_hang);
    alarm(ROUND_SECONDS);
    MPI_Init(&count, &seeds);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (count < 2 || size < 2 || size > MAX_RANKS) fail("give seeds, and 2 to %d ranks", MAX_RANKS);
    traffic = MPI_COMM_WORLD;
    /* If the ranks cannot reach each other, this says so. Open MPI 4's MPI_Comm_dup would spin. */
    MPI_Barrier(traffic);
    MPI_Comm_dup(traffic, &notes);
    MPI_Comm_dup(traffic, &open_to_all);
    MPI_Buffer_attach(malloc(BUFFERED_BYTES), BUFFERED_BYTES);

    for (int i = 1; i < count; i++) {
        if (i > 1) MPI_Barrier(notes);
        if (rank == 0) fprintf(stderr, "running seed %s\n", seeds[i]);
        run_program(seeds[i]);
    }
    begin(seeds[count - 1], "early finish");
    early_finish();
    begin(seeds[count - 1], "MPI_Finalize");
    MPI_Finalize();
    printf("rank %d is done\n", rank);
    return 0;
}
