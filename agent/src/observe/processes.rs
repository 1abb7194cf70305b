//! Finding the watched processes in /proc, and learning when they end.
//!
//! Any user can give a process any name and arguments, so all that is read here is bounded.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    os::{
        fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{cgroup::Hierarchy, network::netns_of, profile};
use crate::model::{Netns, Pid, Process};

pub const DEFAULT_NAMES: [&str; 4] = ["kube-apiserver", "k3s-server", "k3s", "kubelite"];
const MOST_READ: u64 = 1 << 20;
/// Limits that keep one user, or one container, from taking every place.
const MOST_PER_USER: usize = 64;
const MOST_PER_USER_AND_NAMESPACE: usize = 16;

/// The kernel keeps the first 15 bytes of a process's name.
pub fn as_the_kernel_keeps(name: &str) -> &[u8] {
    &name.as_bytes()[..name.len().min(15)]
}

struct Held {
    /// Unlike the PID, this never comes to mean another process.
    pidfd: OwnedFd,
    uid: u32,
    netns: Netns,
}

pub struct Processes {
    pub names: Vec<String>,
    /// The part of the cgroup tree in which those names count.
    within: Option<(Hierarchy, PathBuf)>,
    held: BTreeMap<Pid, Held>,
}

impl Processes {
    pub fn new(names: Vec<String>, cgroup: Option<&Path>) -> Result<Self> {
        let within = cgroup.map(|cgroup| {
            let hierarchy =
                Hierarchy::find().context("--cgroup needs the root of cgroup v2 mounted at /sys/fs/cgroup")?;
            anyhow::Ok((hierarchy, cgroup.strip_prefix("/").unwrap_or(cgroup).to_owned()))
        });
        Ok(Self { names, within: within.transpose()?, held: BTreeMap::new() })
    }

    pub fn is_limited_to_a_cgroup(&self) -> bool {
        self.within.is_some()
    }

    /// The processes with a watched name that are not held yet.
    pub fn candidates(&self) -> Vec<Pid> {
        let entries = std::fs::read_dir("/proc").into_iter().filter(|_| !self.names.is_empty()).flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid));
        pids.filter(|pid| !self.holds(*pid) && self.has_watched_name(*pid)).collect()
    }

    pub fn has_watched_name(&self, pid: Pid) -> bool {
        name_of(pid).is_ok_and(|name| self.is_watched(&name))
    }

    fn is_watched(&self, name: &[u8]) -> bool {
        self.names.iter().any(|watched| as_the_kernel_keeps(watched) == name)
    }

    /// Starts to watch a process. Unless it was `chosen` by its PID, its name must be watched.
    pub fn hold(&mut self, pid: Pid, chosen: bool, home: Netns) -> Result<Process> {
        let pidfd = pidfd_open(pid).with_context(|| format!("there is no process {pid}"))?;
        let name = name_of(pid)?;
        ensure!(chosen || self.is_watched(&name), "only a thread of {pid} has a watched name");
        let is_within = |(hierarchy, part): &(Hierarchy, PathBuf)| {
            hierarchy.cgroup_of(pid).is_some_and(|own| own.starts_with(part))
        };
        ensure!(chosen || self.within.as_ref().is_none_or(is_within), "process {pid} is outside --cgroup");
        let name = String::from_utf8_lossy(&name).into_owned();
        let uid = real_uid(pid)?;
        let netns = match netns_of(&pid.to_string()) {
            Ok(netns) => netns,
            // Without CAP_SYS_PTRACE. `check` can still read the arguments.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => home,
            Err(error) => return Err(error).context(format!("process {pid} has ended")),
        };
        let same_user = || self.held.values().filter(|held| held.uid == uid);
        let crowded = (uid != 0 && same_user().count() >= MOST_PER_USER)
            || same_user().filter(|held| held.netns == netns).count() >= MOST_PER_USER_AND_NAMESPACE
            || self.held.len() >= hookwatch_common::MAX_PROCESSES as usize;
        ensure!(chosen || !crowded, "user {uid} already has too many watched processes");

        let (arguments, environment) = (words(pid, "cmdline"), words(pid, "environ"));
        if name == "k3s"
            && !chosen
            && !arguments.iter().any(|argument| argument == "server" || argument.ends_with(" server"))
        {
            bail!("this k3s is no server");
        }
        let profile = profile::of_process(&name, &arguments, &environment, &|path| file_of(pid, uid, path));
        self.held.insert(pid, Held { pidfd, uid, netns });
        Ok(Process { pid, name, netns, profile })
    }

    pub fn uid(&self, pid: Pid) -> Option<u32> {
        self.held.get(&pid).map(|held| held.uid)
    }

    pub fn holds(&self, pid: Pid) -> bool {
        self.held.contains_key(&pid)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn uses(&self, netns: Netns) -> bool {
        self.held.values().any(|held| held.netns == netns)
    }

    /// Readable when a process has ended.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.held.values().map(|held| held.pidfd.as_fd())
    }

    /// Lets go of those among `pids` that have ended.
    pub fn reap(&mut self, pids: impl std::ops::RangeBounds<Pid>) -> Vec<Pid> {
        let ended =
            |held: &Held| poll(&mut [PollFd::new(held.pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.held.extract_if(pids, |_, held| ended(held)).map(|(pid, _)| pid).collect()
    }
}

fn pidfd_open(pid: Pid) -> std::io::Result<OwnedFd> {
    // SAFETY: both arguments are numbers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) };
    if fd < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: the call has just returned this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

fn read(file: File) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MOST_READ).read_to_end(&mut bytes).map(|_| bytes)
}

fn name_of(pid: Pid) -> std::io::Result<Vec<u8>> {
    let mut name = std::fs::read(format!("/proc/{pid}/comm"))?;
    name.pop();
    Ok(name)
}

/// Not the owner of /proc/PID, which any process can turn into root.
fn real_uid(pid: Pid) -> Result<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status"))?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok())
        .context("no Uid in its status")
}

fn words(pid: Pid, file: &str) -> Vec<String> {
    let bytes = File::open(format!("/proc/{pid}/{file}")).and_then(read).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// A file that a process names, as that process sees it.
fn file_of(pid: Pid, uid: u32, path: &str) -> Option<Vec<u8>> {
    let path = format!("/proc/{pid}/{}/{path}", if path.starts_with('/') { "root" } else { "cwd" });
    // O_PATH opens nothing yet: the name may lead to a device or a pipe.
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let about = handle.metadata().ok()?;
    let may_read = uid == 0 || about.uid() == uid || about.mode() & 0o004 != 0;
    if !about.is_file() || about.len() == 0 || !may_read {
        return None;
    }
    File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle))).and_then(read).ok()
}
