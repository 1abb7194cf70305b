//! The Go stand-in for kube-apiserver, of `tests/go/standin`.

use std::{
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::Command,
};

use crate::{Daemon, Net, program};

pub struct StandIn(pub Daemon);

impl StandIn {
    pub fn start(net: &Net) -> Self {
        Self::start_in(net, |program| net.host.command(program))
    }

    /// `command` decides the network namespace.
    pub fn start_in(net: &Net, command: impl FnOnce(PathBuf) -> Command) -> Self {
        let link = net.fresh("stand-in").join("kube-apiserver");
        std::fs::create_dir(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(program("go-standin"), &link).unwrap();
        let mut command = command(link);
        net.cgroup.contain(&mut command);
        Self(Daemon::piped(&mut command, net.folder()))
    }

    pub fn ask(&mut self, line: &str) -> String {
        writeln!(self.0.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        let answer = BufReader::new(self.0.child.stdout.as_mut().unwrap()).lines().next();
        answer.unwrap_or_else(|| panic!("the stand-in ended: {}", self.0.log())).unwrap()
    }
}
