//! Asking this host about the path to an address. `run`, `check` and `trace` all use these steps.

mod failure;
mod own_packets;
mod path;
mod queue;
mod steps;

pub(super) use self::queue::LookupQueue;
pub use self::{
    failure::{Contact, Failure, Loss, Observer},
    own_packets::{Attempt, dial, probe},
    path::{Origin, Path},
    steps::{failed_path, interfaces, translation, unused_path, used_path},
};
use crate::model::{Answer, Dial, Dialled, Query};

pub trait Kernel {
    fn ask(&self, query: Query) -> impl Future<Output = Answer>;
}

/// For the commands that make connections of their own.
pub trait Dialler {
    fn dial(&self, dial: &Dial) -> impl Future<Output = Dialled>;
}
