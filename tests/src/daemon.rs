//! A process that is killed when its handle goes.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

pub struct Daemon {
    pub child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts a command with all its output in a log.
    pub fn start(command: &mut Command, folder: &Path) -> Self {
        Self::start_with(command, folder, |command, log| _ = command.stdin(Stdio::null()).stdout(log))
    }

    /// Starts a command with pipes to its input and its output.
    pub fn piped(command: &mut Command, folder: &Path) -> Self {
        Self::start_with(command, folder, |command, _| _ = command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    fn start_with(command: &mut Command, folder: &Path, connect: impl FnOnce(&mut Command, File)) -> Self {
        let log = folder.join(format!("{:x}.log", fastrand::u64(..)));
        let file = File::create(&log).unwrap();
        connect(command.stderr(file.try_clone().unwrap()), file);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        Self { child, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        crate::eventually("a process to end", || self.child.try_wait().unwrap())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits for `ready`, and fails with the log if the process ends first.
    pub fn await_ready(&mut self, what: &str, mut ready: impl FnMut(&Self) -> bool) {
        crate::until(what, || {
            assert!(self.child.try_wait().unwrap().is_none(), "it ended while waiting for {what}:\n{}", self.log());
            ready(self)
        });
    }

    /// A number from /proc/PID/status, such as `VmRSS` in KiB.
    pub fn status(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
            .unwrap()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// CPU time of all its threads, from the scheduler.
    pub fn cpu(&self) -> std::time::Duration {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.pid() as i32)).unwrap();
        nix::time::clock_gettime(clock).unwrap().into()
    }

    /// The given value of each descriptor that has one, such as `prog_id`.
    pub fn fdinfo(&self, name: &str) -> Vec<u64> {
        self.fdinfos().iter().filter_map(|info| field(info, name)).collect()
    }

    pub fn fdinfos(&self) -> Vec<String> {
        std::fs::read_dir(format!("/proc/{}/fdinfo", self.pid()))
            .unwrap()
            .flatten()
            .filter_map(|entry| std::fs::read_to_string(entry.path()).ok())
            .collect()
    }
}

/// A number in the text of an fdinfo file.
pub fn field(info: &str, name: &str) -> Option<u64> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
