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
mod policy;
mod probe;
mod process;
mod query;
mod relay;
mod status;
mod symptom;
mod trace;
mod tunnel;

pub use call::*;
pub use cause::*;
pub use check::*;
pub use cluster::*;
pub use event::*;
pub use evidence::*;
pub use finding::*;
pub use flow::*;
pub use network::*;
pub use policy::*;
pub use probe::*;
pub use process::*;
pub use query::*;
pub use relay::*;
pub use status::*;
pub use symptom::*;
pub use trace::*;
pub use tunnel::*;
