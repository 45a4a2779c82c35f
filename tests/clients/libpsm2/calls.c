/* Makes the calls that move no message, rightly and wrongly, and writes the answers to trace.0.
 * It leaves out what depends on the library, such as ids, and where the real one crashes
 * or departs from its header; promises.c has those. */
#include "harness.h"

static FILE *trace;

#define SHOW(expression) fprintf(trace, "%s = %lld\n", #expression, (long long)(expression))

static psm2_error_t on_error(psm2_ep_t ep, const psm2_error_t error, const char *text,
                             psm2_error_token_t token)
{
    fprintf(trace, "handler: endpoint %d error %d text %d token %d\n",
            !!ep, error, !!*text, !!token);
    return error;
}

static psm2_error_t forgive(psm2_ep_t ep, const psm2_error_t error, const char *text,
                            psm2_error_token_t token)
{
    on_error(ep, error, text, token);
    return PSM2_OK_NO_PROGRESS;
}

static int ignore(psm2_am_token_t token, psm2_amarg_t *args, int count, void *payload, uint32_t len)
{
    (void)token, (void)args, (void)count, (void)payload, (void)len;
    return 0;
}

static void before_init(void)
{
    struct psm2_ep_open_opts options;
    psm2_uuid_t keys[2];
    uint32_t units;
    SHOW(psm2_get_capability_mask(~0ull));
    SHOW(psm2_get_capability_mask(PSM2_LIB_REFCOUNT_CAP | 64));
    SHOW(psm2_ep_open_opts_get_defaults(&options));
    SHOW(psm2_error_register_handler(NULL, on_error));
    SHOW(psm2_ep_num_devunits(&units));
    SHOW(psm2_finalize());
    psm2_uuid_generate(keys[0]);
    psm2_uuid_generate(keys[1]);
    SHOW(memcmp(keys[0], keys[1], sizeof *keys) != 0);
    for (int code = 0; code <= PSM2_ERROR_LAST; code++) SHOW(*psm2_error_get_string(code) != 0);

    int major = 3, minor = 0;
    SHOW(psm2_init(&major, &minor));
    for (int asked = 1; asked <= 2; asked++) {
        major = asked;
        SHOW(psm2_init(&major, &minor));
        SHOW(major << 8 | minor);
    }
    SHOW(psm2_finalize());
}

static void before_open(void)
{
    struct psm2_ep_open_opts defaults, options;
    psm2_ep_t ep;
    psm2_epid_t id;
    SHOW(psm2_ep_open_opts_get_defaults(&defaults));
    SHOW(defaults.timeout), SHOW(defaults.unit), SHOW(defaults.affinity), SHOW(defaults.shm_mbytes);
    SHOW(defaults.sendbufs_num), SHOW(defaults.network_pkey), SHOW(defaults.port);
    SHOW(defaults.outsl), SHOW(defaults.service_id), SHOW(defaults.path_res_type);
    SHOW(defaults.senddesc_num), SHOW(defaults.imm_size);
#define OPEN_WITH(choice) \
    (options = defaults, options.choice, psm2_ep_open(JOB_KEY, &options, &ep, &id))
    SHOW(OPEN_WITH(timeout = -2));
    SHOW(OPEN_WITH(affinity = 3));
    SHOW(OPEN_WITH(port = 2));
    SHOW(OPEN_WITH(outsl = 32));
    SHOW(psm2_ep_query(&(int){1}, &(psm2_epinfo_t){0}));
    SHOW(psm2_ep_epid_lookup(1, &(psm2_epconn_t){0}));
}

