//! From failures to incidents: one for each outage of a target, whatever its causes.
//!
//! The agent opens and closes them as they happen, in `live`. `hookwatch incidents` reads them back
//! from each master's records, in `recorded`, and joins those of several masters, in `merged`.

mod live;
mod merged;
mod recorded;
#[cfg(test)]
mod tests;

pub use self::{
    live::{Failure, Incidents},
    merged::reports,
};
