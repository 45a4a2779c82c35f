/* From a communicator and a rank to a peer. */
#include "pml.h"

#include "ompi/proc/proc.h"

int add_comm(ompi_communicator_t *comm)
{
    /* The remote group of an intracommunicator is its own. */
    size_t count = ompi_group_size(comm->c_remote_group);
    comm->c_pml_comm = calloc(count, sizeof *routes_of(comm));
    if (!comm->c_pml_comm) return OMPI_ERR_OUT_OF_RESOURCE;
    for (size_t rank = 0; rank < count; rank++)
        atomic_init(&routes_of(comm)[rank], (struct route) {.peer = TAGWIRE_ANY_PEER});
    return OMPI_SUCCESS;
}

int del_comm(ompi_communicator_t *comm)
{
    /* The numbers of a session's communicators are not used again. */
    if (comm->c_pml_comm && !(number_of(comm) >> 31)) tagwire_pml_discard_all(number_of(comm));
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}

static int fail_for(ompi_proc_t *process, const char *cause)
{
    char text[MPI_MAX_ERROR_STRING];
    snprintf(text, sizeof text, "process %s %s", OMPI_NAME_PRINT(&process->super.proc_name), cause);
    return tagwire_pml_fail(text);
}

static int peer_of(ompi_proc_t *process, uint32_t *peer)
{
    opal_process_name_t name = process->super.proc_name;
    uint64_t key = (uint64_t) name.jobid << 32 | name.vpid;
    if (tagwire_pml_find_peer(key, peer)) return MPI_SUCCESS;

    if (process->super.proc_arch != ompi_proc_local()->super.proc_arch)
        return fail_for(process, "has another architecture, and the PML converts no data");
    uint8_t *address;
    size_t len;
    if (fetch_address(process, &address, &len) != OMPI_SUCCESS)
        return fail_for(process, "has published no address: does it run with OMPI_MCA_pml=tagwire?");
    int error = tagwire_pml_add_peer(key, address, len, peer);
    free(address);
    return error;
}

/* The address of a process in another job goes with that job, which may end before we first name
 * the process in a receive. */
int meet_other_jobs(ompi_proc_t **processes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t peer;
        bool is_ours = processes[i]->super.proc_name.jobid == ompi_proc_local()->super.proc_name.jobid;
        if (!is_ours && peer_of(processes[i], &peer)) return OMPI_ERR_UNREACH;
    }
    return OMPI_SUCCESS;
}

/* Threads that race here store the same route. */
int learn_route(ompi_communicator_t *comm, int rank)
{
    struct route route = {.communicator = number_of(comm)};
    int error = peer_of(ompi_comm_peer_lookup(comm, rank), &route.peer);
    if (error) return error;
    atomic_store_explicit(&routes_of(comm)[rank], route, memory_order_release);
    return MPI_SUCCESS;
}
