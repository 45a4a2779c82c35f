/* Carrying out requests, each within the call that makes it possible. */
#include "cards.h"

#include <sched.h>
#include <sys/eventfd.h>

enum { MUST_WAIT = -1 };

static void complete(struct pair *pair, struct ibv_wc entry) {
    struct queue *queue = (struct queue *)pair->qp.send_cq;
    REQUIRE(queue->count < (unsigned)queue->cq.cqe);
    entry.qp_num = pair->qp.qp_num;
    queue->ring[(queue->first + queue->count++) % queue->cq.cqe] = entry;
    if (queue->is_armed) eventfd_write(queue->cq.channel->fd, 1);
    queue->is_armed = false;
}

static struct receive take_receive(struct receives *receives) {
    struct receive taken = receives->ring[receives->first];
    receives->first = (receives->first + 1) % receives->size;
    receives->count--;
    return taken;
}

static void end_send(struct pair *pair, enum ibv_wc_status status) {
    struct ibv_send_wr *wr = &pair->sends[pair->first].wr;
    pair->first = (pair->first + 1) % pair->cap.max_send_wr;
    pair->count--;
    pair->unreported++;
    if (status || wr->send_flags & IBV_SEND_SIGNALED) {
        complete(pair, (struct ibv_wc){.wr_id = wr->wr_id, .status = status});
        pair->unreported = 0;
    }
}

/* A card may be in the middle of a message, which is flushed a little later. */
static void start_draining(struct pair *pair, struct receives *shared) {
    struct opening *opening = opening_of(pair->qp.context);
    pair->next_draining = opening->draining;
    opening->draining = pair;
    if (!opening->card->drains_late || !shared->count) return;
    pair->last = take_receive(shared);
    pair->looks_left = 100;
}

void let_go(struct pair *pair) {
    if (pair->last.buffer.length) complete(pair, (struct ibv_wc){.wr_id = pair->last.id, .status = IBV_WC_WR_FLUSH_ERR});
}

void stop(struct pair *pair) {
    if (pair->qp.srq && pair->qp.state != IBV_QPS_ERR) start_draining(pair, &((struct shared *)pair->qp.srq)->receives);
    pair->qp.state = IBV_QPS_ERR;
    while (pair->count) end_send(pair, IBV_WC_WR_FLUSH_ERR);
    while (pair->receives.count)
        complete(pair, (struct ibv_wc){.wr_id = take_receive(&pair->receives).id, .status = IBV_WC_WR_FLUSH_ERR});
}

static bool allows(struct pair *pair, struct ibv_sge range, unsigned access, bool is_remote) {
    struct region *region = range.lkey >> 8 < MOST_REGIONS ? regions[range.lkey >> 8] : NULL;
    if (!region) return false;
    struct ibv_mr *mr = &region->mr;
    uint64_t offset = range.addr - (uintptr_t)mr->addr;
    return mr->pd == pair->qp.pd && range.lkey == (is_remote ? mr->rkey : mr->lkey) &&
           (region->access & access) == access && offset <= mr->length && range.length <= mr->length - offset &&
           (!is_remote || (pair->attr.qp_access_flags & access) == access);
}

static int deliver(struct pair *from, struct pair *to, struct request *request, void *bytes) {
    struct shared *shared = (struct shared *)to->qp.srq;
    struct receives *receives = shared ? &shared->receives : &to->receives;
    if (receives->count == 0) {
        REQUIRE(shared);
        shared->is_awaited = true;
        return from->attr.rnr_retry == 7 ? MUST_WAIT : IBV_WC_RNR_RETRY_EXC_ERR;
    }
    struct receive receive = take_receive(receives);
    REQUIRE(allows(to, receive.buffer, IBV_ACCESS_LOCAL_WRITE, false));
    REQUIRE(request->local.length <= receive.buffer.length);
    memcpy((void *)receive.buffer.addr, bytes, request->local.length);
    complete(to, (struct ibv_wc){.wr_id = receive.id, .opcode = IBV_WC_RECV, .wc_flags = IBV_WC_WITH_IMM,
                                 .byte_len = request->local.length, .imm_data = request->wr.imm_data});
    return IBV_WC_SUCCESS;
}

static int access_memory(struct pair *from, struct pair *to, struct request *request, void *bytes) {
    struct ibv_send_wr *wr = &request->wr;
    bool is_read = wr->opcode == IBV_WR_RDMA_READ, is_atomic = !is_read && wr->opcode != IBV_WR_RDMA_WRITE;
    struct ibv_sge remote = {wr->wr.rdma.remote_addr, request->local.length,
                             is_atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey};
    unsigned needs = is_atomic ? IBV_ACCESS_REMOTE_ATOMIC : is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    struct ibv_device_attr card;
    (ibv_query_device)(to->qp.context, &card);
    if (remote.length == 0) return card.vendor_part_id == 0x5a44 ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS;
    if (!allows(to, remote, needs, true)) return stop(to), IBV_WC_REM_ACCESS_ERR;
    void *there = (void *)remote.addr;
    if (is_atomic) {
        REQUIRE(remote.length == 8 && remote.addr % 8 == 0);
        uint64_t old = wr->wr.atomic.compare_add;
        REQUIRE(card.atomic_cap != IBV_ATOMIC_NONE);
        if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD && card.atomic_cap == IBV_ATOMIC_HCA) {
            /* It reads and then writes, and loses what a CPU does in between. */
            uint64_t before = *(volatile uint64_t *)there;
            sched_yield();
            *(volatile uint64_t *)there = before + old;
            old = before;
        } else if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
            old = __atomic_fetch_add((uint64_t *)there, old, __ATOMIC_SEQ_CST);
        else
            __atomic_compare_exchange_n((uint64_t *)there, &old, wr->wr.atomic.swap, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST);
        memcpy(bytes, &old, 8);
        card_of(from->qp.context)->atomics++;
    } else {
        memmove(is_read ? bytes : there, is_read ? there : bytes, remote.length);
    }
    return IBV_WC_SUCCESS;
}

