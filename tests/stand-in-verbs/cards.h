/* A stand-in for libibverbs, built against its real header. It aborts on what would corrupt or hang
 * a real card, and one lock guards all of it. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define REQUIRE(condition)                                                \
    do {                                                                  \
        if (!(condition)) {                                               \
            fprintf(stderr, "stand-in libibverbs: not %s\n", #condition); \
            abort();                                                      \
        }                                                                 \
    } while (0)

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
extern pthread_mutex_t lock;
static inline void unlock(int *unused) { pthread_mutex_unlock(&lock); }

enum { MOST_INLINE = 256, MOST_PAIRS = 1 << 16, MOST_REGIONS = 1 << 16 };

struct card {
    struct ibv_device device;
    char options[256];
    bool is_silent, drains_late;
    /* What tests may ask for. */
    long pairs, registrations, relaxed, bytes, atomics, lookups, traffic_class, queues;
};

struct opening {
    struct card *card;
    long pinned, most_pinned;
    /* Stopped pairs whose last event is still to be fetched. */
    struct pair *draining;
    struct verbs_context verbs;
};

struct region {
    struct ibv_mr mr;
    unsigned access;
    long pinned;
};

struct receives {
    struct receive {
        uint64_t id;
        struct ibv_sge buffer;
    } *ring;
    unsigned size, first, count;
};

struct shared {
    struct ibv_srq srq;
    struct receives receives;
    /* Whether a sender waits for it to have a buffer. */
    bool is_awaited;
    int users;
};

struct queue {
    struct ibv_cq cq;
    struct ibv_wc *ring;
    unsigned first, count;
    bool is_armed;
    int users;
};

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge local;
    char bytes[MOST_INLINE];
};

struct pair {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attr;
    struct receives receives;
    struct request *sends;
    /* The slots of finished requests stay taken until a signalled one has finished. */
    unsigned first, count, unreported;
    long partition;
    /* The shared buffer that it was filling when it stopped, and the looks until it lets go. */
    struct receive last;
    int looks_left;
    struct pair *next_draining;
};

extern struct pair *pairs[MOST_PAIRS];
extern unsigned pair_bound;
extern struct region *regions[MOST_REGIONS];

static inline struct opening *opening_of(struct ibv_context *context) {
    return (struct opening *)((char *)context - offsetof(struct opening, verbs.context));
}

static inline struct card *card_of(struct ibv_context *context) { return opening_of(context)->card; }

extern const struct ibv_context_ops fabric_calls;
/* Puts a pair in the error state, and flushes it. */
void stop(struct pair *pair);
/* Reports the shared buffer that a stopped pair still holds, if any. */
void let_go(struct pair *pair);
/* Carries out whatever was waiting for a receiver. */
void run_all(void);
