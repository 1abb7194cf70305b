//! The outside world, one source each.

pub mod cgroup;
pub mod cluster;
pub mod dial;
pub mod dns;
pub mod files;
pub mod network;
pub mod parsers;
pub mod probes;
pub mod processes;
pub mod profile;
pub mod trust;

use crate::model::Moment;

/// Reads the clock that the probes use.
pub fn now() -> Moment {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    Moment(time.expect("Linux always has a monotonic clock").into())
}