static int carry_out(struct pair *from, struct request *request) {
    struct ibv_send_wr *wr = &request->wr;
    struct card *card = card_of(from->qp.context);
    struct pair *to = pairs[from->attr.dest_qp_num];
    bool is_send = wr->opcode == IBV_WR_SEND_WITH_IMM, is_inline = wr->send_flags & IBV_SEND_INLINE;
    unsigned needs = is_send || wr->opcode == IBV_WR_RDMA_WRITE ? 0 : IBV_ACCESS_LOCAL_WRITE;
    if (request->local.length > 1 << 20) return IBV_WC_LOC_LEN_ERR;
    if (!is_inline && request->local.length && !allows(from, request->local, needs, false)) return IBV_WC_LOC_PROT_ERR;
    if (card->is_silent || (to && to->qp.state < IBV_QPS_RTR)) return MUST_WAIT;
    bool may_talk = to && !((from->partition ^ to->partition) & 0x7fff) && (from->partition | to->partition) & 0x8000;
    if (!may_talk || to->qp.state == IBV_QPS_ERR) return IBV_WC_RETRY_EXC_ERR;
    REQUIRE(to->attr.dest_qp_num == from->qp.qp_num && to->attr.rq_psn == from->attr.sq_psn);
    void *bytes = is_inline ? request->bytes : (void *)request->local.addr;
    int status = is_send ? deliver(from, to, request, bytes) : access_memory(from, to, request, bytes);
    card->bytes += status ? 0 : request->local.length;
    return status;
}

/* The pairs that may have requests waiting. */
static unsigned waiting[MOST_PAIRS], waiting_count;
static bool is_listed[MOST_PAIRS];

static void run(struct pair *pair) {
    while (pair->count) {
        int status = carry_out(pair, &pair->sends[pair->first]);
        if (status == MUST_WAIT) break;
        end_send(pair, status);
        if (status) stop(pair);
    }
    unsigned number = pair->qp.qp_num;
    if (pair->count && !is_listed[number]) waiting[waiting_count++] = number;
    is_listed[number] |= pair->count;
}

void run_all(void) {
    unsigned count = waiting_count;
    waiting_count = 0;
    for (unsigned at = 0; at < count; at++) {
        is_listed[waiting[at]] = false;
        if (pairs[waiting[at]]) run(pairs[waiting[at]]);
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    REQUIRE(qp->state >= IBV_QPS_RTS && pair->count + pair->unreported < pair->cap.max_send_wr);
    struct request *request = &pair->sends[(pair->first + pair->count) % pair->cap.max_send_wr];
    request->wr = *wr;
    request->local = (struct ibv_sge){0};
    for (struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++) {
        REQUIRE(part->length > 0 && (wr->send_flags & IBV_SEND_INLINE || wr->num_sge == 1));
        if (!(wr->send_flags & IBV_SEND_INLINE)) {
            request->local = *part;
            continue;
        }
        if (request->local.length + part->length > pair->cap.max_inline_data) return EINVAL;
        memcpy(request->bytes + request->local.length, (void *)part->addr, part->length);
        request->local.length += part->length;
    }
    pair->count++;
    (qp->state == IBV_QPS_ERR ? stop : run)(pair);
    return 0;
}

static void add_receive(struct receives *receives, struct ibv_recv_wr *wr) {
    REQUIRE(receives->count < receives->size && wr->num_sge == 1);
    receives->ring[(receives->first + receives->count++) % receives->size] = (struct receive){wr->wr_id, *wr->sg_list};
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    add_receive(&((struct pair *)qp)->receives, wr);
    if (qp->state == IBV_QPS_ERR) stop((struct pair *)qp);
    return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct shared *shared = (struct shared *)srq;
    add_receive(&shared->receives, wr);
    if (shared->is_awaited) {
        shared->is_awaited = false;
        run_all();
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *entries) {
    LOCKED;
    struct queue *queue = (struct queue *)cq;
    int count = 0;
    for (; count < most && queue->count; queue->count--) {
        entries[count++] = queue->ring[queue->first];
        queue->first = (queue->first + 1) % cq->cqe;
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int only_solicited) {
    LOCKED;
    ((struct queue *)cq)->is_armed = true;
    return 0;
}

const struct ibv_context_ops fabric_calls = {
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
    .post_srq_recv = post_srq_recv,
    .post_send = post_send,
    .post_recv = post_recv,
};
