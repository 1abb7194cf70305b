//! An ordinary user's machine, in a network namespace that reaches the API and nothing else.

use std::{
    path::PathBuf,
    process::{Command, Output},
};

use crate::{
    Event, Net, Netns, agent, api::TOKEN, cluster::kubeconfig, net::filter, netns::output, pki::Authority, program,
};

pub const SERVER: &str = "https://192.0.2.1:6443";

pub struct Laptop {
    netns: Netns,
    /// It holds `.kube/config`, and the programs in `bin`.
    pub home: PathBuf,
}

impl Laptop {
    pub fn join(net: &Net, authority: &Authority) -> Self {
        let (netns, home) = (Netns::create(), net.fresh("home"));
        net.host.sh(&format!("ip link add laptop type veth peer name eth0 netns {}; ip addr add 198.18.0.1/30 dev laptop; ip link set laptop up", netns.path()));
        netns.sh("ip addr add 198.18.0.2/30 dev eth0; ip link set eth0 up; ip route add 192.0.2.1 via 198.18.0.1");
        filter(&netns, "output", "tcp dport != 6443 reject");
        [".kube", "bin"].iter().for_each(|folder| std::fs::create_dir_all(home.join(folder)).unwrap());
        // A copy, since other users may not reach the build folder.
        output(Command::new("cp").arg(program("hookwatch")).arg(home.join("bin")));
        let laptop = Self { netns, home };
        laptop.set_kubeconfig(&kubeconfig(SERVER, authority, TOKEN));
        laptop
    }

    pub fn set_kubeconfig(&self, content: &str) {
        std::fs::write(self.home.join(".kube/config"), content).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.netns.command(program("setpriv"));
        command
            .env("HOME", &self.home)
            .env("PATH", format!("{}/bin:/usr/bin:/bin", self.home.display()))
            .current_dir("/");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).args(arguments);
        command
    }

    pub fn check(&self, flags: &[&str]) -> (i32, Vec<Event>) {
        agent::check_with_replicas(self.command(&["hookwatch", "check"]).args(flags))
    }

    /// The exit status, and all that it prints as text, on one line.
    pub fn check_text(&self, flags: &[&str]) -> (i32, String) {
        let Output { status, stdout, stderr } =
            self.command(&["hookwatch", "check", "-o", "text"]).args(flags).output().unwrap();
        crate::assert_fits_80_columns(str::from_utf8(&stdout).unwrap());
        (status.code().unwrap(), crate::unwrapped(str::from_utf8(&[stderr, stdout].concat()).unwrap()))
    }
}

impl Drop for Laptop {
    /// The kernel would remove it only some time after the namespace.
    fn drop(&mut self) {
        self.netns.sh("ip link delete eth0");
    }
}
