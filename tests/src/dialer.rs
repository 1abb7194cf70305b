//! A small process that stands where the apiserver would, for scenarios about the kernel alone.
//! `lab`'s `dialer.rs` lists its commands.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{ChildStdout, Command},
};

use crate::{Daemon, Net, Netns, net::SERVICE_RANGES, program};

pub struct Dialer {
    pub daemon: Daemon,
    answers: BufReader<ChildStdout>,
}

impl Dialer {
    pub const ARGUMENTS: [&str; 3] = ["dialer", "--service-cluster-ip-range", SERVICE_RANGES];

    /// One that looks like kube-apiserver, with the lab's service ranges.
    pub fn apiserver(net: &Net) -> Self {
        Self::start(&mut Self::command(net, &net.host, "kube-apiserver"), net.folder())
    }

    /// One outside the apiserver's pod, which nothing should watch.
    pub fn bystander(net: &Net, netns: &Netns) -> Self {
        Self::start(netns.command(Self::executable(net.folder(), "bystander")).args(Self::ARGUMENTS), net.folder())
    }

    /// The kernel names a process after the file that it was started as.
    pub fn executable(folder: &Path, name: &str) -> PathBuf {
        let (copy, link) = (folder.join("lab"), folder.join(name));
        if !copy.exists() {
            // A copy, since other users may not reach the build folder.
            crate::netns::output(Command::new("cp").arg(program("lab")).arg(&copy));
        }
        let _ = std::os::unix::fs::symlink(&copy, &link);
        link
    }

    /// Runs in a new container of the apiserver's pod.
    pub fn command(net: &Net, netns: &Netns, name: &str) -> Command {
        let mut command = netns.command(Self::executable(net.folder(), name));
        net.cgroup.contain(command.args(Self::ARGUMENTS));
        command
    }

    pub fn start(command: &mut Command, folder: &Path) -> Self {
        let mut daemon = Daemon::piped(command, folder);
        let mut dialer = Self { answers: BufReader::new(daemon.child.stdout.take().unwrap()), daemon };
        dialer.ask("ping");
        dialer
    }

    pub fn tell(&mut self, command: &str) {
        writeln!(self.daemon.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    pub fn answer(&mut self) -> u64 {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().parse().unwrap_or_else(|_| panic!("the dialer failed: {}", self.daemon.log()))
    }

    pub fn ask(&mut self, command: &str) -> u64 {
        self.tell(command);
        self.answer()
    }

    /// Starts a connection and leaves it to its fate. Like Go, it closes one that fails.
    pub fn dial(&mut self, to: impl std::fmt::Display) {
        self.ask(&format!("dial {to}"));
    }

    /// Opens a connection and makes a handshake and a call on it, as far as sizes go.
    pub fn open(&mut self, to: impl std::fmt::Display) {
        assert_eq!(self.ask(&format!("hold {to} 1")), 1, "cannot connect to {to}");
        for _ in 0..3 {
            self.ask("call 1000");
        }
    }

    pub fn pid_flag(&self) -> String {
        format!("--pid={}", self.daemon.pid())
    }
}
