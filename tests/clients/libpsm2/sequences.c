/* sequences SEED EPISODES
 *
 * Two processes play random operations, and write all that they see to trace.0 and trace.1. Both
 * draw the same numbers and take turns, and a message has arrived before the next turn begins.
 * So the traces depend on the seed alone, and any correct library writes the same. */
#include "harness.h"

enum { TURNS = 120, BURST = 4, SLOTS = TURNS * BURST * 2, GUARD = 16, ALWAYS_EAGER = 8000 };
/* A bit of the second word that only our own signals have, and that every selector tests. */
static const uint32_t SIGNAL = 1 << 15;
/* Another, which marks what the real library sends by rendezvous: if that is
 * truncated, it may report the stored length as the sent one, against its own header. */
static const uint32_t RENDEZVOUS = 1 << 14;

typedef struct {
    enum { ENDED, SENDING, RECEIVING, CLAIMED } state;
    psm2_mq_req_t request;
    unsigned char *buffer;
    uint32_t len;
    /* Completions come in any order, so a send's is kept to be shown in ours. */
    char report[120];
} slot;

static job pair;
static psm2_mq_t mq;
static psm2_epaddr_t addresses[2];
static FILE *trace;
static slot slots[SLOTS];
static int used, pending_sends;
static int handlers[2], awaited;

/* `shared` advances alike in both ranks, and `own` only as its rank acts. */
static uint64_t shared, own;

static uint32_t draw(uint64_t *state, uint64_t bound)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (*state >> 32) * bound >> 32;
}

#define PICK(...) ((const uint32_t[]){__VA_ARGS__})[draw(&own, COUNT(((uint32_t[]){__VA_ARGS__})))]

static uint32_t random_length(void)
{
    uint32_t bound = PICK(1, 9, 9, 70, 70, 300, 5000, 5000, 20000, 70000, 300000);
    return draw(&own, 5) ? draw(&own, bound) : PICK(8, 32, 4096, 4097, 16000, 16001, 32768, 32769);
}

/* Few values, so that many messages fit a receive, and every word decides some match. */
static psm2_mq_tag_t random_tag(void)
{
    psm2_mq_tag_t tag;
    tag.tag0 = PICK(0, 1, 0x80000001);
    tag.tag1 = PICK(0, 0xffff0002);
    tag.tag2 = PICK(0, 0xc0000004);
    return tag;
}

static psm2_mq_tag_t random_selector(void)
{
    psm2_mq_tag_t selector;
    for (int at = 0; at < 3; at++) selector.tag[at] = PICK(~0u, ~0u, 0, 0, 0x80000000, 0xff);
    selector.tag1 |= SIGNAL;
    return selector;
}

static psm2_epaddr_t random_source(void)
{
    uint32_t rank = draw(&own, 4);
    return rank < 2 ? addresses[rank] : PSM2_MQ_ANY_ADDR;
}

static uint64_t short_tag(psm2_mq_tag_t tag)
{
    uint64_t words;
    memcpy(&words, tag.tag, sizeof words);
    return words;
}

static int rank_of(psm2_epaddr_t address)
{
    return address == addresses[0] ? 0 : address == addresses[1] ? 1 : address ? -2 : -1;
}

static slot *new_slot(int state, uint32_t len)
{
    REQUIRE(used < SLOTS);
    slot *made = &slots[used++];
    *made = (slot){.state = state, .buffer = malloc(len + GUARD), .len = len};
    fill(made->buffer, len + GUARD, draw(&own, 1u << 31));
    return made;
}

static void signal_rank(int rank)
{
    OK(psm2_mq_send2(mq, addresses[rank], 0, &(psm2_mq_tag_t){.tag1 = SIGNAL}, NULL, 0));
}

static void await_rank(int rank)
{
    psm2_mq_tag_t tag = {.tag1 = SIGNAL};
    psm2_mq_req_t request;
    OK(psm2_mq_irecv2(mq, addresses[rank], &tag, &tag, 0, NULL, 0, NULL, &request));
    OK(psm2_mq_wait2(&request, NULL));
}

static void barrier(void)
{
    signal_rank(!pair.rank);
    await_rank(!pair.rank);
}

