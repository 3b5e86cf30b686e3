//! Links: the bounded channels on which tensors travel between stages, in one process or two. Also
//! NCCL's communicators, which carry some of them.

mod communicators;
mod connect;
mod local;
mod proof;
mod remote;
mod speed;
mod trial;

pub use communicators::{Communicators, Membership};
pub use connect::{connect_remote, report_break};
pub use local::{LinkEnd, LinkMessage, connect_local};
pub use proof::proven_route;
pub use speed::route_speed;
pub use trial::collective_speeds;
