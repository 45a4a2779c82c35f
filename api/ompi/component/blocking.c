/* The calls that need no request: blocking sends and receives, and buffered sends. */
#include "pml.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

/* A transfer on the stack of the call that waits for it. */
struct awaited {
    struct transfer transfer;
    ompi_status_public_t *status;
    int error;
    atomic_bool has_ended;
};

static void end_awaited(struct transfer *transfer, struct status status, int outcome)
{
    struct awaited *awaited = (struct awaited *) transfer;
    if (awaited->status != MPI_STATUS_IGNORE) fill_status(awaited->status, status, outcome);
    awaited->error = error_of(outcome);
    atomic_store_explicit(&awaited->has_ended, true, memory_order_release);
}

static inline int prepare(struct awaited *awaited, const void *buffer, size_t count,
                          ompi_datatype_t *type, bool for_send, ompi_status_public_t *status)
{
    awaited->transfer.on_end = end_awaited;
    awaited->status = status;
    atomic_init(&awaited->has_ended, false);
    return describe_bytes(&awaited->transfer, buffer, count, type, for_send);
}

static inline int await(struct awaited *awaited)
{
    if (!atomic_load_explicit(&awaited->has_ended, memory_order_acquire))
        tagwire_pml_wait(&awaited->has_ended);
    forget_bytes(&awaited->transfer);
    return awaited->error;
}

/* Nobody is left to hear of a failure, but its cause has been printed. */
static void end_buffered(struct transfer *copy, struct status status, int outcome)
{
    mca_pml_base_bsend_request_free(copy->start);
    free(copy);
    tagwire_pml_count_buffered(-1);
}

/* Sends a copy in the buffer that the program has attached. */
int send_buffered(struct route to, int tag, int rank, const struct transfer *original)
{
    size_t len = original->len;
    struct transfer *copy = malloc(sizeof *copy);
    if (!copy) return MPI_ERR_NO_MEM;
    /* A failed attempt makes progress, which may free room. */
    void *start = mca_pml_base_bsend_request_alloc_buf(len ? len : 1);
    if (!start) start = mca_pml_base_bsend_request_alloc_buf(len ? len : 1);
    if (!start) {
        free(copy);
        return MPI_ERR_BUFFER;
    }
    if (original->convertor)
        tagwire_ompi_pack(original->convertor, start, len);
    else if (len)
        memcpy(start, original->start, len);
    *copy = (struct transfer) {.start = start, .len = len, .on_end = end_buffered};
    tagwire_pml_send(to, tag, rank, copy, false);
    tagwire_pml_count_buffered(1);
    return MPI_SUCCESS;
}

GENERAL_CASE int send_and_wait(const void *buffer, size_t count, ompi_datatype_t *type, int rank,
                               int tag, send_mode_t mode, ompi_communicator_t *comm)
{
    struct route to;
    int error = route_to(comm, rank, &to);
    if (error) return error;
    struct awaited send;
    error = prepare(&send, buffer, count, type, true, MPI_STATUS_IGNORE);
    if (error) return error;
    if (mode == MCA_PML_BASE_SEND_BUFFERED) {
        error = send_buffered(to, tag, comm->c_my_rank, &send.transfer);
        forget_bytes(&send.transfer);
        return error;
    }
    bool synchronous = mode == MCA_PML_BASE_SEND_SYNCHRONOUS;
    /* Another thread may free the communicator while we wait. */
    bool is_to_self = rank == comm->c_my_rank;
    tagwire_pml_send(to, tag, comm->c_my_rank, &send.transfer, synchronous);
    error = await(&send);
    /* As under Open MPI's own PMLs, a rank that has sent to itself finds the receive complete. */
    if (is_to_self) tagwire_pml_progress();
    return error;
}

int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             send_mode_t mode, ompi_communicator_t *comm)
{
    int outcome = send_short(buffer, count, type, rank, tag, mode, comm, true);
    if (OPAL_LIKELY(outcome != TAGWIRE_NOT_YET)) return outcome;
    return send_and_wait(buffer, count, type, rank, tag, mode, comm);
}

GENERAL_CASE int receive_and_wait(void *buffer, size_t count, ompi_datatype_t *type, int rank,
                                  int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    struct route from;
    struct awaited receive;
    int error = route_from(comm, rank, &from);
    if (!error) error = prepare(&receive, buffer, count, type, false, status);
    if (error) return error;
    tagwire_pml_receive_awaited(from, tag, &receive.transfer);
    return await(&receive);
}

int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             ompi_communicator_t *comm, ompi_status_public_t *status)
{
    struct status found;
    struct route from;
    if (rank == MPI_ANY_SOURCE || !find_route(comm, rank, &from) || !has_no_gaps(type) ||
        !tagwire_pml_receive_ahead(from, tag,
                                   (char *) buffer + type->super.true_lb, count * type->super.size, &found))
        return receive_and_wait(buffer, count, type, rank, tag, comm, status);
    if (status != MPI_STATUS_IGNORE) fill_status(status, found, TAGWIRE_DONE);
    return MPI_SUCCESS;
}

int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
              ompi_status_public_t *status)
{
    struct awaited receive;
    int error = prepare(&receive, buffer, count, type, false, status);
    if (error) return error;
    receive_message(message, &receive.transfer);
    return await(&receive);
}
