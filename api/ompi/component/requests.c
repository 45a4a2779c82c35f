/* Requests: nonblocking and persistent sends and receives. */
#include "pml.h"

struct request {
    ompi_request_t super;
    /* The program's handle and a transfer under way each count as one. The last recycles it. */
    int32_t holders;
    bool is_send;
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

static inline void recycle(struct request *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    forget_bytes(&request->transfer);
    OMPI_REQUEST_FINI(&request->super);
    OPAL_THREAD_LOCK(&pool_lock);
    request->next_free = free_requests;
    free_requests = request;
    OPAL_THREAD_UNLOCK(&pool_lock);
    OBJ_RELEASE(comm);
}

static int free_request(ompi_request_t **handle)
{
    struct request *request = (struct request *) *handle;
    *handle = MPI_REQUEST_NULL;
    if (add_holders(request, -1) == 0) recycle(request);
    return OMPI_SUCCESS;
}

/* As under Open MPI's own PMLs, a send always goes on. */
static int cancel_request(ompi_request_t *handle, int unused)
{
    struct request *request = (struct request *) handle;
    if (!request->is_send && !REQUEST_COMPLETE(handle)) tagwire_pml_cancel(&request->transfer);
    return OMPI_SUCCESS;
}

/* A callback of Open MPI's may free the request or start it again before this returns. */
static void end_request(struct transfer *transfer, struct status status, int outcome)
{
    struct request *request = request_of(transfer);
    fill_status(&request->super.req_status, status, outcome);
    request->super.req_status.MPI_ERROR = error_of(outcome);
    ompi_request_complete(&request->super, true);
    if (OPAL_UNLIKELY(add_holders(request, -1) == 0)) recycle(request);
}

static __attribute__((noinline)) void grow_pool(void)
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
        request->next_free = free_requests;
        free_requests = request;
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
static inline __attribute__((always_inline)) struct request *
new_request(const void *buffer, size_t count, ompi_datatype_t *type, ompi_communicator_t *comm,
            bool is_send, bool is_persistent)
{
    OPAL_THREAD_LOCK(&pool_lock);
    if (OPAL_UNLIKELY(!free_requests)) grow_pool();
    struct request *request = free_requests;
    if (request) free_requests = request->next_free;
    OPAL_THREAD_UNLOCK(&pool_lock);
    if (!request) return NULL;

    /* While it is held, no new communicator gets its number. */
    OBJ_RETAIN(comm);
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

/* Gives the program the request, unless `error` says that its transfer never started. */
static inline int hand_over(struct request *request, int error, ompi_request_t **handle)
{
    if (OPAL_UNLIKELY(error))
        recycle(request);
    else
        *handle = &request->super;
    return error;
}

static int start_send(struct request *request)
{
    struct transfer *transfer = &request->transfer;
    int rank = request->super.req_mpi_object.comm->c_my_rank;
    if (request->mode != MCA_PML_BASE_SEND_BUFFERED)
        return tagwire_pml_send(request->route, request->tag, rank, transfer,
                                request->mode == MCA_PML_BASE_SEND_SYNCHRONOUS);
    int error = send_buffered(request->route, request->tag, rank, transfer);
    if (!error) end_request(transfer, (struct status) {transfer->len, rank, request->tag}, 0);
    return error;
}

static int new_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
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
    return hand_over(request, is_persistent ? MPI_SUCCESS : start_send(request), handle);
}

int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    int outcome = send_short(buffer, count, type, rank, tag, mode, comm);
    if (OPAL_UNLIKELY(outcome == TAGWIRE_NOT_YET))
        return new_send(buffer, count, type, rank, tag, mode, comm, false, handle);
    /* Sends that have ended share Open MPI's request that is always complete. */
    *handle = &ompi_request_empty;
    return outcome;
}

int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    return new_send(buffer, count, type, rank, tag, mode, comm, true, handle);
}

int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              ompi_communicator_t *comm, ompi_request_t **handle)
{
    struct route from;
    int error = route_from(comm, rank, &from);
    if (OPAL_UNLIKELY(error)) return error;
    struct request *request = new_request(buffer, count, type, comm, false, false);
    if (OPAL_UNLIKELY(!request)) return MPI_ERR_NO_MEM;
    return hand_over(request, tagwire_pml_receive(from, tag, &request->transfer), handle);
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
    return hand_over(request, MPI_SUCCESS, handle);
}

int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
               ompi_request_t **handle)
{
    struct request *request = new_request(buffer, count, type, (*message)->comm, false, false);
    if (!request) return MPI_ERR_NO_MEM;
    bool is_own = (*message)->peer == (*message)->comm->c_my_rank;
    int error = receive_message(message, &request->transfer);
    /* As under Open MPI's own PMLs, a rank's message to itself is received within the call. */
    while (!error && is_own && !REQUEST_COMPLETE(&request->super) && tagwire_pml_progress()) {}
    return hand_over(request, error, handle);
}

/* MPI_Startall drops what this returns, so a request that cannot start ends with the error. */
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
        int error = request->is_send ? start_send(request)
                                     : tagwire_pml_receive(request->route, request->tag, transfer);
        if (error) end_request(transfer, (struct status) {0, MPI_ANY_SOURCE, MPI_ANY_TAG}, error);
    }
    return OMPI_SUCCESS;
}
