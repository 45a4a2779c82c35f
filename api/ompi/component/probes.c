/* Probes, and the messages that matched probes claim. */
#include "pml.h"

#include "opal/runtime/opal_progress.h"

/* Looks once, or until there is a message if `matched` is null. `claim` may be null too. */
static inline int probe(int rank, int tag, ompi_communicator_t *comm, int *matched, uint64_t *claim,
                        struct status *found, ompi_status_public_t *status)
{
    struct route from;
    int outcome = route_from(comm, rank, &from);
    if (!outcome && (claim || !tagwire_pml_probe_ahead(from, tag, found)))
        outcome = tagwire_pml_probe(from, tag, found, claim);
    for (bool may_look = true; outcome == TAGWIRE_NOT_YET && may_look; may_look = !matched) {
        opal_progress();
        outcome = tagwire_pml_probe(from, tag, found, claim);
    }
    if (matched) *matched = outcome == TAGWIRE_DONE;
    if (outcome == TAGWIRE_DONE && status != MPI_STATUS_IGNORE) fill_status(status, *found, outcome);
    return outcome;
}

int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *matched,
               ompi_status_public_t *status)
{
    struct status found;
    return error_of(probe(rank, tag, comm, matched, NULL, &found, status));
}

int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return pml_iprobe(rank, tag, comm, NULL, status);
}

int pml_improbe(int rank, int tag, ompi_communicator_t *comm, int *matched, ompi_message_t **handle,
                ompi_status_public_t *status)
{
    *handle = MPI_MESSAGE_NULL;
    /* Allocated first, since a claimed message cannot be put back. */
    ompi_message_t *message = ompi_message_alloc();
    if (!message) return MPI_ERR_NO_MEM;
    uint64_t claim;
    struct status found;
    int outcome = probe(rank, tag, comm, matched, &claim, &found, status);
    if (outcome != TAGWIRE_DONE) {
        ompi_message_return(message);
        return error_of(outcome);
    }
    _Static_assert(sizeof message->req_ptr == sizeof claim, "a claim must fit in a pointer");
    OBJ_RETAIN(comm);
    message->comm = comm;
    message->req_ptr = (void *) claim;
    message->peer = found.source;
    message->count = found.len;
    *handle = message;
    return MPI_SUCCESS;
}

int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **handle,
               ompi_status_public_t *status)
{
    return pml_improbe(rank, tag, comm, NULL, handle, status);
}

/* Starts the receive of a claimed message, and frees its handle. */
void receive_message(ompi_message_t **handle, struct transfer *transfer)
{
    ompi_message_t *message = *handle;
    tagwire_pml_receive_claimed((uint64_t) message->req_ptr, transfer);
    OBJ_RELEASE(message->comm);
    ompi_message_return(message);
    *handle = MPI_MESSAGE_NULL;
}
