// Rounds of messages in every send mode, layout and way of receiving.

#include "program.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_MESSAGES = 64, LONGEST = 2 << 20, LONGEST_BUFFERED = 64 << 10, SPARE_BLOCKS = 2 };

// Above the tags of the other rounds, which a faster rank may have begun.
enum { FIRST_TAG = 1000 };

enum mode { STANDARD, SYNCHRONOUS, BUFFERED, READY, MODES };

struct message {
    int from, to, tag, blocks, block_length;
    enum mode mode;
    uint64_t key;
};

// One rank's side of a message. Its blocks lie `stride` bytes apart.
struct transfer {
    struct message message;
    bool is_receive, is_persistent;
    int stride, count;
    uint8_t *buffer;
    MPI_Datatype type;
    MPI_Request request;
    MPI_Status status;
};

static int length_of(const struct message *message) {
    return message->blocks * message->block_length;
}

// A tag names its sender, so that a receive from any source still has only one right match.
static struct message draw_message(int label) {
    static const int block_lengths[] = {1, 8, 8, 24, 1000};
    struct message message;
    message.from = below(&shared, size);
    message.to = one_in(&shared, 12) ? message.from : other_than(&shared, message.from);
    message.tag = FIRST_TAG + label * size + message.from;
    message.mode = one_in(&shared, 2) ? STANDARD : below(&shared, MODES);
    int length = draw_length(&shared, message.mode == BUFFERED ? LONGEST_BUFFERED : LONGEST);
    message.block_length = block_lengths[length > 1 << 16 ? 4 : below(&shared, 5)];
    message.blocks = length / message.block_length;
    message.key = draw(&shared);
    return message;
}

static int draw_gap(void) { return one_in(&own, 4) ? 1 + below(&own, 9) : 0; }

static void lay_out(struct transfer *transfer, const struct message *message, bool is_receive,
                    int gap) {
    int blocks = message->blocks + (is_receive ? below(&own, SPARE_BLOCKS) : 0);
    *transfer = (struct transfer){
        .message = *message,
        .is_receive = is_receive,
        .stride = message->block_length + gap,
        .count = blocks * message->block_length,
        .type = MPI_BYTE,
        .request = MPI_REQUEST_NULL,
    };
    transfer->buffer = allocate((message->blocks + SPARE_BLOCKS) * transfer->stride);
    if (gap == 0 || message->blocks == 0) return;
    MPI_Type_vector(blocks, message->block_length, transfer->stride, MPI_BYTE, &transfer->type);
    MPI_Type_commit(&transfer->type);
    transfer->count = 1;
}

static void check_envelope(const MPI_Status *status, const struct message *message,
                           MPI_Datatype type) {
    int length;
    MPI_Get_elements(status, type, &length);
    EXPECT(status->MPI_SOURCE, message->from);
    EXPECT(status->MPI_TAG, message->tag);
    EXPECT(length, length_of(message));
}

static void check_arrival(struct transfer *transfer) {
    const struct message *message = &transfer->message;
    check_envelope(&transfer->status, message, transfer->type);
    for (int i = 0; i < message->blocks + SPARE_BLOCKS; i++) {
        const uint8_t *block = transfer->buffer + i * transfer->stride;
        int filled = i < message->blocks ? message->block_length : 0;
        verify(block, filled, message->key + i);
        for (int j = filled; j < transfer->stride; j++) EXPECT(block[j], UNTOUCHED);
    }
}

// Waits for a transfer, checks it, and spoils its buffer, which MPI must no longer need.
static void finish(struct transfer *transfer) {
    if (!transfer->buffer) return;
    int done = transfer->request == MPI_REQUEST_NULL;
    if (!done && one_in(&own, 2)) MPI_Wait(&transfer->request, &transfer->status);
    else while (!done) MPI_Test(&transfer->request, &done, &transfer->status);
    if (transfer->is_receive) check_arrival(transfer);
    if (transfer->is_persistent) MPI_Request_free(&transfer->request);
    if (transfer->type != MPI_BYTE) MPI_Type_free(&transfer->type);
    explicit_bzero(transfer->buffer, transfer->message.blocks * transfer->stride);
    free(transfer->buffer);
    transfer->buffer = NULL;
}

static void send_message(struct transfer *transfer, const struct message *message, bool may_block) {
    typeof(MPI_Send) *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    typeof(MPI_Isend) *immediate[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    typeof(MPI_Isend) *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init,
                                       MPI_Rsend_init};
    lay_out(transfer, message, false, draw_gap());
    for (int i = 0; i < message->blocks; i++)
        fill(transfer->buffer + i * transfer->stride, message->block_length, message->key + i);
    if (message->mode == READY)
        MPI_Recv(NULL, 0, MPI_BYTE, message->to, 0, notes, MPI_STATUS_IGNORE);

    if (may_block && one_in(&own, 2)) {
        blocking[message->mode](transfer->buffer, transfer->count, transfer->type, message->to,
                                message->tag, traffic);
        finish(transfer);
        return;
    }
    transfer->is_persistent = one_in(&own, 5);
    (transfer->is_persistent ? persistent : immediate)[message->mode](
        transfer->buffer, transfer->count, transfer->type, message->to, message->tag, traffic,
        &transfer->request);
    if (transfer->is_persistent) MPI_Start(&transfer->request);
}

