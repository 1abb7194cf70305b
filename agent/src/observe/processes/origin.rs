//! Who started a process. Anyone can give a program an apiserver's name, and its failures would then page people.
//!
//! | where it runs | it is the administrator's if |
//! |---|---|
//! | in a pod | root's runtime started that pod, with the node's own network |
//! | elsewhere, as root | always |
//! | elsewhere, as another user | root started it directly, as k0s and a systemd unit with `User=` do |

use super::procfs;
use crate::{
    model::Pid,
    observe::cgroup::{self, Hierarchy},
};

const INIT: Pid = Pid(1);
/// A longer line of parents within one pod is not followed.
const MOST_PARENTS: usize = 32;

/// Why a process with an apiserver's name is not taken for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Doubt {
    #[strum(to_string = "an ordinary user has started it")]
    StartedByAUser,
    #[strum(to_string = "it is in a pod that does not have its node's network")]
    InAnOrdinaryPod,
    #[strum(to_string = "it does not run as root, and its executable is not an apiserver's")]
    AnotherProgram,
    #[strum(to_string = "its executable belongs to the ordinary user that it runs as")]
    UsersOwnProgram,
}

impl std::error::Error for Doubt {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Starter {
    /// A container runtime or the init system.
    Manager,
    /// Any other program of root's.
    Root,
}

/// What is needed of a process and of each of its parents.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Relative {
    pid: Pid,
    uid: u32,
    /// The user whose login it descends from.
    login: Option<u32>,
    /// The name of its pod's cgroup.
    pod: Option<String>,
    /// Equal for the processes of one network namespace.
    network: Option<u64>,
}

impl Relative {
    fn read(pid: Pid) -> Option<Self> {
        let (uid, login) = (procfs::real_uid(pid).ok()?, procfs::login_uid(pid));
        Some(Self { pid, uid, login, pod: cgroup::pod_of(pid), network: procfs::network_of(pid) })
    }
}

pub fn starter_of(pid: Pid) -> Result<Starter, Doubt> {
    let line = std::iter::successors(Some(pid), |child| procfs::parent_of(*child));
    let mut line = line.take(MOST_PARENTS).map_while(Relative::read);
    let process = line.next().ok_or(Doubt::StartedByAUser)?;
    judge(&process, line, procfs::shares_our_network(pid), || is_first_of_its_cgroup(pid))
}

/// `parents` begins with its own.
fn judge(
    process: &Relative,
    mut parents: impl Iterator<Item = Relative>,
    shares_our_network: bool,
    is_first_of_its_cgroup: impl FnOnce() -> bool,
) -> Result<Starter, Doubt> {
    let is_roots = process.uid == 0;
    // sshd, login and cron are root's, and start what their users tell them to.
    if !is_roots && process.login == Some(process.uid) {
        return Err(Doubt::StartedByAUser);
    }
    if process.pod.is_some() {
        return match parents.find(|parent| parent.pod != process.pod) {
            Some(runtime) if runtime.uid != 0 => Err(Doubt::StartedByAUser),
            Some(runtime) if runtime.network == process.network => Ok(Starter::Manager),
            _ if shares_our_network => Ok(Starter::Manager),
            _ => Err(Doubt::InAnOrdinaryPod),
        };
    }
    match parents.next() {
        _ if is_roots => Ok(Starter::Root),
        Some(parent) if parent.uid == 0 && parent.pid != INIT => Ok(Starter::Root),
        // Init also adopts anyone's orphans, but makes a cgroup only for what it starts.
        Some(parent) if parent.uid == 0 && is_first_of_its_cgroup() => Ok(Starter::Manager),
        _ => Err(Doubt::StartedByAUser),
    }
}

fn is_first_of_its_cgroup(pid: Pid) -> bool {
    let members = Hierarchy::find().and_then(|hierarchy| Some(hierarchy.members(&hierarchy.cgroup_of(pid)?)));
    let own_start = procfs::start_of(pid);
    members
        .is_some_and(|members| members.into_iter().filter_map(procfs::start_of).all(|start| Some(start) >= own_start))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: u64 = 1;

    fn run_by(uid: u32) -> Relative {
        Relative { pid: Pid(500), uid, login: None, pod: None, network: Some(HOST) }
    }

    fn in_a_pod(uid: u32, network: u64) -> Relative {
        Relative { pod: Some("pod1".into()), network: Some(network), ..run_by(uid) }
    }

    #[test]
    fn each_distributions_apiserver_is_the_administrators_and_no_users_or_tenants_is() {
        use {Doubt::*, Starter::*};
        let init = Relative { pid: INIT, ..run_by(0) };
        let logged_in = |uid, login| Relative { login: Some(login), ..run_by(uid) };
        let kinds_runtime = Relative { network: Some(7), ..run_by(0) };
        let table = [
            ("kubeadm", vec![in_a_pod(0, HOST), run_by(0)], false, Ok(Manager)),
            ("kubeadm with no root, and Talos", vec![in_a_pod(65534, HOST), run_by(0)], false, Ok(Manager)),
            ("OpenShift's wrapper", vec![in_a_pod(0, HOST), in_a_pod(0, HOST), init.clone()], false, Ok(Manager)),
            ("kind", vec![in_a_pod(0, 7), kinds_runtime], false, Ok(Manager)),
            ("k3s", vec![run_by(0), init.clone()], true, Ok(Root)),
            ("k0s under sudo", vec![logged_in(998, 1000), logged_in(0, 1000)], false, Ok(Root)),
            ("a unit with User=", vec![run_by(998), init.clone()], true, Ok(Manager)),
            ("a user's shell", vec![run_by(1000), run_by(1000)], false, Err(StartedByAUser)),
            ("a user's cron job", vec![logged_in(1000, 1000), logged_in(0, 1000)], false, Err(StartedByAUser)),
            ("a user's orphan", vec![run_by(1000), init], false, Err(StartedByAUser)),
            ("a user's own runtime", vec![in_a_pod(1000, HOST), run_by(1000)], false, Err(StartedByAUser)),
            ("a tenant's pod", vec![in_a_pod(0, 7), in_a_pod(0, 7), run_by(0)], false, Err(InAnOrdinaryPod)),
        ];
        for (name, line, is_first, expected) in table {
            let shares_our_network = line[0].network == Some(HOST);
            assert_eq!(judge(&line[0], line[1..].iter().cloned(), shares_our_network, || is_first), expected, "{name}");
        }
    }
}