static void send_one(psm2_epaddr_t to)
{
    slot *sent = new_slot(SENDING, random_length());
    psm2_mq_tag_t tag = random_tag();
    uint32_t how = draw(&own, 5), len = sent->len, flags = PICK(0, 0, 0, PSM2_MQ_FLAG_SENDSYNC);
    void *buffer = sent->buffer;
    psm2_mq_req_t *request = &sent->request;
    bool is_to_self = to == addresses[pair.rank];
    bool blocks = how < 2 && (len <= ALWAYS_EAGER || is_to_self);
    if (is_to_self || len > ALWAYS_EAGER || (flags && !blocks)) tag.tag1 |= RENDEZVOUS;
    fprintf(trace, "%td sends %u to %d: call %u flags %u tag %x.%x.%x\n", sent - slots, len,
            rank_of(to), how, flags, tag.tag0, tag.tag1, tag.tag2);
    if (blocks) {
        OK(how ? psm2_mq_send2(mq, to, 0, &tag, buffer, len)
               : psm2_mq_send(mq, to, 0, short_tag(tag), buffer, len));
        memset(buffer, 0, len);
        sent->state = ENDED;
        return;
    }
    pending_sends++;
    if (how == 2)
        OK(psm2_mq_isend(mq, to, flags, short_tag(tag), buffer, len, sent, request));
    else if (how == 3)
        OK(psm2_mq_fp_msg(pair.own.ep, mq, to, &tag, NULL, flags, buffer, len, sent,
                          PSM2_MQ_ISEND_FP, request));
    else
        OK(psm2_mq_isend2(mq, to, flags, &tag, buffer, len, sent, request));
    /* The real library holds a fast-path send until it polls, and lets others overtake it. */
    if (how == 3) psm2_poll(pair.own.ep);
}

static void post_receive(void)
{
    slot *posted = new_slot(RECEIVING, random_length());
    psm2_mq_tag_t tag = random_tag(), selector = random_selector();
    psm2_epaddr_t source = random_source();
    uint32_t how = draw(&own, 4), len = posted->len;
    void *buffer = posted->buffer;
    psm2_mq_req_t *request = &posted->request;
    fprintf(trace, "%td wants %u from %d: call %u tag %x.%x.%x selector %x.%x.%x\n", posted - slots,
            len, rank_of(source), how, tag.tag0, tag.tag1, tag.tag2, selector.tag0, selector.tag1,
            selector.tag2);
    if (how == 0)
        OK(psm2_mq_irecv(mq, short_tag(tag), short_tag(selector), 0, buffer, len, posted, request));
    else if (how == 1)
        OK(psm2_mq_fp_msg(pair.own.ep, mq, source, &tag, &selector, 0, buffer, len, posted,
                          PSM2_MQ_IRECV_FP, request));
    else
        OK(psm2_mq_irecv2(mq, source, &tag, &selector, 0, buffer, len, posted, request));
}

static psm2_mq_status2_t widen(psm2_mq_status_t status)
{
    psm2_mq_status2_t wide = {.msg_length = status.msg_length, .nbytes = status.nbytes,
                              .error_code = status.error_code, .context = status.context};
    memcpy(wide.msg_tag.tag, &status.msg_tag, sizeof status.msg_tag);
    return wide;
}

static const char *envelope(const psm2_mq_status2_t *status)
{
    static char text[80];
    const uint32_t *tag = status->msg_tag.tag;
    sprintf(text, "peer %d tag %x.%x.%x length %u", rank_of(status->msg_peer), tag[0], tag[1],
            tag[2], status->msg_length);
    return text;
}

/* Returns whether it found a message. */
static bool probe(bool claims, bool is_wide, psm2_epaddr_t source, psm2_mq_tag_t selector)
{
    psm2_mq_tag_t tag = random_tag();
    uint64_t bits = short_tag(tag), mask = short_tag(selector);
    psm2_mq_status2_t wide = {0};
    psm2_mq_status_t narrow = {0};
    psm2_mq_req_t request = (psm2_mq_req_t)&request;
    psm2_error_t code =
        is_wide ? claims ? psm2_mq_improbe2(mq, source, &tag, &selector, &request, &wide)
                         : psm2_mq_iprobe2(mq, source, &tag, &selector, &wide)
        : claims ? psm2_mq_improbe(mq, bits, mask, &request, &narrow)
                 : psm2_mq_iprobe(mq, bits, mask, &narrow);
    if (!is_wide) wide = widen(narrow);
    fprintf(trace, "%s: code %d handle %d %s\n", claims ? "claim" : "probe", code, !!request,
            envelope(&wide));
    if (claims && code == PSM2_OK)
        new_slot(CLAIMED, draw(&own, 3) ? wide.msg_length : random_length())->request = request;
    return code == PSM2_OK;
}

