//! Groups of endpoints, and the calls that all their members make together.
//!
//! Each algorithm is an `async fn` over a [`Port`](channel::Port). The port of a blocking call ends
//! every step before it returns, so its future is ready at the first poll.
//!
//! | Layer | Files |
//! |---|---|
//! | Who takes part, and what is combined | `team`, `reduction`, `scratch` |
//! | Tags, steps and failure | `channel`, `call`, `members` |
//! | The two ports | `blocking`, `staged` |
//! | Algorithms, on bytes | `tree`, `combining`, `spreading`, `layered` |
//! | The calls, on elements | `reductions`, `moves`, `membership`, and `api`, which gives each both forms |

mod api;
mod blocking;
mod call;
mod channel;
mod combining;
mod layered;
mod members;
mod membership;
mod moves;
mod parts;
pub mod reduction;
mod reductions;
mod scratch;
mod spreading;
mod staged;
mod team;
mod tree;

pub use api::{AsyncCollectives, Collectives};
pub use members::Group;
pub use parts::Parts;
pub use reduction::Plain;
pub use staged::AsyncEndpoint;
