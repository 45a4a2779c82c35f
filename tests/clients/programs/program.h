// A valid MPI program, made from a seed.
//
// Every rank draws the same plan from `shared`, so all know who sends what, and each draws from
// `own` the choices that concern it alone. A program is a series of rounds.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_RANKS = 8, UNTOUCHED = 0xa5 };

extern int rank, size;
extern uint64_t shared, own;

// The rounds' traffic; the notes that order it; and the only one with receives of anything.
extern MPI_Comm traffic, notes, open_to_all;

uint64_t draw(uint64_t *stream);
int below(uint64_t *stream, int bound);
bool one_in(uint64_t *stream, int chances);
int other_than(uint64_t *stream, int excluded);

// A length up to `most`, often short, and often next to a power of two.
int draw_length(uint64_t *stream, int most);

// Stays outside MPI for up to so long.
void compute(int most_microseconds);

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define EXPECT(found, expected)                                                               \
    do {                                                                                      \
        long long is = (found), should = (expected);                                          \
        if (is != should)                                                                     \
            fail("%s:%d: %s is %lld, not %lld", __FILE_NAME__, __LINE__, #found, is, should); \
    } while (0)

// Memory that holds UNTOUCHED.
void *allocate(size_t length);

// The bytes that `key` stands for.
void fill(uint8_t *bytes, size_t length, uint64_t key);
void verify(const uint8_t *bytes, size_t length, uint64_t key);

void ordered_exchange(void);
void shuffled_exchange(void);
void wildcards(void);
void flood(void);
void cancels(void);
void collectives(void);
void epochs(void);

// The last round, after which a rank finalizes without waiting for the others.
void early_finish(void);