static psm2_mq_status2_t complete(psm2_mq_req_t *request)
{
    psm2_mq_status2_t wide;
    psm2_mq_status_t narrow;
    uint32_t how = draw(&own, 4);
    if (how < 2) {
        OK(how ? psm2_mq_wait2(request, &wide) : psm2_mq_wait(request, &narrow));
    } else {
        while ((how == 3 ? psm2_mq_test2(request, &wide) : psm2_mq_test(request, &narrow)))
            if (psm2_poll(pair.own.ep) == PSM2_OK_NO_PROGRESS) usleep(10);
    }
    EQUAL(*request, PSM2_MQ_REQINVALID);
    return how % 2 ? wide : widen(narrow);
}

/* Whether the cancel succeeds tells if the receive had matched, however far its bytes have come. */
static void end_receive(slot *ending)
{
    if (ending->state == CLAIMED)
        OK(psm2_mq_imrecv(mq, 0, ending->buffer, ending->len, ending, &ending->request));
    else if (ending->state != RECEIVING)
        return;
    psm2_error_t cancel = psm2_mq_cancel(&ending->request);
    psm2_mq_status2_t status = complete(&ending->request);
    EQUAL(status.context, ending);
    ending->state = ENDED;
    if (status.error_code == PSM2_MQ_TRUNCATION && status.msg_tag.tag1 & RENDEZVOUS)
        status.msg_length = 0;
    /* The real library leaves parts of a cancelled receive's envelope unset. */
    fprintf(trace, "receive %td: %s stored %u error %d digest %x\n", ending - slots,
            cancel == PSM2_OK ? "cancelled" : envelope(&status), status.nbytes, status.error_code,
            digest(ending->buffer, ending->len + GUARD));
}

static void note_send(const psm2_mq_status2_t *status)
{
    slot *sent = status->context;
    EQUAL(sent->state, SENDING);
    sent->state = ENDED;
    sprintf(sent->report, "%s error %d", envelope(status), status->error_code);
    pending_sends--;
}

static int note_request(struct psm2_mq_req_user *request, void *statuses, int index)
{
    (void)statuses, (void)index;
    note_send(&(psm2_mq_status2_t){.msg_peer = request->peer, .msg_tag = request->tag,
                                   .msg_length = request->send_msglen,
                                   .error_code = request->error_code, .context = request->context});
    return 1;
}

static void end_sends(void)
{
    uint32_t how = draw(&own, 4);
    while (pending_sends > 0) {
        psm2_mq_req_t request;
        psm2_mq_status2_t wide;
        psm2_mq_status_t narrow;
        int before = pending_sends, room = 3;
        if (how == 0 && psm2_mq_ipeek2(mq, &request, &wide) == PSM2_OK) {
            note_send(&wide);
            OK(psm2_mq_test2(&request, NULL));
        } else if (how == 1 && psm2_mq_ipeek(mq, &request, NULL) == PSM2_OK) {
            OK(psm2_mq_test(&request, &narrow));
            wide = widen(narrow);
            note_send(&wide);
        } else if (how == 2 && psm2_mq_ipeek_dequeue(mq, &request) == PSM2_OK) {
            note_request((struct psm2_mq_req_user *)request, NULL, 0);
            OK(psm2_mq_req_free(mq, request));
        } else if (how == 3) {
            psm2_error_t code = psm2_mq_ipeek_dequeue_multi(mq, NULL, note_request, &room);
            EQUAL(room, before - pending_sends);
            EQUAL(code, room == 3 ? PSM2_OK : PSM2_MQ_NO_COMPLETIONS);
        }
        if (pending_sends == before) usleep(10);
    }
}

