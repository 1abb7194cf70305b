//! Which processes are to be watched, and what their configuration says.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    listener,
    origin::{self, Doubt, Starter},
    procfs,
};
use crate::model::{Egress, Family, Netns, Pid, Process, TunnelKind};
use crate::observe::{
    calls,
    cgroup::Hierarchy,
    network::netns_of,
    profile::{self, Surroundings, k3s},
};

const APISERVER_NAMES: [&str; 4] = ["kube-apiserver", "k3s-server", "k3s", "kubelite"];

/// The kernel keeps the first 15 bytes of a process's name.
pub fn as_the_kernel_keeps(name: &str) -> &[u8] {
    &name.as_bytes()[..name.len().min(15)]
}

fn name_of(pid: Pid) -> std::io::Result<Vec<u8>> {
    let name = procfs::name_of(pid)?;
    Ok(if name == b"exe" && k3s::is_renamed_server(&procfs::words(pid, "cmdline")) { b"k3s".into() } else { name })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    Pid,
    Name,
}

pub enum Names {
    /// A name then only makes a process a candidate. It must be an apiserver, and the administrator's.
    OfApiservers,
    /// Any process with one of these is watched.
    Given(Vec<String>),
}

/// `--process` and `--cgroup`.
pub struct ProcessSelector {
    pub names: Vec<String>,
    is_name_enough: bool,
    within: Option<(Hierarchy, PathBuf)>,
}

impl ProcessSelector {
    pub fn new(names: Names, cgroup: Option<&Path>) -> Result<Self> {
        let within = cgroup.map(|cgroup| {
            let hierarchy =
                Hierarchy::find().context("--cgroup needs the root of cgroup v2 mounted at /sys/fs/cgroup")?;
            anyhow::Ok((hierarchy, cgroup.strip_prefix("/").unwrap_or(cgroup).to_owned()))
        });
        let (names, is_name_enough) = match names {
            Names::OfApiservers => (APISERVER_NAMES.map(String::from).into(), false),
            Names::Given(names) => (names, true),
        };
        Ok(Self { names, is_name_enough, within: within.transpose()? })
    }

    /// The processes with a watched name.
    pub fn candidates(&self) -> Vec<Pid> {
        procfs::pids().take_while(|_| !self.names.is_empty()).filter(|pid| self.has_watched_name(*pid)).collect()
    }

    pub fn has_watched_name(&self, pid: Pid) -> bool {
        name_of(pid).is_ok_and(|name| self.names.iter().any(|watched| as_the_kernel_keeps(watched) == name))
    }

    /// Reads nothing that can wait on a disk. `home` stands in for a namespace that cannot be read.
    /// The error is a [`Doubt`] if the administrator has not started the process.
    pub fn identify(&self, pid: Pid, chosen_by: ChosenBy, home: Netns) -> Result<Identity> {
        let name = name_of(pid).with_context(|| format!("there is no process {pid}"))?;
        let is_within = |(hierarchy, part): &(Hierarchy, PathBuf)| {
            hierarchy.cgroup_of(pid).is_some_and(|own| own.starts_with(part))
        };
        let is_selected = || self.has_watched_name(pid) && self.within.as_ref().is_none_or(is_within);
        ensure!(chosen_by == ChosenBy::Pid || is_selected(), "process {pid} is not among those to watch");
        let netns = match netns_of(&pid.to_string()) {
            Ok(netns) => netns,
            // Without CAP_SYS_PTRACE. `check` can still read the arguments.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                ensure!(
                    procfs::shares_our_network(pid),
                    "process {pid} is in another network namespace, which only root may enter"
                );
                home
            }
            Err(error) => return Err(error).context(format!("process {pid} has ended")),
        };
        let uid = procfs::real_uid(pid)?;
        let is_a_candidate = chosen_by == ChosenBy::Name && !self.is_name_enough;
        let starter = is_a_candidate.then(|| origin::starter_of(pid)).transpose()?;
        Ok(Identity { pid, name: String::from_utf8_lossy(&name).into(), uid, netns, chosen_by, starter })
    }
}

#[derive(Clone, Debug)]
pub struct Identity {
    pub pid: Pid,
    pub name: String,
    pub uid: u32,
    pub netns: Netns,
    pub chosen_by: ChosenBy,
    /// `None` for one that the flags ask for, whatever it is.
    starter: Option<Starter>,
}

/// How much of a process's configuration to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Arguments,
    /// Also the files that the arguments name, which may lie on a disk that hangs.
    Files,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each process, and none is stored")]
pub enum Reading {
    Apiserver(Process),
    /// Another program. With no doubt given, it is a k3s agent or command, which has the server's name.
    NoServer(Option<Doubt>),
    /// It has ended, and its arguments went with it.
    Ended,
}

impl Identity {
    /// Whether it is what its name says. Root's word is taken for that, so that its connections are followed even if
    /// its executable is of a build that we cannot read. This may wait on a disk.
    pub fn check_executable(&self) -> Result<(), Doubt> {
        let Some(starter) = self.starter.filter(|_| self.uid != 0) else { return Ok(()) };
        let path = format!("/proc/{}/exe", self.pid);
        // Without CAP_SYS_PTRACE, who started it is all that there is to go by.
        if std::fs::read_link(&path).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied) {
            return Ok(());
        }
        let file = File::open(path).map_err(|_| Doubt::AnotherProgram)?;
        if starter == Starter::Root && file.metadata().is_ok_and(|about| about.uid() == self.uid) {
            return Err(Doubt::UsersOwnProgram);
        }
        if calls::is_an_apiserver(&file) { Ok(()) } else { Err(Doubt::AnotherProgram) }
    }

    pub fn read(&self, depth: Depth) -> Reading {
        let Self { pid, ref name, uid, netns, chosen_by, .. } = *self;
        let (arguments, environment) = (procfs::words(pid, "cmdline"), procfs::words(pid, "environ"));
        if arguments.iter().all(String::is_empty) {
            return Reading::Ended;
        }
        let is_parent = arguments[0].ends_with(" init");
        if chosen_by == ChosenBy::Name
            && ((name == "k3s" && !k3s::is_server(&arguments)) || (name == "k3s-server" && is_parent))
        {
            return Reading::NoServer(None);
        }
        let files = |path: &str| (depth == Depth::Files).then(|| procfs::file_of(pid, path))?;
        let folders = |path: &str| if depth == Depth::Files { procfs::folder_of(pid, path) } else { Vec::new() };
        let family = if name.starts_with("k3s") { procfs::default_family(pid) } else { Family::IPv4 };
        let mut profile = profile::of_process(
            name,
            &arguments,
            &environment,
            &Surroundings { files: &files, folders: &folders, family },
        );
        if matches!(profile.egress, Egress::Proxy(address) if listener::is_remote(address, pid)) {
            profile.egress = Egress::Tunnel(TunnelKind::HttpConnect);
        }
        Reading::Apiserver(Process { pid, name: name.clone(), uid, netns, profile })
    }
}
