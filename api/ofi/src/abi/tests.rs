use tagwire::{Datatype, Operation};
use tagwire_tests::c_header::HeaderCheck;

use super::declare::Layout;
use super::{attributes, constants, handle, objects, transfers};

const HEADERS: &[&str] = &[
    "rdma/fabric.h",
    "rdma/fi_cm.h",
    "rdma/fi_collective.h",
    "rdma/fi_trigger.h",
    "rdma/providers/fi_log.h",
];
const DATATYPES: &str = "INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT DOUBLE \
    FLOAT_COMPLEX DOUBLE_COMPLEX LONG_DOUBLE LONG_DOUBLE_COMPLEX INT128 UINT128";
const OPERATIONS: &str = "MIN MAX SUM PROD LOR LAND BOR BAND LXOR BXOR ATOMIC_READ ATOMIC_WRITE \
    CSWAP CSWAP_NE CSWAP_LE CSWAP_LT CSWAP_GE CSWAP_GT MSWAP";

/// Whether the headers are from before `fi_cq_err_entry` gained `src_addr`.
fn lacks_error_source(include: &str) -> bool {
    let mut check = HeaderCheck::new(HEADERS);
    let older = "FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) < FI_VERSION(1, 20)";
    check.flag(include).value(older, 1).run().is_ok()
}

fn compare_with(include: &str) {
    let mut check = HeaderCheck::new(HEADERS);
    check.flag(include);
    for &(name, value) in constants::CONSTANTS {
        check.value(name, value);
    }
    for (name, datatype) in DATATYPES.split_whitespace().zip(Datatype::ALL) {
        check.value(&format!("FI_{name}"), datatype as i128);
    }
    for (name, operation) in OPERATIONS.split_whitespace().zip(Operation::ALL) {
        check.value(&format!("FI_{name}"), operation as i128);
    }
    for layout in [
        attributes::LAYOUTS,
        handle::LAYOUTS,
        objects::LAYOUTS,
        transfers::LAYOUTS,
    ]
    .into_iter()
    .flatten()
    {
        let Layout {
            name,
            mut size,
            mut fields,
            extensible,
        } = *layout;
        if name == "struct fi_cq_err_entry" && lacks_error_source(include) {
            (size, fields) = (fields[fields.len() - 1].1, &fields[..fields.len() - 1]);
        }
        match extensible {
            true => check.value(&format!("sizeof({name}) >= {size}"), 1),
            false => check.size(name, size),
        };
        for &(field, offset, size) in fields {
            check.field(name, field, offset, size);
        }
    }
    println!("{include}: {} values agree", check.run().unwrap());
}

#[test]
#[ignore = "needs libfabric's headers; run by make clients"]
fn declarations_match_the_headers() {
    let folders = std::env::var("LIBFABRIC_HEADERS").unwrap_or("/usr/include".into());
    for folder in folders.split(':') {
        let header = format!("{folder}/rdma/fabric.h");
        assert!(std::fs::exists(&header).unwrap(), "{header} is missing");
        compare_with(&format!("-I{folder}"));
    }
}
