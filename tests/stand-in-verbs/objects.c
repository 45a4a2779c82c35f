/* The cards, and making and ending their objects. */
#include "cards.h"

#include <dlfcn.h>
#include <sys/eventfd.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct pair *pairs[MOST_PAIRS];
unsigned pair_bound = 1;
struct region *regions[MOST_REGIONS];

static struct card cards[8];
static int card_count;
static bool guards_forks;

/* What follows an option's name, or NULL if the card lacks it. */
static const char *option(const struct card *card, const char *name) {
    char pattern[32];
    int len = snprintf(pattern, sizeof pattern, ",%s", name);
    const char *found = strstr(card->options, pattern);
    return found ? found + len : NULL;
}

static long number(const struct card *card, const char *name, long otherwise) {
    return option(card, name) ? atol(option(card, name)) : otherwise;
}

static long longest_queue(const struct card *card) { return number(card, "completions=", (1 << 22) - 1); }

static void *refuse(int code) {
    errno = code;
    return NULL;
}

static bool pin(struct ibv_context *context, long bytes) {
    struct opening *opening = opening_of(context);
    bool fits = bytes <= opening->most_pinned - opening->pinned;
    opening->pinned += fits ? bytes : 0;
    return fits;
}

__attribute__((constructor)) static void read_cards(void) {
    char *all = strdup(getenv("STAND_IN_CARDS")), *rest = NULL;
    for (char *text = strtok_r(all, " ", &rest); text; text = strtok_r(NULL, " ", &rest)) {
        REQUIRE(card_count < 8);
        struct card *card = &cards[card_count++];
        snprintf(card->device.name, sizeof card->device.name, "%s", strsep(&text, ":"));
        snprintf(card->options, sizeof card->options, ",%s,", text ? text : "");
        card->is_silent = option(card, "silent");
        card->drains_late = option(card, "drains-late");
    }
    free(all);
}

