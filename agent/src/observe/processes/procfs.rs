//! What /proc says about a process. Any user can give a process any name and arguments, so all
//! that is read here is bounded.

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

/// Each namespace's files in /proc have inodes of their own, and anyone may look at those.
pub fn shares_our_network(pid: Pid) -> bool {
    let inode = |process: &str| std::fs::metadata(format!("/proc/{process}/net/dev")).map(|about| about.ino()).ok();
    inode(&pid.to_string()) == inode("thread-self")
}

pub fn words(pid: Pid, file: &str) -> Vec<String> {
    let bytes = File::open(format!("/proc/{pid}/{file}")).and_then(read).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// A file that a process names, as that process sees it.
pub fn file_of(pid: Pid, uid: u32, path: &str) -> Option<Vec<u8>> {
    let path = as_seen_by(pid, path);
    // O_PATH opens nothing yet: the name may lead to a device or a pipe.
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let about = handle.metadata().ok()?;
    let may_read = uid == 0 || about.uid() == uid || about.mode() & 0o004 != 0;
    if !about.is_file() || about.len() == 0 || !may_read {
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
