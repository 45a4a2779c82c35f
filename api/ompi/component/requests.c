/* Requests: nonblocking and persistent sends and receives. */
#include "pml.h"

struct request {
    ompi_request_t super;
    /* The program's handle and a transfer under way each count as one. The last recycles it. */
    int32_t holders;
    /* As wide as its neighbour, so that one store sets both. */
    int32_t is_send;
    struct transfer transfer;
    struct request *next_free;

    /* What `start` needs. */
    struct route route;
    int tag;
    send_mode_t mode;
};

struct block {
    struct block *next;
    struct request requests[64];
};

static opal_mutex_t pool_lock;
static struct block *blocks;
static struct request *free_requests;

static struct request *request_of(struct transfer *transfer)
{
    return (struct request *) ((char *) transfer - offsetof(struct request, transfer));
}

static inline int32_t add_holders(struct request *request, int32_t change)
{
    if (OPAL_UNLIKELY(opal_using_threads()))
        return __atomic_add_fetch(&request->holders, change, __ATOMIC_ACQ_REL);
    return request->holders += change;
}

/* For when there is no other thread. Open MPI declares the count volatile, which costs loads. */
static inline int32_t *references_to(ompi_communicator_t *comm)
{
    return (int32_t *) &((opal_object_t *) comm)->obj_reference_count;
}

static inline void add_to_pool(struct request *request)
{
    request->next_free = free_requests;
    free_requests = request;
}

static void recycle(struct request *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    forget_bytes(&request->transfer);
    OMPI_REQUEST_FINI(&request->super);
    OPAL_THREAD_LOCK(&pool_lock);
    add_to_pool(request);
    OPAL_THREAD_UNLOCK(&pool_lock);
    OBJ_RELEASE(comm);
}

GENERAL_CASE int let_go(struct request *request)
{
    if (add_holders(request, -1) == 0) recycle(request);
    return OMPI_SUCCESS;
}

static int free_request(ompi_request_t **handle)
{
    struct request *request = (struct request *) *handle;
    int32_t *references = references_to(request->super.req_mpi_object.comm);
    *handle = MPI_REQUEST_NULL;
    if (OPAL_UNLIKELY(opal_using_threads() || request->holders > 1 || request->transfer.convertor ||
                      request->super.req_f_to_c_index != MPI_UNDEFINED || *references == 1))
        return let_go(request);
    --*references;
    request->super.req_state = OMPI_REQUEST_INVALID;
    add_to_pool(request);
    return OMPI_SUCCESS;
}

/* As under Open MPI's own PMLs, a send always goes on. */
static int cancel_request(ompi_request_t *handle, int unused)
{
    struct request *request = (struct request *) handle;
    if (!request->is_send && !REQUEST_COMPLETE(handle)) tagwire_pml_cancel(&request->transfer);
    return OMPI_SUCCESS;
}

/* A callback of Open MPI's, or another thread, may free the request or start it again meanwhile. */
GENERAL_CASE void complete_and_let_go(struct request *request, struct status status, int outcome)
{
    /* The callbacks of osc/pt2pt tell from a send's tag which kind of epoch it belongs to. */
    if (request->is_send) status.tag = request->tag;
    fill_status(&request->super.req_status, status, outcome);
    request->super.req_status.MPI_ERROR = error_of(outcome);
    ompi_request_complete(&request->super, true);
    let_go(request);
}

static void end_request(struct transfer *transfer, struct status status, int outcome)
{
    struct request *request = request_of(transfer);
    if (OPAL_UNLIKELY(outcome != TAGWIRE_DONE || opal_using_threads() || request->holders == 1 ||
                      request->super.req_complete_cb))
        return complete_and_let_go(request, status, outcome);
    request->holders--;
    fill_status(&request->super.req_status, status, TAGWIRE_DONE);
    /* This is all that `ompi_request_complete` does for a success, with no thread and no callback. */
    ompi_wait_sync_t *waiter = (ompi_wait_sync_t *) request->super.req_complete;
    request->super.req_complete = REQUEST_COMPLETED;
    if (waiter != REQUEST_PENDING) wait_sync_update(waiter, 1, OMPI_SUCCESS);
}

GENERAL_CASE void grow_pool(void)
{
    struct block *block = malloc(sizeof *block);
    if (!block) return;
    block->next = blocks;
    blocks = block;
    for (size_t i = sizeof block->requests / sizeof *block->requests; i-- > 0;) {
        struct request *request = &block->requests[i];
        OBJ_CONSTRUCT(&request->super, ompi_request_t);
        request->super.req_type = OMPI_REQUEST_PML;
        request->super.req_start = pml_start;
        request->super.req_free = free_request;
        request->super.req_cancel = cancel_request;
        request->transfer.on_end = end_request;
        add_to_pool(request);
    }
}

int open_requests(void)
{
    OBJ_CONSTRUCT(&pool_lock, opal_mutex_t);
    return OMPI_SUCCESS;
}

int close_requests(void)
{
    for (struct block *next; blocks; blocks = next) {
        next = blocks->next;
        free(blocks);
    }
    free_requests = NULL;
    OBJ_DESTRUCT(&pool_lock);
    return OMPI_SUCCESS;
}

