//! The tables of the fabric, the domain and the endpoint. Each names calls that open other
//! objects, so they come after everything else.

mod domain;
mod endpoint;
pub mod fabric;
mod work;
