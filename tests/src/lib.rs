//! A real control plane in network namespaces, with faults to order.
//!
//! ```text
//! control plane              router                    pod
//! etcd, kube-apiserver,      192.0.2.254               10.244.1.10, .11
//! kube-proxy, hookwatch  ──  10.244.1.1            ──  fd00:244:1::10, ::11
//! 192.0.2.1, 2001:db8:1::1   drops the service ranges  webhooks
//! ```
//!
//! The namespaces have no names and the programs die with their parent, so nothing is left
//! behind however a test ends. Whatever goes wrong here panics, saying what it needs.

pub mod agent;
pub mod alertmanager;
pub mod api;
pub mod balancer;
pub mod bpf;
pub mod callers;
pub mod cgroup;
pub mod cilium;
pub mod cluster;
pub mod counts;
pub mod daemon;
pub mod dialer;
pub mod etcd;
pub mod faults;
pub mod healthy;
pub mod hook;
pub mod laptop;
pub mod managed_cluster;
pub mod name_server;
pub mod neighbour;
pub mod net;
pub mod netns;
pub mod node;
pub mod overlay;
pub mod pki;
pub mod prometheus;
pub mod real_cluster;
pub mod responder;
pub mod security_module;
pub mod shared_cluster;
pub mod stand_in;
pub mod terminal;
pub mod third_party;
pub mod tunnel;
mod turns;
pub mod workload;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use agent::{Agent, Event};
pub use cluster::Cluster;
pub use daemon::Daemon;
pub use dialer::Dialer;
pub use faults::Fault;
pub use hook::Hook;
pub use net::{Family, Net};
pub use netns::Netns;
pub use shared_cluster::SharedCluster;

/// Only a bound on waiting: no test passes or fails by its speed.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn eventually<T>(what: &str, found: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, found).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

pub fn until(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, holds), "gave up waiting for {what}");
}

/// A scrape and then an alert's own wait take longer than the usual patience.
const PATIENCE_FOR_A_PAGE: Duration = PATIENCE.saturating_mul(3);

pub fn until_paged(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE_FOR_A_PAGE, holds), "gave up waiting for {what}");
}

/// Looks often at first, and then more rarely.
fn within<T>(patience: Duration, mut found: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let found = found();
        if found.is_some() || began.elapsed() >= patience {
            return found;
        }
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

fn holds_within(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    within(patience, || holds().then_some(())).is_some()
}

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Text with single spaces between its words, wherever it was wrapped.
pub fn unwrapped(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[track_caller]
pub fn assert_fits_80_columns(text: &str) {
    // A command has a line of its own, and is never wrapped.
    let is_a_command = |line: &str| {
        line.get(11..).is_some_and(|rest| ["kubectl ", "hookwatch "].iter().any(|program| rest.starts_with(program)))
    };
    assert!(text.lines().all(|line| line.chars().count() <= 80 || is_a_command(line)), "{text}");
}

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A file that `cargo xtask` has built, by the folder's variable and the end of its name.
pub fn artefact(variable: &str, ending: &str) -> PathBuf {
    let folder = std::env::var_os(variable).expect("this needs the packages: run it through `cargo xtask`");
    let mut files = std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
    files.find(|path| path.to_string_lossy().ends_with(ending)).unwrap_or_else(|| panic!("{variable} has no {ending}"))
}

/// A program on `PATH`.
pub fn program(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("the lab needs {name} on PATH: run it through `cargo xtask`, which fetches it"))
}

/// The running kernel's major and minor numbers.
pub fn kernel_release() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}
