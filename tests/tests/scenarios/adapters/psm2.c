// The scenarios' calls in PSM2.

#include "adapter.h"

#include <inttypes.h>
#include <psm2.h>
#include <psm2_mq.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_PEERS = 64 };

struct request {
    psm2_mq_req_t handle;
    psm2_mq_status2_t status;
    bool is_done, is_cancelled;
};

static psm2_ep_t ep;
static psm2_mq_t mq;
static psm2_epid_t own_id, ids[MAX_PEERS];
static psm2_epaddr_t addresses[MAX_PEERS];
static int peers;
static psm2_mq_tag_t every_bit = {.tag = {~0u, ~0u, ~0u}};
// The last offer, if it has not been reported complete. PSM2 cannot take a send back.
static struct request *offered;

#define TAG(channel) (&(psm2_mq_tag_t){.tag = {(channel).tag}})

static fault checked(psm2_error_t code) { return code ? psm2_error_get_string(code) : NULL; }

static fault open_endpoint(void) {
    static const psm2_uuid_t key = "a key for tests";
    int major = PSM2_VERNO_MAJOR, minor = PSM2_VERNO_MINOR;
    struct psm2_ep_open_opts options;
    TRY(checked(psm2_error_register_handler(NULL, PSM2_ERRHANDLER_NO_HANDLER)));
    TRY(checked(psm2_init(&major, &minor)));
    TRY(checked(psm2_ep_open_opts_get_defaults(&options)));
    TRY(checked(psm2_ep_open(key, &options, &ep, &own_id)));
    return checked(psm2_mq_init(ep, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &mq));
}

static const char *address(void) {
    static char text[17];
    sprintf(text, "%" PRIx64, own_id);
    return text;
}

static fault add_peer(const char *text) {
    if (peers == MAX_PEERS) return "too many peers";
    ids[peers++] = strtoull(text, NULL, 16);
    return NULL;
}

static fault prepare(uint32_t peer) {
    if (addresses[peer]) return NULL;
    psm2_error_t error;
    psm2_epaddr_t connected;
    TRY(checked(psm2_ep_connect(ep, 1, &ids[peer], NULL, &error, &connected, 0)));
    addresses[peer] = connected;
    return NULL;
}

static fault isend(struct channel to, const void *bytes, size_t len, struct request **request) {
    TRY(prepare(to.peer));
    *request = calloc(1, sizeof **request);
    return checked(
        psm2_mq_isend2(mq, addresses[to.peer], 0, TAG(to), bytes, len, NULL, &(*request)->handle));
}

static fault irecv(struct channel from, void *bytes, size_t len, struct request **request) {
    TRY(prepare(from.peer));
    *request = calloc(1, sizeof **request);
    return checked(psm2_mq_irecv2(mq, addresses[from.peer], TAG(from), &every_bit, 0, bytes, len,
                                  NULL, &(*request)->handle));
}

static bool is_done(struct request *request) {
    if (request->is_done) return true;
    if (psm2_mq_test2(&request->handle, &request->status) != PSM2_MQ_NO_COMPLETIONS)
        return request->is_done = true;
    psm2_poll(ep);
    return false;
}

static void cancel(struct request *request) {
    request->is_cancelled = !request->is_done && psm2_mq_cancel(&request->handle) == PSM2_OK;
}

static fault wait_for(struct request *request, size_t *len, bool *cancelled) {
    if (!request->is_done) TRY(checked(psm2_mq_wait2(&request->handle, &request->status)));
    psm2_error_t error = request->status.error_code;
    *len = request->status.nbytes;
    *cancelled = request->is_cancelled;
    free(request);
    return checked(error);
}

static fault finish_offer(void) {
    struct request *request = offered;
    offered = NULL;
    return wait_for(request, &(size_t){0}, &(bool){false});
}

static fault send_message(struct channel to, const void *bytes, size_t len) {
    if (offered) return finish_offer();
    TRY(prepare(to.peer));
    return checked(psm2_mq_send2(mq, addresses[to.peer], 0, TAG(to), bytes, len));
}

static fault offer(struct channel to, const void *bytes, size_t len, bool *sent) {
    if (!offered) TRY(isend(to, bytes, len, &offered));
    *sent = is_done(offered);
    return *sent ? finish_offer() : NULL;
}

static fault probe(struct channel from, bool *found) {
    psm2_mq_status2_t status;
    TRY(prepare(from.peer));
    psm2_error_t code = psm2_mq_iprobe2(mq, addresses[from.peer], TAG(from), &every_bit, &status);
    *found = code == PSM2_OK;
    return code == PSM2_MQ_NO_COMPLETIONS ? NULL : checked(code);
}

static void serve(int milliseconds) {
    for (int waited = 0; waited < milliseconds; waited += 2) {
        for (int polls = 0; polls < 1000 && psm2_poll(ep) == PSM2_OK; polls++) continue;
        usleep(2000);
    }
}

static fault close_endpoint(void) {
    TRY(checked(psm2_mq_finalize(mq)));
    TRY(checked(psm2_ep_close(ep, PSM2_EP_CLOSE_GRACEFUL, 0)));
    return checked(psm2_finalize());
}

const struct adapter adapter = {
    open_endpoint, address, add_peer, prepare,  send_message, offer, isend,
    irecv,         is_done, cancel,   wait_for, probe,        serve, close_endpoint,
};
