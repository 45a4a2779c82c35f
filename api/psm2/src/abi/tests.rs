use tagwire_tests::c_header::HeaderCheck;
use tagwire_tests::c_struct;

use super::*;

#[test]
#[ignore = "needs libpsm2's headers; run by make clients"]
fn declarations_match_the_headers() {
    let mut check = HeaderCheck::new(&["psm2.h", "psm2_mq.h", "psm2_am.h"]);
    for &(name, code, _) in CODES {
        check.value(name, code.into());
    }
    for &(name, value) in CONSTANTS {
        match name.starts_with("PSM2_ERRHANDLER") {
            true => check.value(&format!("(size_t){name}"), value),
            false => check.value(name, value),
        };
    }
    check
        .value("(size_t)PSM2_MQ_ANY_ADDR", 0)
        .value("(size_t)PSM2_MQ_REQINVALID", 0)
        .size("psm2_error_t", size_of::<Code>())
        .size("psm2_uuid_t", size_of::<Uuid>())
        .size("psm2_epid_t", size_of::<u64>())
        .size("psm2_amarg_t", size_of::<u64>())
        .size("psm2_handler_t", size_of::<u32>())
        .size("psm2_mq_tag_t", size_of::<PaddedTag>())
        .value("_Alignof(psm2_mq_tag_t)", align_of::<TagWords>() as i128)
        .value("_Alignof(psm2_mq_status2_t)", align_of::<Status2>() as i128)
        .field("psm2_mq_tag_t", "tag2", size_of::<TagWords>() - 4, 4);
    c_struct!(check, OpenOptions = "struct psm2_ep_open_opts" {
        timeout, unit, affinity, shm_mbytes, sendbufs_num, network_pkey, port, outsl, service_id,
        path_res_type, senddesc_num, imm_size,
    });
    c_struct!(check, OptionKey = "struct psm2_optkey" { key, value });
    c_struct!(check, EndpointInfo = "psm2_epinfo_t" { ep, epid, uuid, jkey, uuid_str });
    c_struct!(check, Connection = "psm2_epconn_t" { addr, ep, mq });
    c_struct!(check, QueryArgument = "psm2_info_query_arg_t" {
        unit, port, length, mq, epaddr, mstq,
    });
    c_struct!(check, Status = "psm2_mq_status_t" {
        msg_tag, msg_length, nbytes, error_code, context,
    });
    c_struct!(check, Status2 = "psm2_mq_status2_t" {
        msg_peer, msg_tag, msg_length, nbytes, error_code, context,
    });
    c_struct!(check, RequestUser = "struct psm2_mq_req_user" {
        peer, tag, tagsel, buf, buf_len, error_code, recv_msglen, send_msglen, context,
        user_reserved,
    });
    c_struct!(check, Statistics = "psm2_mq_stats_t" {
        rx_user_bytes, rx_user_num, rx_sys_bytes, rx_sys_num, tx_num, tx_eager_num, tx_eager_bytes,
        tx_rndv_num, tx_rndv_bytes, tx_shm_num, rx_shm_num, rx_sysbuf_num, rx_sysbuf_bytes,
        _reserved,
    });
    c_struct!(check, ActiveParameters = "struct psm2_am_parameters" {
        max_handlers, max_nargs, max_request_short, max_reply_short,
    });
    println!("{} values agree", check.run().unwrap());
}
