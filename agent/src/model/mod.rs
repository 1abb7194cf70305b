//! The types that pass between observing, diagnosing and reporting.

mod call;
mod cause;
mod check;
mod cluster;
mod event;
mod evidence;
mod finding;
mod flow;
mod network;
mod process;
mod query;
mod status;
mod symptom;

pub use call::*;
pub use cause::*;
pub use check::*;
pub use cluster::*;
pub use event::*;
pub use evidence::*;
pub use finding::*;
pub use flow::*;
pub use network::*;
pub use process::*;
pub use query::*;
pub use status::*;
pub use symptom::*;
