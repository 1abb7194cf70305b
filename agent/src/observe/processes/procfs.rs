//! What /proc says about a process.

use std::{
    fs::File,
    io::Read,
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

use anyhow::{Context, Result};

use crate::model::{Family, Pid};

const MOST_READ: u64 = 1 << 20;

pub fn pids() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid))
}

pub fn pidfd_open(pid: Pid) -> std::io::Result<OwnedFd> {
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

pub fn name_of(pid: Pid) -> std::io::Result<Vec<u8>> {
    let mut name = std::fs::read(format!("/proc/{pid}/comm"))?;
    name.pop();
    Ok(name)
}

/// Not the owner of /proc/PID, which any process can turn into root.
pub fn real_uid(pid: Pid) -> Result<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status"))?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok())
        .context("no Uid in its status")
}

/// The user who has logged in, for a process that descends from a login, a cron job or the like.
pub fn login_uid(pid: Pid) -> Option<u32> {
    std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?.parse().ok().filter(|uid| *uid != u32::MAX)
}

/// A field of /proc/PID/stat, by its number in proc(5). The name is the second, and may hold anything.
fn stat_field<T: std::str::FromStr>(pid: Pid, number: usize) -> Option<T> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

/// `None` for the first process, and for one whose parent is outside our PID namespace.
pub fn parent_of(pid: Pid) -> Option<Pid> {
    stat_field(pid, 4).filter(|parent| *parent != 0).map(Pid)
}

/// In clock ticks since the boot.
pub fn start_of(pid: Pid) -> Option<u64> {
    stat_field(pid, 22)
}

/// A number that is equal for the processes of one network namespace. Each namespace's files in /proc have inodes of
/// their own, and anyone may look at those.
pub fn network_of(process: impl std::fmt::Display) -> Option<u64> {
    std::fs::metadata(format!("/proc/{process}/net/dev")).map(|about| about.ino()).ok()
}

pub fn shares_our_network(pid: Pid) -> bool {
    network_of(pid) == network_of("thread-self")
}

pub fn words(pid: Pid, file: &str) -> Vec<String> {
    let bytes = File::open(format!("/proc/{pid}/{file}")).and_then(read).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// A file that a process names, as that process sees it.
pub fn file_of(pid: Pid, path: &str) -> Option<Vec<u8>> {
    let path = as_seen_by(pid, path);
    // O_PATH opens nothing yet: the name may lead to a device or a pipe.
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let about = handle.metadata().ok()?;
    if !about.is_file() || about.len() == 0 {
        return None;
    }
    File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle))).and_then(read).ok()
}

/// The names in a folder, as that process sees it.
pub fn folder_of(pid: Pid, path: &str) -> Vec<String> {
    let entries = std::fs::read_dir(as_seen_by(pid, path)).into_iter().flatten().flatten();
    entries.take(1024).filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn as_seen_by(pid: Pid, path: &str) -> String {
    format!("/proc/{pid}/{}/{path}", if path.starts_with('/') { "root" } else { "cwd" })
}

/// IPv6 if that family alone has a default route.
pub fn default_family(pid: Pid) -> Family {
    let table = |name| String::from_utf8(File::open(format!("/proc/{pid}/net/{name}")).and_then(read).ok()?).ok();
    let has_v4 = table("route").is_none_or(|text| text.lines().any(|line| line.split('\t').nth(7) == Some("00000000")));
    let is_default = |line: &str| line.starts_with(&format!("{:032} 00 ", 0)) && !line.ends_with(" lo");
    if !has_v4 && table("ipv6_route").is_some_and(|text| text.lines().any(is_default)) {
        Family::IPv6
    } else {
        Family::IPv4
    }
}
