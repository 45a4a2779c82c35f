/* What is built on point-to-point calls: collectives, intercommunicators, files and windows. */
#include "harness.h"

static void collectives(void)
{
    for (int count = 1; count <= 100000; count *= 10) {
        int *mine = malloc(count * ranks * sizeof(int)), *all = malloc(count * ranks * sizeof(int));
        for (int i = 0; i < count * ranks; i++) mine[i] = i + rank;
        MPI_Request request;
        MPI_Iallreduce(mine, all, count, MPI_INT, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) CHECK(all[i] == i * ranks + ranks * (ranks - 1) / 2);
        MPI_Alltoall(mine, count, MPI_INT, all, count, MPI_INT, WORLD);
        for (int i = 0; i < count * ranks; i++) CHECK(all[i] == rank * count + i % count + i / count);
        MPI_Bcast(mine, count, MPI_INT, 1, WORLD);
        for (int i = 0; i < count; i++) CHECK(mine[i] == i + 1);
        free(mine);
        free(all);
    }
}

static void an_intercommunicator_numbers_each_side(void)
{
    MPI_Comm side, across;
    MPI_Status status;
    int theirs;
    MPI_Comm_split(WORLD, rank % 2, rank, &side);
    MPI_Intercomm_create(side, 0, WORLD, is_sender, 0, &across);
    MPI_Sendrecv(&rank, 1, MPI_INT, rank / 2, 0, &theirs, 1, MPI_INT, MPI_ANY_SOURCE, 0, across, &status);
    CHECK(theirs == partner && status.MPI_SOURCE == rank / 2);
    MPI_Comm_free(&across);
    MPI_Comm_free(&side);
}

static void ranks_interleave_a_file(void)
{
    enum { NUMBERS = 20000 };
    int *numbers = malloc(NUMBERS * ranks * sizeof(int));
    for (int i = 0; i < NUMBERS; i++) numbers[i] = i * ranks + rank;
    MPI_Datatype every_nth;
    MPI_Type_create_resized(MPI_INT, 0, ranks * sizeof(int), &every_nth);
    MPI_Type_commit(&every_nth);
    MPI_File file;
    CHECK(!MPI_File_open(WORLD, "numbers", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file));
    CHECK(!MPI_File_set_view(file, rank * sizeof(int), MPI_INT, every_nth, "native", MPI_INFO_NULL));
    CHECK(!MPI_File_write_all(file, numbers, NUMBERS, MPI_INT, MPI_STATUS_IGNORE));
    CHECK(!MPI_File_close(&file));
    MPI_Barrier(WORLD);
    FILE *written = fopen("numbers", "r");
    CHECK(written && fread(numbers, sizeof(int), NUMBERS * ranks, written) == (size_t) NUMBERS * ranks);
    for (int i = 0; i < NUMBERS * ranks; i++) CHECK(numbers[i] == i);
    fclose(written);
    MPI_Type_free(&every_nth);
    free(numbers);
}

enum { WORDS = 10000 };

static void use_window(MPI_Win window, int64_t *exposed)
{
    static int64_t words[WORDS];
    const int64_t one = 1;
    int across = (rank + ranks / 2) % ranks;
    for (int i = 0; i < WORDS; i++) words[i] = i * (rank + 1);
    MPI_Win_fence(0, window);
    MPI_Put(words, WORDS, MPI_INT64_T, across, 0, WORDS, MPI_INT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < WORDS; i++) CHECK(exposed[i] == i * (across + 1));
    MPI_Barrier(WORLD);

    MPI_Win_lock_all(0, window);
    for (int64_t i = 0, last = -1, now; i < 20; i++, last = now) {
        MPI_Fetch_and_op(&one, &now, MPI_INT64_T, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(now > last);
    }
    MPI_Accumulate(&(int64_t) {1000 + rank}, 1, MPI_INT64_T, 0, 2, 1, MPI_INT64_T, MPI_MAX, window);
    MPI_Win_flush(0, window);
    MPI_Barrier(WORLD);
    MPI_Get(words, 3, MPI_INT64_T, 0, 0, 3, MPI_INT64_T, window);
    MPI_Win_unlock_all(window);
    CHECK(words[0] == 20 * ranks && words[1] == ranks / 2 + 1 && words[2] == 1000 + ranks - 1);
    MPI_Win_free(&window);
}

static void windows(void)
{
    static int64_t own[WORDS];
    int64_t *allocated;
    MPI_Win window;
    MPI_Win_create(own, sizeof own, sizeof *own, MPI_INFO_NULL, WORLD, &window);
    use_window(window, own);
    MPI_Win_allocate(sizeof own, sizeof *own, MPI_INFO_NULL, WORLD, &allocated, &window);
    use_window(window, allocated);
}

/* HOSTS says among how many hosts the ranks are divided. */
static void ranks_know_who_shares_their_host(void)
{
    MPI_Comm host;
    int neighbours;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    CHECK(neighbours == ranks / atoi(getenv("HOSTS") ?: "1"));
    MPI_Comm_free(&host);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(collectives),
        CASE(an_intercommunicator_numbers_each_side),
        CASE(ranks_interleave_a_file),
        CASE(windows),
        CASE(ranks_know_who_shares_their_host),
    };
    start(MPI_THREAD_SINGLE);
    return run_cases(cases, COUNT(cases), argv + 1);
}
