// The scenarios' calls in libfabric, made as an MPI makes them.

#include "adapter.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME = 64, BATCH = 64 };

struct request {
    struct fi_context2 context;
    bool is_done;
    int error;
    size_t len;
};

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
// Of an inject, which has no request to report it in.
static int stray_error;

static fault checked(ssize_t code) { return code < 0 ? fi_strerror(-code) : NULL; }

static void read_queue(int milliseconds) {
    struct fi_cq_tagged_entry entries[BATCH];
    ssize_t count = milliseconds ? fi_cq_sread(cq, entries, BATCH, NULL, milliseconds)
                                 : fi_cq_read(cq, entries, BATCH);
    for (ssize_t i = 0; i < count; i++) {
        struct request *request = entries[i].op_context;
        if (request->is_done) abort();
        request->is_done = true;
        request->len = entries[i].len;
    }
    struct fi_cq_err_entry entry = {0};
    if (count != -FI_EAVAIL || fi_cq_readerr(cq, &entry, 0) != 1) return;
    struct request *request = entry.op_context;
    if (!request) stray_error = entry.err;
    else if (request->is_done) abort();
    else *request = (struct request){.is_done = true, .error = entry.err};
}

#define RETRY(call)                                              \
    ({                                                           \
        ssize_t code;                                            \
        while ((code = (call)) == -FI_EAGAIN) read_queue(1);     \
        checked(code);                                           \
    })

static fault open_endpoint(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("tagwire");
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    TRY(checked(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info)));
    fi_freeinfo(hints);
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    TRY(checked(fi_fabric(info->fabric_attr, &fabric, NULL)));
    TRY(checked(fi_domain(fabric, info, &domain, NULL)));
    TRY(checked(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL)));
    TRY(checked(fi_cq_open(domain, &queue, &cq, NULL)));
    TRY(checked(fi_endpoint(domain, info, &ep, NULL)));
    TRY(checked(fi_ep_bind(ep, &av->fid, 0)));
    TRY(checked(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV)));
    return checked(fi_enable(ep));
}

static const char *address(void) {
    static char text[2 * MAX_NAME + 1];
    uint8_t name[MAX_NAME];
    size_t len = sizeof name;
    if (fi_getname(&ep->fid, name, &len)) abort();
    for (size_t i = 0; i < len; i++) sprintf(text + 2 * i, "%02x", name[i]);
    return text;
}

static fault add_peer(const char *text) {
    uint8_t name[MAX_NAME] = {0};
    fi_addr_t added;
    for (size_t i = 0; text[2 * i]; i++) sscanf(text + 2 * i, "%2hhx", &name[i]);
    return fi_av_insert(av, name, 1, &added, 0, NULL) == 1 ? NULL : "the address is refused";
}

static fault prepare(uint32_t) { return NULL; }

static fault isend(struct channel to, const void *bytes, size_t len, struct request **request) {
    *request = calloc(1, sizeof **request);
    return RETRY(fi_tsend(ep, bytes, len, NULL, to.peer, to.tag, *request));
}

static fault irecv(struct channel from, void *bytes, size_t len, struct request **request) {
    *request = calloc(1, sizeof **request);
    return RETRY(fi_trecv(ep, bytes, len, NULL, from.peer, from.tag, 0, *request));
}

static bool is_done(struct request *request) {
    read_queue(0);
    return request->is_done;
}

static void cancel(struct request *request) { fi_cancel(&ep->fid, request); }

// Returns the request's error number.
static int finish(struct request *request, size_t *len) {
    while (!request->is_done) read_queue(1000);
    int error = request->error;
    *len = request->len;
    free(request);
    return error;
}

static fault wait_for(struct request *request, size_t *len, bool *cancelled) {
    int error = finish(request, len);
    *cancelled = error == FI_ECANCELED;
    return *cancelled ? NULL : checked(-error);
}

static fault send_message(struct channel to, const void *bytes, size_t len) {
    if (len <= info->tx_attr->inject_size)
        return RETRY(fi_tinject(ep, bytes, len, to.peer, to.tag));
    struct request *request;
    TRY(isend(to, bytes, len, &request));
    return checked(-finish(request, &len));
}

static fault offer(struct channel to, const void *bytes, size_t len, bool *sent) {
    ssize_t code = fi_tinject(ep, bytes, len, to.peer, to.tag);
    *sent = code == 0;
    return code == -FI_EAGAIN ? NULL : checked(code);
}

static fault probe(struct channel from, bool *found) {
    struct request *request = calloc(1, sizeof *request);
    struct fi_msg_tagged message = {.addr = from.peer, .tag = from.tag, .context = request};
    size_t len;
    TRY(RETRY(fi_trecvmsg(ep, &message, FI_PEEK | FI_COMPLETION)));
    int error = finish(request, &len);
    *found = error == 0;
    return error == FI_ENOMSG ? NULL : checked(-error);
}

static fault close_endpoint(void) {
    struct fid *parts[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) TRY(checked(fi_close(parts[i])));
    return checked(-stray_error);
}

const struct adapter adapter = {
    open_endpoint, address, add_peer, prepare,  send_message, offer,      isend,
    irecv,         is_done, cancel,   wait_for, probe,        read_queue, close_endpoint,
};
