/* How Open MPI finds, starts and ends the PML. */
#include "pml.h"

#include "ompi/mca/pml/base/base.h"
#include "ompi/runtime/params.h"

#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#define EVERY_HOST PMIX_GLOBAL
#else
#include "opal/mca/pmix/pmix.h"
#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#define EVERY_HOST OPAL_PMIX_GLOBAL
#endif

OMPI_DECLSPEC extern mca_pml_base_component_t mca_pml_tagwire_component;
static const mca_base_component_t *const name = &mca_pml_tagwire_component.pmlm_version;

static int publish_address(uint8_t address[TAGWIRE_ADDRESS_LEN])
{
    int error;
    OPAL_MODEX_SEND(error, EVERY_HOST, name, address, TAGWIRE_ADDRESS_LEN);
    return error;
}

int fetch_address(ompi_proc_t *process, uint8_t **address, size_t *len)
{
    int error;
    OPAL_MODEX_RECV(error, name, &process->super.proc_name, address, len);
    return error;
}

/* A process of our job becomes a peer on first use, so large jobs start no slower than small ones. */
static int add_procs(ompi_proc_t **processes, size_t count)
{
    int error = mca_pml_base_pml_check_selected("tagwire", processes, count);
    return error ? error : meet_other_jobs(processes, count);
}

static int del_procs(ompi_proc_t **processes, size_t count)
{
    return OMPI_SUCCESS;
}

static int enable(bool is_on)
{
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbosity)
{
    return OMPI_ERR_NOT_SUPPORTED;
}

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_progress = tagwire_pml_progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
    .pml_irecv_init = pml_irecv_init,
    .pml_irecv = pml_irecv,
    .pml_recv = pml_recv,
    .pml_isend_init = pml_isend_init,
    .pml_isend = pml_isend,
    .pml_send = pml_send,
    .pml_iprobe = pml_iprobe,
    .pml_probe = pml_probe,
    .pml_start = pml_start,
    .pml_improbe = pml_improbe,
    .pml_mprobe = pml_mprobe,
    .pml_imrecv = pml_imrecv,
    .pml_mrecv = pml_mrecv,
    .pml_dump = dump,
    .pml_max_contextid = INT_MAX,
    .pml_max_tag = INT_MAX,
#if HAS_SESSIONS
    .pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
};

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool mpi_threads)
{
    opal_process_name_t own = ompi_proc_local()->super.proc_name;
    tagwire_pml_introduce(own.jobid, own.vpid);
#if OPAL_ENABLE_FT_MPI
    /* It would read our requests as if they were those of Open MPI's own PMLs. */
    if (ompi_ftmpi_enabled) {
        tagwire_pml_fail("the PML does not offer Open MPI's fault tolerance (--with-ft)");
        return NULL;
    }
#endif
    uint8_t address[TAGWIRE_ADDRESS_LEN];
    if (!tagwire_pml_open(address)) return NULL;
    if (publish_address(address) != OMPI_SUCCESS) {
        tagwire_pml_fail("the launcher did not take this rank's address");
        tagwire_pml_close();
        return NULL;
    }
    /* Open MPI tries us only when the user has named us. */
    *priority = 100;
    return &module;
}

static int finalize(void)
{
    tagwire_pml_close();
    return OMPI_SUCCESS;
}

mca_pml_base_component_t mca_pml_tagwire_component = {
    .pmlm_version = {
        PML_VERSION,
        .mca_component_name = "tagwire",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_open_component = open_requests,
        .mca_close_component = close_requests,
    },
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};

/* Gives the cause an error code of its own, which MPI_Error_string and the fatal handler explain. */
int tagwire_ompi_error_code(const char *cause)
{
    int has_begun, has_ended, code;
    PMPI_Initialized(&has_begun);
    PMPI_Finalized(&has_ended);
    if (!cause || !has_begun || has_ended || PMPI_Add_error_code(MPI_ERR_OTHER, &code))
        return MPI_ERR_OTHER;
    char text[MPI_MAX_ERROR_STRING];
    snprintf(text, sizeof text, "MPI_ERR_OTHER: tagwire: %s", cause);
    PMPI_Add_error_string(code, text);
    return code;
}
