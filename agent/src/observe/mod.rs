//! The outside world, one source each. Those that need a Linux kernel are left out elsewhere.

pub mod agents;
#[cfg(target_os = "linux")]
pub mod bpf;
#[cfg(target_os = "linux")]
pub mod calls;
pub mod certificate_dates;
#[cfg(target_os = "linux")]
mod cgroup;
pub mod cluster;
pub mod dial;
pub mod dns;
pub mod files;
mod go_errors;
#[cfg(target_os = "linux")]
pub mod network;
#[cfg(target_os = "linux")]
pub mod processes;
pub mod profile;
#[cfg(target_os = "linux")]
pub mod syn_probe;
pub mod webhook_errors;

use std::os::fd::OwnedFd;

use tokio::io::{Interest, unix::AsyncFd};

use crate::model::Moment;

/// Lets the current Tokio runtime wait for a descriptor to be readable.
pub fn readable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Reads the clock that the BPF programs use.
pub fn now() -> Moment {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    Moment(time.expect("every system has a monotonic clock").into())
}
