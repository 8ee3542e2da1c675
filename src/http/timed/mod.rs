//! The HTTP/1.1 client that sends the load. Side routes and the gateway use reqwest.
//!
//! reqwest hides its sockets, and with them the kernel's arrival times. It also costs an allocation
//! and a task switch for every chunk.

mod connection;
mod dial;
mod outgoing;
pub mod reply;
mod socket;

pub use connection::{ConnectionPool, Transfer};
pub use dial::{Connection, Dialler};
pub use outgoing::Outgoing;
pub use socket::{Sockets, may_rest};