static void probe(const struct message *message, int source, int tag) {
    MPI_Status status;
    if (one_in(&own, 2)) MPI_Probe(source, tag, traffic, &status);
    else for (int found = 0; !found;) MPI_Iprobe(source, tag, traffic, &found, &status);
    check_envelope(&status, message, MPI_BYTE);
}

static void claim_and_receive(struct transfer *transfer, int source, int tag) {
    MPI_Message claimed;
    MPI_Status status;
    if (one_in(&own, 2)) MPI_Mprobe(source, tag, traffic, &claimed, &status);
    else for (int found = 0; !found;) MPI_Improbe(source, tag, traffic, &found, &claimed, &status);
    check_envelope(&status, &transfer->message, MPI_BYTE);
    if (one_in(&own, 2))
        MPI_Mrecv(transfer->buffer, transfer->count, transfer->type, &claimed, &transfer->status);
    else
        MPI_Imrecv(transfer->buffer, transfer->count, transfer->type, &claimed, &transfer->request);
}

// `in_order` says that the sender's earlier messages all have their receives.
static void receive_message(struct transfer *transfer, const struct message *message,
                            bool in_order) {
    enum { IMMEDIATE, PERSISTENT, BLOCKING, PROBED, CLAIMED, WAYS };
    int source = one_in(&own, 4) ? MPI_ANY_SOURCE : message->from;
    int tag = in_order && source != MPI_ANY_SOURCE && one_in(&own, 3) ? MPI_ANY_TAG : message->tag;
    int way = below(&own, message->mode == READY ? BLOCKING : WAYS), gap = draw_gap();
    if (way == CLAIMED && (gap || message->mode == SYNCHRONOUS) && getenv("PLAIN_CLAIMS"))
        way = PROBED;
    lay_out(transfer, message, true, gap);
    switch (way) {
    case PROBED:
        probe(message, source, tag);
        // fall through
    case IMMEDIATE:
        MPI_Irecv(transfer->buffer, transfer->count, transfer->type, source, tag, traffic,
                  &transfer->request);
        break;
    case PERSISTENT:
        transfer->is_persistent = true;
        MPI_Recv_init(transfer->buffer, transfer->count, transfer->type, source, tag, traffic,
                      &transfer->request);
        MPI_Start(&transfer->request);
        break;
    case BLOCKING:
        MPI_Recv(transfer->buffer, transfer->count, transfer->type, source, tag, traffic,
                 &transfer->status);
        finish(transfer);
        break;
    case CLAIMED:
        claim_and_receive(transfer, source, tag);
    }
    if (message->mode == READY) MPI_Send(NULL, 0, MPI_BYTE, message->from, 0, notes);
}

// All ranks take the messages in one order. The earliest that is unfinished thus has both of its
// sides posted, and no mix of blocking calls can deadlock.
void ordered_exchange(void) {
    struct transfer transfers[2 * MAX_MESSAGES];
    int posted = 0;
    for (int left = 1 + below(&shared, MAX_MESSAGES); left > 0; left--) {
        struct message message = draw_message(below(&shared, 3));
        if (message.mode == READY && message.from == message.to) message.mode = STANDARD;
        if (message.from == rank) send_message(&transfers[posted++], &message, message.to != rank);
        if (message.to == rank) receive_message(&transfers[posted++], &message, true);
        if (posted > 0 && one_in(&own, 8)) finish(&transfers[below(&own, posted)]);
        if (one_in(&own, 60)) compute(2000);
    }
    while (posted > 0) finish(&transfers[--posted]);
}

// Every send is posted first, and the receives then pick their messages in any order.
void shuffled_exchange(void) {
    struct transfer transfers[2 * MAX_MESSAGES];
    struct message incoming[MAX_MESSAGES];
    int posted = 0, awaited = 0;
    for (int label = below(&shared, MAX_MESSAGES); label >= 0; label--) {
        struct message message = draw_message(label);
        if (message.mode == READY) message.mode = STANDARD;
        if (message.from == rank) send_message(&transfers[posted++], &message, false);
        if (message.to == rank) incoming[awaited++] = message;
    }
    while (awaited > 0) {
        struct message *next = &incoming[below(&own, awaited)];
        receive_message(&transfers[posted++], next, false);
        *next = incoming[--awaited];
    }
    while (posted > 0) finish(&transfers[--posted]);
}
