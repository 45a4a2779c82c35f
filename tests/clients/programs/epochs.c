// A round of one-sided epochs on a new window, under each kind of synchronisation.

#include "program.h"

#include <stdlib.h>
#include <string.h>

enum { AREA = 128 << 10, SUMS = 64, MOST_TICKETS = 8 };

enum synchronisation { FENCE, GROUPS, LOCK_ALL, LOCK_EACH, SYNCHRONISATIONS };

struct exposed {
    int64_t tickets, sums[SUMS];
    uint8_t readable[AREA], written_by[MAX_RANKS][AREA];
};

// What each rank does to every rank: it writes and reads `pieces` of `length`, adds to the sums,
// and draws tickets.
struct epoch {
    enum synchronisation synchronisation;
    int pieces, length, additions, tickets;
    uint64_t key;
};

// An origin's buffers for one target.
struct visit {
    uint8_t written[AREA], read[AREA];
    int64_t terms[SUMS], tickets[MOST_TICKETS];
};

static struct epoch draw_epoch(void) {
    struct epoch epoch;
    epoch.synchronisation = below(&shared, SYNCHRONISATIONS);
    epoch.pieces = 1 + below(&shared, one_in(&shared, 4) ? 300 : 4);
    epoch.length = draw_length(&shared, AREA / epoch.pieces);
    epoch.additions = below(&shared, 4);
    epoch.tickets = below(&shared, MOST_TICKETS);
    epoch.key = draw(&shared);
    return epoch;
}

static uint64_t key_of(const struct epoch *epoch, int writer, int owner) {
    return epoch->key + (writer + 1) * MAX_RANKS + owner;
}

static void access_target(const struct epoch *epoch, int target, struct visit *visit,
                          MPI_Win window) {
    static const int64_t one = 1;
    int length = epoch->length;
    fill(visit->written, epoch->pieces * length, key_of(epoch, rank, target));
    for (int i = 0; i < SUMS; i++) visit->terms[i] = (rank + 1) * i;
    for (int i = 0; i < epoch->pieces; i++) {
        int at = i * length;
        MPI_Put(visit->written + at, length, MPI_BYTE, target,
                offsetof(struct exposed, written_by) + rank * AREA + at, length, MPI_BYTE, window);
        MPI_Get(visit->read + at, length, MPI_BYTE, target, offsetof(struct exposed, readable) + at,
                length, MPI_BYTE, window);
    }
    for (int i = 0; i < epoch->additions; i++)
        MPI_Accumulate(visit->terms, SUMS, MPI_INT64_T, target, offsetof(struct exposed, sums), SUMS,
                       MPI_INT64_T, MPI_SUM, window);
    for (int i = 0; i < epoch->tickets; i++)
        MPI_Fetch_and_op(&one, &visit->tickets[i], MPI_INT64_T, target,
                         offsetof(struct exposed, tickets), MPI_SUM, window);
}

static void access_all(const struct epoch *epoch, struct visit *visits, MPI_Win window) {
    enum synchronisation kind = epoch->synchronisation;
    MPI_Group all;
    MPI_Win_get_group(window, &all);
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    if (kind == GROUPS) MPI_Win_post(all, 0, window);
    if (kind == GROUPS) MPI_Win_start(all, 0, window);
    if (kind == LOCK_ALL) MPI_Win_lock_all(0, window);
    for (int i = 1; i <= size; i++) {
        int target = (rank + i) % size;
        if (kind == LOCK_EACH)
            MPI_Win_lock(one_in(&own, 2) ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, target, 0, window);
        access_target(epoch, target, &visits[target], window);
        if (kind == LOCK_ALL && one_in(&own, 2)) MPI_Win_flush(target, window);
        if (kind == LOCK_EACH) MPI_Win_unlock(target, window);
        if (one_in(&own, 8)) compute(2000);
    }
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (kind == GROUPS) MPI_Win_complete(window);
    if (kind == GROUPS) MPI_Win_wait(window);
    if (kind == LOCK_ALL) MPI_Win_unlock_all(window);
    MPI_Group_free(&all);
}

// Every ticket of a target must have gone to exactly one rank.
static void check_tickets(const struct epoch *epoch, const struct visit *visits) {
    uint64_t drawn[MAX_RANKS] = {0};
    int issued = size * epoch->tickets;
    for (int target = 0; target < size; target++) {
        for (int i = 0; i < epoch->tickets; i++) {
            int64_t ticket = visits[target].tickets[i];
            if (ticket < 0 || ticket >= issued) fail("ticket %ld of %d", (long)ticket, issued);
            drawn[target] |= 1ull << ticket;
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, drawn, size, MPI_UINT64_T, MPI_BOR, notes);
    for (int target = 0; target < size; target++) EXPECT(drawn[target], (1ull << issued) - 1);
}

static void run_epoch(struct exposed *exposed, MPI_Win window) {
    struct epoch epoch = draw_epoch();
    int span = epoch.pieces * epoch.length;
    struct visit *visits = allocate(size * sizeof *visits);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    memset(exposed, 0, offsetof(struct exposed, readable));
    memset(exposed->written_by, UNTOUCHED, size * AREA);
    fill(exposed->readable, span, key_of(&epoch, -1, rank));
    MPI_Win_unlock(rank, window);
    MPI_Barrier(notes);

    access_all(&epoch, visits, window);
    for (int other = 0; other < size; other++)
        verify(visits[other].read, span, key_of(&epoch, -1, other));
    MPI_Barrier(notes);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    EXPECT(exposed->tickets, size * epoch.tickets);
    for (int i = 0; i < SUMS; i++)
        EXPECT(exposed->sums[i], epoch.additions * i * size * (size + 1) / 2);
    for (int other = 0; other < size; other++) {
        verify(exposed->written_by[other], span, key_of(&epoch, other, rank));
        if (span < AREA) EXPECT(exposed->written_by[other][span], UNTOUCHED);
    }
    MPI_Win_unlock(rank, window);
    check_tickets(&epoch, visits);
    free(visits);
}

void epochs(void) {
    struct exposed *exposed, *ours = NULL;
    MPI_Win window;
    if (one_in(&shared, 3)) {
        MPI_Win_allocate(sizeof *exposed, 1, MPI_INFO_NULL, notes, &exposed, &window);
    } else {
        exposed = ours = allocate(sizeof *exposed);
        MPI_Win_create(exposed, sizeof *exposed, 1, MPI_INFO_NULL, notes, &window);
    }
    for (int left = 1 + below(&shared, 2); left > 0; left--) run_epoch(exposed, window);
    MPI_Win_free(&window);
    free(ours);
}
