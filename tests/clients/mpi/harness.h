/* What the checked MPI programs share. Each runs the cases named in its arguments, or all. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define WORLD MPI_COMM_WORLD

#define CHECK(condition) do { \
    if (!(condition)) { \
        fprintf(stderr, "rank %d, %s:%d: not so: %s\n", rank, __FILE__, __LINE__, #condition); \
        MPI_Abort(WORLD, 1); \
    } \
} while (0)

struct test_case {
    const char *name;
    void (*run)(void);
};
#define CASE(name) {#name, name}

/* There is an even number of ranks, and each has a partner. */
static int rank, ranks, partner;
static bool is_sender;

static inline int count_of(const MPI_Status *status, MPI_Datatype type)
{
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline int class_of(int error)
{
    int class;
    MPI_Error_class(error, &class);
    return class;
}

static inline void start(int threading)
{
    int provided;
    MPI_Init_thread(NULL, NULL, threading, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= threading);
    partner = rank ^ 1;
    is_sender = rank % 2 == 0;
}

static inline int run_cases(const struct test_case *cases, size_t count, char **names)
{
    CHECK(ranks % 2 == 0);
    int ran = 0, named = 0;
    while (names[named]) named++;
    for (size_t i = 0; i < count; i++) {
        bool is_wanted = named == 0;
        for (char **name = names; *name; name++) is_wanted |= !strcmp(*name, cases[i].name);
        if (!is_wanted) continue;
        cases[i].run();
        MPI_Barrier(WORLD);
        ran++;
    }
    CHECK(named == 0 || ran == named);
    MPI_Finalize();
    if (rank == 0) printf("Ran %d tests\n", ran);
    return 0;
}