long stand_in_count(const char *name, const char *what) {
    LOCKED;
    for (struct card *card = cards; card < cards + card_count; card++) {
#define COUNT(field) \
    if (!strcmp(name, card->device.name) && !strcmp(what, #field)) return card->field;
        COUNT(pairs) COUNT(registrations) COUNT(relaxed) COUNT(queues)
        COUNT(bytes) COUNT(atomics) COUNT(lookups) COUNT(traffic_class)
    }
    abort();
}

/* It stands for a kernel before 5.12. */
enum ibv_fork_status ibv_is_fork_initialized(void) { return guards_forks; }

int ibv_fork_init(void) {
    guards_forks = true;
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(card_count + 1, sizeof *list);
    /* libfabric's own providers would ask for far more than is here. */
    Dl_info caller;
    bool is_foreign = dladdr(__builtin_return_address(0), &caller) &&
                      (strstr(caller.dli_fname, "/libfabric.so") || strstr(caller.dli_fname, "/librdmacm.so"));
    int listed = 0;
    for (int at = 0; at < card_count && !is_foreign; at++)
        if (!option(&cards[at], "unlisted")) list[listed++] = &cards[at].device;
    if (count) *count = listed;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    struct card *card = card_of(context);
    *attr = (struct ibv_device_attr){
        .vendor_part_id = option(card, "tavor") ? 0x5a44 : 0x101b,
        .max_cqe = longest_queue(card),
        .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16,
        .atomic_cap = option(card, "coherent") ? IBV_ATOMIC_GLOB : option(card, "no-atomics") ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA,
        .max_srq = option(card, "no-srq") ? 0 : 1 << 16,
        .max_srq_wr = (1 << 15) - 1,
    };
    return 0;
}

static int query_extended(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                          struct ibv_device_attr_ex *attr, size_t size) {
    REQUIRE(size >= offsetof(struct ibv_device_attr_ex, completion_timestamp_mask));
    if (option(card_of(context), "odp")) {
        attr->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
        attr->odp_caps.per_transport_caps.rc_odp_caps = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
    }
    return ibv_query_device(context, &attr->orig_attr);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr *attr = (struct ibv_port_attr *)old;
    attr->active_mtu = IBV_MTU_4096;
    /* Far less than a card's, which puts splitting to the test. */
    attr->max_msg_sz = 1 << 20;
    attr->lid = card_of(context) - cards + 1;
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct card *card = (struct card *)device;
    if (option(card, "broken")) return refuse(EACCES);
    struct opening *opening = calloc(1, sizeof *opening);
    opening->card = card;
    opening->most_pinned = number(card, "memlock=", 1L << 40) << 10;
    opening->verbs.query_device_ex = query_extended;
    opening->verbs.sz = sizeof opening->verbs;
    opening->verbs.context =
        (struct ibv_context){.device = device, .ops = fabric_calls, .async_fd = eventfd(0, EFD_CLOEXEC)};
    return &opening->verbs.context;
}

int ibv_close_device(struct ibv_context *context) {
    REQUIRE(opening_of(context)->pinned == 0);
    close(context->async_fd);
    free(opening_of(context));
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    LOCKED;
    struct pair *pair = opening_of(context)->draining;
    if (!pair || pair->looks_left-- > 0) return -1;
    opening_of(context)->draining = pair->next_draining;
    let_go(pair);
    *event = (struct ibv_async_event){.element.qp = &pair->qp, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

/* A domain's handle counts the objects in it. */
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    REQUIRE(pd->handle == 0);
    free(pd);
    return 0;
}

/* It hands out the lowest free key, so that a stale one is soon another region's. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    LOCKED;
    struct card *card = card_of(pd->context);
    REQUIRE(guards_forks && len > 0 && iova == (uintptr_t)start);
    REQUIRE(access & IBV_ACCESS_LOCAL_WRITE || !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)));
    REQUIRE(!(access & IBV_ACCESS_ON_DEMAND) || option(card, "odp"));
    long pinned = access & IBV_ACCESS_ON_DEMAND ? 0 : (iova % 4096 + len + 4095) / 4096 * 4096;
    if (!pin(pd->context, pinned)) return refuse(ENOMEM);
    unsigned at = 1;
    while (regions[at]) REQUIRE(++at < MOST_REGIONS);
    regions[at] = malloc(sizeof **regions);
    *regions[at] = (struct region){{pd->context, pd, start, len, at, at << 8 | 1, at << 8 | 2}, access, pinned};
    pd->handle++;
    card->registrations++;
    card->relaxed += !!(access & IBV_ACCESS_RELAXED_ORDERING);
    return &regions[at]->mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    REQUIRE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
    return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    pin(mr->context, -regions[mr->handle]->pinned);
    regions[mr->handle] = NULL;
    mr->pd->handle--;
    free(mr);
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = calloc(1, sizeof *channel);
    channel->fd = eventfd(0, EFD_CLOEXEC);
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

static long queue_bytes(long entries) { return 64L << (64 - __builtin_clzl(entries)); }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *name,
                             struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    if (entries > longest_queue(card_of(context))) return refuse(EINVAL);
    if (!pin(context, queue_bytes(entries))) return refuse(ENOMEM);
    card_of(context)->queues++;
    struct queue *queue = calloc(1, sizeof *queue);
    queue->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = entries};
    queue->ring = calloc(entries, sizeof *queue->ring);
    return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    struct queue *queue = (struct queue *)cq;
    REQUIRE(queue->users == 0);
    pin(cq->context, -queue_bytes(cq->cqe));
    free(queue->ring);
    free(queue);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **name) {
    eventfd_t count;
    return eventfd_read(channel->fd, &count);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

static struct receives receives_for(unsigned size) {
    return (struct receives){.ring = calloc(size, sizeof(struct receive)), .size = size};
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    LOCKED;
    REQUIRE(!option(card_of(pd->context), "no-srq"));
    struct shared *shared = calloc(1, sizeof *shared);
    shared->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
    shared->receives = receives_for(wanted->attr.max_wr);
    pd->handle++;
    return &shared->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED;
    struct shared *shared = (struct shared *)srq;
    REQUIRE(shared->users == 0);
    srq->pd->handle--;
    free(shared->receives.ring);
    free(shared);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    LOCKED;
    struct card *card = card_of(pd->context);
    if (wanted->cap.max_inline_data > MOST_INLINE || pair_bound == MOST_PAIRS) return refuse(EINVAL);
    wanted->cap.max_inline_data = option(card, "no-inline") ? 0 : MOST_INLINE;
    struct pair *pair = pairs[pair_bound] = calloc(1, sizeof *pair);
    pair->qp = (struct ibv_qp){.context = pd->context, .pd = pd, .srq = wanted->srq, .qp_num = pair_bound++,
                               .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq};
    pair->cap = wanted->cap;
    pair->sends = calloc(pair->cap.max_send_wr, sizeof *pair->sends);
    pair->receives = receives_for(pair->cap.max_recv_wr);
    if (wanted->srq) ((struct shared *)wanted->srq)->users++;
    ((struct queue *)wanted->send_cq)->users++;
    pd->handle++;
    card->pairs++;
    return &pair->qp;
}

static long partition_at(const struct card *card, int index) {
    const char *key = option(card, "keys=");
    while (key && index--) key = strchr(key, '/') + 1;
    return key ? strtol(key, NULL, 0) : 0xffff;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    struct card *card = card_of(qp->context);
    if (attr->qp_state == IBV_QPS_ERR) return stop(pair), 0;
    if (attr->qp_state != qp->state + 1) return EINVAL;
    if (attr->qp_state == IBV_QPS_INIT) {
        pair->partition = partition_at(card, attr->pkey_index);
        pair->attr.qp_access_flags = attr->qp_access_flags;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        REQUIRE(attr->dest_qp_num < MOST_PAIRS && (attr->ah_attr.is_global || !option(card, "roce")));
        if (option(card, "roce") && card->lookups++ < number(card, "lookups=", 0)) return ETIMEDOUT;
        pair->attr.dest_qp_num = attr->dest_qp_num;
        pair->attr.rq_psn = attr->rq_psn;
        card->traffic_class = attr->ah_attr.grh.traffic_class;
    } else {
        pair->attr.sq_psn = attr->sq_psn;
        pair->attr.rnr_retry = attr->rnr_retry;
    }
    qp->state = attr->qp_state;
    run_all();
    return 0;
}

/* Like the real providers, it drops the pair's completions, those of shared buffers included. */
int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    struct queue *queue = (struct queue *)qp->send_cq;
    unsigned kept = 0;
    for (unsigned at = 0; at < queue->count; at++) {
        struct ibv_wc *entry = &queue->ring[(queue->first + at) % queue->cq.cqe];
        if (entry->qp_num != qp->qp_num) queue->ring[(queue->first + kept++) % queue->cq.cqe] = *entry;
    }
    queue->count = kept;
    struct pair **place = &opening_of(qp->context)->draining;
    while (*place && *place != pair) place = &(*place)->next_draining;
    if (*place) *place = pair->next_draining;
    queue->users--;
    if (qp->srq) ((struct shared *)qp->srq)->users--;
    qp->pd->handle--;
    pairs[qp->qp_num] = NULL;
    free(pair->sends);
    free(pair->receives.ring);
    free(pair);
    run_all();
    return 0;
}
