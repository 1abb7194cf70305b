//! The types that pass between observing, diagnosing and reporting.

mod cause;
mod cluster;
mod event;
mod flow;
mod network;
mod process;
mod status;

pub use cause::*;
pub use cluster::*;
pub use event::*;
pub use flow::*;
pub use network::*;
pub use process::*;
pub use status::*;