static void identities(endpoint own, psm2_epaddr_t self)
{
    psm2_epinfo_t infos[2];
    psm2_epconn_t found;
    psm2_epid_t id;
    int count = 2, shares;
    SHOW(psm2_ep_query(&(int){0}, infos));
    SHOW(psm2_ep_query(&count, infos));
    SHOW(count), SHOW(infos->ep == own.ep), SHOW(infos->epid == own.id);
    SHOW(memcmp(infos->uuid, JOB_KEY, sizeof JOB_KEY));
    fprintf(trace, "%s\n", infos->uuid_str);
    SHOW(connect_to(own, own.id) == self);
    SHOW(psm2_ep_epid_lookup(own.id, &found));
    SHOW(found.addr == self && found.ep == own.ep && found.mq == own.mq);
    SHOW(psm2_ep_epid_lookup2(own.ep, own.id, &found));
    SHOW(psm2_ep_epid_lookup(~own.id, &found));
    SHOW(psm2_ep_epid_lookup2(own.ep, ~own.id, &found));
    SHOW(psm2_ep_epid_lookup2(own.ep, own.id, NULL));
    SHOW(psm2_epaddr_to_epid(self, &id)), SHOW(id == own.id);
    SHOW(psm2_epaddr_to_epid(NULL, &id)), SHOW(psm2_epaddr_to_epid(self, NULL));
    SHOW(psm2_ep_epid_share_memory(own.ep, own.id, &shares)), SHOW(shares);
    SHOW(psm2_epid_port(own.id) == psm2_epid_context(own.id));
    SHOW(psm2_map_nid_hostname(1, &(uint64_t){psm2_epid_nid(own.id)}, &(const char *){"here"}));
    SHOW(psm2_map_nid_hostname(1, NULL, NULL));

    psm2_error_t errors[2] = {77, 77};
    psm2_epaddr_t addresses[2] = {0};
    psm2_epid_t ids[2] = {12345, own.id};
    SHOW(psm2_ep_connect(own.ep, 0, ids, NULL, errors, addresses, SECOND));
    SHOW(psm2_ep_connect(own.ep, 2, ids, (int[]){0, 1}, errors, addresses, SECOND));
    SHOW(errors[0]), SHOW(errors[1]), SHOW(addresses[0]), SHOW(addresses[1] == self);
}

static void options(endpoint own, psm2_epaddr_t self)
{
    uint32_t value;
    uint64_t len = 4;
    void *context;
    SHOW(psm2_epaddr_getctxt(self));
    psm2_epaddr_setctxt(self, (void *)41);
    psm2_epaddr_setlabel(self, "me");
    SHOW(psm2_epaddr_getctxt(self));
    SHOW(psm2_setopt(PSM2_COMPONENT_CORE, self, PSM2_CORE_OPT_EP_CTXT, (void *)42, 8));
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, self, PSM2_CORE_OPT_EP_CTXT, &context, &(uint64_t){8}));
    SHOW(context);
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, NULL, PSM2_CORE_OPT_DEBUG, &value, &len)), SHOW(value);
    SHOW(psm2_setopt(PSM2_COMPONENT_CORE, NULL, PSM2_CORE_OPT_DEBUG, &value, 1));
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, NULL, 0x999, &value, &len));
    SHOW(psm2_getopt(9, NULL, PSM2_CORE_OPT_DEBUG, &value, &len));
    for (int option = PSM2_AM_OPT_FRAG_SZ; option <= PSM2_AM_OPT_HANDLERS; option++)
        SHOW(psm2_getopt(PSM2_COMPONENT_AM, NULL, option, &value, &len)), SHOW(value);
    for (int option = PSM2_MQ_RNDV_HFI_SZ; option <= PSM2_MQ_RNDV_SHM_SZ; option++) {
        SHOW(psm2_mq_setopt(own.mq, option, &(uint32_t){option}));
        SHOW(psm2_getopt(PSM2_COMPONENT_MQ, own.mq, option, &value, &len)), SHOW(value);
        SHOW(psm2_mq_init(own.ep, 0, &(struct psm2_optkey){option, &(uint32_t){99}}, 1, &own.mq));
        SHOW(psm2_mq_getopt(own.mq, option, &value)), SHOW(value);
    }
    SHOW(psm2_mq_setopt(own.mq, PSM2_MQ_MAX_SYSBUF_MBYTES, &value));
    SHOW(psm2_mq_getopt(own.mq, 0x999, &value));
}

