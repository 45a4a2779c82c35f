/* What the component's files share. They read Open MPI's objects, and leave the rest to Rust. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"
#include "opal/datatype/opal_convertor.h"

#include "rust.h"

#pragma GCC visibility push(hidden)

/* `number_of` relies on how these releases number the communicators of a session. */
#define HAS_SESSIONS (OMPI_MAJOR_VERSION >= 5 && OMPI_RELEASE_VERSION >= 7)

/* A call's usual case and its general one often share a body. The compiler trims the first by what
 * its guard has shown, and the second stays apart, so that the first has no registers to save. */
#define SHARED_BODY static inline __attribute__((always_inline))
#define GENERAL_CASE static __attribute__((noinline))

typedef mca_pml_base_send_mode_t send_mode_t;

/* component.c */

int fetch_address(ompi_proc_t *, uint8_t **address, size_t *len);

/* routes.c */

int add_comm(ompi_communicator_t *);
int del_comm(ompi_communicator_t *);
int meet_other_jobs(ompi_proc_t **, size_t count);
int learn_route(ompi_communicator_t *, int rank);

/* A communicator has a route for each rank, which names no peer until its first use. */
static inline _Atomic struct route *routes_of(ompi_communicator_t *comm)
{
    return (_Atomic struct route *) comm->c_pml_comm;
}

static inline bool find_route(ompi_communicator_t *comm, int rank, struct route *route)
{
    *route = atomic_load_explicit(&routes_of(comm)[rank], memory_order_acquire);
    return route->peer != TAGWIRE_ANY_PEER;
}

/* The number that all its ranks know a communicator by. */
static inline uint32_t number_of(const ompi_communicator_t *comm)
{
#if HAS_SESSIONS
    /* One that was made from a group has a number from the launcher instead, which it shares only
     * with an intercommunicator that was made through it. Those numbers are consecutive. */
    if (OPAL_UNLIKELY(!OMPI_COMM_IS_GLOBAL_INDEX(comm)))
        return 1u << 31 | comm->c_contextid.cid_base << 1 | (comm->c_contextid.cid_sub.u64 != 0);
#endif
#if OMPI_MAJOR_VERSION >= 5
    return comm->c_index;
#else
    return comm->c_contextid;
#endif
}

static inline int route_to(ompi_communicator_t *comm, int rank, struct route *route)
{
    if (OPAL_LIKELY(find_route(comm, rank, route))) return MPI_SUCCESS;
    int error = learn_route(comm, rank);
    find_route(comm, rank, route);
    return error;
}

static inline int route_from(ompi_communicator_t *comm, int rank, struct route *route)
{
    if (rank != MPI_ANY_SOURCE) return route_to(comm, rank, route);
    *route = (struct route) {TAGWIRE_ANY_PEER, number_of(comm)};
    return MPI_SUCCESS;
}

/* datatypes.c */

opal_convertor_t *new_convertor(void *buffer, size_t count, ompi_datatype_t *, bool for_send);
void free_convertor(opal_convertor_t *);
void rewind_convertor(opal_convertor_t *);

static inline bool has_no_gaps(const ompi_datatype_t *type)
{
    return type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS;
}

static inline bool is_contiguous(const ompi_datatype_t *type, size_t count)
{
    bool has_gaps_only_between = type->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS;
    return has_no_gaps(type) || (count == 1 && has_gaps_only_between) || count * type->super.size == 0;
}

/* Tells a transfer where its bytes are. `forget_bytes` follows, even if this fails. */
static inline int describe_bytes(struct transfer *transfer, const void *buffer, size_t count,
                                 ompi_datatype_t *type, bool for_send)
{
    transfer->start = (char *) buffer + type->super.true_lb;
    transfer->len = count * type->super.size;
    transfer->convertor = NULL;
    if (OPAL_LIKELY(is_contiguous(type, count))) return MPI_SUCCESS;
    transfer->convertor = new_convertor((void *) buffer, count, type, for_send);
    return transfer->convertor ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static inline void forget_bytes(struct transfer *transfer)
{
    if (OPAL_UNLIKELY(transfer->convertor != NULL)) free_convertor(transfer->convertor);
}

/* Sends a short message within the call if it can, and else gives TAGWIRE_NOT_YET. */
static inline int send_short(const void *buffer, size_t count, ompi_datatype_t *type, int rank,
                             int tag, send_mode_t mode, ompi_communicator_t *comm, bool is_blocking)
{
    struct route to;
    size_t len = count * type->super.size;
    if (OPAL_UNLIKELY(len > TAGWIRE_SHORT_LEN || mode == MCA_PML_BASE_SEND_SYNCHRONOUS ||
                      !has_no_gaps(type) || !find_route(comm, rank, &to)))
        return TAGWIRE_NOT_YET;
    return (is_blocking ? tagwire_pml_send_short : tagwire_pml_start_short)(
        to, tag, comm->c_my_rank, (const char *) buffer + type->super.true_lb, len);
}

/* Fills in all but the error, which MPI sets only in calls on several requests. */
static inline void fill_status(ompi_status_public_t *to, struct status from, int outcome)
{
    to->MPI_SOURCE = from.source;
    to->MPI_TAG = from.tag;
    to->_ucount = from.len;
    to->_cancelled = outcome == TAGWIRE_CANCELLED;
}

static inline int error_of(int outcome)
{
    if (OPAL_LIKELY(outcome >= 0)) return outcome;
    return outcome == TAGWIRE_TRUNCATED ? MPI_ERR_TRUNCATE : MPI_SUCCESS;
}

/* blocking.c */

int send_buffered(struct route, int tag, int rank, const struct transfer *);
int pml_send(const void *, size_t, ompi_datatype_t *, int, int, send_mode_t, ompi_communicator_t *);
int pml_recv(void *, size_t, ompi_datatype_t *, int, int, ompi_communicator_t *,
             ompi_status_public_t *);
int pml_mrecv(void *, size_t, ompi_datatype_t *, ompi_message_t **, ompi_status_public_t *);

/* requests.c */

int open_requests(void);
int close_requests(void);
int pml_start(size_t, ompi_request_t **);
int pml_isend(const void *, size_t, ompi_datatype_t *, int, int, send_mode_t, ompi_communicator_t *,
              ompi_request_t **);
int pml_isend_init(const void *, size_t, ompi_datatype_t *, int, int, send_mode_t,
                   ompi_communicator_t *, ompi_request_t **);
int pml_irecv(void *, size_t, ompi_datatype_t *, int, int, ompi_communicator_t *, ompi_request_t **);
int pml_irecv_init(void *, size_t, ompi_datatype_t *, int, int, ompi_communicator_t *,
                   ompi_request_t **);
int pml_imrecv(void *, size_t, ompi_datatype_t *, ompi_message_t **, ompi_request_t **);

/* probes.c */

int pml_iprobe(int, int, ompi_communicator_t *, int *, ompi_status_public_t *);
int pml_probe(int, int, ompi_communicator_t *, ompi_status_public_t *);
int pml_improbe(int, int, ompi_communicator_t *, int *, ompi_message_t **, ompi_status_public_t *);
int pml_mprobe(int, int, ompi_communicator_t *, ompi_message_t **, ompi_status_public_t *);
void receive_message(ompi_message_t **, struct transfer *);

#pragma GCC visibility pop