/* A persistent request begins inactive, and any other as if its transfer had started. */
SHARED_BODY struct request *new_request(const void *buffer, size_t count, ompi_datatype_t *type,
                                        ompi_communicator_t *comm, bool is_send, bool is_persistent)
{
    OPAL_THREAD_LOCK(&pool_lock);
    if (OPAL_UNLIKELY(!free_requests)) grow_pool();
    struct request *request = free_requests;
    if (request) free_requests = request->next_free;
    OPAL_THREAD_UNLOCK(&pool_lock);
    if (!request) return NULL;

    /* While it is held, no new communicator gets its number. */
    if (OPAL_UNLIKELY(opal_using_threads())) {
        OBJ_RETAIN(comm);
    } else {
        ++*references_to(comm);
    }
    request->super.req_mpi_object.comm = comm;
    request->super.req_persistent = is_persistent;
    request->super.req_state = is_persistent ? OMPI_REQUEST_INACTIVE : OMPI_REQUEST_ACTIVE;
    request->super.req_complete = is_persistent ? REQUEST_COMPLETED : REQUEST_PENDING;
    request->super.req_complete_cb = NULL;
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    request->is_send = is_send;
    request->holders = is_persistent ? 1 : 2;
    if (OPAL_LIKELY(!describe_bytes(&request->transfer, buffer, count, type, is_send)))
        return request;
    recycle(request);
    return NULL;
}

static void start_send(struct request *request)
{
    struct transfer *transfer = &request->transfer;
    int rank = request->super.req_mpi_object.comm->c_my_rank, tag = request->tag;
    if (request->mode == MCA_PML_BASE_SEND_BUFFERED)
        end_request(transfer, (struct status) {transfer->len, rank, tag},
                    send_buffered(request->route, tag, rank, transfer));
    else
        tagwire_pml_send(request->route, tag, rank, transfer,
                         request->mode == MCA_PML_BASE_SEND_SYNCHRONOUS);
}

SHARED_BODY int new_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                         send_mode_t mode, ompi_communicator_t *comm, bool is_persistent,
                         ompi_request_t **handle)
{
    struct route to;
    int error = route_to(comm, rank, &to);
    if (error) return error;
    struct request *request = new_request(buffer, count, type, comm, true, is_persistent);
    if (!request) return MPI_ERR_NO_MEM;
    request->route = to;
    request->tag = tag;
    request->mode = mode;
    *handle = &request->super;
    if (!is_persistent) start_send(request);
    return MPI_SUCCESS;
}

GENERAL_CASE int send_by_request(const void *buffer, size_t count, ompi_datatype_t *type, int rank,
                                 int tag, send_mode_t mode, ompi_communicator_t *comm,
                                 ompi_request_t **handle)
{
    return new_send(buffer, count, type, rank, tag, mode, comm, false, handle);
}

int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    int outcome = send_short(buffer, count, type, rank, tag, mode, comm, false);
    if (OPAL_UNLIKELY(outcome == TAGWIRE_NOT_YET))
        return send_by_request(buffer, count, type, rank, tag, mode, comm, handle);
    /* Sends that have ended share Open MPI's request that is always complete. */
    *handle = &ompi_request_empty;
    return outcome;
}

int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    return new_send(buffer, count, type, rank, tag, mode, comm, true, handle);
}

SHARED_BODY int start_receive(void *buffer, size_t count, ompi_datatype_t *type, struct route from,
                              int tag, ompi_communicator_t *comm, ompi_request_t **handle)
{
    struct request *request = new_request(buffer, count, type, comm, false, false);
    if (!request) return MPI_ERR_NO_MEM;
    *handle = &request->super;
    return tagwire_pml_receive(from, tag, &request->transfer);
}

GENERAL_CASE int receive_anyhow(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                                ompi_communicator_t *comm, ompi_request_t **handle)
{
    struct route from;
    int error = route_from(comm, rank, &from);
    return error ? error : start_receive(buffer, count, type, from, tag, comm, handle);
}

int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              ompi_communicator_t *comm, ompi_request_t **handle)
{
    struct route from;
    if (OPAL_UNLIKELY(rank == MPI_ANY_SOURCE || !find_route(comm, rank, &from) ||
                      !has_no_gaps(type) || opal_using_threads() || !free_requests))
        return receive_anyhow(buffer, count, type, rank, tag, comm, handle);
    return start_receive(buffer, count, type, from, tag, comm, handle);
}

int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   ompi_communicator_t *comm, ompi_request_t **handle)
{
    struct route from;
    int error = route_from(comm, rank, &from);
    if (error) return error;
    struct request *request = new_request(buffer, count, type, comm, false, true);
    if (!request) return MPI_ERR_NO_MEM;
    request->route = from;
    request->tag = tag;
    *handle = &request->super;
    return MPI_SUCCESS;
}

int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
               ompi_request_t **handle)
{
    struct request *request = new_request(buffer, count, type, (*message)->comm, false, false);
    if (!request) return MPI_ERR_NO_MEM;
    bool is_own = (*message)->peer == (*message)->comm->c_my_rank;
    receive_message(message, &request->transfer);
    /* As under Open MPI's own PMLs, a rank's message to itself is received within the call. */
    while (is_own && !REQUEST_COMPLETE(&request->super) && tagwire_pml_progress()) {}
    *handle = &request->super;
    return MPI_SUCCESS;
}

int pml_start(size_t count, ompi_request_t **handles)
{
    for (size_t i = 0; i < count; i++) {
        if (!handles[i] || handles[i]->req_start != pml_start) continue;
        struct request *request = (struct request *) handles[i];
        struct transfer *transfer = &request->transfer;
        if (transfer->convertor) rewind_convertor(transfer->convertor);
        request->super.req_state = OMPI_REQUEST_ACTIVE;
        request->super.req_complete = REQUEST_PENDING;
        request->super.req_status.MPI_ERROR = MPI_SUCCESS;
        add_holders(request, 1);
        if (request->is_send)
            start_send(request);
        else
            tagwire_pml_receive(request->route, request->tag, transfer);
    }
    return OMPI_SUCCESS;
}