static void show_active(const char *kind, psm2_am_token_t token, psm2_amarg_t *args, int count,
                        void *payload, uint32_t len)
{
    psm2_epaddr_t source;
    OK(psm2_am_get_source(token, &source));
    fprintf(trace, "%s: peer %d arguments %d %x payload %u %x\n", kind, rank_of(source), count,
            digest(args, count * sizeof *args), len, digest(payload, len));
}

static int on_request(psm2_am_token_t token, psm2_amarg_t *args, int count, void *payload,
                      uint32_t len)
{
    show_active("request", token, args, count, payload, len);
    OK(psm2_am_reply_short(token, handlers[1], args, count / 2, payload, len / 2, 0, NULL, NULL));
    return 0;
}

static int on_reply(psm2_am_token_t token, psm2_amarg_t *args, int count, void *payload,
                    uint32_t len, void *counter)
{
    show_active("reply", token, args, count, payload, len);
    --*(int *)counter;
    return 0;
}

static void on_completion(void *counter)
{
    --*(int *)counter;
}

static void call_handler(psm2_epaddr_t to)
{
    static unsigned char payload[8128];
    psm2_amarg_t args[10];
    uint32_t count = draw(&own, COUNT(args) + 1), len = random_length() % (sizeof payload + 1);
    fill(payload, len, draw(&own, 1000));
    fill((unsigned char *)args, sizeof args, draw(&own, 1000));
    awaited = 1 + draw(&own, 2);
    OK(psm2_am_request_short(to, handlers[0], args, count, payload, len, PSM2_AM_FLAG_NONE,
                             awaited == 2 ? on_completion : NULL, &awaited));
    while (awaited > 0)
        if (psm2_poll(pair.own.ep) == PSM2_OK_NO_PROGRESS) usleep(10);
}

static void take_turn(void)
{
    int actor = draw(&shared, 2), target = draw(&shared, 4) ? !actor : actor;
    uint32_t action = draw(&shared, 16), burst = 1 + draw(&shared, BURST);
    bool acts = pair.rank == actor;
    if (action < 5) {
        if (target != actor) barrier();
        for (uint32_t at = 0; acts && at < burst; at++)
            (action == 0 ? call_handler : send_one)(addresses[target]);
        if (acts) signal_rank(target);
        if (pair.rank == target) await_rank(actor);
    } else if (acts && action < 10) {
        while (burst--) post_receive();
    } else if (acts && action < 13) {
        bool claims = action == 10, is_wide = draw(&own, 3);
        psm2_epaddr_t source = random_source();
        probe(claims, is_wide, source, random_selector());
    } else if (acts && used > 0) {
        while (burst--) end_receive(&slots[draw(&own, used)]);
    }
}

static void play_episode(void)
{
    for (int turn = 0; turn < TURNS; turn++) take_turn();
    while (probe(true, true, PSM2_MQ_ANY_ADDR, (psm2_mq_tag_t){.tag1 = SIGNAL})) {}
    for (int at = 0; at < used; at++) end_receive(&slots[at]);
    end_sends();
    barrier();
    for (int at = 0; at < used; at++) {
        if (slots[at].report[0]) fprintf(trace, "send %d: %s\n", at, slots[at].report);
        free(slots[at].buffer);
    }
    used = 0;
}

int main(int argc, char **argv)
{
    EQUAL(argc, 3);
    pair = start_job();
    mq = pair.own.mq;
    shared = strtoull(argv[1], NULL, 0);
    own = ~shared * (2 * pair.rank + 3);
    REQUIRE(trace = fopen(pair.rank ? "trace.1" : "trace.0", "w"));
    OK(psm2_am_register_handlers(pair.own.ep, &(psm2_am_handler_fn_t){on_request}, 1, handlers));
    OK(psm2_am_register_handlers_2(pair.own.ep, &(psm2_am_handler_2_fn_t){on_reply}, 1,
                                   &(void *){&awaited}, handlers + 1));
    for (int rank = 0; rank < 2; rank++) addresses[rank] = connect_to(pair.own, pair.ids[rank]);
    for (int left = atoi(argv[2]); left > 0; left--) play_episode();
    EQUAL(fclose(trace), 0);
    end_job(&pair);
}
