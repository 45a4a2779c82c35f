// A round of collectives, over all ranks or over a part of them.

#include "program.h"

#include <stdlib.h>

struct team {
    MPI_Comm comm;
    int rank, size;
};

static void broadcast(struct team team, int length, uint64_t key) {
    int root = key % team.size;
    uint8_t *bytes = allocate(length);
    if (team.rank == root) fill(bytes, length, key);
    MPI_Bcast(bytes, length, MPI_BYTE, root, team.comm);
    verify(bytes, length, key);
    free(bytes);
}

static void all_to_all(struct team team, int length, uint64_t key) {
    uint8_t *out = allocate(team.size * length), *in = allocate(team.size * length);
    for (int to = 0; to < team.size; to++)
        fill(out + to * length, length, key + team.rank * MAX_RANKS + to);
    MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, team.comm);
    for (int from = 0; from < team.size; from++)
        verify(in + from * length, length, key + from * MAX_RANKS + team.rank);
    free(out);
    free(in);
}

static void shift(struct team team, int length, uint64_t key) {
    int next = (team.rank + 1) % team.size, previous = (team.rank + team.size - 1) % team.size;
    uint8_t *bytes = allocate(length);
    fill(bytes, length, key + team.rank);
    MPI_Sendrecv_replace(bytes, length, MPI_BYTE, next, 1, previous, 1, team.comm,
                         MPI_STATUS_IGNORE);
    verify(bytes, length, key + previous);
    free(bytes);
}

static void sum(struct team team, int length, uint64_t key) {
    int count = length / sizeof(int64_t);
    int64_t *terms = allocate(length), base = key % 1000;
    for (int i = 0; i < count; i++) terms[i] = (base + i) * (team.rank + 1);
    if (key % 2) {
        MPI_Allreduce(MPI_IN_PLACE, terms, count, MPI_INT64_T, MPI_SUM, team.comm);
    } else {
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, terms, count, MPI_INT64_T, MPI_SUM, team.comm, &request);
        compute(1000);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    for (int i = 0; i < count; i++) EXPECT(terms[i], (base + i) * team.size * (team.size + 1) / 2);
    free(terms);
}

void collectives(void) {
    void (*kinds[])(struct team, int, uint64_t) = {broadcast, all_to_all, shift, sum};
    struct team team = {.comm = notes};
    if (one_in(&shared, 3)) MPI_Comm_split(notes, below(&own, 2), below(&own, size), &team.comm);
    MPI_Comm_rank(team.comm, &team.rank);
    MPI_Comm_size(team.comm, &team.size);
    for (int left = 1 + below(&shared, 6); left > 0; left--) {
        int kind = below(&shared, 4), length = draw_length(&shared, 512 << 10);
        kinds[kind](team, length, draw(&shared));
    }
    if (team.comm != notes) MPI_Comm_free(&team.comm);
}