static void queries(endpoint own, psm2_epaddr_t self)
{
    uint32_t value;
    psm2_info_query_arg_t link[] = {{.mq = own.mq}, {.epaddr = self}};
    SHOW(psm2_info_query(PSM2_INFO_QUERY_NUM_UNITS, &value, 0, NULL)), SHOW(value);
    SHOW(psm2_info_query(PSM2_INFO_QUERY_NUM_PORTS, &value, 0, NULL)), SHOW(value);
    SHOW(psm2_info_query(PSM2_INFO_QUERY_FEATURE_MASK, &value, 0, NULL)), SHOW(value);
    SHOW(psm2_info_query(PSM2_INFO_QUERY_CONFIG, &value, 2, link)), SHOW(value);
    SHOW(psm2_info_query(PSM2_INFO_QUERY_CONFIG, &value, 1, link));
    SHOW(psm2_info_query(PSM2_INFO_QUERY_LAST, &value, 0, NULL));
}

static void requests(endpoint own, psm2_epaddr_t self)
{
    psm2_mq_req_t none = PSM2_MQ_REQINVALID, request;
    psm2_mq_tag_t tag = {0};
    SHOW(psm2_mq_test(&none, NULL)), SHOW(psm2_mq_wait2(&none, NULL));
    SHOW(psm2_mq_cancel(&none)), SHOW(psm2_mq_req_free(own.mq, none));
    SHOW(psm2_mq_imrecv(own.mq, 0, NULL, 0, NULL, &none));
    SHOW(psm2_mq_fp_msg(own.ep, own.mq, self, &tag, &tag, 0, NULL, 0, NULL, 3, &request));
    request = (psm2_mq_req_t)&request;
    SHOW(psm2_mq_ipeek(own.mq, &request, NULL)), SHOW(request);
    SHOW(psm2_mq_isend(own.mq, self, PSM2_MQ_FLAG_SENDSYNC, 0, "", 1, NULL, &request));
    SHOW(psm2_mq_cancel(&request));
    SHOW(psm2_error_register_handler(own.ep, forgive));
    SHOW(psm2_mq_cancel(&request));
    SHOW(psm2_error_register_handler(own.ep, PSM2_ERRHANDLER_NO_HANDLER));
    SHOW(psm2_mq_cancel(&request));
    SHOW(psm2_mq_irecv(own.mq, 0, 0, 0, NULL, 0, NULL, &none));
    SHOW(psm2_mq_wait(&none, NULL)), SHOW(psm2_mq_wait(&request, NULL));
}

static void handlers(endpoint own)
{
    psm2_am_handler_fn_t many[200];
    int numbers[COUNT(many)];
    struct psm2_am_parameters limits;
    size_t len;
    SHOW(psm2_am_get_parameters(own.ep, &limits, sizeof limits, &len)), SHOW(len);
    SHOW(limits.max_handlers), SHOW(limits.max_nargs);
    SHOW(limits.max_request_short), SHOW(limits.max_reply_short);
    SHOW(psm2_am_get_parameters(own.ep, &limits, 4, &len)), SHOW(len);
    SHOW(psm2_am_get_source(NULL, &(psm2_epaddr_t){0}));
    for (size_t at = 0; at < COUNT(many); at++) many[at] = ignore;
    SHOW(psm2_am_register_handlers(own.ep, many, 200, numbers)), SHOW(numbers[199]);
    SHOW(psm2_am_register_handlers(own.ep, many, 56, numbers)), SHOW(numbers[55]);
    psm2_am_unregister_handlers(own.ep);
    SHOW(psm2_am_register_handlers(own.ep, many, 2, numbers)), SHOW(numbers[1]);
}

int main(void)
{
    REQUIRE(trace = fopen("trace.0", "w"));
    setlinebuf(trace);
    before_init();
    before_open();
    endpoint own = open_endpoint(JOB_KEY);
    psm2_epaddr_t self = connect_to(own, own.id);
    identities(own, self);
    options(own, self);
    queries(own, self);
    handlers(own);
    requests(own, self);
    SHOW(psm2_mq_finalize(own.mq));
    SHOW(psm2_ep_close(own.ep, PSM2_EP_CLOSE_GRACEFUL, SECOND));
    SHOW(psm2_ep_query(&(int){1}, &(psm2_epinfo_t){0}));
    SHOW(psm2_finalize());
    SHOW(psm2_finalize());
    SHOW(psm2_init(&(int){2}, &(int){2}));
    EQUAL(fclose(trace), 0);
}
